"""Opacus has layers of its own because it cannot clip torch's. We can, so these are torch's."""

from torch import nn

DPGRU, DPLSTM, DPRNN, DPMultiheadAttention = nn.GRU, nn.LSTM, nn.RNN, nn.MultiheadAttention
