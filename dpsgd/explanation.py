"""How each parameter of a model is clipped, and what that costs."""

import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from accountants import SecureRandom
from dpsgd.clipping.engine import Clipper, trainable
from dpsgd.clipping.forward import LossFn
from dpsgd.clipping.gradients import nbytes
from dpsgd.clipping.guard import check_model
from dpsgd.clipping.module_loop import modules_behind
from dpsgd.clipping.tape import WeightGradient
from dpsgd.clipping.vectorised import STAND_IN, Vectorised
from dpsgd.data.batches import Batch
from dpsgd.data.padding import Padding, as_padding
from dpsgd.data.row_shapes import looks_padded, read_some, shapes_advice
from dpsgd.errors import Unsupported, loop_reason
from dpsgd.kernels.dispatch import Choice, watch
from dpsgd.mechanism.noise import noised_mean_

_EXAMPLES = 8
_TIMED_EXAMPLES = 32
_LARGE_BYTES = 1 << 18  # A smaller stand-in costs too little to mention.

# By a phrase in the reason for the loop. The first that matches is given.
_REMEDIES = {
    "saved tensors": "Use torch.utils.checkpoint in place of those hooks.",
    "checkpoint": "Checkpoint a block around that module, and none inside it.",
    "dynamic shape": "Keep shapes fixed: multiply by a mask or use torch.where, in place of selecting rows.",
    "may be random": "Choose with torch.where, in place of a Python if.",
    "Python number": "Keep the value a tensor: remove .item() and float(), and choose with torch.where.",
    "setup_context": "Give the autograd.Function a setup_context method and generate_vmap_rule = True.",
    "TorchScript": "Use the plain module, and pass parameters to torch's own functions.",
    "hook": "Remove the gradient hook.",
}
_GENERAL_REMEDY = "Rewrite that step with torch operations on tensors of fixed shapes."
_PADDED_NOTE = (
    "This batch seems to be padded from rows of several lengths. Such rows are slow unless dpsgd.Trainer has "
    "padding=. To check yours, give explain dataset= in place of a batch."
)

_COLUMN_ALIGNMENTS = "<<<<>>"  # Both tables have four columns of words, and then two of figures.


class Row(NamedTuple):
    """How one parameter is clipped. The costs are for one example, beyond those of ordinary training.

    Attributes:
        parameter: Its name in the model.
        shape: Its shape.
        route: The rules that give its gradient, with "loop" if some examples are clipped one at a time; or
            "unused".
        norm: How the norm of that gradient is taken.
        bytes_held: The memory that is held until the example has been clipped.
        flops: The extra floating-point operations.
    """

    parameter: str
    shape: tuple[int, ...]
    route: str
    norm: str
    bytes_held: int
    flops: int


class Loop(NamedTuple):
    """A module that vmap cannot run, and which is therefore run for one example at a time.

    Attributes:
        module: Its path in the model. That is empty for the model itself, or for the loss.
        reason: Why vmap refused it.
        share: The share of the time that the loop takes, from 0 to 1. It is None if the whole model loops
            because of this module.
    """

    module: str
    reason: str
    share: float | None


@dataclass(frozen=True, repr=False)
class Explanation:
    """The result of :func:`explain`. Print it for a table.

    Attributes:
        rows: One for each trainable parameter.
        advice: How to make the slow parts fast.
        kernels: On a GPU, the choice that was made between each kernel and its reference.
        loops: The modules that run one example at a time, the slowest first.
        notes: What may be slow in training, but cannot be told from a batch.
    """

    rows: tuple[Row, ...]
    advice: tuple[str, ...]
    kernels: tuple[Choice, ...] = ()
    loops: tuple[Loop, ...] = ()
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        lines = _parameter_table(self.rows)
        if self.kernels:
            lines.append("")
            lines.extend(_kernel_table(self.kernels))
        lines.append("")
        faults = [f"{choice.kernel} is unusable: {choice.fault}." for choice in self.kernels if choice.fault]
        lines.extend(dict.fromkeys(faults))
        if self.advice:
            lines.extend(self.advice)
        else:
            lines.append("Every parameter is on the fast route.")
        return "\n".join([*lines, *self.notes])


def _parameter_table(rows: tuple[Row, ...]) -> list[str]:
    total = Row(
        parameter="Each example",
        shape=(),
        route="",
        norm="",
        bytes_held=sum(row.bytes_held for row in rows),
        flops=sum(row.flops for row in rows),
    )
    table = [["Parameter", "Shape", "Route", "Norm", "Held", "Extra work"]]
    for row in (*rows, total):
        held = _with_si_prefix(row.bytes_held, "B")
        work = _with_si_prefix(row.flops, "FLOP")
        table.append([row.parameter, _shape_text(row.shape), row.route, row.norm, held, work])
    return _aligned(table)


def _kernel_table(choices: tuple[Choice, ...]) -> list[str]:
    table = [["Kernel", "Dtype", "Shape", "Runs in", "Triton", "PyTorch"]]
    for choice in choices:
        dtype = str(choice.dtype).removeprefix("torch.")
        runs_in = "Triton" if choice.triton else "PyTorch"
        times = [_milliseconds(choice.triton_time), _milliseconds(choice.reference_time)]
        table.append([choice.kernel, dtype, _shape_text(choice.shape), runs_in, *times])
    return _aligned(table)


def _aligned(table: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = []
    for row in table:
        columns = zip(row, _COLUMN_ALIGNMENTS, widths, strict=True)
        cells = [f"{text:{alignment}{width}}" for text, alignment, width in columns]
        lines.append("  ".join(cells).rstrip())
    return lines


def _shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def _milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{1e3 * seconds:.3f} ms"


def _with_si_prefix(value: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G"):
        if value < 999.5:
            return f"{value:.3g} {prefix}{unit}"
        value /= 1000
    return f"{value:.3g} T{unit}"


class _ParameterCost(NamedTuple):
    """The last three fields of a :class:`Row`, in the order in which costs are compared."""

    bytes_held: int
    flops: int
    norm: str


class _Observer(Clipper):
    """Routes examples as training would, and notes each parameter's routes and its highest cost."""

    def __init__(self, model: nn.Module, loss_fn: LossFn) -> None:
        super().__init__(
            model, loss_fn, trainable(model), max_grad_norm=1, clipping="flat", rng=SecureRandom()
        )
        self.routes: dict[str, set[str]] = defaultdict(set)
        self.costs: dict[str, _ParameterCost] = {}
        self.refusals: dict[str, None] = {}  # The reasons for the loop, as an ordered set.
        self.refused_modules: dict[str, str] = {}  # The path of the module behind each reason.
        self.module_reasons: dict[str, str] = {}  # By path, for the modules that loop by themselves.
        self.module_seconds: dict[str, float] = defaultdict(float)
        self.forward_seconds = 0.0

    def _run_pass(self, fast: Vectorised, batch: Batch) -> list[WeightGradient]:
        started = time.perf_counter()
        try:
            losses = fast.losses(batch)
        except (Exception, Unsupported) as error:
            for path, _ in modules_behind(error, fast.context)[:1]:
                self.refused_modules[loop_reason(error)] = path
            raise
        self.forward_seconds += time.perf_counter() - started
        self.module_reasons |= fast.module_loops.reasons
        for path, seconds in fast.module_loops.seconds.items():
            self.module_seconds[path] += seconds
        return fast.gradients_of(losses)

    def loops(self, examples: Batch) -> list[Loop]:
        """Return the loops that have been met. Those of single modules are timed on ``examples``."""
        loops = [Loop(self.refused_modules.get(reason, ""), reason, None) for reason in self.refusals]
        if self.module_reasons:
            self.module_seconds.clear()
            self.forward_seconds = 0.0
            self.run(lambda: [examples])
        for path in sorted(self.module_seconds, key=self.module_seconds.__getitem__, reverse=True):
            share = self.module_seconds[path] / self.forward_seconds
            loops.append(Loop(path, self.module_reasons[path], share))
        return loops

    def _add_gradients(self, fast: Vectorised, pieces: list[WeightGradient], real: Tensor | int) -> Tensor:
        records_by_name = defaultdict(list)
        for weight, record, _ in pieces:
            records_by_name[weight.name].append(record)
        for name, records in records_by_name.items():
            record_costs = [record.cost() for record in records]
            methods = dict.fromkeys(cost.method for cost in record_costs)
            cost = _ParameterCost(
                bytes_held=sum(map(nbytes, records)) // fast.batch_size,
                flops=sum(cost.flops for cost in record_costs),
                norm=" + ".join(methods),
            )
            self.costs[name] = max(cost, self.costs.get(name, cost))
            self.routes[name] |= fast.tape.routes(name)
        return super()._add_gradients(fast, pieces, real)

    def _warn_of_loop(self, refusal: str) -> None:
        self.refusals[refusal] = None


def explain(
    model: nn.Module,
    loss_fn: LossFn,
    batch: Any = None,
    *,
    dataset: Any = None,
    padding: Padding | Mapping[Any, float] | None = None,
) -> Explanation:
    """Show how each trainable parameter is clipped, what that costs, and how to make the slow ones fast.

    It runs a few examples of ``batch`` or of ``dataset``. It names each module that runs one example at a
    time, with its share of the forward pass's time. Given ``dataset``, it also says if rows of many lengths
    would slow training. On a GPU it shows which kernels were chosen.

    Privacy:
        The result depends on the examples' shapes and on the branches that they take. Use made-up data if
        you mean to publish it.

    >>> print(explain(nn.Linear(300, 200), lambda model, x: model(x), torch.zeros(4, 10, 300)))
    Parameter     Shape    Route   Norm     Held  Extra work
    weight        200x300  linear  Gram    20 kB   100 kFLOP
    bias          200      linear  kept    800 B    800 FLOP
    Each example                         20.8 kB   101 kFLOP
    <BLANKLINE>
    Every parameter is on the fast route.

    Args:
        model: The model, in the mode in which it will be trained.
        loss_fn: Gives one example's loss, as for :func:`clipped_grad_sum`.
        batch: Tensors, or containers of them, whose first dimension is the examples.
        dataset: In place of ``batch``, what :class:`Trainer` would be given. Up to 256 rows are read.
        padding: As for :class:`Trainer`, with ``dataset``.

    Returns:
        An :class:`Explanation`, which prints as a table.

    Raises:
        UnsafeModel: If the model cannot be clipped, as in training.
        ValueError: If there are no examples, or both ``batch`` and ``dataset``.
    """
    check_model(model, loss_fn)
    if dataset is None and isinstance(batch, Dataset | DataLoader):
        batch, dataset = None, batch
    pad = as_padding(padding, model)
    batches = _batches(batch, dataset, pad)
    observer = _Observer(model, loss_fn)
    if dataset is not None:
        device = next(iter(trainable(model).values())).device
        batches = [of_one_shape.to(device) for of_one_shape in batches]
    examples = max(batches, key=len)
    with watch() as choices:
        for position in torch.arange(min(len(examples), _EXAMPLES)).split(1):
            twice = examples.select(position.repeat(2))  # Some of vmap's faults need two to show.
            sums, _ = observer.run(lambda twice=twice: [twice])  # type: ignore[misc]
        if sums.queued:  # So that the noise kernel is listed too.
            noised_mean_(sums.buffers, std=1, divisor=1, rng=SecureRandom())

    loops = observer.loops(examples.select(torch.arange(min(len(examples), _TIMED_EXAMPLES))))
    advice = [_loop_advice(loop) for loop in loops] + shapes_advice(batches, pad)
    rows = []
    for name, parameter in trainable(model).items():
        routes = sorted(observer.routes[name])
        if observer.refusals:
            routes.append("loop")
        row = _row(name, parameter, routes, observer.costs.get(name))
        rows.append(row)
        stand_ins = [route for route in routes if route.startswith(STAND_IN)]
        if stand_ins and row.norm == "kept" and row.bytes_held >= _LARGE_BYTES:
            advice.append(_stand_in_advice(name, stand_ins[0]))
    notes = (_PADDED_NOTE,) if dataset is None and looks_padded(examples) else ()
    return Explanation(tuple(rows), tuple(advice), tuple(choices), tuple(loops), notes)


def _batches(batch: Any, dataset: Any, padding: Padding | None) -> list[Batch]:
    """Return the examples to explain, in a batch for each shape."""
    if (batch is None) == (dataset is None):
        raise ValueError("explain needs either a batch or dataset=; give one of them")
    if dataset is not None:
        if batches := read_some(dataset, padding):
            return batches
        raise ValueError("dataset has 0 rows; explain needs at least one")
    if padding is not None:
        raise ValueError("padding is for the rows of a data set; give dataset= in place of a batch")
    try:
        examples = Batch.of(batch)
    except ValueError:
        raise ValueError(
            "batch must hold tensors whose first dimension is the examples; if it is a list of rows, give it "
            "as dataset="
        ) from None
    if not len(examples):
        raise ValueError("batch has 0 examples; explain needs at least one")
    return [examples]


def _row(name: str, parameter: Tensor, routes: list[str], cost: _ParameterCost | None) -> Row:
    """Describe a parameter. It has no ``cost`` if no vectorised pass reached it."""
    if cost is None and routes:  # The loop forms each example's whole gradient.
        cost = _ParameterCost(bytes_held=parameter.nbytes, flops=4 * parameter.numel(), norm="kept")
    elif cost is None:
        cost = _ParameterCost(bytes_held=0, flops=0, norm="")
    route = ", ".join(routes) if routes else "unused"
    return Row(name, tuple(parameter.shape), route, cost.norm, cost.bytes_held, cost.flops)


def _loop_advice(loop: Loop) -> str:
    if loop.share is not None:
        cost = f"{loop.module} runs one example at a time, and takes {loop.share:.0%} of the forward pass."
    elif loop.module:
        cost = f"Examples are clipped one at a time, for the whole of their time, because of {loop.module}."
    else:
        cost = "Examples are clipped one at a time."
    return f"{cost} Reason: {loop.reason}. {_remedy(loop.reason)}"


def _remedy(refusal: str) -> str:
    for phrase, remedy in _REMEDIES.items():
        if phrase in refusal:
            return remedy
    return _GENERAL_REMEDY


def _stand_in_advice(name: str, route: str) -> str:
    return (
        f"{name} has no rule ({route}), so each example holds a gradient of its own. Pass it straight to a "
        "linear map, a convolution or a lookup, and scale the result in place of the weight; or freeze it."
    )
