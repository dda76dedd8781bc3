"""The same code on a pandas frame and on one of ours, which has nulls, several partitions and an empty one."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import dgpuread as dgr
from dgpuread.expr.expressions import to_datetime
from tests.scan.files import write

FRAME = pd.DataFrame(
    {
        "row": range(8),
        "x": [0.5, 2.25, None, 9.0, 1.0, 3.0, None, 7.5],
        "s": [" Ab-1 ", "cd-22", None, "", "É-3-4", "x", "y-5", None],
        "t": ["2024-03-10 06:59:59", "2050-07-01 03:30:00", None, "1999-12-31 23:00:00"] * 2,
    }
)
FORMULAS = {
    "number": lambda df, _: np.log1p(df.x).round(3) + np.floor(df.x) ** 2,
    "mapped": lambda df, _: df.x.map({0.5: "half", 1: "one"}),
    "masked": lambda df, _: (df.x / df.x.where(df.x > 1, 0) * 0).fillna(-1).mask(lambda x: x == 0, 5),
    "hour": lambda df, convert: convert(df.t, utc=True).dt.tz_convert("America/New_York").dt.hour,
    "week": lambda df, convert: convert(df.t).dt.isocalendar()["week"],
    "day": lambda df, convert: convert(df.t).dt.floor("D").dt.strftime("%a %d %b"),
    "clean": lambda df, _: df.s.str.strip().str.lower().str.replace(r"\d+", "#", regex=True) + "!",
    "part": lambda df, _: df.s.str.split("-").str[1],
    "expanded": lambda df, _: (parts := df.s.str.split("-", n=1, expand=True))[parts.columns[1]],
    "named": lambda df, _: df.s.str.extract(r"(\w+)-(?P<digits>\d+)")["digits"],
    "found": lambda df, _: df.s.str.contains("[A-C]", case=False, na=False),
}


@pytest.mark.parametrize("rows", [[0, 1, 2, 6, 7], []])
def test_a_pipeline_gives_the_values_of_pandas(tmp_path, device, rows):
    path = write(tmp_path / "x.parquet", pa.Table.from_pandas(FRAME, preserve_index=False), row_group_size=3)
    df = dgr.read_parquet(str(path), device=device, blocksize=1)
    df = df[(df.row + 0).isin(rows)]
    assert df.npartitions == 3
    result = df.assign(**{name: formula(df, to_datetime) for name, formula in FORMULAS.items()}).to_arrow()
    for name, formula in FORMULAS.items():
        expected = pa.array(formula(FRAME, pd.to_datetime)[rows], from_pandas=True).to_pylist()
        assert result[name].to_pylist() == expected, name


def test_nan_is_skipped_by_dropna_any_and_all():
    column = dgr.from_arrow(pa.table({"x": [0.0, np.nan]}), device="cpu").x
    assert (column.dropna().to_arrow().to_pylist(), column.any().compute()) == ([0.0], False)


def test_a_period_is_never_taken_for_its_ordinal():
    month = pd.Period("2024-02", "M")
    column = dgr.from_pandas(pd.DataFrame({"p": [month - 1, month]}), device="cpu").p
    assert column.max().compute() == month
    assert (column < column.max()).to_arrow().to_pylist() == [True, False]
    for mistake in (lambda: column.astype(str), lambda: column + 1, lambda: column > 600, lambda: column.round()):
        with pytest.raises(dgr.Error, match="period"):
            mistake()


def test_a_period_is_not_looked_up_by_its_ordinal():
    months, days = (pa.array(pd.array([pd.Period(ordinal=600, freq=freq), None])) for freq in "MD")
    column = dgr.Table.from_arrow(pa.table({"p": months}), "cpu").p
    assert (column.isin(months[:1]).tolist(), column.isin([None]).tolist()) == ([True, False], [False, True])
    assert column.map({600: 1}).tolist() == [None, None]
    for mistake in (lambda: column.isin(days), lambda: column.isin([600]), lambda: column.fillna(600)):
        with pytest.raises(dgr.SchemaError, match="period"):
            mistake()
