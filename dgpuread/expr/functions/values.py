"""Records: values of any type."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from dgpuread.errors import SchemaError, UnsupportedError
from dgpuread.expr import conversions, literals
from dgpuread.expr.conversions import computable, constant, converted, is_missing
from dgpuread.expr.instructions import Body, Instruction, Launch, choose, fill_where, literal, null_where, test, view
from dgpuread.expr.registry import Operand, Pruning, function, shorthand
from dgpuread.table import types
from dgpuread.table.column import storage_type
from dgpuread.table.types import BOOL, INT64, family

_CAST = Body("cast", launch=Launch.COLUMN)
_TAKE = Body("take", launch=Launch.COLUMN)
_IN_CATEGORIES = Body("in_categories", launch=Launch.COLUMN)


def _flat_or_stored(x: Operand) -> Instruction:
    return x.stored if family(types.value_type(x.stored.type)) == "other" else x.value()


@function("isna", aliases=("isnull",), ufuncs=(np.isnan,), pruning=Pruning.MISSING, can_fail=False)
def _isna(x: Operand) -> Instruction:
    """Whether each value is missing, which means null or NaN."""
    return is_missing(_flat_or_stored(x))


@shorthand("notna", aliases=("notnull",))
def _notna(x: Any) -> Any:
    """Whether each value is neither null nor NaN."""
    return ~x.isna()


def _is_null_method(x: Any, nan_is_null: bool = False) -> Any:
    return x._apply("isna" if nan_is_null else "is_null", x)


@function("is_null", method=_is_null_method, pruning=Pruning.NULL, can_fail=False)
def _is_null(x: Operand) -> Instruction:
    """Whether each value is null. As in pyarrow, NaN is not."""
    return test("is_null", _flat_or_stored(x))


def _value_set(values: Any) -> pa.Array | tuple[Any, ...]:
    if hasattr(values, "__arrow_array__"):
        values = values.__arrow_array__()
    if isinstance(values, str | bytes) or hasattr(values, "_apply") or not isinstance(values, Iterable):
        raise TypeError(f"isin takes a list of values, not {type(values).__name__}")
    if isinstance(values, pa.ChunkedArray):
        return values.combine_chunks()
    if isinstance(values, np.ndarray) and values.dtype.kind in "iuf":
        return pa.array(values.copy())
    return values if isinstance(values, pa.Array) else tuple(values)


def _isin_method(x: Any, values: Iterable[Any]) -> Any:
    return x._apply("isin", x, _value_set(values))


def _flat(x: Operand) -> Instruction:
    if family(x.value().type) == "other":
        raise SchemaError(f"values of type {x.value().type} cannot be looked up")
    return x.value()


@function("isin", method=_isin_method, pruning=Pruning.MEMBERSHIP, can_fail=False)
def _isin(x: Operand, values: Any) -> Instruction:
    """Whether each value is one of `values`. It is never null: None or NaN among them matches the missing values."""
    value = _flat(x)
    members, has_missing = literals.exact_values(values, value.type)
    if family(value.type) == "null":
        return literal(has_missing, BOOL)
    key = computable(value)
    found = Instruction("isin", BOOL, (key,), members.cast(key.type))
    return fill_where(is_missing(value), literal(has_missing, BOOL), found)


def _adopted(value: Any, dtype: pa.DataType) -> Instruction | None:
    """A literal in the type of the column beside it, or None if that type cannot hold it. A float type rounds it."""
    if literals.is_null(value) or family(dtype) == "null":
        return None
    if literals.is_nan(value):  # which is how pandas writes null
        return literal(np.nan if family(dtype) == "float" else None, dtype)
    if (raw := literals.exact_raw(value, dtype)) is not None:
        return literal(raw, dtype)
    if family(dtype) == "float" and abs(literals.natural(value).as_py()) <= literals.largest_float(dtype):
        return converted(constant(literals.natural(value)), dtype)
    return None


def _in_one_type(a: Operand, b: Operand) -> tuple[Instruction, Instruction]:
    first, second = a.value(), b.value()
    if "other" in (family(first.type), family(second.type)):
        raise UnsupportedError("values of a nested type cannot be replaced")
    if b.is_literal:
        second = _adopted(b.literal, first.type) or second
    elif a.is_literal:
        first = _adopted(a.literal, second.type) or first
    dtype = types.common_type(first.type, second.type)
    return converted(first, dtype), converted(second, dtype)


def _keeping_order(x: Operand, values: Instruction) -> Instruction:
    """Encode new values in the ordered categories of `x`, if it has any. Plain values would sort in another order."""
    dtype = x.stored.type
    if types.has_ordered_categories(dtype) and values.type == dtype.value_type:
        return _IN_CATEGORIES(dtype, values, x.stored)
    return values


def _widening_can_fail(*arguments: Any) -> bool:
    """A date or timestamp can overflow the finer unit of its replacement, and a decimal the scale of its own."""
    replacement = arguments[-1]
    return not (replacement is None or isinstance(replacement, int | float | str | bytes))


@function("fillna", can_fail=_widening_can_fail)
def _fillna(x: Operand, value: Operand) -> Instruction:
    """`value` in place of nulls and NaN."""
    kept, fill = _in_one_type(x, value)
    return kept if family(kept.type) == "null" else _keeping_order(x, fill_where(is_missing(kept), fill, kept))


@function("where", can_fail=_widening_can_fail)
def _where(x: Operand, cond: Operand, other: Operand = None) -> Instruction:  # type: ignore[assignment]
    """The value where `cond` is true, and `other` where it is false or null."""
    kept, replacement = _in_one_type(x, other)
    if family(kept.type) == "null":
        return kept
    return _keeping_order(x, choose(cond.value(["bool"]), kept, replacement))


@function("mask", can_fail=_widening_can_fail)
def _mask(x: Operand, cond: Operand, other: Operand = None) -> Instruction:  # type: ignore[assignment]
    """`other` where `cond` is true, and the value where it is false or null."""
    kept, replacement = _in_one_type(x, other)
    if family(kept.type) == "null":
        return kept
    return _keeping_order(x, choose(cond.value(["bool"]), replacement, kept))


def _is_no_limit(limit: Any, infinity: float) -> bool:
    """An infinite limit replaces nothing, so it must not turn integers or decimals into floats."""
    return limit is None or (isinstance(limit, float | np.floating) and limit == infinity)


@shorthand("clip")
def _clip(x: Any, lower: Any = None, upper: Any = None) -> Any:
    """`lower` in place of the values below it, and `upper` in place of those above it. Missing values stay."""
    if isinstance(lower, numbers.Real) and isinstance(upper, numbers.Real) and upper < lower:
        lower, upper = upper, lower  # as pandas does
    result = x if _is_no_limit(lower, -math.inf) else x.mask(x.lt(lower), lower)
    return result if _is_no_limit(upper, math.inf) else result.mask(result.gt(upper), upper)


def _distinct_keys(keys: tuple[Any, ...], dtype: pa.DataType) -> tuple[pa.Array, np.ndarray]:
    """The keys that a column of `dtype` can hold, and the position of each. Of equal keys, the last one counts."""
    with contextlib.suppress(SchemaError):  # This is the usual case, and much faster for a large mapping.
        members, _ = literals.exact_values(keys, dtype)
        is_plain = pa.types.is_integer(dtype) or dtype in (pa.string(), pa.large_string())
        if is_plain and len(members.unique()) == len(keys):
            return members, np.arange(len(keys))
    found: dict[Any, int] = {
        literals.exact_raw(key, dtype): position
        for position, key in enumerate(keys)
        if not literals.is_missing(key) and literals.is_related(key, dtype)
    }
    found.pop(None, None)
    return literals.raw_array(list(found), dtype), np.array(list(found.values()), np.int64)


def _positions(value: Instruction, keys: tuple[Any, ...]) -> Instruction:
    """For each value, the position of the key that equals it, or null. Keys of an unrelated type equal nothing."""
    for_missing = max((position for position, key in enumerate(keys) if literals.is_missing(key)), default=None)
    if family(value.type) == "null":
        return literal(for_missing, INT64)
    key, (members, positions) = computable(value), _distinct_keys(keys, value.type)
    found = Instruction("index_in", INT64, (key,), (members.cast(key.type), positions))
    return choose(is_missing(value), literal(for_missing, INT64), null_where(test("lt", found, 0), found))


def _as_array(values: tuple[Any, ...]) -> pa.Array:
    """The values in their common type. NaN is null."""
    with contextlib.suppress(OverflowError):
        if set(map(type, values)) in ({str}, {float}, {int}, {bool}):
            return pa.array(values, from_pandas=True)
    scalars = [literals.natural(None if literals.is_nan(value) else value) for value in values]
    dtype = pa.null()
    for other in dict.fromkeys(scalar.type for scalar in scalars):
        dtype = types.common_type(dtype, other)
    try:
        return pa.array([scalar.cast(dtype, safe=family(dtype) != "float") for scalar in scalars], dtype)
    except pa.ArrowException as error:
        raise SchemaError(f"the new values do not all fit {dtype}: {error}") from None


def _held_by(values: tuple[Any, ...], dtype: pa.DataType) -> pa.Array | None:
    """The values as an array of `dtype`, or None if that type cannot hold them all."""
    missing = np.array([literals.is_missing(value) for value in values])
    present = [value for value in values if not literals.is_missing(value)]
    raw: list[Any] = [
        literals.exact_raw(value, dtype) if literals.is_related(value, dtype) else None for value in present
    ]
    if None in raw:
        return None
    return literals.raw_array(raw, dtype).take(pa.array(np.cumsum(~missing) - 1, mask=missing))


def _map_method(x: Any, arg: Mapping[Any, Any], na_action: str | None = None, meta: Any = None) -> Any:
    if not hasattr(arg, "items") or (isinstance(arg, dict) and hasattr(arg, "__missing__")):
        raise UnsupportedError("map takes a mapping without a default; map_partitions runs a function")
    if na_action not in (None, "ignore"):
        raise ValueError(f'na_action must be None or "ignore", not {na_action!r}')
    pairs = [(k, v) for k, v in arg.items() if not (na_action and literals.is_missing(k))]
    return x._apply("map", x, tuple(key for key, _ in pairs), tuple(value for _, value in pairs))


@function("map", _TAKE, method=_map_method, can_fail=False)
def _map(take: Body, x: Operand, keys: tuple, values: tuple) -> Instruction:
    """What a mapping or a pandas Series gives for each value, and null for a value that it lacks."""
    array = _as_array(values)
    return take(array.type, _positions(_flat(x), keys), values=array)


_NO_VALUE: Any = ...


def _replace_method(x: Any, to_replace: Any, value: Any = _NO_VALUE) -> Any:
    def is_list(item: Any) -> bool:
        return isinstance(item, list | tuple | np.ndarray)

    if hasattr(to_replace, "items") != (value is _NO_VALUE):
        raise TypeError("replace takes a mapping, or old values and new ones")
    if value is _NO_VALUE:
        to_replace, value = [key for key, _ in to_replace.items()], [new for _, new in to_replace.items()]
    keys = tuple(to_replace) if is_list(to_replace) else (to_replace,)
    values = tuple(value) if is_list(value) else (value,) * len(keys)
    if len(keys) != len(values):
        raise ValueError(f"replace was given {len(keys)} old values and {len(values)} new ones")
    return x._apply("replace", x, keys, values)


@function("replace", _TAKE, method=_replace_method)
def _replace(take: Body, x: Operand, keys: tuple, values: tuple) -> Instruction:
    """Some values replaced, as by `replace({old: new})`, `replace(old, new)` or `replace([...], [...])`."""
    kept = _flat(x)
    related = [position for position, key in enumerate(keys) if literals.is_related(key, kept.type)]
    if not related:
        return _keeping_order(x, kept)
    keys, values = tuple(keys[i] for i in related), tuple(values[i] for i in related)
    array = _held_by(values, kept.type) or _as_array(values)
    positions, dtype = _positions(kept, keys), types.common_type(kept.type, array.type)
    if family(dtype) == "null":
        return kept
    replacement = converted(take(array.type, positions, values=array), dtype)
    return _keeping_order(x, choose(test("is_null", positions), converted(kept, dtype), replacement))


@shorthand("astype")
def _astype(x: Any, dtype: Any) -> Any:
    """The values in an Arrow, NumPy or pandas type. See [Conversions](expressions.md#conversions)."""
    if str(dtype) == "category":
        if getattr(dtype, "categories", None) is not None or getattr(dtype, "ordered", False):
            raise UnsupportedError('astype cannot give categories a list or an order; use astype("category")')
        return x._apply("encode", x)
    target = types.arrow_type(dtype)
    is_arrow = isinstance(dtype, pa.DataType) or hasattr(dtype, "pyarrow_dtype") or "[" in str(dtype)
    is_numpy = isinstance(dtype, type | np.dtype) or (isinstance(dtype, str) and dtype.islower() and not is_arrow)
    if pa.types.is_integer(target) and is_numpy:
        x = x._apply("drop_fraction", x)
    if family(target) == "string" and not is_arrow:
        x = x._apply("spell", x)
    return x._apply("cast", x, target)


@function("spell", method=False, can_fail=False)
def _spell(x: Operand) -> Instruction:
    """Booleans as Python spells them. Any other column is left as it is."""
    if types.value_type(x.stored.type) != BOOL:
        return x.stored
    return view(conversions.spelled(x.value(), b"True", b"False"), pa.string())


@function("cast", _CAST, method=False)
def _cast(nested: Body, x: Operand, dtype: pa.DataType) -> Instruction:
    source = x.stored
    if types.is_period(source.type) and source.type != types.value_type(dtype) and not pa.types.is_integer(dtype):
        raise SchemaError(f"periods can be converted only to their ordinals, as integers, and not to {dtype}")
    if source.type == dtype or "other" not in (family(types.value_type(source.type)), family(dtype)):
        return converted(source, dtype)
    conversions.check_conversion(source.type, dtype)
    return nested(dtype, source, dtype_wanted=dtype)


@function("encode", _CAST, method=False, can_fail=False)
def _encode(nested: Body, x: Operand) -> Instruction:
    if pa.types.is_dictionary(x.stored.type):
        return x.stored
    if family(x.stored.type) == "other":
        raise SchemaError(f"values of type {x.stored.type} cannot be categories")
    return _cast(nested, x, pa.dictionary(pa.int32(), x.stored.type))


@function("field", Body("struct_field", launch=Launch.COLUMN), can_fail=False)
def _field(body: Body, x: Operand, name: str) -> Instruction:
    """One field of a struct. It is null where the struct is."""
    dtype = storage_type(x.stored.type)
    if pa.types.is_null(dtype):
        return x.stored
    if not pa.types.is_struct(dtype) or (position := dtype.get_field_index(name)) < 0:
        raise SchemaError(f"{x.stored.type} has no field named {name!r}")
    return body(dtype.field(position).type, x.stored, position=position)


@function("hash_values", Body("hash", launch=Launch.COLUMN), can_fail=False)
def _hash_values(body: Body, x: Operand) -> Instruction:
    """A uint64 hash of each value, nulls included. It is the same on every device, and is not cuDF's or pandas'."""
    _flat(x)
    return body(pa.uint64(), x.stored)


@function("member", Body("member", launch=Launch.COLUMN), method=False, can_fail=False)
def _member(body: Body, *operands: Operand) -> Instruction:
    """A join's runtime filter: the last operand is an object whose `contains` tests the key columns before it."""
    *keys, members = operands
    return body(BOOL, *(key.stored for key in keys), members=members.literal)
