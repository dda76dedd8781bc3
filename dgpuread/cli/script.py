"""A user's Python script, run as the main program."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from dgpuread.cli.workers import Workers, planning_for


def run_script(path: Path, arguments: Sequence[str], workers: Workers) -> None:
    """It does not become the module `__main__`, as with runpy it would: a restarted worker would then run it again."""
    code = compile(path.read_bytes(), str(path), "exec", dont_inherit=True)
    before = sys.argv, list(sys.path)
    sys.path.insert(0, str(path.resolve().parent))  # first, so that local workers inherit it
    try:
        with planning_for(workers.settings.planned_memory()), workers:
            workers.client  # noqa: B018  # the default one from now on
            sys.argv = [str(path), *arguments]
            with workers.report.timing("script"):
                exec(code, {"__name__": "__main__", "__file__": str(path)})
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        if lines:
            error.add_note(f"at line {lines[-1]} of {path}")
        raise
    finally:
        sys.argv, sys.path[:] = before
