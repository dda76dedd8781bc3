"""A scan or a merge from start to end: printed, or written to a folder, perhaps over several runs."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dask.utils import format_bytes

import dgpuread
from dgpuread.errors import Error
from dgpuread.frame.collection import calls_on, chosen_plan
from dgpuread.frame.dataframe import DataFrame
from dgpuread.interop.display import MAX_ROWS, as_text, counted
from dgpuread.io.credentials import redacted
from dgpuread.io.journal import SUCCESS
from dgpuread.jobs import signals
from dgpuread.jobs.inputs import AnyInput
from dgpuread.jobs.messages import say
from dgpuread.jobs.printing import PRINTERS
from dgpuread.jobs.query import Query, plan_digest
from dgpuread.jobs.report import Report, listed, now
from dgpuread.jobs.unreadable import page_checks
from dgpuread.jobs.workers import Workers, planning_for
from dgpuread.scan.unreadable import UNREADABLE
from dgpuread.table.stats import total_stats
from dgpuread.write import output
from dgpuread.write.folder import Folder
from dgpuread.write.manifest import Document
from dgpuread.write.output import Output
from dgpuread.write.parts import Written, key_schema
from dgpuread.write.publish import ConflictError


@dataclass(frozen=True)
class FileOptions:
    """How the output's files are arranged and stored."""

    compression: str
    partition_by: list[str] | None

    def arguments(self) -> Document:
        return {"compression": self.compression, **({"partition_by": self.partition_by} if self.partition_by else {})}


@dataclass(frozen=True)
class Job:
    query: Query
    inputs: Sequence[AnyInput]
    workers: Workers
    report: Report
    skips_unreadable: bool

    def _frame(self, memory: int, query: Query | None = None) -> DataFrame:
        """Returns the planned frame, without the files that have been skipped."""
        with self.report.timing("plan"), planning_for(memory):
            self.report.input_bytes = sum(each.nbytes for each in self.inputs)
            frame = (query or self.query).frame(self.inputs, self.report.skipped, memory)
            chosen_plan(frame)  # The frame keeps the plan that it makes under this setting.
            return frame

    def _skip(self, faults: dict[str, str]) -> None:
        for name in faults.keys() - self.report.skipped.keys():
            say(f"warning: skipping a file: {faults[name]}")
        self.report.skipped.update(faults)

    def _skip_by_footers(self) -> None:
        with self.report.timing("plan"):
            for each in self.inputs:
                self._skip(each.unreadable_footers())

    def _skip_by_pages(self, memory: int) -> None:
        """This comes before any part is written, since a file's rows must be left out of all parts or of none."""
        for faults in self.workers.compute("check", page_checks(self._frame(memory), uuid.uuid4().hex)):
            self._skip(faults)

    def print(self, style: str, on_cluster: bool) -> None:
        """Prints the first rows as a table, or all rows as CSV or JSON."""
        memory = self.workers.settings.planned_memory()
        if self.skips_unreadable:
            self._skip_by_footers()
        if self.skips_unreadable and style != "table":  # Rows that have been printed cannot be taken back.
            self._skip_by_pages(memory)
        try:
            self._print(style, on_cluster, memory)
        except UNREADABLE:
            if not self.skips_unreadable or style != "table":
                raise
            self._skip_by_pages(memory)
            self._print(style, on_cluster, memory)

    def _print(self, style: str, on_cluster: bool, memory: int) -> None:
        limit = self.query.limit
        frame = self._frame(memory, replace(self.query, limit=None))  # `head` reads only as much as it needs.
        if on_cluster:
            self.workers.connect()
        with self.report.timing("compute"), planning_for(memory):
            if style != "table" and limit is None:
                self.report.rows = PRINTERS[style](frame.columns, frame._host_partitions())
                return
            rows = frame.head(MAX_ROWS if limit is None else limit)
        self.report.rows, self.report.stats = rows.num_rows, rows.scan_stats
        if style == "table":
            print(as_text(rows, max_rows=max(1, len(rows)), every_column=self.query.columns is not None))
        else:
            PRINTERS[style](frame.columns, [rows])

    def write(self, folder: Folder, files: FileOptions, overwrite: bool, resume: bool) -> None:
        self.report.output = str(folder)
        existing = output.contents_for_job(folder, resume)
        for each in self.inputs:
            each.check_apart_from(folder)
        former = output.former_job(existing, overwrite, resume)
        planner = self._resuming(former["job"]) if former else self
        job, frame = planner._plan(files, former["job"] if former else None, folder)
        keys = key_schema(frame.schema, files.partition_by or [])
        if former:
            target = Output.of(existing, former["job"], keys, replaces=former.get("replaces", False))
        else:
            target = Output.of(existing, job, keys, replaces=overwrite)
        finished, total = target.finished(existing) if former else {}, target.job["plan"]["parts"]
        self.report.parts = {"total": total, "resumed": len(finished), "written": 0}

        if former and "parts" in former and SUCCESS in existing.entries and len(finished) == total:
            result = former
        elif (job["plan"], job["writer"]) != (target.job["plan"], target.job["writer"]):
            raise _changed(folder, f"it was planned by {target.job['writer']}, and may be divided differently")
        else:
            result = self._finish(target, frame, finished)
        self.report.rows, self.report.output_bytes = result["rows"], result["bytes"]
        kept = sum(len(each.parts) for each in finished.values())
        parts = counted(len(result["parts"]), "part") + (f" ({kept:,} from before)" if kept else "")
        say(f"{folder} holds {counted(result['rows'], 'row')} in {parts}, {format_bytes(result['bytes'])}")

    def _resuming(self, former: Document) -> Job:
        """Returns this job with its tables at the versions that its first run read."""
        if len(former["inputs"]) != len(self.inputs):
            return self  # It is another command, which `_check_same` reports.
        inputs = [each.at_recorded_version(entry) for each, entry in zip(self.inputs, former["inputs"], strict=True)]
        return replace(self, inputs=inputs)

    def _plan(self, files: FileOptions, former: Document | None, folder: Folder) -> tuple[Document, DataFrame]:
        """Returns the job as its manifest describes it, and its frame. A resumed job is planned as it was at first."""
        job: Document = {
            "id": uuid.uuid4().hex[-12:],
            "started": now(),
            "writer": f"dgpuread {dgpuread.__version__}",
            "command": self.query.command,
            "arguments": {**self.query.arguments(), **files.arguments(), "skip_unreadable": self.skips_unreadable},
            "inputs": [each.described() for each in self.inputs],
        }
        if former:
            _check_same(job, former, folder)
            memory = former["plan"]["memory"]
            self._skip({entry["file"]: entry["cause"] for entry in former["skipped"]})
        else:
            memory = self.workers.settings.planned_memory()
            if self.skips_unreadable:
                self._skip_by_footers()
                self._skip_by_pages(memory)
        frame = self._frame(memory)
        with self.report.timing("plan"):
            job["skipped"] = listed(self.report.skipped)
            job["plan"] = {"parts": frame.npartitions, "memory": memory, "digest": plan_digest(frame)}
        return job, frame

    def _finish(self, target: Output, frame: DataFrame, finished: dict[int, Written]) -> Document:
        """Computes the partitions that are missing, and publishes them with the `finished` ones."""
        report, written = self.report, list(finished.values())
        assert report.parts is not None
        missing = [position for position in range(frame.npartitions) if position not in finished]
        if missing:
            self.workers.connect()  # A cluster that does not start leaves the folder as it was.
        target.begin()
        try:
            tasks = calls_on(chosen_plan(frame), "write", uuid.uuid4().hex, output.write_partition, target.stager)
            tasks = replace(tasks, keys=[tasks.keys[position] for position in missing])
            for partition in self.workers.compute("compute", tasks) if missing else ():
                written.append(partition)
                report.parts["written"] += 1
                report.write_seconds += partition.seconds
            with report.timing("publish"), signals.deferred():
                return target.publish(frame.schema, written)
        except BaseException as error:
            if not isinstance(error, ConflictError):
                error.add_note("finished parts are kept for --resume")
            raise
        finally:
            report.stats = total_stats([each.stats for each in written[len(finished) :]])


def _changed(folder: Folder, what: str) -> Error:
    return Error(f"cannot resume the job in {folder}: {what}; pass --overwrite to start again")


def _check_same(job: Document, former: Document, folder: Folder) -> None:
    if job["command"] != former["command"]:
        raise _changed(folder, f"it is a {former['command']}")
    for name in {**job["arguments"], **former["arguments"]}:
        if (value := job["arguments"].get(name)) != (old := former["arguments"].get(name)):
            raise _changed(folder, f"the job has changed: {name} was {old!r}, and is now {value!r}")
    for new, old in zip(job["inputs"], former["inputs"], strict=True):
        if new["digest"] != old["digest"]:
            before, after = (f"{counted(each['files'], 'file')} of {each['bytes']:,} bytes" for each in (old, new))
            how = f"it had {before}, and has {after}" if before != after else "a file was rewritten or renamed"
            raise _changed(folder, redacted(f"the input {', '.join(new['source'])} has changed: {how}"))
