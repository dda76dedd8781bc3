"""Whatever is missing, the message has the command that installs it."""

import shlex
import sys
from dataclasses import replace

import pyarrow as pa
import pytest

import dgpuread as dgr
from dgpuread.cuda import compiler, driver, install


@pytest.mark.parametrize(("version", "extra"), [(12020, "cu12"), (13000, "cu13"), (14000, "cu13")])
@pytest.mark.parametrize("prefix", ["", "nvcomp-"])
def test_the_command_names_this_interpreter_and_an_extra_that_suits_the_driver(monkeypatch, version, extra, prefix):
    info = replace(driver.device_info(), driver_version=version)
    monkeypatch.setattr(driver, "device_info", lambda: info)
    words = shlex.split(install.command(prefix))
    assert words == [sys.executable, "-m", "pip", "install", f"dgpuread[{prefix}{extra}]"]


def test_a_missing_nvrtc_cupy_or_dask_cuda_gives_the_command(monkeypatch):
    for module in ("cuda.bindings", "cupy", "dask_cuda"):
        monkeypatch.setitem(sys.modules, module, None)
    for action in (
        lambda: compiler.compile_cubin("empty", "", 90),
        dgr.Table.from_arrow(pa.table({"x": [1]}), "cpu")["x"].to_cupy,
        lambda: dgr.cluster(device="gpu", gpus=[0]),
    ):
        with pytest.raises((dgr.Error, ImportError)) as raised:
            action()
        assert install.command() in str(raised.value)
