"""What every suite uses: the workloads, the clock, the checks and the report."""

from __future__ import annotations

import importlib
import importlib.util
import json
import statistics
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from benchmarks import workloads

OURS = "dgpuread"
CLOSE_RACE_REPEATS = 3  # how many times as many runs two contenders get when they differ by little


def seconds(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def without_views(schema: pa.Schema) -> pa.Schema:
    """pyarrow neither filters nor joins string views."""
    return pa.schema(field.with_type(pa.string()) if field.type == pa.string_view() else field for field in schema)


class Case:
    """One row of the report: what each contender took for the same job."""

    def __init__(self, record: dict[str, Any], repeats: int) -> None:
        self.record = record
        self.repeats = repeats

    def time(
        self, who: str, function: Callable[[], Any], repeats: int = 0, warm_up: bool = True, **settings: Any
    ) -> Any:
        """Record the median time of `function`, which must finish its GPU work, and return its last result."""
        runs, result = [], None
        for _ in range(warm_up + (repeats or self.repeats)):
            result = None  # freed first, and off the clock
            elapsed, result = seconds(function)
            runs.append(elapsed)
        self.add(who, runs[warm_up:], **settings)
        return result

    def time_in_turn(self, functions: Mapping[str, Callable[[], Any]]) -> None:
        """Like `time`, for contenders whose difference is near the noise. They alternate, and get more runs."""
        runs: dict[str, list[float]] = {who: [] for who in functions}
        for _ in range(1 + CLOSE_RACE_REPEATS * self.repeats):
            for who, function in functions.items():
                runs[who].append(seconds(function)[0])
        for who, own in runs.items():
            self.add(who, own[1:])

    def add(self, who: str, runs: list[float], **settings: Any) -> None:
        """Record times that were taken some other way, in seconds."""
        self.record["ms"][who] = 1e3 * statistics.median(runs)
        self.record["runs"][who] = {"ms": [round(1e3 * run, 3) for run in runs], **settings}

    def note(self, **figures: Any) -> None:
        self.record["notes"].update(figures)

    def goal(self, what: str, value: float, at_least: float | None = None, at_most: float | None = None) -> None:
        """Record a figure beside its target. A miss is reported, and is no error."""
        met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
        target = f">= {at_least:g}" if at_most is None else f"<= {at_most:g}"
        self.record["goals"].append({"what": what, "value": float(value), "target": target, "met": bool(met)})

    def speedup(self, peer: str, at_least: float) -> None:
        """A goal of being so many times as fast as `peer`, if that ran."""
        if times := speedups([self.record], peer):
            self.goal(f"x {peer}", times[0], at_least)

    def check(self, actual: Any, expected: pa.Table) -> None:
        """Fail the case unless the two tables hold the same rows in the same order."""
        actual = actual if isinstance(actual, pa.Table) else actual.to_arrow()
        if (actual.num_rows, actual.column_names) != (expected.num_rows, expected.column_names):
            raise AssertionError(
                f"got {actual.shape} {actual.column_names}, not {expected.shape} {expected.column_names}"
            )
        if wrong := [name for name in expected.column_names if not actual[name].equals(expected[name])]:
            raise AssertionError(f"these columns differ from the reference: {wrong}")
        self.record["checked_rows"] = self.record.get("checked_rows", 0) + expected.num_rows


def speedups(records: Iterable[dict[str, Any]], peer: str) -> list[float]:
    timed = [record["ms"] for record in records if "error" not in record]
    return [ms[peer] / ms[OURS] for ms in timed if peer in ms and OURS in ms]


@dataclass
class Bench:
    data: Path
    scale: float = 10
    repeats: int = 3
    device: str = "gpu"
    only: list[str] | None = None  # workloads
    peers: list[str] | None = None  # modules; None is all that are installed
    check: str = "sample"  # or "all", or "none"
    all_gpus: bool = False  # whether the suite `cluster` measures scaling over the host's GPUs
    output: Path | None = None
    machine: dict[str, Any] = field(default_factory=dict)
    records: list[dict[str, Any]] = field(default_factory=list)
    suite: str = ""

    def chosen(self, names: Iterable[str]) -> list[str]:
        """Those of these workloads that this run is to cover."""
        return [name for name in names if self.only is None or name in self.only]

    def folder(self, workload: str) -> Path:
        """Where a workload, such as "weblog" or "tpch/orders", lies. It is written if it is not there."""
        workloads.write(self.data, [workload], self.scale)
        return self.data / workload

    def files(self, workload: str) -> list[str]:
        return sorted(map(str, self.folder(workload).glob("*.parquet")))

    def peer(self, module: str) -> Any:
        """The peer's module, or None when it is not installed or not wanted."""
        package = module.partition(".")[0]
        if (self.peers is None or package in self.peers) and importlib.util.find_spec(package):
            return importlib.import_module(module)
        return None

    @contextmanager
    def case(self, name: str, workload: str = "", nbytes: int | None = None) -> Iterator[Case]:
        """A row that is printed and saved when the block ends. An error in it is recorded, and the run goes on."""
        record: dict[str, Any] = {"suite": self.suite, "case": name, "workload": workload, "bytes": nbytes}
        record |= {"ms": {}, "runs": {}, "notes": {}, "goals": []}
        try:
            yield Case(record, self.repeats)
        except Exception as error:
            traceback.print_exc()
            record["error"] = f"{type(error).__name__}: {error}"
        if any(record.get(key) for key in ("ms", "notes", "goals", "error")):
            self.records.append(record)
            print(_line(record), flush=True)
            self.save()

    def mean_speedup(self, name: str, peer: str, at_least: float, workloads: Iterable[str] | None = None) -> None:
        """A row with the geometric mean of the speedups in this suite's cases whose names start with `name`."""
        rows = [row for row in self.records if row["suite"] == self.suite and row["case"].startswith(name)]
        ratios = speedups([row for row in rows if workloads is None or row["workload"] in workloads], peer)
        if ratios:
            with self.case(f"mean of {name}".strip(), f"{len(ratios)} cases") as case:
                case.goal(f"x {peer}", statistics.geometric_mean(ratios), at_least)

    def save(self) -> None:
        if self.output:
            report = {"machine": self.machine, "scale": self.scale, "device": self.device, "results": self.records}
            self.output.write_text(json.dumps(report, indent=1, default=str) + "\n")


def _line(record: dict[str, Any]) -> str:
    cells = []
    for who, ms in record["ms"].items():
        rate = f" ({record['bytes'] / ms / 1e6:.3g} GB/s)" if record["bytes"] else ""
        cells.append(f"{who} {ms:.{1 if ms >= 10 else 3}f} ms{rate}")
    cells += [
        f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}" for key, value in record["notes"].items()
    ]
    for goal in record["goals"]:
        cells.append(f"{goal['value']:.3g} {goal['what']} [{goal['target']}: {'met' if goal['met'] else 'MISSED'}]")
    if "error" in record:
        cells.append(f"FAILED {record['error']}")
    return f"{record['suite']:8} {record['case']:22} {record['workload']:18} {' | '.join(cells)}"
