"""Opacus has layers of its own because it cannot clip torch's. We can, so these are torch's."""

from dpsgd.opacus.layers.dp_multihead_attention import DPMultiheadAttention
from dpsgd.opacus.layers.dp_rnn import DPGRU, DPLSTM, DPRNN

__all__ = ["DPGRU", "DPLSTM", "DPRNN", "DPMultiheadAttention"]
