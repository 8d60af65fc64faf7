"""Calls GRPCInferenceService with messages that are built from the server's own proto."""

import functools

import numpy as np
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from serving import serve
from wire import NUMPY_DTYPES, connect, dtype_code, strings

SERVICE = "inference.GRPCInferenceService"

# Each datatype's dtype, and the field for its typed contents.
DATATYPES = {
    "BOOL": ("bool", "bool_contents"),
    **{f"UINT{bits}": (f"u{bits}", "uint_contents") for bits in (8, 16, 32)},
    **{f"INT{bits}": (f"i{bits}", "int_contents") for bits in (8, 16, 32)},
    "UINT64": ("u64", "uint64_contents"),
    "INT64": ("i64", "int64_contents"),
    "FP16": ("f16", None),
    "BF16": ("bf16", None),
    "FP32": ("f32", "fp32_contents"),
    "FP64": ("f64", "fp64_contents"),
    "BYTES": ("string", "bytes_contents"),
}
DTYPES = {name: NUMPY_DTYPES.get(own, np.dtype(object)) for name, (own, _) in DATATYPES.items()}


@functools.cache
def service():
    """The service's descriptor, from reflection."""
    with serve() as server, connect(server.address) as caller:
        pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(caller.channel))
        return pool.FindServiceByName(SERVICE)


def raw_bytes(array):
    if array.dtype != object:
        return array.tobytes()
    return b"".join(len(item).to_bytes(4, "little") + item for item in array.flat)


def described(name, array):
    [datatype] = [datatype for datatype, dtype in DTYPES.items() if dtype == array.dtype]
    return dict(name=name, datatype=datatype, shape=array.shape)


def raw_request(model, arrays, **fields):
    """The fields of a ModelInferRequest."""
    inputs = [described(name, array) for name, array in arrays.items()]
    contents = [raw_bytes(array) for array in arrays.values()]
    return dict(model_name=model, inputs=inputs, raw_input_contents=contents) | fields


def typed_request(model, arrays, **fields):
    inputs = [described(name, array) for name, array in arrays.items()]
    for each, array in zip(inputs, arrays.values(), strict=True):
        each["contents"] = {DATATYPES[each["datatype"]][1]: array.ravel().tolist()}
    return dict(model_name=model, inputs=inputs) | fields


def arrays_of(response):
    """A ModelInferResponse's outputs, in its order."""
    arrays = {}
    for output, raw in zip(response.outputs, response.raw_output_contents, strict=True):
        if output.datatype == "BYTES":
            items = []
            while raw:
                end = 4 + int.from_bytes(raw[:4], "little")
                items.append(raw[4:end])
                raw = raw[end:]
            flat = strings(items)
        else:
            flat = np.frombuffer(raw, DTYPES[output.datatype])
        arrays[output.name] = flat.reshape(tuple(output.shape))
    return arrays


def declared(dtype, *shape):
    """A TensorType. A size is a number or a name."""
    sizes = [{"value" if isinstance(size, int) else "name": size} for size in shape]
    return dict(dtype=dtype_code(dtype), shape=sizes)


class Client:
    """Calls Tenside or Triton."""

    def __init__(self, channel, metadata=()):
        self.channel = channel
        self.metadata = list(metadata)

    def _method(self, name, kind):
        method = service().methods_by_name[name]
        request = message_factory.GetMessageClass(method.input_type)
        response = message_factory.GetMessageClass(method.output_type)
        return kind(f"/{SERVICE}/{name}", request.SerializeToString, response.FromString), request

    def call(self, method, /, deadline=60, **fields):
        call, request = self._method(method, self.channel.unary_unary)
        return call(request(**fields), metadata=self.metadata, timeout=deadline)

    def stream(self, requests):
        """ModelStreamInfer's responses, given each request's fields."""
        call, request = self._method("ModelStreamInfer", self.channel.stream_stream)
        return call((request(**each) for each in requests), metadata=self.metadata, timeout=60)

    def infer(self, model, arrays, **fields):
        return arrays_of(self.call("ModelInfer", **raw_request(model, arrays, **fields)))

    def statistics(self, model):
        [statistics] = self.call("ModelStatistics", name=model).model_stats
        return statistics
