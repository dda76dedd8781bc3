"""python -m tests.emulate SCRIPT ARGS: run a script with `device="gpu"` served by the emulator."""

import runpy
import sys
from pathlib import Path

from tests import emulator

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    emulator.install()
    sys.argv.pop(0)
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    runpy.run_path(sys.argv[0], run_name="__main__")
