"""Keeping the private table's types from the teachers.

A column's type is inferred from all its rows: one "?" makes it text, one gap makes it float, and one new
value renumbers its categories. Each shard takes the public rows' types instead.
"""

from typing import Any

import numpy as np
from scipy import sparse

from pate.rows import Rows

_OTHER = "text or mixed values"
_KINDS = dict.fromkeys("biuf", "numbers") | {"M": "dates", "m": "durations"}


def check_alike(x: Rows, public: Rows) -> None:
    """Refuse a difference that :func:`conformed` cannot undo, before any teacher is trained."""
    ours, theirs = (getattr(table, "shape", (0,))[1:] for table in (x, public))
    if ours and theirs and ours != theirs:
        raise ValueError(f"private rows have shape {ours} and public rows {theirs}; they must be alike")
    if hasattr(x, "columns"):
        if list(x.columns) != (names := list(getattr(public, "columns", []))):
            raise ValueError(
                f"private rows have the columns {list(x.columns)!r:.200} and public rows {names!r:.200}; "
                "give two data frames with the same columns"
            )
        pairs = [
            (f"column {name!r}", *types) for name, *types in zip(names, x.dtypes, public.dtypes, strict=True)
        ]
    else:
        pairs = [] if isinstance(x, list) else [("x", x.dtype, _dtype(public))]
    for name, own, wanted in pairs:
        if _kind(own) != _kind(wanted):
            raise ValueError(
                f"{name} holds {_kind(own)} in the private rows and {_kind(wanted)} in the public ones; "
                "give both one type, and write missing numbers as NaN"
            )


def conformed(shard: Rows, public: Rows) -> Rows:
    """``shard`` in types that depend on its own values and on ``public`` alone."""
    if isinstance(shard, list):
        return shard
    if hasattr(shard, "columns"):
        # Built anew, since even its layout in memory follows the types that it had.
        columns = {place: _series(shard.iloc[:, place], dtype) for place, dtype in enumerate(public.dtypes)}
        return type(shard)(columns).set_axis(shard.columns, axis=1)
    wanted = _dtype(public)
    if hasattr(shard, "iloc"):
        return _series(shard, wanted)
    if sparse.issparse(shard):
        return type(shard)((_numbers(shard.data, wanted), shard.indices, shard.indptr), shard.shape)
    if _kind(wanted) == "numbers":
        return _numbers(shard, wanted)
    return shard.astype(object if _kind(wanted) == _OTHER else wanted)


def _series(values: Any, wanted: Any) -> Any:
    if hasattr(wanted, "categories"):
        cells = values.astype(object)
        return cells.where(cells.isin(wanted.categories)).astype(wanted)
    if _kind(wanted) != "numbers" or values.dtype == wanted:
        return values.astype(wanted)
    floats = values.astype(np.float64).to_numpy()
    if isinstance(wanted, np.dtype):
        return type(values)(_numbers(floats, wanted), name=values.name)
    gaps = np.isnan(floats)  # One of pandas' types that allow them.
    numbers = type(values)(_numbers(np.where(gaps, 0, floats), wanted.numpy_dtype), name=values.name)
    return (numbers.astype(wanted) if numbers.dtype == wanted.numpy_dtype else numbers).mask(gaps)


def _numbers(values: Any, wanted: Any) -> Any:
    """In the public type, unless that would lose a fraction or a gap."""
    if values.dtype == wanted:
        return values
    with np.errstate(all="ignore"):
        floats = values.astype(np.float64)
        cast = floats.astype(wanted)
    return cast if cast.dtype.kind == "f" or (cast == floats).all() else floats


def _dtype(public: Rows) -> Any:
    if hasattr(public, "dtype"):
        return public.dtype
    try:
        return np.asarray(public).dtype
    except ValueError:  # Rows of different lengths.
        return np.dtype(object)


def _kind(dtype: Any) -> str:
    return _KINDS.get((dtype.categories.dtype if hasattr(dtype, "categories") else dtype).kind, _OTHER)
