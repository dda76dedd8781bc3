"""The nodes of a query plan. Each has a schema, and a token that names its result in any process.

A node's fields hold what the user asked for. What the planner decided is in its `choice`, which is None until
`strategy.choose` has run, and in the Shuffle nodes that `choose` inserts.
"""

from __future__ import annotations

import functools
import hashlib
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Literal, Self

import pyarrow as pa

from dgpuread.expr.expressions import ColumnRef, Expression
from dgpuread.expr.lowering import result_type
from dgpuread.ops.group.groupby import FIRST_AND_LAST, Aggregate, GroupPlan
from dgpuread.ops.join.plan import JoinPlan, Side, other_side
from dgpuread.ops.join.runtime_filter import MAX_BLOOM_ROWS, Span
from dgpuread.ops.names import unused_name
from dgpuread.ops.rows.explode import exploded_schema
from dgpuread.ops.window.window import Window as WindowFunction
from dgpuread.ops.window.window import WindowPlan
from dgpuread.parquet.foreign_schemas import FOREIGN_SCHEMA_KEYS
from dgpuread.scan.dataset import Dataset
from dgpuread.scan.pieces import Piece
from dgpuread.table.table import field_index
from dgpuread.table.types import value_type

SIDES: tuple[Side, Side] = ("left", "right")


def token_of(*values: Any) -> str:
    """Returns a digest of settings, nodes and expressions that is the same in every process."""
    return hashlib.blake2b(repr(_plain(values)).encode(), digest_size=16).hexdigest()


def _plain(value: Any) -> Any:
    """Returns `value` as lists, strings and numbers, whose repr is stable."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, Node | Dataset):
        return value.token
    if isinstance(value, ColumnRef):
        return (value.name,)
    if isinstance(value, Expression):
        return value.digest
    if isinstance(value, JoinPlan):
        return value.description
    if is_dataclass(value):
        return [type(value).__name__, _plain(_settings(value))]
    return pickle.dumps(value)


def _settings(value: Any) -> list[Any]:
    return [getattr(value, each.name) for each in fields(value) if each.compare]


@dataclass(frozen=True, eq=False)
class Node:
    """An operation and the nodes that feed it. A field with `compare=False` is left out of the token."""

    inputs: tuple[Node, ...]

    @property
    def input(self) -> Node:
        return self.inputs[0]

    @property
    def is_chosen(self) -> bool:
        """Whether the planner has made its choice for this node. Everything below it is then optimized as well."""
        return getattr(self, "choice", None) is not None

    def updated(self, **changes: Any) -> Self:
        """Like `dataclasses.replace`, for changes that leave the schema as it is, which is then not computed again."""
        result = replace(self, **changes)
        vars(result).update({name: vars(self)[name] for name in ("schema", "grouping", "paths") if name in vars(self)})
        return result

    def with_inputs(self, inputs: Iterable[Node]) -> Self:
        """Returns this node on other inputs, which must have the schemas of its present ones."""
        inputs = tuple(inputs)
        return self if inputs == self.inputs else self.updated(inputs=inputs)

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return self.input.schema

    @functools.cached_property
    def token(self) -> str:
        return token_of(type(self).__name__, _settings(self))


@dataclass(frozen=True)
class ScanChoice:
    """How a scan is cut into pieces, each of which becomes a partition. Dropping columns later leaves them alone."""

    # What the pieces were cut for.
    columns: tuple[str, ...] | None
    predicate: Expression | None
    blocksize: int
    pieces: Sequence[Piece] = field(compare=False)
    pinned: bool = False  # True: a filter that is pushed in later must leave the pieces alone too

    def covers(self, scan: Scan) -> bool:
        """Whether the pieces were cut for all the columns that `scan` reads."""
        return self.columns is None or set(scan.paths.values()) <= set(self.columns)


@dataclass(frozen=True)
class RuntimeFilter:
    """A condition that a scan gets at run time: its rows must be able to match a key of `source`, a side of a join."""

    source: Node
    join: JoinPlan
    side: Side  # which side `source` is
    columns: tuple[str, ...]  # the other side's keys, under the names that they have where the filter is
    # True if the join would drop the rows right after the scan, so that the filter gains only by the pages it skips.
    # `spans` and `bloom_rows` then say when the key range and the Bloom filter are worth applying.
    only_skips: bool = False
    spans: tuple[Span, ...] = ()
    bloom_rows: int = MAX_BLOOM_ROWS


@dataclass(frozen=True, eq=False)
class Scan(Node):
    """Reads Parquet files. `columns` may hold paths such as "a.b", and the predicate may use columns outside it."""

    dataset: Dataset
    columns: tuple[str, ...] | None
    predicate: Expression | None
    blocksize: int | None  # None: "auto". `pieces.WHOLE_FILES`: a piece for each file
    device: str
    fuse: bool
    choice: ScanChoice | None = None
    runtime_filters: tuple[RuntimeFilter, ...] = ()

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return self.dataset.schema_of(self.columns)

    @functools.cached_property
    def paths(self) -> dict[str, str]:
        """Maps each column's name to its path in the files: "b" to "a.b" for a field of a struct."""
        names = self.schema.names
        return dict(zip(names, names if self.columns is None else self.columns, strict=True))

    def can_filter(self, names: Iterable[str]) -> bool:
        """Whether a predicate may use these names. The scan would look for the field "b" of "a.b" as a column "b"."""
        return all(self.paths[name] == name for name in names)

    @property
    def pieces(self) -> Sequence[Piece]:
        assert self.choice is not None
        return self.choice.pieces


@dataclass(frozen=True, eq=False)
class Stored(Node):
    """Some columns of partitions that a graph already has: persisted ones, picked ones, or a table in memory."""

    keys: tuple[Any, ...]
    columns: tuple[str, ...]
    device: str | None  # None: run on the device of the other inputs
    on_device: bool  # whether the partitions are on that device already
    graph: Mapping[Any, Any] = field(compare=False)
    stored_schema: pa.Schema = field(compare=False)
    size: Any = field(compare=False)  # a sizes.Size

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return pa.schema([self.stored_schema.field(name) for name in self.columns], self.stored_schema.metadata)


@dataclass(frozen=True, eq=False)
class Project(Node):
    """Computes each column of the result from an expression."""

    columns: tuple[tuple[str, Expression], ...]

    @functools.cached_property
    def schema(self) -> pa.Schema:
        source = self.input.schema
        result = [
            source.field(field_index(source, value.name)).with_name(name)
            if isinstance(value, ColumnRef)
            else pa.field(name, result_type(value, source))
            for name, value in self.columns
        ]
        metadata = source.metadata
        if metadata and not self.only_selects:
            # These entries list the names and types of the columns, which no longer hold.
            stale = (b"pandas", *FOREIGN_SCHEMA_KEYS)
            metadata = {key: value for key, value in metadata.items() if key not in stale} or None
        return pa.schema(result, metadata)

    @property
    def only_selects(self) -> bool:
        return all(isinstance(value, ColumnRef) and value.name == name for name, value in self.columns)

    @property
    def sources(self) -> dict[str, str]:
        """Maps each column that is copied from the input to its name there."""
        return {name: value.name for name, value in self.columns if isinstance(value, ColumnRef)}


class Extend(Project):
    """A projection that keeps every column of its input, and adds some."""


@dataclass(frozen=True, eq=False)
class Filter(Node):
    predicate: Expression


@dataclass(frozen=True, eq=False)
class Explode(Node):
    """Gives a row for each item of the lists in one column, and at least one for each list."""

    column: str

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return exploded_schema(self.input.schema, self.column)


class Attach(Node):
    """The first input, with the single row of the second repeated beside each of its rows."""

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return pa.schema([*self.input.schema, *self.inputs[1].schema])


@dataclass(frozen=True, eq=False)
class AddColumn(Node):
    """The rows of the first input, in their order and partitions, with a column that no expression could compute."""

    name: str
    dtype: pa.DataType = field(compare=False)
    arguments: tuple[tuple[str, Expression], ...]  # the columns that it is computed from

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return self.input.schema.append(pa.field(self.name, self.dtype))


@dataclass(frozen=True, eq=False)
class Lookup(AddColumn):
    """Whether each row has a match in the second input, which is broadcast.

    `join` is a left join of the arguments with that input, whose keys are unique. It has one output, never false.
    """

    join: JoinPlan


@dataclass(frozen=True, eq=False)
class Window(AddColumn):
    """A window function. The first `key_count` arguments are its group keys, and a further one is its values."""

    window: WindowFunction
    key_count: int
    dropna: bool
    choice: bool | None = None  # whether the groups are few enough to pass summaries on, so that no row is shuffled

    @functools.cached_property
    def _computed(self) -> dict[Expression, str]:
        computed = [(name, value) for name, value in self.arguments if not isinstance(value, ColumnRef)]
        return names_for(computed, taken=self.schema.names)

    @property
    def operands(self) -> Extend:
        """The input, with a column for each argument that has to be computed."""
        kept = [(name, ColumnRef(name)) for name in self.input.schema.names]
        return Extend(self.inputs, (*kept, *((name, value) for value, name in self._computed.items())))

    @property
    def argument_columns(self) -> list[str]:
        """Where the arguments are in `operands`."""
        return [value.name if isinstance(value, ColumnRef) else self._computed[value] for _, value in self.arguments]

    def windowing(self, operands: pa.Schema) -> WindowPlan:
        keys, values = self.argument_columns[: self.key_count], self.argument_columns[self.key_count :]
        column = (self.name, values[0] if values else None)
        return WindowPlan(operands, list(dict.fromkeys(keys)), self.window, [column], self.dropna)

    @property
    def needs_order(self) -> bool:
        if self.window.function == "transform":
            return self.window.aggregate in FIRST_AND_LAST
        return self.window.function != "rank" or self.window.method == "first"


@dataclass(frozen=True, eq=False)
class MapColumn(AddColumn):
    """What a user's function makes of each partition of the one argument."""

    label: str
    function_token: str
    function: Callable[..., Any] = field(compare=False)


@dataclass(frozen=True, eq=False)
class Shuffle(Node):
    """Moves rows so that equal keys share a partition, by a hash of the keys or, below a Sort, by their ranges.

    The planner puts one directly below the node that needs it, such as a Join. Each output has its rows in the
    order of the input.
    """

    keys: tuple[str, ...]
    buckets: int
    by_range: bool = False
    # Below a join: keys that a sample finds to be very common are spread over all the buckets.
    spreads_hot_keys: bool = False
    # Where that sample comes from, if not from the input. See `optimizer.open_to_filters`.
    sample: Node | None = None


@dataclass(frozen=True)
class JoinChoice:
    """`build` is the side that goes into the hash table. The result follows the order of the other, the probe side.

    "broadcast" builds that side whole and probes it with each partition. "partitioned" joins partition i of one side
    with partition i of the other. "single" joins everything in one task.
    """

    method: Literal["broadcast", "partitioned", "single"]
    build: Side
    morsel_bytes: int | None = None  # a shuffled probe side is read in parts of this size, however large a bucket is


@dataclass(frozen=True, eq=False)
class Join(Node):
    join: JoinPlan
    broadcast: bool | None = None
    npartitions: int | None = None
    choice: JoinChoice | None = None

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return self.join.schema

    def side(self, side: Side) -> Node:
        return self.inputs[SIDES.index(side)]

    def sources(self, side: Side) -> dict[str, str]:
        """Maps each output column that holds a value of `side` in every row to its name on that side."""
        if self.join.how in ("outer", other_side(side)):
            return {}
        schema, sources = self.side(side).schema, {}
        for output in self.join.outputs:
            name, dtype = output.source(side), output.field.type
            if name is None or schema.field(name).type != dtype:
                continue
            # A key that both sides share has the left side's value, which need not be identical to its match.
            if side == "right" and self.join.how == "inner" and output.left and not is_identical_when_equal(dtype):
                continue
            sources[output.field.name] = name
        return sources


@dataclass(frozen=True)
class GroupChoice:
    """With a `fan_in`, partial results are combined in a tree. With None, no key is in two partitions of the input."""

    fan_in: int | None
    # If the order of the groups can be seen: they end up in so many partitions, by hash, and each is sorted by key.
    sorted_partitions: int | None = None


@dataclass(frozen=True, eq=False)
class Grouping(Node):
    """An operation that brings equal keys together. `split_out` and `split_every` are Dask's arguments."""

    keys: tuple[str, ...]
    split_out: int | None
    split_every: int | None
    choice: GroupChoice | None = field(default=None, kw_only=True)


@dataclass(frozen=True, eq=False)
class Group(Grouping):
    aggregates: tuple[Aggregate, ...]
    dropna: bool = True
    # Set by the planner if the order of the groups can be seen: the bytes in a row of the frame that is grouped.
    # That stands in for the width of the aggregates, on which the order and the partitions must not depend.
    frame_width: float | None = None

    @functools.cached_property
    def grouping(self) -> GroupPlan:
        return GroupPlan(self.input.schema, self.keys, self.aggregates, self.dropna)

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return self.grouping.schema


@dataclass(frozen=True, eq=False)
class Distinct(Grouping):
    keep: str


@dataclass(frozen=True, eq=False)
class Sort(Node):
    """A stable sort. With a `limit`, only so many of the first rows are kept."""

    by: tuple[str, ...]
    ascending: tuple[bool, ...]
    na_position: str
    npartitions: int | None = None
    limit: int | None = None
    has_ties: bool = True  # False if no two rows are equal in `by`, so that the order of the input cannot show
    choice: int | None = None  # the number of partitions


@dataclass(frozen=True, eq=False)
class Head(Node):
    """Keeps the first `rows` rows of each partition, which include the first `rows` of the whole input."""

    rows: int
    from_end: bool = False  # the last rows instead


@dataclass(frozen=True, eq=False)
class Sample(Node):
    """Random rows of each partition.

    Each row gets a random number between 0 and 1. A "range" keeps the rows with one from `start` up to `stop`, in their
    order. The other methods draw exactly the share `stop` of the rows, in random order.
    """

    method: Literal["range", "without replacement", "with replacement"]
    start: float
    stop: float
    seed: int


class Shared(Node):
    """Its input, computed once for several consumers. A rewrite on behalf of one consumer stops here."""


class Union(Node):
    """The partitions of inputs that have the same names and types, one input after another."""

    @functools.cached_property
    def schema(self) -> pa.Schema:
        columns = zip(*(node.schema for node in self.inputs), strict=True)
        return pa.schema([same[0].with_nullable(any(column.nullable for column in same)) for same in columns])


@dataclass(frozen=True, eq=False)
class Repartition(Node):
    """The same rows in the same order, in `npartitions` partitions or in ones of about `partition_bytes`.

    With `keys` they are shuffled instead, by default into as many partitions as the input has.
    """

    npartitions: int | None
    partition_bytes: int | None = None
    keys: tuple[str, ...] = ()
    choice: int | None = None  # the number of partitions


@dataclass(frozen=True, eq=False)
class Map(Node):
    """Applies a user's function to each partition."""

    label: str
    function_token: str
    result: pa.Schema
    function: Callable[..., Any] = field(compare=False)

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return self.result


def unknown_node(node: Node, purpose: str) -> TypeError:
    """The error with which every pass ends, so that a new kind of node cannot be taken for one that it resembles."""
    return TypeError(f"{purpose} has no rule for a {type(node).__name__} node")


def is_identical_when_equal(dtype: pa.DataType) -> bool:
    """Whether keys that match cannot be told apart by a condition. -0.0 matches 0.0, and NaN matches null."""
    return not pa.types.is_floating(value_type(dtype))


def names_for(values: Iterable[tuple[str, Expression]], taken: Iterable[str] = ()) -> dict[Expression, str]:
    """Takes expressions with the names that they would like, and returns a distinct name for each distinct one.

    Error messages show these names, so they stay as close as they can to what the user wrote.
    """
    names: dict[Expression, str] = {}
    used = set(taken)
    for name, value in values:
        if value not in names:
            names[value] = unused_name(name, used)
            used.add(names[value])
    return names


def select(node: Node, names: list[str]) -> Node:
    """Returns these columns of `node`, in this order."""
    if node.schema.names == names:
        return node
    return Project((node,), tuple((name, ColumnRef(name)) for name in names))
