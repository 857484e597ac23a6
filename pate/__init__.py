"""PATE: teachers learn from disjoint private shards, and a student learns from their noisy votes.

:class:`PATE` does the whole job. :class:`Teachers` and :class:`Curator` are its two private halves.
"""

from pate import analysis
from pate.aggregators import ConfidentGNMax, GNMax, InteractiveGNMax, LNMax
from pate.curator import Curator
from pate.network import Network
from pate.pipeline import PATE
from pate.shards import partition
from pate.teachers import Teachers

__all__ = [
    "PATE",
    "ConfidentGNMax",
    "Curator",
    "GNMax",
    "InteractiveGNMax",
    "LNMax",
    "Network",
    "Teachers",
    "analysis",
    "partition",
]
