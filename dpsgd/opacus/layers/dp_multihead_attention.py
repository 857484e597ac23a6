"""torch's attention, under Opacus's name."""

from torch import nn

DPMultiheadAttention = nn.MultiheadAttention
