"""Expressions over the columns of a table: a tree of plain values, and the operators with which users build one."""

from __future__ import annotations

import functools
import hashlib
import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar

import numpy as np
import pyarrow as pa

from dgpuread.errors import UnsupportedError
from dgpuread.expr import functions  # noqa: F401 (importing it fills the registry)
from dgpuread.expr.registry import FUNCTIONS, METHODS, NOT_LITERAL, UFUNCS
from dgpuread.table.table import Column

MAX_DEPTH = 150  # keeps every walk over a tree within Python's recursion limit
_LITERAL_CHARACTERS = 80  # that are shown when an expression is printed
_OPERAND_CHARACTERS = 500


class _Node:
    """Nodes are compared by a digest, which tells 1 from 1.0 and from True, and is computed once for a shared part."""

    digest: bytes
    depth = 0
    columns: frozenset[str] = frozenset()  # the names of the columns in the whole tree
    ops: frozenset[str] = frozenset()  # the names of the functions in it
    can_fail = False  # whether some row can make it raise

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Node) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)


@dataclass(frozen=True, eq=False)
class ColumnRef(_Node):
    name: str

    def __post_init__(self) -> None:
        # A frame has many of these, so the quoted name serves as its own digest.
        vars(self).update(digest=f"column {self.name!a}".encode(), columns=frozenset([self.name]))

    def __reduce__(self) -> tuple[Any, ...]:
        return ColumnRef, (self.name,)

    def __str__(self) -> str:
        return self.name if self.name.isidentifier() else f"`{self.name}`"


@dataclass(frozen=True, eq=False)
class Literal(_Node):
    """A Python or Arrow scalar, or a function's setting, such as the tuple or Arrow array of `isin`."""

    value: Any

    @functools.cached_property
    def digest(self) -> bytes:  # type: ignore[override]
        pickler = pickle.Pickler(buffer := io.BytesIO())
        pickler.fast = True  # writes a repeated object again, so that equal values give equal bytes
        pickler.dump(getattr(self.value, "identity", self))  # A large setting may offer a short `identity`.
        return _digest(buffer.getvalue())

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self.value, pa.Scalar):  # A scalar would pickle as a Python value, and lose nanoseconds.
            return _first_of, (pa.repeat(self.value, 1),)
        return Literal, (self.value,)

    def __str__(self) -> str:
        value = self.value
        if isinstance(value, tuple | pa.Array):
            items = ", ".join(str(Literal(item)) for item in value[:_LITERAL_CHARACTERS])
            return _shortened(f"[{items}]", _LITERAL_CHARACTERS)
        return _shortened(repr(value) if isinstance(value, str) else str(value), _LITERAL_CHARACTERS)


@dataclass(frozen=True, eq=False)
class Call(_Node):
    """The registry's function `op`, applied to operands. An operand that is not an expression becomes a Literal."""

    op: str
    args: tuple[Expression, ...]

    def __post_init__(self) -> None:
        args = tuple(map(as_expression, self.args))
        depth, columns, ops = 0, _Node.columns, _set_of(self.op)
        for arg in args:
            depth, columns, ops = max(depth, arg.depth), _union(columns, arg.columns), _union(ops, arg.ops)
        if depth >= MAX_DEPTH:
            raise UnsupportedError(f"an expression may be nested {MAX_DEPTH} deep at most")
        vars(self).update(args=args, depth=depth + 1, columns=columns, ops=ops)

    @functools.cached_property
    def digest(self) -> bytes:  # type: ignore[override]
        return _digest(b"".join([f"call {self.op} ".encode(), *[arg.digest for arg in self.args]]))

    @functools.cached_property
    def can_fail(self) -> bool:  # type: ignore[override]
        own = FUNCTIONS[self.op].can_fail
        if callable(own):
            own = own(*(arg.value if isinstance(arg, Literal) else NOT_LITERAL for arg in self.args))
        return own or any(arg.can_fail for arg in self.args)

    def __reduce__(self) -> tuple[Any, ...]:
        return Call, (self.op, self.args)

    @functools.cached_property
    def _text(self) -> str:
        first, *rest = (_shortened(str(arg), _OPERAND_CHARACTERS) for arg in self.args)
        function = FUNCTIONS.get(self.op)
        if function and function.symbol:
            return f"({first} {function.symbol} {rest[0]})" if rest else function.symbol + first
        if function and function.is_property:
            return f"{first}.{self.op}"
        return f"{first}.{self.op}({', '.join(rest)})"

    def __str__(self) -> str:
        return self._text


Expression = ColumnRef | Literal | Call


@functools.cache
def _set_of(op: str) -> frozenset[str]:
    return frozenset([op])


def _union(a: frozenset[str], b: frozenset[str]) -> frozenset[str]:
    """Reuses a set where it can, because each new one is more work for the garbage collector in a wide frame."""
    return b if a <= b else a if b <= a else a | b


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def _first_of(array: pa.Array) -> Literal:
    return Literal(array[0])


def _shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}..."


def as_expression(value: Any) -> Expression:
    """The tree of an expression or a Formula. Anything else is a literal."""
    if isinstance(value, Formula):
        return value.expression
    return value if isinstance(value, Expression) else Literal(value)


def columns_of(expression: Expression | Formula) -> frozenset[str]:
    return as_expression(expression).columns


def substitute(expression: Expression | Formula, mapping: Mapping[str, Expression]) -> Expression:
    """`expression` with the columns that `mapping` names replaced."""
    tree = as_expression(expression)
    done = {ColumnRef(name): as_expression(mapping[name]) for name in tree.columns if name in mapping}
    changed = {old.name for old, new in done.items() if old != new}
    return _replaced(tree, changed, dict(done.items()))


def _replaced(node: Expression, names: set[str], done: dict[Expression, Expression]) -> Expression:
    if names.isdisjoint(node.columns):
        return node
    if isinstance(node, Call) and node not in done:
        done[node] = Call(node.op, tuple(_replaced(arg, names, done) for arg in node.args))
    return done[node]


def _terms(op: str, expression: Expression) -> list[Expression]:
    if isinstance(expression, Call) and expression.op == op:
        return list(dict.fromkeys(term for arg in expression.args for term in _terms(op, arg)))
    return [expression]


def conjuncts(expression: Expression | Formula | None) -> list[Expression]:
    """The distinct conditions that `&` joins."""
    return [] if expression is None else _terms("and", as_expression(expression))


def joined(op: str, terms: Sequence[Any]) -> Expression:
    """One or more terms combined by an associative op, such as "and", as a balanced tree."""
    if len(terms) == 1:
        return as_expression(terms[0])
    middle = (len(terms) + 1) // 2
    return Call(op, (joined(op, terms[:middle]), joined(op, terms[middle:])))


def call(op: str, *operands: Any) -> Expression:
    """A Call. A long chain of `&` or `|` is rebalanced, so that a loop may build one of any length."""
    result = Call(op, operands)
    return joined(op, _terms(op, result)) if op in ("and", "or") and result.depth > MAX_DEPTH // 2 else result


def _operator(op: str) -> Callable[..., Any]:
    return lambda self, *others: self._apply(op, self, *others)


def _reflected(op: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: self._apply(op, other, self)


class Operators:
    """The operators and methods of a pandas Series, for a class that holds an expression.

    The methods are attached below, from the function registry. docs/functions.md lists them.
    """

    def _apply(self, op: str, *operands: Any) -> Self:
        """`call(op, *operands)`, wrapped in this class. `self` is among the operands."""
        raise NotImplementedError

    def _frame(self, columns: Mapping[str, Self]) -> Any:
        """The result of a method that gives several columns."""
        raise UnsupportedError("this gives a frame, so it needs a Series; where there is an expand=, pass False")

    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _reflected("floordiv")
    __mod__, __rmod__ = _operator("mod"), _reflected("mod")
    __pow__, __rpow__ = _operator("pow"), _reflected("pow")
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")
    __invert__, __neg__, __abs__, __round__ = _operator("not"), _operator("neg"), _operator("abs"), _operator("round")

    def __bool__(self) -> NoReturn:
        raise TypeError("a column has no single truth value: use & | ~ for and, or, not, and bracket each comparison")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """Serves `np.log(column)`, and also `scalar < column` for a NumPy scalar."""
        if ufunc.__name__ not in UFUNCS or method != "__call__" or options:
            raise TypeError(
                f"dgpuread has no {ufunc.__name__}() with these arguments; map_partitions runs any function"
            )
        operands = (each[()] if isinstance(each, np.ndarray) and not each.ndim else each for each in inputs)
        return self._apply(UFUNCS[ufunc.__name__].name, *operands)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class Accessor:
    """`.str`, `.dt` or `.list`: the methods and properties whose names in the registry have that prefix."""

    def __init__(self, column: Operators, prefix: str) -> None:
        self._column, self._prefix = column, prefix

    def __getattr__(self, name: str) -> Any:
        function = None if name.startswith("_") else METHODS.get(f"{self._prefix}.{name}")
        if function is None or function.method is None:
            prefix = vars(self).get("_prefix")
            raise AttributeError(f"dgpuread's .{prefix} has no {name!r}; to_dask_dataframe() gives a column that may")
        return function.method(self._column) if function.is_property else MethodType(function.method, self._column)

    def __dir__(self) -> list[str]:
        return [name.partition(".")[2] for name in METHODS if name.startswith(f"{self._prefix}.")]

    def __getitem__(self, key: int | slice) -> Any:
        return self.slice(key.start, key.stop, key.step) if isinstance(key, slice) else self.get(key)

    def __iter__(self) -> NoReturn:
        raise TypeError(f".{self._prefix} cannot be iterated over")


def _attach_methods() -> None:
    for name, function in METHODS.items():
        prefix, dot, _ = name.partition(".")
        setattr(Operators, prefix, property(functools.partial(Accessor, prefix=prefix)) if dot else function.method)


_attach_methods()
Holder = TypeVar("Holder", bound=Operators)


def to_datetime(
    arg: Holder,
    errors: str = "raise",
    *,
    utc: bool = False,
    format: str | None = None,
    unit: str | None = None,
    meta: Any = None,
) -> Holder:
    """A column of text, of counts of `unit` since 1970, or of dates, as timestamps. Dask's `meta` is not needed."""
    if not isinstance(arg, Operators | Column):
        raise TypeError(f"to_datetime takes a Series or an expression, not {type(arg).__name__}")
    return arg.to_datetime(errors, utc, format, unit)


class Formula(Operators):
    """An expression with operators, as `col` and `lit` give it. It is a filter, or a value for each row."""

    def __init__(self, expression: Expression) -> None:
        self.expression = expression

    def _apply(self, op: str, *operands: Any) -> Self:
        return type(self)(call(op, *operands))

    def __repr__(self) -> str:
        return str(self.expression)


def col(name: str) -> Formula:
    """The column `name`, for use in `filters=`: `(col("qty") > 3) & col("mode").isin(["AIR", "RAIL"])`."""
    if not isinstance(name, str):
        raise TypeError(f"a column's name is a string, not {name!r}")
    return Formula(ColumnRef(name))


def lit(value: Any) -> Formula:
    """The same value in every row."""
    return Formula(Literal(value))
