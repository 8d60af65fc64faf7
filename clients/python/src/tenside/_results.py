"""Gets a run's results as arrays, whatever their size."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tenside._arrays import Array, decode_array
from tenside._dtypes import Dtype, from_wire
from tenside._errors import InvalidArgument
from tenside._session_core import SessionCore
from tenside._strings import decode_strings
from tenside._tensor import Tensor
from tenside.v1 import service_pb2 as pb
from tenside.v1.tensor_pb2 import TensorData


def run_for_results(
    session: SessionCore,
    send: Callable[..., pb.RunResponse],
    results: Sequence[str],
    kept: Mapping[str, str],
) -> tuple[list[Any], pb.RunResponse]:
    """Returns a tensor for each result in `kept`, and an array for each other one.

    `send(fetch=, keep=)` makes the call, with those fields in its request.
    """
    fetched = [result for result in results if result not in kept]
    try:
        response = send(fetch=fetched, keep=kept)
    except InvalidArgument as error:
        if error.reason != "FETCH_TOO_LARGE":
            raise
        # Nothing was committed, so a retry is safe. Keep all the results on the server this time,
        # since a download has no size limit.
        response = send(fetch=(), keep={**kept, **dict.fromkeys(fetched, "")})

    values: dict[str, Any] = {}
    if kept or not response.outputs:
        for result, handle in response.tensors.items():
            values[result] = Tensor._from_handle(session, handle, kept.get(result))
    for result in fetched:
        is_on_server = result in values
        values[result] = (
            values[result].numpy() if is_on_server else _decode(response.outputs[result])
        )
    return [values[result] for result in results], response


def _decode(output: TensorData) -> Array:
    dtype = from_wire(output.dtype)
    if dtype is Dtype.string:
        return decode_strings(output.shape, output.bytes_values)
    return decode_array(dtype, output.shape, np.frombuffer(bytearray(output.data), np.uint8))
