"""Data-dependent analysis of PATE: what a run cost on these votes, which is often far below the guarantee.

Privacy:
    **Everything computed here from real votes is private.** Do not publish it, log it or stop on it. The one
    way to publish a figure is a :class:`SmoothRelease`, given to a ``Curator`` before its first query.

>>> gnmax_rdp([[240, 10], [130, 120]], sigma=40.0, orders=[2, 8]).round(5)
array([[1.00e-05, 1.00e-05],
       [1.25e-03, 5.00e-03]])
"""

from pate.analysis.costs import (
    ORDERS,
    PrivateEpsilon,
    Run,
    gnmax_log_q,
    gnmax_rdp,
    lnmax_log_q,
    lnmax_rdp,
    private_epsilon,
    threshold_rdp,
)
from pate.analysis.release import ReleasedCost, SmoothRelease
from pate.analysis.smooth import smooth_sensitivity

__all__ = [
    "ORDERS",
    "PrivateEpsilon",
    "ReleasedCost",
    "Run",
    "SmoothRelease",
    "gnmax_log_q",
    "gnmax_rdp",
    "lnmax_log_q",
    "lnmax_rdp",
    "private_epsilon",
    "smooth_sensitivity",
    "threshold_rdp",
]
