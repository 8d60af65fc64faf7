"""Calls the service through the generated stubs, with NumPy arrays at both ends."""

import contextlib

import grpc
import ml_dtypes
import numpy as np
import pytest
from tenside.v1 import service_pb2, service_pb2_grpc, step_pb2, table_pb2, tensor_pb2

CHUNK_BYTES = 1 << 20
MESSAGE_BYTES = 64 << 20

NUMPY_DTYPES = {
    "bool": np.dtype(np.bool_),
    **{f"{kind}{8 * size}": np.dtype(f"{kind}{size}") for kind in "ui" for size in (1, 2, 4, 8)},
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    "f8e4m3fn": np.dtype(ml_dtypes.float8_e4m3fn),
    "f8e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "f4e2m1fn": np.dtype(ml_dtypes.float4_e2m1fn),
}
DTYPE_NAMES = {dtype: name for name, dtype in NUMPY_DTYPES.items()} | {np.dtype(object): "string"}


def dtype_code(name):
    """The Dtype number of a name such as "f32" or "q4_0"."""
    return tensor_pb2.Dtype.Value(f"DTYPE_{name.upper()}")


def dtype_name(code):
    return tensor_pb2.Dtype.Name(code).removeprefix("DTYPE_").lower()


def raw(dtype, shape, data):
    """A TensorData of any dtype from its bytes."""
    return tensor_pb2.TensorData(dtype=dtype_code(dtype), shape=shape, data=bytes(data))


def strings(items):
    """A string, or nested lists of them, as an array of `bytes` objects."""
    array = np.array(items, object)
    flat = [item.encode() if isinstance(item, str) else item for item in array.flat]
    return np.fromiter(flat, object, len(flat)).reshape(array.shape)


def as_array(value):
    """As `np.asarray`, which would drop the trailing NULs of a single string."""
    return strings(value) if isinstance(value, bytes | str) else np.asarray(value)


def encode(array):
    """An array as a TensorData. A TensorData stays as it is."""
    if isinstance(array, tensor_pb2.TensorData):
        return array
    array = as_array(array)
    if array.dtype == object:
        items = strings(array).ravel().tolist()
        return tensor_pb2.TensorData(dtype="DTYPE_STRING", shape=array.shape, bytes_values=items)
    name, data = DTYPE_NAMES[array.dtype], array.tobytes()
    if name == "f4e2m1fn":
        halves = np.frombuffer(data + bytes(len(data) % 2), np.uint8)
        data = (halves[::2] | halves[1::2] << 4).tobytes()
    return raw(name, array.shape, data)


def decode(tensor):
    """A TensorData's bytes as an array. Blocks, which NumPy lacks, come as a flat u8 array."""
    name, data = dtype_name(tensor.dtype), np.frombuffer(tensor.data, np.uint8)
    if name == "string":
        return strings(list(tensor.bytes_values)).reshape(tuple(tensor.shape))
    if name not in NUMPY_DTYPES:
        return data
    if name == "f4e2m1fn":
        data = np.stack([data & 15, data >> 4], axis=1).ravel()[: int(np.prod(tensor.shape))]
    return data.view(NUMPY_DTYPES[name]).reshape(tuple(tensor.shape))


def step(op, outputs, /, **fields):
    """A Step, as in step("to_dtype", "y", input="x", dtype="f16").

    `outputs` is a name or a list of names. Nested messages are dicts, other enums go by their
    full names, and a field that is None stays unset.
    """
    if isinstance(fields.get("dtype"), str):
        fields["dtype"] = dtype_code(fields["dtype"])
    return step_pb2.Step(outputs=[outputs] if isinstance(outputs, str) else outputs, **{op: fields})


class Caller:
    """Calls one server, in a session or without one."""

    def __init__(self, channel, session_id=None):
        self.channel = channel
        self.stub = service_pb2_grpc.TensorServiceStub(channel)
        self.session_id = session_id
        self.metadata = [("tenside-session", session_id)] if session_id else []

    def call(self, method, /, **fields):
        """A method that takes one request, as in call("Transpose", name="t", input="m")."""
        name = f"{method}Request"
        request = (getattr(service_pb2, name, None) or getattr(table_pb2, name))(**fields)
        return getattr(self.stub, method)(request, metadata=self.metadata)

    @contextlib.contextmanager
    def session(self, **fields):
        """A caller in a new session, given CreateSession's fields."""
        inner = Caller(self.channel, self.call("CreateSession", **fields).session.id)
        try:
            yield inner
        finally:
            # The test may have closed the session, or let it expire.
            with contextlib.suppress(grpc.RpcError):
                inner.call("CloseSession")

    def run(self, steps=(), inputs=None, **fields):
        """Run's response, given arrays as inputs."""
        inputs = {name: encode(array) for name, array in (inputs or {}).items()}
        return self.call("Run", steps=steps, inputs=inputs, **fields)

    def fetch(self, steps, inputs=None, names=None, **fields):
        """Runs steps and gives a list of arrays: those named, or else the last step's outputs."""
        names = list(steps[-1].outputs if names is None else names)
        outputs = self.run(steps, inputs, fetch=names, **fields).outputs
        return [decode(outputs[name]) for name in names]

    def upload(self, name, array, **header):
        """Streams an array or a TensorData, and gives its handle."""
        tensor = encode(array)
        data = tensor.data
        header = dict(name=name, dtype=tensor.dtype, shape=tensor.shape, **header)
        requests = [service_pb2.UploadRequest(header=header)] + [
            service_pb2.UploadRequest(chunk=data[start : start + CHUNK_BYTES])
            for start in range(0, len(data), CHUNK_BYTES)
        ]
        return self.stub.Upload(iter(requests), metadata=self.metadata).tensor

    def download(self, name):
        first, *rest = self.call("Download", name=name)
        handle, data = first.header.tensor, b"".join(message.chunk for message in rest)
        return decode(tensor_pb2.TensorData(dtype=handle.dtype, shape=handle.shape, data=data))


@contextlib.contextmanager
def connect(address):
    """A Caller without a session."""
    options = [
        ("grpc.max_receive_message_length", 2 * MESSAGE_BYTES),
        ("grpc.enable_http_proxy", 0),
    ]
    with grpc.insecure_channel(address, options) as channel:
        yield Caller(channel)


def reason_of(error):
    return dict(error.trailing_metadata() or ()).get("tenside-reason")


@contextlib.contextmanager
def refused(reason, code="INVALID_ARGUMENT", naming=None):
    """Asserts that the block fails with this reason and code, in a message that holds `naming`.

    Yields pytest's ExceptionInfo.
    """
    with pytest.raises(grpc.RpcError) as caught:
        yield caught
    error = caught.value
    found = (error.code().name, reason_of(error))
    assert found == (code, reason), f"{found} in place of {(code, reason)}: {error.details()}"
    assert naming is None or naming in error.details(), f"no {naming!r} in {error.details()!r}"
