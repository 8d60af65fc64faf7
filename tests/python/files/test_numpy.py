import io
import string
import struct
import warnings
import zipfile

import numpy as np
import pytest
from files.samples import IN_NUMPY, assert_same_arrays, sample
from wire import NUMPY_DTYPES, refused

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


@pytest.mark.parametrize("method", [12, 14, 101], ids=["bzip2", "lzma", "unknown"])
def test_a_compression_that_numpy_does_not_write_is_the_files_fault(way_in, folder, method):
    np.savez(folder / "x.npz", w=sample(3))
    content = bytearray((folder / "x.npz").read_bytes())
    content[8] = content[content.rindex(b"PK\1\2") + 10] = method
    (folder / "x.npz").write_bytes(content)
    assert "compression method" in way_in.refusal("x.npz")


def test_an_archive_with_a_64_bit_footer_loads(way_in, folder, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 0)
    np.savez(folder / "x.npz", w=sample(3))
    assert b"PK\6\6" in (folder / "x.npz").read_bytes()
    way_in.load("x.npz")
    assert_same_arrays(way_in.arrays(), {"w": sample(3)})


@pytest.mark.parametrize(("members", "spare"), [(2**32, 0), (1, 2**38)])
def test_a_footer_that_claims_more_than_memory_holds_is_refused(start, folder, members, spare):
    place, directory = 64 * members, 46 * members
    footer = (b"PK\6\6", 44 + spare, 45, 45, 0, 0, members, members, directory, members)
    with open(folder / "x.npz", "wb") as file:
        file.write(b"PK\3\4")
        # The gaps are holes, which take no room on the disk.
        file.seek(place)
        file.write(struct.pack("<4sQHHIIQQQQ", *footer))
        file.seek(spare, 1)
        file.write(struct.pack("<4sIQI", b"PK\6\7", 0, place, 1))
        file.write(b"PK\5\6" + bytes(4) + b"\xff" * 12 + bytes(2))
    caller = start(f"--volume=v={folder}")
    with refused("LIMIT_EXCEEDED", naming="list of members"):
        caller.call("Load", volume="v", path="x.npz", prefix="shared/")
    (folder / "x.npz").unlink()


def write_npy(path, header, data=bytes(range(24))):
    text = header.encode() + b"\n"
    path.write_bytes(b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text + data)


@pytest.mark.filterwarnings("ignore:.*Python 2")
@pytest.mark.parametrize(
    "header",
    [
        '{"shape":(2,3),"fortran_order":True,"descr":">i4"}',
        "{ 'descr' : 'u2' , 'fortran_order' : False , 'shape' : ( 12 , ) , }  ",
        "{'descr': '=i4', 'fortran_order': False, 'shape': (2L, 3L), }",
    ],
)
def test_a_header_from_another_writer_means_what_it_does_to_numpy(way_in, folder, header):
    write_npy(folder / "x.npy", header)
    way_in.load("x.npy")
    assert_same_arrays(way_in.arrays(), {"x": np.load(folder / "x.npy")})


@pytest.mark.parametrize(
    ("rest", "naming"),
    [
        (f"'shape': ({2**32}, {2**32})}}", "too many elements"),
        (f"'shape': (0, {2**63}, 4)}}", "too many elements"),
        (f"'shape': ({2**64},)}}", "in place of a size"),
        ("'shape': (-1,)}", "in place of a size"),
        ("'shape': (2 3)}", 'in place of ")"'),
        ("'shape': (6,)} 1", "in place of its end"),
        ("'shape': (6,), 'strides': (8,)}", 'unknown key "strides"'),
        ("}", 'no "shape"'),
    ],
)
def test_a_damaged_header_is_refused_saying_how(way_in, folder, rest, naming):
    write_npy(folder / "x.npy", "{'descr': '<f4', 'fortran_order': False, " + rest)
    assert naming in way_in.refusal("x.npy")


def descrs_that_numpy_reads():
    """Every name, letter, and letter with a size that NumPy takes for one of Tenside's dtypes."""
    letters = [*string.ascii_letters, "?"]
    codes = [letter + size for letter in letters for size in ("", "1", "2", "4", "8", "04")]
    names = [name for name in np.sctypeDict if isinstance(name, str)]
    wanted = {NUMPY_DTYPES[name].str for name in IN_NUMPY}
    for descr in (order + text for order in ("", *"<>=|") for text in codes + names):
        try:
            with warnings.catch_warnings(action="ignore"):
                dtype = np.lib.format.descr_to_dtype(descr)
        except TypeError:
            continue
        if dtype.kind in "biuf" and dtype.newbyteorder("=").str in wanted:
            yield descr


def test_every_spelling_of_a_dtype_means_what_it_does_to_numpy(way_in, folder):
    descrs = set(descrs_that_numpy_reads())
    assert {"float32", "<f", "?"} < descrs
    with zipfile.ZipFile(folder / "x.npz", "w") as archive:
        for descr in descrs:
            header = f"{{'descr': '{descr}', 'fortran_order': False, 'shape': (3,)}}"
            write_npy(folder / "x.npy", header, np.arange(3).astype(descr).tobytes())
            archive.write(folder / "x.npy", f"{descr}.npy")
    way_in.load("x.npz")
    assert_same_arrays(way_in.arrays(), dict(np.load(folder / "x.npz")))


def write_npz(path, members):
    """A member is a name, with an array or with bytes."""
    with zipfile.ZipFile(path, "w") as archive, warnings.catch_warnings(action="ignore"):
        for name, content in members:
            file = io.BytesIO()
            file.write(content) if isinstance(content, bytes) else np.save(file, content)
            archive.writestr(name, file.getvalue())


def test_a_member_is_an_array_whatever_its_name(way_in, folder):
    members = [("a.npy", sample(2)), ("b", sample(3)), ("c.NPY", sample(4)), ("folder/", b"")]
    write_npz(folder / "x.npz", members)
    way_in.load("x.npz")
    want = {name: np.load(folder / "x.npz")[name] for name in ("a", "b", "c.NPY")}
    assert_same_arrays(way_in.arrays(), want)


@pytest.mark.parametrize("content", [b"", b"{}", b"trained on Tuesday"])
def test_a_member_that_is_no_array_is_named_and_a_filter_leaves_it_out(way_in, folder, content):
    write_npz(folder / "x.npz", [("a.npy", sample(2)), ("notes.txt", content)])
    assert '"notes.txt": it is not a .npy file; a name filter' in way_in.refusal("x.npz")
    way_in.load("x.npz", include=["a"])
    assert_same_arrays(way_in.arrays(), {"a": sample(2)})


@pytest.mark.parametrize("twin", ["a.npy", "a"])
def test_two_members_of_one_name_are_refused(way_in, folder, twin):
    write_npz(folder / "x.npz", [("a.npy", sample(2)), (twin, sample(3))])
    assert "more than one" in way_in.refusal("x.npz")


@pytest.mark.parametrize("count", [0, 1])
def test_members_that_the_footer_does_not_count_are_not_dropped(way_in, folder, count):
    np.savez(folder / "x.npz", a=sample(2), b=sample(3))
    content = bytearray((folder / "x.npz").read_bytes())
    struct.pack_into("<HH", content, content.rindex(b"PK\5\6") + 8, count, count)
    (folder / "x.npz").write_bytes(content)
    assert "more members than" in way_in.refusal("x.npz")


def test_an_empty_archive_has_no_tensors(way_in, folder):
    np.savez(folder / "x.npz")
    way_in.load("x.npz")
    assert way_in.names() == []
