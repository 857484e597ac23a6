"""How each column moves a table's model, found from the model and its schema alone."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hushgrad.data.plain_batches import device_of
from hushgrad.preprocessing.class_names import Classes
from hushgrad.quality.classifier import one_for_each
from hushgrad.tables.schema import Category, Number, Schema

_REACH = 2.0  # In spreads from a column's centre. That is the whole of a declared range.
_POINTS = 9
_MOST_COLUMNS = 200
_MOST_CATEGORIES = 60
_MOST_CLASSES = 6
_MOST_ROWS = 64
_MOST_BATCHES = 500


@torch.no_grad()
def column_effects(model: nn.Module, schema: Schema, batch_size: int, focus: str | None) -> dict[str, Any]:
    """Return the report's ``effects``: each column's partial dependence, over made-up rows.

    Args:
        model: From encoded rows to logits, or to a standardised target.
        schema: Its columns.
        batch_size: The most rows that it is given at once.
        focus: Of two classes, the one whose odds are described. By default it is the second.

    Returns:
        The ``outputs`` that are described, and the ``columns``, with the largest effect first. Each has its
        ``values``, and for each output their ``effects``, in log-odds or in the target's units. If it has
        ``is_date``, the values are days since 1970.

    Privacy:
        No row of the data is used, so this is post-processing of the release.
    """
    columns = schema.columns[:_MOST_COLUMNS]
    grids = [_grid(column) for column in columns]
    rows = int(np.clip(_MOST_BATCHES * batch_size // sum(map(len, grids)), 1, _MOST_ROWS))
    made_up = _made_up_rows(schema, rows).to(device_of(model))
    outputs = _described_outputs(schema, focus)

    was_training = model.training
    model.eval()
    described: list[dict[str, Any]] = []
    for position, (column, grid) in enumerate(zip(columns, grids, strict=True)):
        varied = made_up.repeat(len(grid), 1)
        varied[:, position] = grid.repeat_interleave(rows)
        scores = _scores(torch.cat([model(batch) for batch in varied.split(batch_size)]), schema)
        means = scores.reshape(len(grid), rows, -1).mean(1)[:, list(outputs.values())]
        effects = (means - means.mean(0)).nan_to_num(0, 0, 0).T.tolist()
        rounded = [[float(f"{effect:.3g}") for effect in of_output] for of_output in effects]
        described.append({"name": column.name, "values": _values(column, grid), "effects": rounded})
        if isinstance(column, Number) and column.is_date:
            described[-1]["is_date"] = True
    model.train(was_training)

    described.sort(key=lambda column: -np.ptp(column["effects"], axis=1).max())
    kind = "log-odds" if isinstance(schema.target, Classes) else "quantity"
    return {"kind": kind, "outputs": list(outputs), "columns": described}


def _reach(column: Number) -> tuple[float, float]:
    lowest = max((column.lower - column.centre) / column.scale, -_REACH)
    return lowest, min((column.upper - column.centre) / column.scale, _REACH)


def _grid(column: Number | Category) -> Tensor:
    """Return the encoded values at which a column is tried."""
    if isinstance(column, Number):
        return torch.linspace(*_reach(column), _POINTS)
    return torch.arange(min(len(column.categories), _MOST_CATEGORIES)).float()


def _values(column: Number | Category, grid: Tensor) -> list[Any]:
    if isinstance(column, Number):
        return [float(f"{column.centre + column.scale * value:.10g}") for value in grid.tolist()]
    return list(column.categories[: len(grid)])


def _made_up_rows(schema: Schema, rows: int) -> Tensor:
    """Draw each number about its centre and each category evenly, the same at every call."""
    rng = np.random.default_rng(0)
    cells = [
        rng.normal(size=rows).clip(*_reach(column))
        if isinstance(column, Number)
        else rng.integers(len(column.categories), size=rows)
        for column in schema.columns
    ]
    return torch.tensor(np.stack(cells, axis=1), dtype=torch.float32)


def _described_outputs(schema: Schema, focus: str | None) -> dict[str, int]:
    target = schema.target
    if isinstance(target, Number):
        return {target.name: 0}
    if len(target) == 2:
        index = 0 if target.names[0] == focus else 1
        return {target.names[index]: index}
    return {name: index for index, name in enumerate(target.names[:_MOST_CLASSES])}


def _scores(outputs: Tensor, schema: Schema) -> Tensor:
    """Return each class's log-odds against the rest, or the target in its own units less its centre."""
    outputs = outputs.double().cpu()
    if isinstance(schema.target, Number):
        return schema.target.scale * outputs.reshape(len(outputs), 1)
    return one_for_each(outputs, schema.outputs).softmax(1).logit(eps=1e-12)
