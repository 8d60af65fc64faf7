"""Calls on a table through the generated stubs, with NumPy arrays at both ends."""

import time

import numpy as np
from wire import decode, dtype_code, encode, step


def column(name, dtype, *shape, bits=False):
    index = "COLUMN_INDEX_BITS" if bits else None
    return dict(name=name, dtype=dtype_code(dtype), shape=shape, index=index)


def vectors(count, width, seed=0):
    return np.random.default_rng(seed).standard_normal((count, width), np.float32)


class Rows:
    """A table, as one caller reaches it."""

    def __init__(self, caller, name):
        self.caller = caller
        self.name = name

    @classmethod
    def create(cls, caller, name, *columns, key="i64", **fields):
        request = dict(name=name, key_dtype=dtype_code(key), columns=columns, **fields)
        return cls(caller, caller.call("CreateTable", **request).table.name)

    def handle(self):
        return self.caller.call("GetTable", name=self.name).table

    def upsert(self, if_version=None, **columns):
        columns = {name: encode(values) for name, values in columns.items()}
        fields = dict(table=self.name, columns=columns, if_version=if_version)
        return self.caller.call("UpsertRows", **fields).table

    def delete(self, keys):
        return self.caller.call("DeleteRows", table=self.name, keys=encode(keys)).table

    def get(self, keys, **fields):
        reply = self.caller.call("GetRows", table=self.name, keys=encode(keys), **fields)
        return {name: decode(values) for name, values in reply.columns.items()}

    def columns(self, *names):
        """Whole columns, from one snapshot."""
        steps = [step("table_column", name, table=self.name, column=name) for name in names]
        return self.caller.fetch(steps, names=names, max_fetch_bytes=64 << 20)

    def search(self, queries, column="vector", **fields):
        fields.update(table=self.name, column=column, queries=encode(queries))
        reply = self.caller.call("SearchRows", **fields)
        return decode(reply.keys), decode(reply.scores)

    def settled(self):
        """Its handle, once the work in the background has been done."""
        deadline = time.monotonic() + 120
        while (handle := self.handle()).is_optimizing:
            assert time.monotonic() < deadline, "compaction never ended"
            time.sleep(0.01)
        return handle
