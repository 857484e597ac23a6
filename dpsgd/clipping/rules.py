"""Rules: known uses of a parameter, run as one plain batched kernel with their inputs recorded.

A rule has the signature of the function that it stands for. It returns ``NotImplemented`` for any call
that it does not fully handle, which then goes to vmap with stand-ins: a missing rule costs only speed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C._functorch import is_batchedtensor

from dpsgd.clipping.records import Dense, Outer, Patches, Rows, widen

if TYPE_CHECKING:
    from dpsgd.clipping.vectorised import Vectorised


class Unsupported(BaseException):
    """The loop must be used. Not an Exception, so that a model cannot swallow it."""


def _applies(run: Vectorised, weight: Tensor, bias: Tensor | None, *, dims: int, outputs: int) -> bool:
    """Whether the weight or the bias is trained, and both are ordinary and shared by all the examples."""
    if not (run.name_of(weight) or run.name_of(bias)) or weight.dim() != dims:
        return False
    if is_batchedtensor(weight) or weight.layout != torch.strided or weight.numel() == 0:
        return False
    return bias is None or (not is_batchedtensor(bias) and bias.shape == (weight.shape[outputs],))


def _constant(run: Vectorised, tensor: Any) -> Any:
    """Detached if it is recorded, so that autograd computes no weight gradient of its own."""
    return tensor.detach() if run.name_of(tensor) else tensor


def _affine(run: Vectorised, x: Tensor, weight: Tensor, bias: Tensor | None, *, transposed: bool) -> Any:
    if not _applies(run, weight, bias, dims=2, outputs=int(transposed)):
        return NotImplemented
    if not isinstance(x, Tensor) or x.dim() == 0 or x.numel() == 0 or x.layout != torch.strided:
        return NotImplemented
    weight_name, bias_name, uses, size = run.name_of(weight), run.name_of(bias), run.uses, run.batch_size

    def record(x: Tensor, grad: Tensor) -> None:
        x, grad = x.unflatten(0, (size, -1)), grad.unflatten(0, (size, -1))
        if weight_name:
            uses[weight_name].append(Outer(x, grad) if transposed else Outer(grad, x))
        if bias_name:
            uses[bias_name].append(Dense.of(grad[:, 0] if grad.shape[1] == 1 else widen(grad).sum(1)))

    def batched(x: Tensor) -> Tensor:
        rows, matrix = x.reshape(-1, x.shape[-1]), _constant(run, weight)
        y = F.linear(rows, matrix.T if transposed else matrix, _constant(run, bias))
        return run.tap(y, rows, record).view(*x.shape[:-1], -1)

    return run.unbatched(batched, x)


def _linear(run: Vectorised, input: Tensor, weight: Tensor, bias: Tensor | None = None, **other: Any) -> Any:
    return NotImplemented if other else _affine(run, input, weight, bias, transposed=False)


def _addmm(run: Vectorised, *args: Tensor, **other: Any) -> Any:
    if other or len(args) != 3 or args[1].dim() != 2:
        return NotImplemented
    return _affine(run, args[1], args[2], args[0], transposed=True)


def _matmul(run: Vectorised, *args: Tensor, **other: Any) -> Any:
    if other or len(args) != 2:
        return NotImplemented
    return _affine(run, args[0], args[1], None, transposed=True)


def _pair(value: int | Sequence[int]) -> tuple[int, int]:
    return (value[0], value[-1]) if isinstance(value, Sequence) else (value, value)


def _conv2d(
    run: Vectorised,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Any:
    if not _applies(run, weight, bias, dims=4, outputs=0) or input.dim() not in (3, 4) or input.numel() == 0:
        return NotImplemented
    weight_name, bias_name, uses, size = run.name_of(weight), run.name_of(bias), run.uses, run.batch_size
    kernel = _pair(weight.shape[2:])
    if isinstance(padding, str):
        totals = [d * (k - 1) * (padding == "same") for d, k in zip(_pair(dilation), kernel, strict=True)]
    else:
        totals = [2 * side for side in _pair(padding)]
    sides = tuple(side for total in reversed(totals) for side in (total // 2, math.ceil(total / 2)))

    def record(x: Tensor, grad: Tensor) -> None:
        x, grad = x.unflatten(0, (size, -1)), grad.unflatten(0, (size, -1))
        if weight_name:
            uses[weight_name].append(Patches(x, grad, kernel, _pair(stride), sides, _pair(dilation), groups))
        if bias_name:
            uses[bias_name].append(Dense.of(widen(grad).sum((1, 3, 4))))

    def batched(x: Tensor) -> Tensor:
        images = x.flatten(0, -4)
        y = F.conv2d(images, _constant(run, weight), _constant(run, bias), stride, padding, dilation, groups)
        return run.tap(y, images, record).unflatten(0, x.shape[:-3])

    return run.unbatched(batched, input)


def _embedding(
    run: Vectorised,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    name, uses, size = run.name_of(weight), run.uses, run.batch_size
    if not name and not is_batchedtensor(weight):
        return NotImplemented
    # Never left to vmap, which stacks the examples' tables into one: padding_idx then holds for the first
    # example alone, and an id past the end reaches the next example's gradient.
    if max_norm is not None or scale_grad_by_freq or weight.dim() != 2:
        raise Unsupported("an embedding uses max_norm or scale_grad_by_freq")
    if padding_idx is not None and padding_idx < 0:
        padding_idx += len(weight)
    if not name or input.numel() == 0:
        ids = input.reshape(-1, 1).long()
        rows = run.swap(weight).gather(0, ids.expand(-1, weight.shape[1]))
        if padding_idx is not None:
            rows = torch.where(ids == padding_idx, rows.detach(), rows)
        return rows.reshape(*input.shape, weight.shape[1])

    def record(ids: Tensor, grad: Tensor) -> None:
        if padding_idx is not None:
            grad = grad.masked_fill((ids == padding_idx)[:, None], 0)
        uses[name].append(Rows(ids.view(size, -1).long(), grad.unflatten(0, (size, -1))))

    def batched(ids: Tensor) -> Tensor:
        flat = ids.contiguous().view(-1)
        return run.tap(F.embedding(flat, weight.detach()), flat, record).view(*ids.shape, -1)

    return run.unbatched(batched, input)


RULES: dict[Callable[..., Any], Callable[..., Any]] = {
    F.linear: _linear,
    torch.addmm: _addmm,
    Tensor.addmm: _addmm,
    **dict.fromkeys([torch.matmul, Tensor.matmul, torch.mm, Tensor.mm], _matmul),
    F.conv2d: _conv2d,
    F.embedding: _embedding,
}
