import numpy as np
import pytest
from files.samples import IN_NUMPY, assert_same_arrays, sample
from wire import refused

FORMS = {
    "plain": sample(3, 4, 5),
    "fortran": np.asfortranarray(sample(3, 4, 5)),
    "big-endian": sample(3, 4).astype(">f4"),
    "both": np.asfortranarray(sample(700, 300, dtype="i64").astype(">i8")),
    "scalar": sample(dtype="f64"),
    "empty": sample(2, 0),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_npy_has_the_values_that_numpy_reads(way_in, folder, form):
    np.save(folder / "x.npy", FORMS[form])
    way_in.load("x.npy")
    assert_same_arrays(way_in.arrays(), {"x": np.load(folder / "x.npy")})
    assert way_in.handle("x").contiguous


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)], ids=str)
def test_every_version_of_the_header_is_read(way_in, folder, version):
    with open(folder / "x.npy", "wb") as file:
        np.lib.format.write_array(file, sample(2, 3), version)
    way_in.load("x.npy")
    assert_same_arrays(way_in.arrays(), {"x": sample(2, 3)})


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_npz_has_the_values_that_numpy_reads(way_in, folder, save):
    arrays = FORMS | {name: sample(7, dtype=name) for name in IN_NUMPY} | {"couche/é": sample(1)}
    save(folder / "x.npz", **arrays)
    way_in.load("x.npz")
    assert_same_arrays(way_in.arrays(), dict(np.load(folder / "x.npz")))


@pytest.mark.parametrize(
    ("array", "naming"),
    [
        (np.array([{}, None]), "object array"),
        (np.zeros(2, [("a", "f4"), ("b", "i4")]), "structured"),
        (np.zeros(2, np.complex64), "c8"),
        (np.array(["text"]), "U4"),
    ],
    ids=["object", "structured", "complex", "text"],
)
@pytest.mark.parametrize(("save", "name"), [(np.save, "x.npy"), (np.savez, "x.npz")])
def test_arrays_that_are_not_tensors_are_called_what_they_are(
    way_in, folder, array, naming, save, name
):
    save(folder / name, array)
    assert naming in way_in.refusal(name)


def test_a_member_that_fails_its_checksum_is_not_bound(way_in, folder):
    np.savez(folder / "x.npz", w=sample(600, 1000))
    content = bytearray((folder / "x.npz").read_bytes())
    content[5000] ^= 1
    (folder / "x.npz").write_bytes(content)
    assert 'tensor "w"' in way_in.refusal("x.npz")


def test_an_archive_that_would_inflate_past_the_limit_is_refused_before_it_is_read(start, folder):
    np.savez_compressed(folder / "x.npz", zeros=np.zeros(256 << 20, np.uint8))
    caller = start("--memory-limit=32MiB", f"--volume=v={folder}")
    with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
        caller.call("Load", volume="v", path="x.npz", prefix="shared/")
    assert caller.server.memory("VmHWM") < 64 << 20
