"""The commands that install what the GPU path lacks."""

import shlex
import sys

from dgpuread.cuda import driver

NEWEST_CUDA = 13  # that there is an extra for


def command(prefix: str = "") -> str:
    """For the extra `cu12` or `cu13`, or with a prefix `nvcomp-cu12` and so on, whichever suits the driver.

    It names this interpreter, whose pip finds dgpuread installed. Another pip would look for it in a package index.
    """
    major = NEWEST_CUDA if driver.unavailable_reason() else driver.device_info().driver_version // 1000
    return shlex.join([sys.executable, "-m", "pip", "install", f"dgpuread[{prefix}cu{min(major, NEWEST_CUDA)}]"])
