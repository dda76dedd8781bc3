"""Reads constants, enums and structs from CUDA source, so that what Python shares with a kernel is declared once.

    constexpr int TILE = 4 * WARP;          constant("TILE") is 128
    enum Mode : u8 { SUM, MAX = 4 };        constant("MAX") is 4
    struct Job {                            struct("Job") is a NumPy dtype of 16 bytes,
        const i64* values;                  with `values` a uint64
        Mode mode;                          and `mode` a uint8
    };

It is not a C++ parser. Declarations start at the beginning of a line, and a struct has plain fields and no methods.
"""

from __future__ import annotations

import ast
import functools
import operator
import re
from pathlib import Path
from typing import Any

import numpy as np

from dgpuread.syntax import parse_expression

PACKAGE = Path(__file__).parent.parent

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
# A field's type, its stars, its name, and its length if it is an array.
_FIELD = re.compile(r"(?:const )?(\w+)(?: const)?([* ]+)(?:const )?(\w+)(?:\[(.+)\])?")
_SCALARS = {"int": "i4", "bool": "?", "float": "f4", "double": "f8"} | {
    f"{sign}{bits}": f"{sign}{bits // 8}" for sign in "iu" for bits in (8, 16, 32, 64)
}
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.LShift: operator.lshift,
}


@functools.cache
def source_file(name: str) -> str:
    """The text of a file of the package. Most modules include the same few headers."""
    return (PACKAGE / name).read_text()


def expand_includes(source: str, name: str, seen: set[str] | None = None) -> str:
    """`source` with each `#include "layer/file.cuh"` replaced by that file of the package.

    A file is included only once. `#line` directives keep the original names and lines in compiler messages.
    """
    included = set() if seen is None else seen

    def replace(match: re.Match[str]) -> str:
        if match[1] in included:
            return ""
        included.add(match[1])
        line = source.count("\n", 0, match.start()) + 2
        return f'{expand_includes(source_file(match[1]), match[1], included)}\n#line {line} "{name}"'

    return f'#line 1 "{name}"\n{_INCLUDE.sub(replace, source)}'


class Declarations:
    """The `constexpr` integers, enums and plain structs of one source text."""

    def __init__(self, source: str) -> None:
        self._source = re.sub(r"//.*", "", source)
        self.constant = functools.cache(self._constant)
        self.struct = functools.cache(self._struct)

    def _constant(self, name: str) -> int:
        """The value of `constexpr T name = ...;`, or of a member of a plain enum."""
        if match := re.search(rf"^constexpr \w+ {name} = (.+?);", self._source, re.MULTILINE):
            return self._evaluate(match[1])
        # This matches an enum's members up to and including `name`, whose value depends on those before it.
        if match := re.search(rf"enum \w+[^{{;]*\{{([^}}]*\b{name}\b *(?:=[^,}}]+)?)", self._source):
            value = -1
            for member in match[1].split(","):
                value = self._evaluate(member.split("=")[1]) if "=" in member else value + 1
            return value
        raise KeyError(name)

    def _evaluate(self, text: str) -> int:
        """The value of an integer expression that C++ and Python spell alike."""

        def value(node: ast.expr) -> int:
            match node:
                case ast.Constant(value=int(number)):
                    return number
                case ast.Name(id=name):
                    return self.constant(name)
                case ast.UnaryOp(op=ast.USub(), operand=operand):
                    return -value(operand)
                case ast.BinOp(left=left, op=op, right=right):
                    return _OPERATORS[type(op)](value(left), value(right))
            raise ValueError(f"not a simple integer expression: {text}")

        without_suffixes = re.sub(r"(?<=[0-9A-F])(ull|ll|u)\b", "", text.strip())
        return value(parse_expression(without_suffixes).body)

    def _struct(self, name: str) -> np.dtype:
        """The layout of `struct name { T field; ... };`, with one field to a declaration. Pointers are uint64."""
        match = re.search(rf"^struct {name} \{{(.*?)^\}};", self._source, re.MULTILINE | re.DOTALL)
        if not match:
            raise KeyError(name)
        fields = []
        for declaration in filter(None, map(str.strip, match[1].split(";"))):
            if not (field := _FIELD.fullmatch(declaration)):
                raise ValueError(f"struct {name} is shared with Python, which cannot read `{declaration}`")
            type_name, stars, member, count = field.groups()
            dtype = np.dtype(np.uint64) if "*" in stars else self._type(type_name)
            fields.append((member, dtype, self._evaluate(count) if count else ()))
        return np.dtype(fields, align=True)

    def _type(self, name: str) -> np.dtype:
        if enum := re.search(rf"enum {name} : (\w+)", self._source):
            name = enum[1]
        return np.dtype(_SCALARS[name]) if name in _SCALARS else self.struct(name)
