"""Parses the syntax of pandas' `query` into an expression. The text is only ever read, and never executed."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dgpuread.errors import SchemaError, UnsupportedError
from dgpuread.expr.expressions import Accessor, Expression, Formula, as_expression, call, col, joined
from dgpuread.expr.registry import METHODS, UFUNCS
from dgpuread.syntax import parse_expression

# Text in quotes comes first, so that nothing inside it is taken for one of the others.
_TOKEN = re.compile(
    r"""(?P<text>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|`(?P<column>(?:[^`]|``)*+)`|@(?P<variable>\w+)|(?P<logic>[&|])"""
    r"|(?P<word>(?<![\w.])(?:AND|OR|NOT)\b)",
    re.DOTALL,
)
_OPS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.BitXor: "xor",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.And: "and",
    ast.Or: "or",
}
_LISTS = (list, tuple, set, frozenset, range, np.ndarray, pa.Array, pa.ChunkedArray)


def parse_query(text: str, variables: Mapping[str, Any] | None = None) -> Expression:
    """The expression that `text` spells. A name in backticks is a column, and `@name` is one of `variables`."""
    if not text.strip():
        raise UnsupportedError("the query is empty")
    try:
        return _parse(text, variables or {}, sql_words=False)
    except UnsupportedError:
        # AND, OR and NOT are operators only if the text means nothing with them as names: OR may be a column.
        if not any(match.lastgroup == "word" for match in _TOKEN.finditer(text)):
            raise
    return _parse(text, variables or {}, sql_words=True)


def _parse(text: str, variables: Mapping[str, Any], sql_words: bool) -> Expression:
    """Rewrite the text as Python, with a made-up name for each quoted column and variable, and walk its syntax tree."""
    named: dict[str, Any] = {"inf": math.inf}
    prefix = "_" * (1 + max(map(len, re.findall("_+", text)), default=0))  # No name in the text can start like this.

    def python_token(match: re.Match[str]) -> str:
        if match.lastgroup == "text":
            return match[0]
        if match.lastgroup == "word":
            return match[0].lower() if sql_words else match[0]
        if match.lastgroup == "logic":  # In pandas these bind as loosely as the words do.
            return " and " if match[0] == "&" else " or "
        if match.lastgroup == "variable" and match["variable"] not in variables:
            raise SchemaError(f"the query uses {match[0]}, which is not defined")
        name = f"{prefix}{len(named)}"
        is_column = match.lastgroup == "column"
        named[name] = col(match["column"].replace("``", "`")) if is_column else variables[match["variable"]]
        return f" {name} "

    try:
        tree = parse_expression(f"({_TOKEN.sub(python_token, text)}\n)")
        return as_expression(_Reader(named).value(tree.body, null_is_false=True))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        reason = getattr(error, "msg", None) or str(error) or "it is nested too deeply"
        raise UnsupportedError(f"cannot parse the query {text!r:.200}: {reason}") from None


@dataclass(frozen=True)
class _Reader:
    named: Mapping[str, Any]  # the value of each made-up name

    def value(self, node: ast.expr, null_is_false: bool = False) -> Any:
        """A Formula, or a plain value. `null_is_false` holds for the whole query and its terms of `and` and `or`."""
        match node:
            case ast.Constant(value=value):
                return value
            case ast.Name(id=name):
                return self.named[name] if name in self.named else col(name)
            case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
                return tuple(map(self.value, items))
            case ast.UnaryOp(op=ast.UAdd()):
                return self.value(node.operand)
            case ast.UnaryOp(op=ast.USub()):
                value = self.value(node.operand)
                return -value if type(value) in (int, float) else Formula(call("neg", value))
            case ast.UnaryOp():
                return Formula(call("not", self.value(node.operand)))
            case ast.BinOp(op=op) if type(op) in _OPS:
                return Formula(call(_OPS[type(op)], self.value(node.left), self.value(node.right)))
            case ast.BoolOp(op=op, values=terms):
                return Formula(joined(_OPS[type(op)], [self.value(term, null_is_false) for term in terms]))
            case ast.Compare(left=first, ops=ops, comparators=others):
                values = list(map(self.value, (first, *others)))
                links = zip(ops, values, values[1:], strict=False)
                return Formula(joined("and", [self._comparison(*link, null_is_false) for link in links]))
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]):
                ufunc = getattr(np, name, None) if name in ("abs", *UFUNCS) else None
                if ufunc is not None and len(args) == ufunc.nin:
                    return Formula(call(UFUNCS[ufunc.__name__].name, *map(self.value, args)))
            case ast.Call(func=ast.Attribute(value=owner, attr=name)):
                if (method := self._member(owner, name, is_property=False)) is not None:
                    options = {str(keyword.arg): self.value(keyword.value) for keyword in node.keywords}
                    return method(*map(self.value, node.args), **options)
            case ast.Subscript(value=ast.Attribute(value=owner, attr="str" | "list" as prefix), slice=key):
                if isinstance(column := self.value(owner), Formula):
                    return Accessor(column, prefix)[self._subscript(key)]
            case ast.Attribute(value=ast.Attribute(attr="dt") as owner, attr=name):
                if (result := self._member(owner, name, is_property=True)) is not None:
                    return result
            case ast.Attribute(value=owner, attr=name) if name not in ("dt", "str"):
                if isinstance(column := self.value(owner), Formula):
                    quoted = self.named.get(name)
                    return column.field(next(iter(quoted.expression.columns)) if isinstance(quoted, Formula) else name)
        raise ValueError(f"{ast.unparse(node):.80} is not supported")

    def _member(self, owner: ast.expr, name: str, is_property: bool) -> Any:
        """A method or property of a column or of its accessor, if the registry has it. Nothing else can be reached."""
        prefix = ""
        if isinstance(owner, ast.Attribute) and f"{owner.attr}.{name}" in METHODS:
            prefix, owner = owner.attr, owner.value
        function, column = METHODS.get(f"{prefix}.{name}" if prefix else name), self.value(owner)
        if function is None or function.is_property != is_property or not isinstance(column, Formula):
            return None
        return getattr(Accessor(column, prefix) if prefix else column, name)

    def _subscript(self, key: ast.expr) -> Any:
        if isinstance(key, ast.Slice):
            return slice(*(part and self.value(part) for part in (key.lower, key.upper, key.step)))
        return self.value(key)

    def _comparison(self, op: ast.cmpop, left: Any, right: Any, null_is_false: bool) -> Formula:
        # pandas reads == and != beside a list or a string as `in` and `not in`, which are never null. For == and a
        # string that changes nothing where a null counts as false, so there the comparison is kept.
        as_member = (*_LISTS, str) if isinstance(op, ast.NotEq) or not null_is_false else _LISTS
        is_equality = isinstance(op, ast.Eq | ast.NotEq)
        if is_equality and isinstance(left, as_member):
            left, right = right, left
        column = Formula(as_expression(left))
        if isinstance(op, ast.Is | ast.IsNot):
            if right is not None:
                raise ValueError("only None may follow `is`")
            found = column.isna()
        elif isinstance(op, ast.In | ast.NotIn) or (is_equality and isinstance(right, as_member)):
            found = column.isin([right] if isinstance(right, str | bytes | int | float) else right)
        else:
            return Formula(call(_OPS[type(op)], left, right))
        return ~found if isinstance(op, ast.NotIn | ast.NotEq | ast.IsNot) else found
