"""DLPack in both directions, with NumPy, with PyTorch and with capsules made by hand."""

import gc
import tracemalloc

import numpy as np
import pytest
import tenside as ts
from client.capsules import Producer, read
from client.checks import assert_same, normal, refused
from wire import NUMPY_DTYPES

MEMORY = np.arange(24, dtype=np.float32)
# DLDataTypeCode and bits, of the dtypes that some or all NumPy releases refuse.
CODES = {"bool": (6, 8), "bf16": (4, 16), "f8e4m3fn": (10, 8), "f8e5m2": (12, 8)}
NUMBERS = [name for name in NUMPY_DTYPES if name not in (*CODES, "f4e2m1fn")]
HAS_VERSIONS = np.lib.NumpyVersion(np.__version__) >= "2.1.0"

either_capsule = pytest.mark.parametrize("versioned", [False, True])


class Foreign:
    """Hides that an array is NumPy's."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


def values(name):
    return np.array([[0, 1, 2], [3, 4, 6]]).astype(NUMPY_DTYPES[name])


@pytest.mark.parametrize("name", NUMBERS)
def test_a_strided_array_goes_up_from_numpy_and_comes_back(s, name):
    array = values(name).T[::-1]
    x = ts.from_dlpack(Foreign(array))
    assert_same([x, np.from_dlpack(x), np.from_dlpack(x.T)], [array, array, array.T])


@pytest.mark.parametrize("array", [np.array(3, np.float32), normal(0, 3)])
def test_a_number_and_an_empty_array_go_both_ways(s, array):
    assert_same(np.from_dlpack(s.upload(Foreign(array))), array)


@either_capsule
@pytest.mark.parametrize(
    ("strides", "byte_offset", "want"),
    [
        (None, 0, [[0, 1, 2], [3, 4, 5]]),
        (None, 20, [[5, 6, 7], [8, 9, 10]]),
        ((1, 8), 4, [[1, 9, 17], [2, 10, 18]]),
        ((-12, -1), 92, [[23, 22, 21], [11, 10, 9]]),
        ((0, 2), 8, [[2, 4, 6], [2, 4, 6]]),
    ],
)
@pytest.mark.parametrize("use", ["upload", "operand", "argument"])
def test_a_capsule_is_read_by_its_layout_and_deleted_once(
    s, versioned, strides, byte_offset, want, use
):
    producer = Producer(MEMORY, (2, 3), strides, versioned=versioned, byte_offset=byte_offset)
    uses = {"upload": s.upload, "operand": ts.copy, "argument": s.program(lambda x: x)}
    assert_same(uses[use](producer), np.float32(want))
    gc.collect()
    assert producer.deletions == 1


@either_capsule
@pytest.mark.parametrize("name", CODES)
def test_a_dtype_that_numpy_refuses_goes_both_ways(s, name, versioned):
    (code, bits), array = CODES[name], values(name)
    x = s.upload(Producer(array, (2, 3), versioned=versioned, code=code, bits=bits))
    assert_same(x, array)
    flags, kind, data = read(x.__dlpack__(max_version=(1, 1) if versioned else None))
    assert (kind, data) == (CODES[name], array.tobytes())
    # A versioned one says that it is a copy, and is not read-only.
    assert flags == (2 if versioned and HAS_VERSIONS else None)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"device": 2}, "INVALID_DEVICE"),
        ({"code": 5, "bits": 64}, "INVALID_DTYPE"),
        ({"lanes": 2}, "INVALID_DTYPE"),
        ({"major": 2}, "INVALID_DATA"),
    ],
)
def test_a_capsule_that_is_refused_is_deleted_once(s, fields, reason):
    producer = Producer(MEMORY, (2,), versioned=True, **fields)
    with refused(ts.InvalidArgument, reason):
        s.upload(producer)
    gc.collect()
    assert producer.deletions == 1


@either_capsule
def test_a_capsule_is_deleted_once_when_empty_or_when_its_upload_fails(s, versioned):
    empty, unwanted = (Producer(MEMORY, (size,), versioned=versioned) for size in (0, 2))
    assert s.upload(empty).shape == (0,)
    with refused(ts.Aborted, "VERSION_MISMATCH"):
        s.upload(unwanted, "x", if_version={"x": 7})
    gc.collect()
    assert (empty.deletions, unwanted.deletions) == (1, 1)


@either_capsule
def test_a_capsule_may_have_no_deleter(s, versioned):
    assert_same(s.upload(Producer(MEMORY, (24,), versioned=versioned, deleter=0)), MEMORY)


@pytest.mark.parametrize("take", [np.from_dlpack, ts.Tensor.__dlpack__], ids=["used", "unused"])
def test_an_export_is_freed_with_its_last_holder(s, take):
    x, size = ts.zeros(1 << 21), 8 << 20
    tracemalloc.start()
    try:
        held = take(x)
        assert tracemalloc.get_traced_memory()[0] > size
        del held
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < size / 2
    finally:
        tracemalloc.stop()


def test_what_cannot_be_done_says_so(s):
    x = s.upload(normal(32))
    assert x.__dlpack_device__() == (1, 0)
    for attempt, saying in [
        (lambda: x.__dlpack__(copy=False), "is a copy"),
        (lambda: ts.from_dlpack(normal(2), copy=False), "is a copy"),
        (lambda: x.__dlpack__(dl_device=(2, 0)), "CPU"),
        (x.astype("q8_0").__dlpack__, "astype"),
        (x.astype("f4e2m1fn").__dlpack__, "astype"),
    ]:
        with pytest.raises(BufferError, match=saying):
            attempt()
    with pytest.raises(TypeError, match="asarray"):
        ts.from_dlpack([1])
    with pytest.raises(ts.TraceError):
        s.program(lambda x: np.from_dlpack(x))


@pytest.mark.ci
@pytest.mark.parametrize("name", [*NUMBERS, *CODES])
def test_a_strided_tensor_goes_up_from_pytorch_and_comes_back(s, name):
    import torch

    array = values(name)
    kind = getattr(torch, array.dtype.name)
    theirs = torch.from_numpy(array.astype(np.float32)).to(kind).T[1:]
    x = s.upload(theirs)
    assert_same(x, array.T[1:])
    for back in (torch.from_dlpack(x), torch.from_dlpack(x.__dlpack__())):
        assert back.dtype == kind and torch.equal(back.float(), theirs.float())


@pytest.mark.ci
def test_pytorch_owns_its_copy_and_gets_its_memory_back(s):
    import torch

    theirs = torch.ones(3)
    x = s.upload(theirs)
    gc.collect()
    assert theirs._use_count() == 1
    torch.from_dlpack(x).zero_()
    assert_same(x, np.ones(3, np.float32))
    with pytest.raises(BufferError, match="is a copy"):
        torch.from_dlpack(x, copy=False)


@pytest.mark.ci
def test_a_view_that_pytorch_negates_lazily_keeps_its_sign(s):
    import torch

    theirs = torch.tensor([1 + 2j, 3 - 4j]).conj().imag
    assert theirs.is_neg()
    assert_same(s.upload(theirs), np.float32([-2, 4]))
