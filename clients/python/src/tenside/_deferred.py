"""Decides which eager ops on a table's columns wait until their result is used.

A filter has a bool for each row of one version of a table, so it must be computed in the run that
applies it. An op that gives a value for each row therefore makes no call. Its result holds the
steps, and every run that uses it includes them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tenside._graph import Graph, Node, values_in
from tenside._value import TableName, V, Value
from tenside.v1.step_pb2 import Step

_ELEMENTWISE_MESSAGES = ("Unary", "Binary", "Where", "Clip", "ToDtype")
_ELEMENTWISE_OPS = {
    op.name
    for op in Step.DESCRIPTOR.oneofs_by_name["op"].fields
    if op.message_type and op.message_type.name in _ELEMENTWISE_MESSAGES
} - {"contiguous", "copy", "decode_image", "det", "nonzero", "quantize_rows", "unique"}
# These keep the rows apart unless they work on the first axis.
_OPS_ON_AXES = {
    *("sum", "prod", "mean", "var", "max", "min", "any", "all", "vector_norm", "argmax", "argmin"),
    *("split", "squeeze", "expand_dims"),
}


def defer(graph: Graph[V], results: Sequence[V]) -> list[V] | None:
    """Returns a deferred tensor for each result, or None if the graph has to run now."""
    if not graph.included or graph.session or graph.device:
        return None
    tables = dict(graph.included)
    for node in graph.own_nodes():
        if table := _table_of(node, tables, graph):
            tables.update(dict.fromkeys(node.outputs, table))
    if not all(result in tables for result in results):
        return None
    return [graph.value_type._deferred(graph.extract(x, tables[x])) for x in results]


def _table_of(node: Node, tables: dict[Value, TableName], graph: Graph[V]) -> TableName | None:
    """The table for each of whose rows the node gives a value. `tables` has its operands'."""
    fields = node.fields
    if node.op in _ELEMENTWISE_OPS:
        operands = list(values_in(fields))
        by_name = {tables[x].name: tables[x] for x in operands if x in tables}
        # A list from elsewhere may have been made for the rows of another version.
        if len(by_name) == 1 and all(x in tables or _is_single(x, graph) for x in operands):
            return by_name.popitem()[1]
        return None
    if node.op == "matmul":
        is_by_row = fields["b"] not in tables and not fields.get("transpose_a")
        return tables.get(fields["a"]) if is_by_row else None
    if node.op == "slice":
        axes = [each["axis"] for each in fields.get("ranges", ()) if each.keys() != {"axis"}]
    elif node.op in _OPS_ON_AXES:
        axes = fields.get("axes") or [fields.get("axis", 0)]
    else:
        axes = [] if node.op == "isin" else [0]
    return None if 0 in axes else tables.get(fields["input"])


def _is_single(value: Value, graph: Graph[V]) -> bool:
    """Whether it is known to have one element."""
    if value._graph is None:
        return math.prod(value._current_handle().shape) == 1
    return value in graph.input_data and math.prod(graph.input_data[value].shape) == 1
