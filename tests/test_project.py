"""Rules that hold for the whole source tree."""

import ast
import graphlib
import re
import subprocess
import sys

import pytest

from dgpuread import cuda
from dgpuread.cuda.declarations import PACKAGE
from tests import emulator

LAYERS = [
    *("errors", "syntax", "caching", "arguments", "cuda", "parquet", "table", "io", "decode", "expr", "ops", "encode"),
    *("interop", "scan", "write", "plan", "execute", "frame", "jobs", "cli"),
]
SOURCES = sorted(path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".cu", ".cuh"))
# Each of these classes has methods that return one of the others.
FRAME_CLASSES = {PACKAGE / "frame" / f"{name}.py" for name in ("dataframe", "series", "groupby", "series_results")}
# The convenience methods of Table and Column import what they call, from any layer.
TABLE = PACKAGE / "table" / "table.py"


def file_of(name):
    """The source file that defines a dotted name."""
    path = PACKAGE.parent.joinpath(*name.split("."))
    candidates = [path.with_suffix(".py"), path.with_suffix(".pyi"), path / "__init__.py"]
    return next((each for each in candidates if each.exists()), None) or file_of(name.rpartition(".")[0])


def imports_of(path):
    """The package's files that `path` imports or includes, also inside functions and for type checking."""
    if path.suffix != ".py":
        return {PACKAGE / name for name in re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE)}
    tree, names = ast.parse(path.read_text()), []
    for node in tree.body if path == TABLE else ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return {file_of(name) for name in names if name.startswith("dgpuread.")}


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].partition(".")[0]


def test_every_package_has_a_layer():
    assert set(map(layer_of, SOURCES)) <= {*LAYERS, "__init__", "__main__"}


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    allowed = set(LAYERS[: LAYERS.index(layer) + 1]) - ({"cuda"} if layer == "parquet" else set())
    upward = [
        f"{path.relative_to(PACKAGE)} imports {target.relative_to(PACKAGE)}"
        for path in SOURCES
        if layer_of(path) == layer
        for target in imports_of(path)
        if layer_of(target) not in allowed
    ]
    assert not upward


def test_no_files_import_each_other_in_a_circle():
    sorter = graphlib.TopologicalSorter()
    for path in SOURCES:
        excepted = FRAME_CLASSES if path in FRAME_CLASSES else set()
        sorter.add(path, *(imports_of(path) - excepted))
    sorter.prepare()  # Raises a CycleError that lists the files.


@pytest.mark.parametrize("architecture", [75, 90])
@pytest.mark.parametrize("name", sorted(str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.cu")))
def test_every_kernel_compiles_with_nvrtc(name, architecture):
    source = cuda.Module(name).source
    cubin = cuda.compiler.compile_cubin(name, source, architecture)
    assert all(kernel.encode() in cubin for kernel in emulator.KERNEL.findall(source))


def test_importing_the_package_leaves_the_driver_alone():
    script = "from dgpuread import *; from dgpuread import cuda; assert cuda.driver.function.cache_info().currsize == 0"
    subprocess.run([sys.executable, "-c", script], check=True)
