"""Records the steps of `&`, `|`, `^` and `~`, which work only on bool tensors.

On integers Python users expect these to be bitwise. Tenside has no bitwise ops, and its logical ops
would silently give a different answer. So each operator is built on `where`, whose condition the
server requires to be bool.
"""

from __future__ import annotations

from tenside._graph import Graph
from tenside._steps import record_op
from tenside._value import V


def record_and(graph: Graph[V], a: V, b: object) -> V:
    """`a & b`."""
    return record_op(graph, "where", condition=a, a=graph.as_value(b), b=a)


def record_or(graph: Graph[V], a: V, b: object) -> V:
    """`a | b`."""
    return record_op(graph, "where", condition=a, a=a, b=graph.as_value(b))


def record_xor(graph: Graph[V], a: V, b: object) -> V:
    """`a ^ b`."""
    b = graph.as_value(b)
    return record_op(graph, "where", condition=a, a=record_op(graph, "logical_not", input=b), b=b)


def record_not(graph: Graph[V], a: V) -> V:
    """`~a`."""
    negated = record_op(graph, "logical_not", input=a)
    return record_op(graph, "where", condition=a, a=negated, b=True)
