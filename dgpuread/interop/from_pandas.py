"""Converts a pandas frame or series to a table in host memory."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import Any

import pyarrow as pa


def arrow_of_pandas(data: Any, *, copy: bool, levels: Collection[Hashable] = ()) -> pa.Table:
    """The named levels of the index that are among `levels` become the first columns, and the others are dropped.

    Without `copy` the table shares the memory of NumPy columns, which pandas may go on to change in place.
    """
    frame = (data.to_frame() if data.ndim == 1 else data).copy(deep=copy)
    if kept := [name for name in frame.index.names if name is not None and name in levels]:
        frame = frame.reset_index(kept)
    frame.columns = list(map(str, frame.columns))
    return pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()
