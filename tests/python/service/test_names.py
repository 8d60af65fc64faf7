"""Tensors are immutable, names are variables, and `shared/` belongs to the server."""

import numpy as np
import pytest
from service.observing import MIB, eventually, names, server_bytes, session_bytes
from wire import refused, step

X = np.arange(6, dtype=np.float32)


def create(caller, name, fill=1, **fields):
    return caller.call("Create", name=name, dtype="DTYPE_F32", fill=fill, **fields).tensor


def test_rebinding_a_name_leaves_views_of_its_old_tensor_alone(session):
    first = session.upload("x", X)
    session.call("View", name="view", input="x", reshape={"shape": [2, 3]})
    second = session.upload("x", -X)
    assert 0 < first.version != second.version
    assert session.call("GetTensor", name="x").tensor == second
    np.testing.assert_array_equal(session.download("x"), -X)
    np.testing.assert_array_equal(session.download("view"), X.reshape(2, 3))


def test_versions_and_generated_names_are_never_reused(session):
    handles = []
    for name in ["x", ""] * 20:
        handles.append(create(session, name))
        session.call("Release", names=[handles[-1].name])
    assert len({handle.version for handle in handles}) == 40
    assert len({handle.name for handle in handles}) == 21


def test_a_version_from_before_a_restart_does_not_match(start):
    old = create(start("--replica=a"), "shared/x")
    restarted = start("--replica=a")
    create(restarted, "shared/x")
    with refused("VERSION_MISMATCH", "ABORTED"):
        create(restarted, "shared/x", if_version={"shared/x": old.version})


def test_a_generated_name_can_be_read_but_not_bound(session):
    generated = create(session, "", fill=7).name
    assert generated.startswith("%")
    for name in (generated, "%future"):
        with refused("INVALID_NAME"):
            create(session, name)
    assert session.download(generated) == 7


@pytest.mark.parametrize("name", ["a b", "größe/重み", "line\nbreak", "../x", "sharedx", "a%"])
def test_a_name_is_any_text(session, name):
    assert session.upload(name, X).name == name
    np.testing.assert_array_equal(session.download(name), X)


def test_an_unknown_name_is_named_in_the_error(session):
    for look_up in (
        lambda: session.call("GetTensor", name="missing"),
        lambda: session.call("GetProgram", name="missing"),
        lambda: session.call("Transpose", input="missing"),
        lambda: session.run(fetch=["missing"]),
        lambda: session.run(program="missing"),
        lambda: session.download("missing"),
    ):
        with refused("NAME_NOT_FOUND", "NOT_FOUND", naming="missing"):
            look_up()


def test_a_handle_describes_its_view_and_the_storage_behind_it(session):
    whole = session.upload("x", np.zeros((4, 6), np.float32))
    assert (whole.strides, whole.offset, whole.contiguous) == ([6, 1], 0, True)
    ranges = [{"axis": 0, "start": 1, "stop": 3}, {"axis": 1, "step": -2}]
    part = session.call("View", name="part", input="x", slice={"ranges": ranges}).tensor
    assert (part.name, part.dtype, part.device) == ("part", whole.dtype, "cpu")
    assert (part.shape, part.strides, part.offset, part.contiguous) == ([2, 3], [6, -2], 11, False)
    assert (part.size_bytes, part.storage_bytes, part.mapped) == (24, 96, False)


def test_shared_names_are_read_by_everyone_and_outlive_sessions(alone):
    with alone.session() as writer:
        writer.upload("shared/x", X)
    with alone.session() as reader:
        np.testing.assert_array_equal(reader.download("shared/x"), X)
    np.testing.assert_array_equal(alone.fetch([step("negative", "y", input="shared/x")])[0], -X)


def test_shared_names_are_bound_and_released_without_a_session(alone):
    alone.upload("shared/x", X)
    alone.run([step("negative", "y", input="shared/x")], keep={"y": "shared/y"})
    assert alone.call("Release", names=["shared/x"]).released_count == 1
    assert list(names(alone)) == ["shared/y"]


@pytest.mark.parametrize("way", ["upload", "create", "rename"])
def test_shared_storage_counts_against_the_server_alone(alone, way):
    with alone.session() as session:
        empty = session_bytes(session)
        if way == "create":
            create(session, "shared/x", shape=[MIB])
        else:
            session.upload("x" if way == "rename" else "shared/x", np.zeros(MIB, np.float32))
        if way == "rename":
            session.run(keep={"x": "shared/x"}, release=["x"])
        eventually(lambda: session_bytes(session) == empty)
    assert 4 * MIB <= server_bytes(alone) < 4.1 * MIB
    alone.call("Release", prefix="shared/")
    eventually(lambda: server_bytes(alone) == 0)


def test_a_shared_upload_may_pass_the_sessions_limit(alone):
    with alone.session(memory_limit_bytes=MIB) as session:
        assert session.upload("shared/x", np.zeros(4 * MIB, np.uint8)).size_bytes == 4 * MIB


def test_release_counts_what_it_dropped_and_ignores_the_rest(session):
    for name in ("a", "b", "layer/0", "layer/1", "layers"):
        create(session, name)
    released = session.call("Release", names=["a", "a", "missing", "layer/0"], prefix="layer/")
    assert released.released_count == 3
    assert list(names(session, "b")) + list(names(session, "layer")) == ["b", "layers"]


@pytest.mark.parametrize("prefix", ["", "s", "shared"])
def test_a_prefix_reaches_shared_names_only_if_it_says_so(alone, prefix):
    with alone.session() as session:
        create(session, "shared/x")
        create(session, "sharedx")
        assert session.call("Release", prefix=prefix).released_count == 1
        assert list(names(session)) == ["shared/x"]


def test_a_release_with_no_prefix_given_drops_nothing(session):
    create(session, "x")
    assert session.call("Release").released_count == 0


def pages(caller, **fields):
    token = ""
    while True:
        page = caller.call("List", page_token=token, **fields)
        yield [handle.name for handle in [*page.tensors, *page.programs]]
        if not (token := page.next_page_token):
            return


def bind_all(session, wanted):
    steps = [step("create", f"v{i}", dtype="u8", fill=0) for i in range(len(wanted))]
    session.run(steps, keep={f"v{i}": name for i, name in enumerate(wanted)})


@pytest.mark.parametrize("page_size", [1, 2, 3, 7, 8])
def test_list_pages_through_session_and_shared_names_in_byte_order(alone, page_size):
    wanted = ["é", "z", "shared/b", "shared/a", "shared", "a", "B"]
    with alone.session() as session:
        bind_all(session, wanted)
        listed = list(pages(session, page_size=page_size))
    assert all(len(page) == page_size for page in listed[:-1])
    assert [name for page in listed for name in page] == sorted(wanted, key=str.encode)


def test_list_keeps_to_its_prefix_and_sets_programs_apart(alone):
    with alone.session() as session:
        bind_all(session, ["l", "m/a", "m/c", "n"])
        session.call("RegisterProgram", name="m/b", parameters=["x"], results=["x"])
        assert list(pages(session, prefix="m/", page_size=2)) == [["m/a", "m/b"], ["m/c"]]
        page = session.call("List", prefix="m/")
    assert [handle.name for handle in page.programs] == ["m/b"]


@pytest.mark.parametrize("page_size", [0, 5000])
def test_a_page_holds_at_most_a_thousand_names(session, page_size):
    bind_all(session, [f"n{i}" for i in range(1001)])
    assert [len(page) for page in pages(session, prefix="n", page_size=page_size)] == [1000, 1]


def test_paging_survives_the_release_of_names_already_seen(session):
    bind_all(session, [f"n{i}" for i in range(6)])
    seen = []
    for page in pages(session, prefix="n", page_size=2):
        seen += page
        session.call("Release", names=page)
    assert seen == [f"n{i}" for i in range(6)]
