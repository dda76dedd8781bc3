"""Rules that hold for the whole source tree."""

import ast
import re
import subprocess
import sys

import pytest

from dgpuread import cuda
from dgpuread.cuda.declarations import PACKAGE
from tests import emulator

LAYERS = ["errors", "cuda", "parquet", "table", "io", "decode", "ops", "scan", "frame", "cli"]


def imported_layers(path):
    if path.suffix != ".py":
        return set(re.findall(r'^#include "(\w+)/', path.read_text(), re.MULTILINE))
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return {name.split(".")[1] for name in names if name.startswith("dgpuread.")}


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_imports_point_down(layer):
    allowed = set(LAYERS[: LAYERS.index(layer) + 1]) - ({"cuda"} if layer == "parquet" else set())
    for path in (PACKAGE / layer).rglob("*"):
        if path.suffix in (".py", ".cu", ".cuh"):
            assert imported_layers(path) <= allowed, path


@pytest.mark.parametrize("architecture", [75, 90])
@pytest.mark.parametrize("name", sorted(str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.cu")))
def test_every_kernel_compiles_with_nvrtc(name, architecture):
    source = cuda.Module(name).source
    cubin = cuda.compiler.compile_cubin(name, source, architecture)
    assert all(kernel.encode() in cubin for kernel in emulator.KERNEL.findall(source))


def test_importing_the_package_leaves_the_driver_alone():
    script = "from dgpuread import *; from dgpuread import cuda; assert cuda.driver.function.cache_info().currsize == 0"
    subprocess.run([sys.executable, "-c", script], check=True)
