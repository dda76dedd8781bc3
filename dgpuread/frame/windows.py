"""The window functions that a Series, a DataFrame and a groupby share: each gives a value for every row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from dgpuread import arguments
from dgpuread.expr.expressions import Expression, Formula
from dgpuread.frame.view import View
from dgpuread.ops.window.window import Window, WindowPlan
from dgpuread.plan import nodes as plan

_OF_WINDOWS: arguments.Lacking = {
    "axis": ((None, 0, "index"), "windows run down the columns"),
    "skipna": ((True,), "missing values are always skipped"),
    "freq": ((None,), "frames have no index"),
    "meta": (None, ""),
}


@dataclass(frozen=True)
class Windowing:
    """Computes windows over the rows of `view`, within the groups of `keys`."""

    view: View
    keys: Sequence[Expression] = ()
    dropna: bool = True

    def compute(self, window: Window, columns: Mapping[str, Expression | None]) -> View:
        """Returns a view of the window function of each column. None stands for the rows themselves, to be counted."""
        hidden, results = dict(self.view.hidden), {}
        for name, value in columns.items():
            column = self._column(window, name, value)
            hidden |= column.hidden
            results[name] = column.only
        return replace(self.view, columns=results, hidden=hidden)

    def formula(self, window: Window, value: Expression | None = None) -> tuple[Windowing, Formula]:
        """Returns one window column, and this object with a view in which that can be used."""
        column = self.compute(window, {window.function: value})
        return replace(self, view=replace(self.view, hidden=column.hidden)), Formula(column.only)

    def _column(self, window: Window, name: str, value: Expression | None) -> View:
        keys = {f"{name} key {position}": key for position, key in enumerate(self.keys)}
        source = self.view.with_columns(keys if value is None else {**keys, name: value})
        schema = pa.schema([(argument, source.type_of(each)) for argument, each in source.columns.items()])
        result = [(f"{name} result", None if value is None else name)]
        dtype = WindowPlan(schema, list(keys), window, result, self.dropna).results.types[0]

        def add(rows: plan.Node, **fields: Any) -> plan.Window:
            return plan.Window((rows,), window=window, key_count=len(keys), dropna=self.dropna, **fields)

        return source.derived(name, dtype, add, window, self.dropna)

    def duplicated(self, keep: Any) -> View:
        """Returns whether each row's keys are also those of another row, apart from the "first" or "last" of them."""
        if keep not in ("first", "last") and keep is not False:
            raise ValueError(f'keep must be "first", "last" or False, not {keep!r}')
        if not self.keys:
            raise ValueError("duplicated needs at least one column")
        window = Window("cumcount", ascending=keep == "first") if keep else Window("transform", aggregate="size")
        windowing, count = self.formula(window)
        return windowing.view.with_columns({"duplicated": (count > (0 if keep else 1)).expression})


class Windows:
    """A class with these methods supplies `_window_source` and `_window_result`."""

    def _window_source(self) -> tuple[Windowing, Mapping[str, Expression]]:
        """Returns the rows and groups, and the columns that the functions apply to."""
        raise NotImplementedError

    def _window_result(self, view: View) -> Any:
        raise NotImplementedError

    def _windowed(self, window: Window, others: Mapping[str, Any]) -> Any:
        arguments.refuse(window.function, others, _OF_WINDOWS)
        windowing, columns = self._window_source()
        return self._window_result(windowing.compute(window, columns))

    def cumsum(self, **others: Any) -> Any:
        """The sum so far. A missing value stays missing, and is skipped."""
        return self._windowed(Window("cumsum"), others)

    def cummin(self, **others: Any) -> Any:
        return self._windowed(Window("cummin"), others)

    def cummax(self, **others: Any) -> Any:
        return self._windowed(Window("cummax"), others)

    def rank(
        self, *, method: str = "average", ascending: bool = True, na_option: str = "keep", pct: bool = False
    ) -> Any:
        """Each value's place in sorted order, from 1, as a float64."""
        return self._windowed(Window("rank", method=method, ascending=ascending, na_option=na_option, pct=pct), {})

    def shift(self, periods: int = 1, *, fill_value: Any = None, **others: Any) -> Any:
        """The value `periods` rows earlier, or later if that is negative. Past an end it is `fill_value`, or null."""
        window = Window("shift", periods=periods)
        if fill_value is None:
            return self._windowed(window, others)
        arguments.refuse("shift", others, _OF_WINDOWS)
        windowing, columns = self._window_source()
        windowing, place = windowing.formula(Window("cumcount", ascending=periods > 0))
        shifted = windowing.compute(window, columns)
        is_filled = (place < abs(periods)).fillna(True)  # As in pandas, so is a row whose key is missing.
        filled = {name: Formula(it).mask(is_filled, fill_value) for name, it in shifted.columns.items()}
        return self._window_result(_with_formulas(shifted, filled))

    def diff(self, periods: int = 1, **others: Any) -> Any:
        """Each value minus the one `periods` rows earlier."""
        arguments.refuse("diff", others, _OF_WINDOWS)
        windowing, columns = self._window_source()
        shifted = windowing.compute(Window("shift", periods=periods), columns)
        differences = {}
        for name, earlier in shifted.columns.items():
            # Outside a groupby, pandas tells only whether a boolean has changed.
            is_flag = not windowing.keys and pa.types.is_boolean(shifted.type_of(earlier))
            value = Formula(columns[name])
            differences[name] = value != Formula(earlier) if is_flag else value - Formula(earlier)
        return self._window_result(_with_formulas(shifted, differences))


def _with_formulas(view: View, formulas: Mapping[str, Formula]) -> View:
    for formula in formulas.values():
        view.type_of(formula.expression)
    return view.with_columns({name: formula.expression for name, formula in formulas.items()})
