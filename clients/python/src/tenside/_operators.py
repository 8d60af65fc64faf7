"""What `&`, `|`, `^` and `~` do.

On integers these would be bitwise, which no op is, and the logical ops would answer wrongly. So
they go through `where`, for which the server refuses anything but bool.
"""

from __future__ import annotations

from tenside._elementwise import logical_not, where
from tenside._graph import current, one_call
from tenside._tensor import Operand, Tensor


@one_call
def bool_and(a: Tensor, b: Operand) -> Tensor:
    return where(a, current().operand(b), a)


@one_call
def bool_or(a: Tensor, b: Operand) -> Tensor:
    return where(a, a, current().operand(b))


@one_call
def bool_xor(a: Tensor, b: Operand) -> Tensor:
    b = current().operand(b)
    return where(a, logical_not(b), b)


def bool_not(a: Tensor) -> Tensor:
    return where(a, False, True)
