"""A GPU's memory is limited, reserved first and given back. These run on stand-ins for GPUs."""

import numpy as np
import pytest
from service.in_flight import OpenUpload
from service.observing import MIB, eventually, names
from wire import refused, step

pytestmark = pytest.mark.ci


def hold(caller, name, size):
    caller.upload(name, np.zeros(size, np.uint8))


def used(caller):
    return {each.name: each.memory_used_bytes for each in caller.call("GetServerInfo").devices}


def test_the_limit_holds_for_each_gpu_and_the_session_lives(on_stand_in, driver):
    caller = on_stand_in("--device-memory-limit=8MiB")
    with caller.session(device="cuda:0") as session, caller.session(device="cuda:1") as other:
        hold(session, "x", 5 * MIB)
        hold(other, "x", 5 * MIB)
        driver.calls()
        with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED", naming="cuda:0"):
            session.run([step("copy", "y", input="x")], keep={"y": "y"})
        with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
            hold(session, "y", 5 * MIB)
        assert driver.calls() == []
        assert used(caller)["cuda:0"] == 5 * MIB > used(caller)["cpu"]
        session.call("Release", names=["x"])
        hold(session, "y", 8 * MIB)
    eventually(lambda: not any(used(caller).values()))


def test_a_sessions_own_limit_holds_on_a_gpu(on_gpu, gpu):
    with on_gpu().session(device=gpu, memory_limit_bytes=2 * MIB) as session:
        hold(session, "x", MIB)
        with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
            hold(session, "y", 2 * MIB)


def test_a_card_that_others_have_filled_is_out_of_memory_and_the_session_lives(on_stand_in):
    caller = on_stand_in("--device-memory-limit=1GiB", memory=8 * MIB)
    with caller.session(device="cuda:0") as session:
        hold(session, "x", 3 * MIB)
        before = names(session)
        copies = [step("copy", "y", input="x"), step("copy", "z", input="x")]
        with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED", naming="step 1 (copy)"):
            session.run(copies, keep={"y": "x", "z": "z"})
        with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
            hold(session, "y", 6 * MIB)
        assert names(session) == before and used(caller)["cuda:0"] == 3 * MIB
        session.run(copies[:1], keep={"y": "y"})
        assert not session.download("y").any()


def test_all_memory_goes_back_to_the_card(on_stand_in, driver):
    caller = on_stand_in("--device=cuda:0")
    with caller.session() as session:
        session.upload("w", np.ones((64, 64), np.float32))
        session.call("MatMul", name="y", a="w", b="w")
        session.fetch([step("argsort", "i", input="y"), step("take", "z", input="w", indices="i")])
        unfinished = OpenUpload(session, "u", MIB).send(chunk=bytes(100))
        eventually(lambda: used(caller)["cuda:0"] > MIB)
    unfinished.cancel()
    eventually(lambda: "cuMemPoolTrimTo 0" in driver.log.read_text())
    calls = [call.split() for call in driver.calls()]
    taken, given = (
        sorted(call[1] for call in calls if call[0] == name)
        for name in ("cuMemAllocAsync", "cuMemFreeAsync")
    )
    assert taken == given and len(taken) > 5


def test_a_dry_run_gives_the_peak_that_a_run_needs(on_stand_in):
    steps = [
        step("random_normal", "x", shape=[300, 700]),
        step("sort", "s", input="x"),
        step("matmul", "y", a="s", b="x", transpose_b=True),
        step("var", "v", input="y"),
    ]
    peak = on_stand_in("--device=cuda:0").run(steps, fetch=["v"], dry_run=True).peak_bytes
    # The driver rounds each allocation up.
    on_stand_in("--device=cuda:0", f"--device-memory-limit={peak}", memory=peak + 4096).fetch(steps)
    with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
        on_stand_in("--device=cuda:0", f"--device-memory-limit={peak - 1}").fetch(steps)
