"""Prints as JSON what ggml reads from a GGUF file: `ggml_reader.py LIBRARY FILE`.

It is a program of its own because ggml ends the process on some files.
"""

import ctypes
import json
import sys
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p


class Options(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("context", ctypes.POINTER(c_void_p)))


def read(library, path):
    def call(name, result, *arguments):
        function = getattr(library, name)
        function.restype = result
        return function(*arguments)

    context = c_void_p()
    options = Options(False, ctypes.pointer(context))
    file = c_void_p(call("gguf_init_from_file", c_void_p, path.encode(), options))
    if not file:
        sys.exit("ggml refused the file")

    metadata = {}
    for nth in map(c_int64, range(call("gguf_get_n_kv", c_int64, file))):
        key = call("gguf_get_key", c_char_p, file, nth).decode()
        metadata[key] = call("gguf_get_val_str", c_char_p, file, nth).decode()
    tensors = {}
    for nth in map(c_int64, range(call("gguf_get_n_tensors", c_int64, file))):
        name = call("gguf_get_tensor_name", c_char_p, file, nth)
        kind = call("gguf_get_tensor_type", c_int, file, nth)
        tensor = c_void_p(call("ggml_get_tensor", c_void_p, context, name))
        size = call("ggml_nbytes", c_size_t, tensor)
        data = ctypes.string_at(call("ggml_get_data", c_void_p, tensor), size)
        tensors[name.decode()] = [
            call("ggml_type_name", c_char_p, kind).decode().lower(),
            data.hex(),
        ]
    return {"metadata": metadata, "tensors": tensors}


if __name__ == "__main__":
    print(json.dumps(read(ctypes.CDLL(sys.argv[1]), sys.argv[2])))
