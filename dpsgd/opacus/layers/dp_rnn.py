"""torch's recurrent layers, under Opacus's names."""

from torch import nn

DPGRU, DPLSTM, DPRNN = nn.GRU, nn.LSTM, nn.RNN
DPGRUCell, DPLSTMCell, DPRNNCell = nn.GRUCell, nn.LSTMCell, nn.RNNCell
