"""A DLPack producer and a reader of capsules, laid out from dlpack.h apart from the client's."""

import ctypes
import struct

import numpy as np

TENSOR, PLAIN_END, VERSIONED_START = "PiiiBBHPPQ", "PP", "IIPPQ"
NAMES = {False: b"dltensor", True: b"dltensor_versioned"}
Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def _api(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_new = _api("PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, Callback)
_is_named = _api("PyCapsule_IsValid", ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p)
_pointer = _api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)


class Producer:
    """Lends `memory` once. `deletions` counts the calls of its deleter, which spoils the memory."""

    def __init__(self, memory, shape, strides=None, *, versioned, **fields):
        self.memory, self.versioned, self.deletions = memory.copy(), versioned, 0
        self._sizes = [np.array(sizes or (), np.int64) for sizes in (shape, strides)]
        self._deleter, self._destructor = Callback(self._delete), Callback(self._destroy)
        field = (dict(device=1, code=2, bits=32, lanes=1, byte_offset=0, major=1) | fields).get
        tensor = struct.pack(
            TENSOR,
            self.memory.ctypes.data,
            *(field("device"), 0, len(shape), field("code"), field("bits"), field("lanes")),
            self._sizes[0].ctypes.data,
            0 if strides is None else self._sizes[1].ctypes.data,
            field("byte_offset"),
        )
        deleter = field("deleter", ctypes.cast(self._deleter, ctypes.c_void_p).value)
        if versioned:
            managed = struct.pack(VERSIONED_START, field("major"), 1, 0, deleter, 1) + tensor
        else:
            managed = tensor + struct.pack(PLAIN_END, 0, deleter)
        self._managed = ctypes.create_string_buffer(managed)

    def __dlpack__(self, **options):
        if not self.versioned and options:
            raise TypeError("an old producer takes no max_version")
        return _new(ctypes.addressof(self._managed), NAMES[self.versioned], self._destructor)

    def _delete(self, address):
        self.deletions += 1 if address == ctypes.addressof(self._managed) else 1000
        self.memory[...] = -1

    def _destroy(self, capsule):
        if _is_named(capsule, NAMES[self.versioned]):
            self._delete(ctypes.addressof(self._managed))


def read(capsule):
    """The flags of a capsule, or None for a plain one; its type; and its bytes."""
    versioned = bool(_is_named(id(capsule), NAMES[True]))
    start = VERSIONED_START if versioned else ""
    packed = ctypes.string_at(_pointer(capsule, NAMES[versioned]), struct.calcsize(start + TENSOR))
    fields = struct.unpack(start + TENSOR, packed)
    data, device, _, rank, code, bits, lanes, shape, _, offset = fields[-10:]
    assert (device, lanes) == (1, 1)
    count = np.prod(np.frombuffer(ctypes.string_at(shape, 8 * rank), np.int64))
    flags = fields[4] if versioned else None
    return flags, (code, bits), ctypes.string_at(data + offset, int(count) * bits // 8)
