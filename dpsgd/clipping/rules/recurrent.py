"""LSTM, GRU and plain recurrent layers, spelled out as linear maps. vmap refuses their fused kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dpsgd.errors import Unsupported

if TYPE_CHECKING:
    from dpsgd.clipping.vectorised import Vectorised

State = tuple[Tensor, ...]
Cell = Callable[[Tensor, Tensor, State], State]  # Of the input's gates, the hidden state's, and the state.


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    write, forget, new, read = (from_input + from_hidden).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + write.sigmoid() * new.tanh()
    return read.sigmoid() * memory.tanh(), memory


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    (reset, keep, new), (hidden_reset, hidden_keep, hidden_new) = (
        from_input.chunk(3, -1),
        from_hidden.chunk(3, -1),
    )
    new = (new + (reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return (new + (keep + hidden_keep).sigmoid() * (state[0] - new),)


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda a, b, _: ((a + b).tanh(),),
    "rnn_relu": lambda a, b, _: ((a + b).relu(),),
}


def _linear(run: Vectorised, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return run.call(F.linear, (x, weight, bias), {})


def _state(run: Vectorised, hx: Tensor | Sequence[Tensor]) -> State:
    return (run.swap(hx),) if isinstance(hx, Tensor) else run.swap(tuple(hx))


def _one_step(
    cell: Cell,
    run: Vectorised,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Any:
    state = _state(run, hx)
    state = cell(_linear(run, input, w_ih, b_ih), _linear(run, state[0], w_hh, b_hh), state)
    return state if len(state) > 1 else state[0]


def _sweep(
    cell: Cell, run: Vectorised, x: Tensor, state: State, weights: list[Any], backward: bool
) -> tuple[Tensor, State]:
    """One layer in one direction, over ``x`` of shape (T, N, width)."""
    w_ih, w_hh, b_ih, b_hh, *projection = weights
    order, outputs = slice(None, None, -1 if backward else 1), []
    for from_input in _linear(run, x, w_ih, b_ih).unbind()[order]:
        state = cell(from_input, _linear(run, state[0], w_hh, b_hh), state)
        if projection:
            state = _linear(run, state[0], *projection), state[1]
        outputs.append(state[0])
    return torch.stack(outputs[order]), state


def _layers(cell: Cell, run: Vectorised, input: Tensor, hx: Any, *args: Any) -> Any:
    if not isinstance(args[1], bool):
        raise Unsupported("a recurrent layer is given a PackedSequence")
    params, has_biases, layers, dropout, training, bidirectional, batch_first = args
    x, first, last = run.swap(input), _state(run, hx), list[State]()
    x = x.transpose(0, 1) if batch_first else x
    each = len(params) // (layers * (1 + bidirectional))
    for layer in range(layers):
        outputs = []
        for backward in (False, True)[: 1 + bidirectional]:
            weights = list(params[len(last) * each :][:each])
            if not has_biases:
                weights[2:2] = None, None
            output, state = _sweep(cell, run, x, tuple(s[len(last)] for s in first), weights, backward)
            outputs.append(output)
            last.append(state)
        x = torch.cat(outputs, -1)
        if dropout and layer < layers - 1:
            x = F.dropout(x, dropout, training)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*last, strict=True))


RULES: dict[Callable[..., Any], Callable[..., Any]] = {
    **{getattr(torch, name): partial(_layers, cell) for name, cell in _CELLS.items()},
    **{getattr(torch, f"{name}_cell"): partial(_one_step, cell) for name, cell in _CELLS.items()},
}
