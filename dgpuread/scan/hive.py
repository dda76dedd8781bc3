"""Partition columns from folder names such as `year=2024`, and the files that they rule out."""

from __future__ import annotations

import datetime
import functools
from collections.abc import Mapping, Sequence
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from dgpuread.ops.evaluate import evaluate
from dgpuread.ops.expressions import Call, Expression, Literal, columns_of
from dgpuread.ops.table import Table

NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"


def partition_columns(paths: Sequence[str]) -> dict[str, pa.ChunkedArray]:
    """Each key's value for every file: null where the file's folders lack the key."""
    if "=" not in "".join(paths):
        return {}
    keys_of = functools.cache(_keys)
    files = [keys_of(path.rpartition("/")[0]) for path in paths]
    names = dict.fromkeys(name for keys in files for name in keys)
    return {name: _typed([keys.get(name) for keys in files]) for name in names}


def _keys(folder: str) -> dict[str, str | None]:
    pairs = (part.partition("=") for part in folder.split("/"))
    return {unquote(key): None if value == NULL_VALUE else unquote(value) for key, sign, value in pairs if key and sign}


def _typed(texts: list[str | None]) -> pa.ChunkedArray:
    """Integers or dates when every value prints back the same, and else strings."""
    distinct = {text for text in texts if text is not None}
    for parse, kind in ((int, pa.int64()), (datetime.date.fromisoformat, pa.date32())):
        try:
            values = {text: parse(text) for text in distinct}
            if values and all(str(value) == text for text, value in values.items()):
                return pa.chunked_array([[None if text is None else values[text] for text in texts]], kind)
        except (ValueError, OverflowError):
            continue
    return pa.chunked_array([texts], pa.string())


def files_that_may_pass(predicate: Expression, keys: Mapping[str, pa.ChunkedArray]) -> np.ndarray:
    """Which files the keys do not rule out. What other columns would decide is taken as null, which means unknown."""

    @functools.cache
    def known_part(node: Expression) -> Expression:
        if isinstance(node, Call) and node.op in ("and", "or", "not"):
            return Call(node.op, tuple(map(known_part, node.args)))
        return node if columns_of(node) <= keys.keys() else Literal(pa.scalar(None, pa.bool_()))

    (result,) = evaluate(Table.from_columns(keys), [known_part(predicate)])
    return result.fill_null(True).to_numpy() if result.type == pa.bool_() else np.ones(len(result), bool)
