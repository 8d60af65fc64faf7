"""The client for asyncio. Its methods take what those of the blocking client take, and are awaited.

Cancelling a task cancels its call on the server. Tensors, ops and errors are those of `tenside`.

Small runs take no thread. Transfers, look-ups and large conversions use up to 64 threads for each
client, which also call `progress` and traced functions. `await table.handle()` stands for a table's
properties and `len`. A tokenizer is called as a program, from `import_model` or `get_program`.
"""

from tenside.aio._client import Client, Session, connect
from tenside.aio._program import Program
from tenside.aio._table import Table

__all__ = ["Client", "Program", "Session", "Table", "connect"]
