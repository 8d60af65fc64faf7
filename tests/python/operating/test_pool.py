"""A server that is one of several replicas."""

import json

import numpy as np
from operating.monitoring import MONITOR, Monitor
from service.observing import PATIENCE, eventually
from wire import Caller, refused


def test_shared_changes_by_preload_alone(start, tmp_path):
    create = {"outputs": ["w"], "create": {"dtype": "DTYPE_F32", "shape": [1], "fill": 1}}
    preload = {"runs": [{"steps": [create], "keep": {"w": "shared/w"}}]}
    (tmp_path / "preload.json").write_text(json.dumps(preload))
    caller = start("--pool", "--store=memory", f"--preload={tmp_path}/preload.json")
    with caller.session() as session:
        for each in (caller, session):
            with refused("NO_STORE", "FAILED_PRECONDITION", naming="pool"):
                each.upload("shared/w", np.zeros(1))
            with refused("NO_STORE", "FAILED_PRECONDITION", naming="pool"):
                each.call("Release", prefix="shared/")
            with refused("NO_STORE", "FAILED_PRECONDITION", naming="pool"):
                each.run(keep={"shared/w": "shared/other"})
        session.upload("w", np.zeros(1))
    assert caller.download("shared/w") == [1]


def test_a_leaving_replica_takes_no_session_and_serves_its_own_until_they_close(start):
    caller = start("--pool", "--shutdown-grace=10m", MONITOR)
    monitor = Monitor(caller.server)
    with caller.session() as session:
        caller.server.process.terminate()
        eventually(lambda: monitor.get("/readyz")[0] == 503)
        assert monitor.get("/livez")[0] == 200
        with refused("DRAINING", "UNAVAILABLE"):
            caller.call("CreateSession")
        session.upload("x", np.ones(1))
        assert session.download("x") == [1]
        caller.call("List")
    assert caller.server.process.wait(PATIENCE) == 0


def test_a_session_keeps_it_no_longer_than_the_grace(start):
    caller = start("--pool", "--shutdown-grace=500ms")
    Caller(caller.channel, caller.call("CreateSession").session.id).call("GetSession")
    caller.server.process.terminate()
    assert caller.server.process.wait(PATIENCE) == 0
