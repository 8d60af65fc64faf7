"""`Table`: writes, reads and searches the rows of a table that is on the server."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from typing import Any, Concatenate, Literal, NamedTuple, ParamSpec, TypeAlias, TypeVar

from tenside._dtypes import Dtype, to_wire
from tenside._eager import prepare_graph
from tenside._errors import Error, InvalidArgument, TraceError
from tenside._graph import Graph, is_tracing
from tenside._results import run_for_results
from tenside._session_core import SessionCore
from tenside._steps import record_multi_output_op, record_op
from tenside._table_schema import KEY, ColumnType, Index, as_values_of, decode_columns
from tenside._tensor import Operand, Size, Tensor, current_graph
from tenside._value import TableName
from tenside.v1 import table_pb2 as pb
from tenside.v1.tensor_pb2 import TensorHandle

P = ParamSpec("P")
R = TypeVar("R")

# The table's own version, or the versions of any names.
Versions: TypeAlias = "int | Mapping[str, int] | None"

# A debugger must not hang on a busy server.
_REPR_TIMEOUT_SECONDS = 5.0


class Hits(NamedTuple):
    """What `Table.search` found, best first: arrays, or tensors inside a traced function."""

    keys: Any
    scores: Any


def _blocking(
    coroutine: Callable[Concatenate[Table, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[Table, P], R]:
    """A plain method that runs `coroutine` to its end. `tenside.aio` awaits its `__wrapped__`."""

    @functools.wraps(coroutine)
    def method(self: Table, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._session.caller.complete(coroutine(self, *args, **kwargs))

    return method


class Table:
    """Rows with a unique key and typed columns, from `create_table` or `get_table`.

    Like a program, it gives arrays, or traced tensors inside a traced function. It follows a chosen
    name, and with a generated name it is released when Python drops it.

    `if_version` is the version that the table must have, or a dict of versions by name.
    """

    def __init__(self, session: SessionCore, handle: pb.TableHandle, is_owned: bool) -> None:
        self._session = session
        self._table_name = TableName._from_name(session, handle.name)
        if is_owned:
            self._table_name._owned_name = session.lease.own(handle.name)
        # As of the last look-up. They change only if the name is bound to another table.
        self._types = decode_columns(handle)

    @property
    def name(self) -> str:
        """The table's name on the server."""
        return self._table_name.name

    @property
    def handle(self) -> pb.TableHandle:
        """A snapshot of all its metadata on the server: version, rows, size in bytes and so on."""
        return self._look_up()

    @property
    def version(self) -> int:
        """The current version. Each write changes it."""
        if is_tracing():
            raise TraceError("a table's version is known only when the program runs")
        return self.handle.version

    @property
    def key_dtype(self) -> Dtype:
        """The dtype of the keys: i64 or string."""
        return decode_columns(self.handle)[KEY].dtype

    @property
    def columns(self) -> dict[str, ColumnType]:
        """The dtype and the shape of each column besides the keys, as `create_table` takes them."""
        return {name: each for name, each in decode_columns(self.handle).items() if name != KEY}

    @property
    def index(self) -> dict[str, Index]:
        """The index of each column that has one."""
        return {x.name: "bits" for x in self.handle.columns if x.index == pb.COLUMN_INDEX_BITS}

    @_blocking
    async def upsert(
        self,
        columns: Mapping[str, Operand] | None = None,
        /,
        *,
        if_version: Versions = None,
        **by_keyword: Operand,
    ) -> int | None:
        """Atomically adds any number of rows, in place of those with the same keys.

        It needs values for `key` and for each column, in a dict, by keyword or both. Returns the
        table's new version, or None in a trace.

        Floats are converted to a column's dtype, and so are integers that fit. Values that fit no
        message count against the session's memory limit until the write is done. After
        `Unavailable` or `DeadlineExceeded` the write may have been committed; `if_version` makes it
        safe to repeat.
        """
        if isinstance(columns, Sequence):
            raise TypeError(
                "upsert takes columns, not a list of rows: write upsert(key=[...], COLUMN=[...])"
            )
        given = {**({} if columns is None else columns)}
        if repeated := sorted(given.keys() & by_keyword.keys()):
            raise InvalidArgument(f"the column {repeated[0]!r} is given twice", "INVALID_ATTRIBUTE")
        given |= by_keyword
        await self._learn_columns(given)
        with self._graph(if_version) as graph:
            values = {name: self._as_values(graph, name, each) for name, each in given.items()}
            graph.add_node("table_upsert", {"table": self._table_name, "columns": values}, 0)
            return await self._commit(graph, if_version)

    @_blocking
    async def delete(self, keys: Operand, *, if_version: Versions = None) -> int | None:
        """Removes the rows with these keys, and ignores unknown ones. Returns as `upsert` does."""
        with self._graph(if_version) as graph:
            fields = {"table": self._table_name, "keys": self._as_values(graph, KEY, keys)}
            graph.add_node("table_delete", fields, 0)
            return await self._commit(graph, if_version)

    @_blocking
    async def get(
        self,
        keys: Operand,
        columns: str | Sequence[str] | None = None,
        *,
        skip_missing: bool = False,
        if_version: Versions = None,
    ) -> dict[str, Any]:
        """The values of the rows with these keys, by column: by default `key` and all the others.

        Each has the shape of `keys`, and then its column's. An unknown key raises `NotFound`. With
        `skip_missing` it is left out instead, and there is one axis for the rows that were found.
        Outside a trace, a column of blocks comes as f32.
        """
        if columns is not None:
            names = [columns] if isinstance(columns, str) else list(dict.fromkeys(columns))
            await self._learn_columns(names)
            return await self._get_columns(keys, names, skip_missing, if_version)
        known = decode_columns(self.handle) if is_tracing() else self._types
        try:
            return await self._get_columns(keys, list(known), skip_missing, if_version)
        except InvalidArgument:
            # The name may have been bound to a table with other columns.
            now = decode_columns(await self._session.caller.offload(self._look_up))
            if now == known:
                raise
        return await self._get_columns(keys, list(now), skip_missing, if_version)

    async def _get_columns(
        self, keys: Operand, names: list[str], skip_missing: bool, if_version: Versions
    ) -> dict[str, Any]:
        dtypes = [self._type_of(name).dtype for name in names]
        with self._graph(if_version) as graph:
            fields = {
                "table": self._table_name,
                "keys": self._as_values(graph, KEY, keys),
                "skip_missing": bool(skip_missing),
            }
            if graph.tracing:
                # With a step for each column, the program leaves out those that it does not use.
                return {
                    name: graph.add_node("table_get", {**fields, "columns": [name]}, 1)[0]
                    for name in names
                }
            stored = graph.add_node("table_get", {**fields, "columns": names}, len(names))
            values = [
                x.astype(Dtype.f32) if dtype.name.startswith("q") else x
                for x, dtype in zip(stored, dtypes, strict=True)
            ]
            return dict(zip(names, await self._results(graph, values, if_version), strict=True))

    @_blocking
    async def count(self, where: Operand | None = None, *, if_version: Versions = None) -> Any:
        """How many rows there are, or pass `where`, which is as for `search`.

        Returns an int, or in a trace an i64 tensor.
        """
        with self._graph(if_version) as graph:
            if where is None:
                count = record_op(graph, "table_count", table=self._table_name)
            else:
                # Unlike a bare sum, this refuses a filter that is not bool.
                passes = self._as_filter(graph, where, if_version)
                ones = record_op(graph, "where", condition=passes, a=1, b=0)
                count = record_op(graph, "sum", input=ones)
            [result] = await self._results(graph, [count], if_version)
            return result if graph.tracing else int(result)

    @_blocking
    async def search(
        self,
        column: str,
        queries: Operand,
        k: Size = 10,
        *,
        metric: Literal["dot", "cosine", "l2"] = "dot",
        where: Operand | None = None,
        exact: bool = True,
        if_version: Versions = None,
    ) -> Hits:
        """The keys and the scores of each query's best `k` rows, or of fewer if fewer pass.

        `where` has a bool for each row. One made from this table's columns, such as
        `docs["team"] == 2`, is computed from the rows that the search sees. Any other needs the
        version that it fits in `if_version`. With `exact=False` the search scans the column's
        index, and may miss a good row.
        """
        with self._graph(if_version) as graph:
            found = record_multi_output_op(
                graph,
                "table_search",
                2,
                table=self._table_name,
                column=column,
                queries=as_values_of(queries, Dtype.f32),
                k=k,
                metric=metric,
                where=None if where is None else self._as_filter(graph, where, if_version),
                approximate=not exact,
            )
            return Hits(*await self._results(graph, found, if_version))

    def copy(
        self, name: str | None = None, *, replace: bool = False, if_version: Versions = None
    ) -> Table:
        """A new table with the same rows, whose memory it shares. Later writes are not shared."""
        request = pb.CreateTableRequest(
            name=name, copy_of=self.name, replace=replace, if_version=self._versions(if_version)
        )
        return create_table(self._session, request)

    def __getitem__(self, column: str) -> Tensor:
        """A column's values, or with "key" the keys, oldest write first.

        The tensor follows the table: each call that uses it reads the rows that are there then.

        So does what is computed from one table's columns row by row: elementwise ops whose other
        operands have one element, `isin`, `column @ weights`, and reductions and subscripts on an
        axis other than 0. These make no call, and fail only when their result is used. Any other op
        runs at once.
        """
        if column not in self._types and not self._session.caller.channel.must_not_block():
            self._look_up()
        self._type_of(column)
        with self._graph(None) as graph:
            values = record_op(graph, "table_column", table=self._table_name, column=column)
            if graph.tracing:
                return values
            steps = graph.extract(values, self._table_name)
        return Tensor._deferred(steps._replace(describe=lambda: self._describe(column)))

    def __len__(self) -> int:
        if is_tracing():
            raise TraceError("a table's length is known only when the program runs: use count()")
        return self.handle.row_count

    # Without this, Python would iterate by asking for the columns 0, 1, 2...
    __iter__ = None

    def __repr__(self) -> str:
        try:
            request = pb.GetTableRequest(name=self.name)
            caller = self._session.caller
            handle = caller.call("GetTable", request, timeout=_REPR_TIMEOUT_SECONDS).table
        except Error:
            return f"<tenside.Table {self.name!r}, out of reach>"
        types = ", ".join(f"{name}: {each}" for name, each in decode_columns(handle).items())
        rows = "1 row" if handle.row_count == 1 else f"{handle.row_count} rows"
        return f"<tenside.Table {self.name!r}: {rows} of ({types})>"

    def _look_up(self) -> pb.TableHandle:
        request = pb.GetTableRequest(name=self.name)
        handle: pb.TableHandle = self._session.look_up("GetTable", request).table
        self._types = decode_columns(handle)
        return handle

    async def _learn_columns(self, columns: Iterable[str]) -> None:
        """Makes a call only for a column that the table did not have at the last look-up."""
        if any(column not in self._types for column in columns):
            await self._session.caller.offload(self._look_up)

    def _type_of(self, column: str) -> ColumnType:
        types = self._types
        if column not in types:
            raise InvalidArgument(
                f"the table {self.name!r} has no column {column!r}; it has {list(types)}",
                "INVALID_ATTRIBUTE",
            )
        return types[column]

    def _describe(self, column: str) -> TensorHandle:
        """The dtype and the shape of a column's tensor, without reading it."""
        row_count = self.handle.row_count
        dtype, shape = self._type_of(column)
        return TensorHandle(dtype=to_wire(dtype), shape=[row_count, *shape])

    def _versions(self, if_version: Versions) -> Mapping[str, int]:
        if if_version is None or isinstance(if_version, Mapping):
            return if_version or {}
        return {self.name: operator.index(if_version)}

    @contextlib.contextmanager
    def _graph(self, if_version: Versions) -> Iterator[Graph[Tensor]]:
        """The graph that is being traced, or else a new one for the CPU, where tables are."""
        if not is_tracing():
            graph = Graph(Tensor, self._session)
            graph.device = "cpu"
            with graph.activate():
                yield graph
        elif self._versions(if_version):
            raise TraceError("a traced step takes no if_version: pass it to the program's call")
        else:
            yield current_graph()

    def _as_values(self, graph: Graph[Tensor], column: str, values: object) -> Tensor:
        dtype = self._type_of(column).dtype
        try:
            return graph.as_value(as_values_of(values, dtype))
        except TraceError:
            raise
        except ValueError as error:
            reason = getattr(error, "reason", "INVALID_DATA")
            named = InvalidArgument(f"the column {column!r}: {error}", reason)
            named.metadata = getattr(error, "metadata", {})
            raise named from None

    def _as_filter(self, graph: Graph[Tensor], where: object, if_version: Versions) -> Tensor:
        if isinstance(where, str | Mapping):
            raise InvalidArgument(
                f"where is a {type(where).__name__}, but must be a condition on the table's "
                'columns, such as table["team"] == 2',
                "INVALID_DTYPE",
            )
        passes = graph.as_value(where)
        source = graph.included.get(passes)
        is_own = source is not None and source.name == self.name
        if not (graph.tracing or is_own or self.name in self._versions(if_version)):
            raise InvalidArgument(
                f"where is not computed row by row from the columns of {self.name!r}, so it may "
                "fit another version of that table: pass the version that it fits as if_version",
                "INVALID_PROGRAM",
            )
        return passes

    async def _results(
        self, graph: Graph[Tensor], values: list[Tensor], if_version: Versions
    ) -> list[Any]:
        """Runs an eager graph, and returns the values as arrays."""
        if graph.tracing:
            return values
        results = {f"result{nth}": value for nth, value in enumerate(values)}
        _, run = prepare_graph(graph, results, self._versions(if_version))
        return (await run_for_results(self._session, run, list(results), {}))[0]

    async def _commit(self, graph: Graph[Tensor], if_version: Versions) -> int | None:
        """Runs an eager graph, and returns the table's new version."""
        if graph.tracing:
            return None
        _, run = prepare_graph(graph, {}, self._versions(if_version))
        return (await run.send(self._session)).tables[0].version


def create_table(session: SessionCore, request: pb.CreateTableRequest) -> Table:
    """Makes a table. Without a chosen name, it is released when dropped."""
    session.check_can_bind(request.name)
    return Table(session, session.call("CreateTable", request).table, is_owned=not request.name)


def get_table(session: SessionCore, name: str) -> Table:
    """Returns the table that any client made under `name`."""
    handle = session.call("GetTable", pb.GetTableRequest(name=name)).table
    return Table(session, handle, is_owned=False)
