"""A bad picture is named and costs nothing, and decoding is charged and can be stopped."""

import numpy as np
import pytest
from service.observing import MIB, detail, eventually, is_idle, names, server_bytes, session_bytes
from tiny_files import pixels, png
from wire import decode, refused, step, strings

GOOD = png(pixels(20, 30))
ONE = step("decode_image", "y", input="files")
MANY = step("decode_images", ["y", "sizes"], input="files", size=[4])
BAD = {
    "empty": b"",
    "a path": b"photos/cat.jpg",
    "another format": b"GIF89a\1\0\1\0\0\0\0;",
    "cut in its header": GOOD[:20],
    "cut in its rows": GOOD[:900],
    "a JPEG with no frame": b"\xff\xd8\xff\xd9",
    "a WebP with no chunk": b"RIFF\4\0\0\0WEBP",
    "no pixels": png(pixels(1, 1), claimed_size=(0, 5)),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_file_is_named_by_its_index_and_binds_nothing(session, kind):
    with refused("INVALID_DATA", naming="item 37") as caught:
        session.run([MANY], {"files": strings([GOOD] * 37 + [BAD[kind], GOOD])}, keep={"y": "y"})
    assert detail(caught.value).metadata["item"] == "37"
    with refused("INVALID_DATA", naming="(decode_image)"):
        session.run([ONE], {"files": strings(BAD[kind])}, keep={"y": "y"})
    assert (names(session), session_bytes(session)) == ({}, 0)


@pytest.mark.parametrize("size", [(10_001, 10_000), (1, 1_000_001), (2**31 - 1, 2**31 - 1)])
def test_a_picture_past_the_limit_is_refused_from_its_header(caller, size):
    # Under this limit, reserving room for the pixels would fail with MEMORY_LIMIT.
    with caller.session(memory_limit_bytes=MIB) as session:
        for decoder in (ONE, MANY):
            with refused("LIMIT_EXCEEDED", naming=str(size[1])):
                session.fetch([decoder], {"files": strings([png(pixels(1, 1), size)])})


def test_the_pixels_are_charged_and_a_resized_picture_takes_only_its_new_size(caller):
    inputs = {"files": strings(png(np.full((1000, 2000, 3), 7, np.uint8)))}
    with caller.session(memory_limit_bytes=4 * MIB) as session:
        with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
            session.run([ONE], inputs, keep={"y": "y"})
        small, sizes = session.fetch([MANY], inputs)
        assert (small == 7).all() and sizes.tolist() == [[1000, 2000]]
        assert session_bytes(session) == 0


def test_one_stored_program_decodes_pictures_of_any_size(session):
    steps = [ONE, step("transpose", "y", input="y", axes=[2, 0, 1])]
    session.call("RegisterProgram", name="p", parameters=["files"], steps=steps, results=["y"])
    for picture in [pixels(3, 5), pixels(5, 3), pixels(3, 5, seed=1)]:
        reply = session.run(program="p", inputs={"files": strings(png(picture))})
        np.testing.assert_array_equal(decode(reply.outputs["y"]), picture.transpose(2, 0, 1))


def test_a_dry_run_reads_no_file(session):
    inputs = {"files": strings(["no picture"])}
    assert session.run([ONE], inputs, fetch=["y"], dry_run=True).unknown_values == ["y"]
    planned = session.run([MANY], inputs, fetch=["y"], dry_run=True)
    assert (planned.is_partial, planned.outputs["y"].shape) == (False, [1, 4, 4, 3])


def test_the_run_time_limit_stops_a_long_batch(start):
    caller = start("--threads=2", "--max-run-time=300ms")
    repeat = step("broadcast_to", "files", input="files", shape=[10_000])
    with refused("RUN_TIME_LIMIT", "DEADLINE_EXCEEDED"):
        caller.fetch([repeat, MANY], {"files": strings(png(np.zeros((2000, 2000, 3), np.uint8)))})
    eventually(lambda: server_bytes(caller) < MIB and is_idle(caller.server))
