"""`Table` for asyncio."""

from __future__ import annotations

from tenside import _table as blocking
from tenside._tensor import Tensor
from tenside.aio._wrapping import Wrapper, on_loop, on_thread
from tenside.v1.table_pb2 import TableHandle


class Table(Wrapper[blocking.Table]):
    """A table, as `tenside.Table`. Inside a traced function, reads and writes are not awaited."""

    def __init__(self, table: blocking.Table) -> None:
        super().__init__(table, table._session)

    @property
    def name(self) -> str:
        """The table's name on the server."""
        return self._blocking.name

    upsert = on_loop(blocking.Table.upsert)
    delete = on_loop(blocking.Table.delete)
    get = on_loop(blocking.Table.get)
    count = on_loop(blocking.Table.count)
    search = on_loop(blocking.Table.search)
    _copy = on_thread(blocking.Table.copy)

    async def copy(
        self,
        name: str | None = None,
        *,
        replace: bool = False,
        if_version: blocking.Versions = None,
    ) -> Table:
        """A new table with the same rows, whose memory it shares. Later writes are not shared."""
        return Table(await self._copy(name, replace=replace, if_version=if_version))

    async def handle(self) -> TableHandle:
        """A snapshot of all its metadata on the server: version, columns, rows and so on."""
        return await self._core.caller.offload(self._blocking._look_up)

    def __getitem__(self, column: str) -> Tensor:
        """A column, from which to make a filter. It must be one that this object has seen."""
        return self._blocking[column]

    # Without this, Python would iterate by asking for the columns 0, 1, 2...
    __iter__ = None

    def __repr__(self) -> str:
        return f"<tenside.aio.Table {self.name!r}>"
