"""`swap` replaces every tensor under a prefix at once."""

import concurrent.futures

import numpy as np
import tenside as ts
from client.checks import assert_same, normal, refused


def names(s, prefix=""):
    return [handle.name for handle in s.list(prefix) if not handle.name.startswith("%")]


def test_the_new_set_takes_the_old_ones_place_and_programs_stay(s):
    s.bind({"m/a": [1], "m/old": [2], "more": [3]})
    s.program(lambda x: x + s["m/a"], "m/run")
    swapped = s.swap("m/", {"a": normal(2), "b": s["m/old"]})
    assert names(s, "m") == ["m/a", "m/b", "m/run", "more"]
    assert {key: x.name for key, x in swapped.items()} == {"a": "m/a", "b": "m/b"}
    assert_same([s["m/a"], s["m/b"]], [normal(2), np.int64([2])])
    assert s.swap("m/", {}) == {} and names(s, "m") == ["m/run", "more"]


def test_a_prefix_reaches_shared_names_only_from_inside_shared(s):
    s.bind({"shared/swapped/a": [1], "same": [2]})
    s.swap("s", {})
    assert names(s, "s") == ["shared/swapped/a"]
    s.swap("shared/swapped/", {})
    assert names(s, "s") == []


def test_a_swap_that_fails_changes_nothing(s):
    s["m/a"] = [1]
    with refused(ts.Aborted, "VERSION_MISMATCH"):
        s.swap("m/", {"b": [2]}, if_version={"m/a": 0})
    with refused(ts.InvalidArgument, "LIMIT_EXCEEDED"):
        s.swap("m/", {"b": [2], "c" * 600: [3]})
    for prefix in ("", "%"):
        with refused(ts.InvalidArgument, "INVALID_NAME"):
            s.swap(prefix, {})
    assert names(s, "m/") == ["m/a"]


def test_readers_see_whole_sets_while_writers_race(s):
    s.swap("m/", {"a": [0], "b": [0]})
    difference = s.program(lambda: s["m/a"] - s["m/b"])

    def write(writer):
        for turn in range(100 * writer, 100 * writer + 25):
            s.swap("m/", {"a": [turn], "b": [turn], f"only{turn}": [turn]})

    def read():
        for _ in range(100):
            assert difference() == 0 and len(s.list("m/")) <= 3

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for done in [pool.submit(read), *(pool.submit(write, writer) for writer in range(3))]:
            done.result()
    assert names(s, "m/") == ["m/a", "m/b", f"m/only{s['m/a'].item()}"]


def test_a_swap_whose_handles_pass_four_mib_succeeds(s):
    one = s.upload(np.float32([1]))
    keys = [f"{nth}.{'w' * 480}" for nth in range(9000)]
    assert len(s.swap("wide/", dict.fromkeys(keys, one))) == 9000
    assert s.release(prefix="wide/") == 9000
