"""Hive partitioning: columns whose values are in folder names such as `year=2024`, and the files that they rule out."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from urllib.parse import quote, unquote_to_bytes

import numpy as np
import pyarrow as pa

from dgpuread.errors import SchemaError
from dgpuread.expr.expressions import Call, Expression, Literal, columns_of
from dgpuread.ops.evaluate.evaluate import evaluate
from dgpuread.parquet.footer import Footers
from dgpuread.scan import key_text
from dgpuread.scan.stamp import stamps_in
from dgpuread.table.table import Table
from dgpuread.table.types import common_type, has_ordered_categories

NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"
MAX_NAME_BYTES = 255  # The longest name of a folder on common file systems.
MAX_CATEGORIES = 10_000  # Of an ordered key. The footer of every file lists them all.

FolderKeys = dict[str, bytes | None]  # The text of each key in a path, or None for a null.


def partition_columns(
    paths: Sequence[str], types: Mapping[str, pa.DataType] = MappingProxyType({}), strict: bool = False
) -> dict[str, pa.ChunkedArray]:
    """Returns each key's value for every file, with null where the file's folders lack the key.

    A key in `types` gets that type. If one of its values does not fit, `strict` makes that a SchemaError, and otherwise
    the type is inferred, as it is for the other keys.
    """
    if "=" not in "".join(paths):
        return {}
    files, columns = keys_by_file(paths), {}
    for name in dict.fromkeys(name for keys in files for name in keys):
        texts = [keys.get(name) for keys in files]
        try:
            values = key_text.parse(texts, types[name]) if name in types else key_text.infer(texts)
        except ValueError as error:
            if strict:
                raise SchemaError(f"a folder's value of the key {name!r} is no {types[name]}: {error}") from None
            values = key_text.infer(texts)
        columns[name] = pa.chunked_array([values])
    return columns


def written_key_types(footers: Footers) -> dict[str, pa.DataType]:
    """Returns the types of the keys that dgpuread's writer recorded, leaving out a key for which no type holds all."""
    recorded: dict[str, list[pa.DataType]] = {}
    for stamp in stamps_in(footers):
        for field in stamp.keys:
            recorded.setdefault(field.name, []).append(field.type)
    types = {}
    for name, dtypes in recorded.items():
        with contextlib.suppress(SchemaError):
            types[name] = functools.reduce(common_type, dict.fromkeys(dtypes))
    return types


def in_written_order(name: str, values: pa.ChunkedArray, footers: Footers) -> pa.ChunkedArray:
    """Gives an ordered key the categories that it was written with.

    The longest list of them must hold every value, and agree with the order of the other files' lists. Otherwise no
    order is true of all the files, and the result is not ordered.
    """
    orders = [stamp.categories[name] for stamp in stamps_in(footers) if name in stamp.categories]
    longest = max(orders, key=len, default=[])
    positions = {text: position for position, text in enumerate(longest)}
    texts = key_text.as_texts(values.combine_chunks())
    known = positions.keys() >= set(texts).union(*orders) - {None}
    if not known or any(order != sorted(order, key=positions.__getitem__) for order in orders):
        return values.cast(pa.dictionary(values.type.index_type, values.type.value_type))
    codes = pa.array([None if text is None else positions[text] for text in texts], values.type.index_type)
    categories = key_text.parse(longest, values.type.value_type)
    return pa.chunked_array([pa.DictionaryArray.from_arrays(codes, categories, ordered=True)])


def keys_by_file(paths: Sequence[str]) -> list[FolderKeys]:
    """Names that differ only in case are one key, spelled as it is first seen, unless one path has both."""
    folders = [path.rpartition("/")[0] for path in paths]
    keys_of = {folder: _keys_of_folder(folder) for folder in dict.fromkeys(folders)}
    spellings: dict[str, str] = {}
    for names in dict.fromkeys(map(tuple, keys_of.values())):
        if len({name.lower() for name in names}) < len(names):
            return [keys_of[folder] for folder in folders]
        for name in names:
            spellings.setdefault(name.lower(), name)
    for folder, keys in keys_of.items():
        keys_of[folder] = {spellings[name.lower()]: text for name, text in keys.items()}
    return [keys_of[folder] for folder in folders]


def _keys_of_folder(folder: str) -> FolderKeys:
    keys: FolderKeys = {}
    for part in folder.split("/"):
        key, equals, value = part.partition("=")
        if key and equals:
            name = unquote_to_bytes(os.fsencode(key)).decode(errors="backslashreplace")
            keys[name] = None if value == NULL_VALUE else unquote_to_bytes(os.fsencode(value))
    return keys


def folders_for(keys: pa.Table) -> list[str]:
    """Returns the path, such as `year=2024/shop=a%2Fb`, for each row. A value that would not read back is refused."""
    columns = [_folder_names(name, keys[name].combine_chunks()) for name in keys.column_names]
    return ["/".join(parts) for parts in zip(*columns, strict=True)]


def categories_of(keys: pa.Table) -> dict[str, list[bytes]]:
    """Returns the texts of each ordered key's categories, in their order, for the stamp."""
    categories = {}
    for field in keys.schema:
        if has_ordered_categories(field.type):
            values = keys[field.name].combine_chunks().dictionary.drop_null().unique()
            if len(values) > MAX_CATEGORIES:
                raise SchemaError(
                    f"cannot partition on column {field.name!r}: it has {len(values):,} ordered categories, and at most"
                    f" {MAX_CATEGORIES:,} can be recorded; make it plain with astype"
                )
            _folder_names(field.name, values)  # Refuses a category that would not read back.
            categories[field.name] = [text for text in key_text.as_texts(values) if text is not None]
    return categories


def _folder_names(key: str, values: pa.Array) -> list[str]:
    def refusal(cause: object) -> SchemaError:
        return SchemaError(f"cannot partition on column {key!r}: a value would not read back from its folder: {cause}")

    try:
        texts = key_text.as_texts(values)
        if key_text.as_texts(key_text.parse(texts, values.type)) != texts:
            raise ValueError(f"it is beyond what text can hold of {values.type}")
    except (ValueError, NotImplementedError) as error:
        raise refusal(error) from None
    if NULL_VALUE.encode() in texts:
        raise refusal(f"{NULL_VALUE} stands for null")

    prefix = quote(key, safe="")
    if prefix.startswith("."):  # Readers would take the folder for a hidden one.
        prefix = f"%2E{prefix[1:]}"
    names = [f"{prefix}={NULL_VALUE if text is None else quote(text, safe='')}" for text in texts]
    if len(longest := max(names, key=len, default="")) > MAX_NAME_BYTES:
        raise refusal(f"{longest[:60]}... is longer than {MAX_NAME_BYTES} bytes")
    return names


def files_that_may_pass(predicate: Expression, keys: Mapping[str, pa.ChunkedArray], paths: Sequence[str]) -> np.ndarray:
    """Returns a mask of the files that the keys do not rule out.

    A condition on other columns is replaced by null, which means unknown. A file whose folders lack a key may store
    that column, and so may pass.
    """

    @functools.cache
    def known_part(node: Expression) -> Expression:
        if isinstance(node, Call) and node.op in ("and", "or", "not"):
            return Call(node.op, tuple(map(known_part, node.args)))
        return node if columns_of(node) <= keys.keys() else Literal(pa.scalar(None, pa.bool_()))

    (result,) = evaluate(Table.from_columns(keys), [known_part(predicate)])
    if result.type != pa.bool_():
        return np.ones(len(result), bool)
    used = columns_of(predicate) & keys.keys()
    lacks_a_key = [not used <= own.keys() for own in keys_by_file(paths)]
    return result.fill_null(True).to_numpy() | lacks_a_key
