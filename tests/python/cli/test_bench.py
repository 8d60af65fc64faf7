import json
import re

from commands import Commands

QUICK = ("--duration=200ms", "--concurrency=3", "--size=67")


def test_it_reports_each_kind_of_work_and_leaves_nothing_behind(tenside, alone):
    manual = tenside.text("bench", "--help")
    summaries = tenside.json("bench", *QUICK)
    assert [each["work"] for each in summaries] == ["call", "matmul", "upload", "download"]
    for each in summaries:
        assert each["calls"] >= 3 and not each["errors"]
        assert 0 < each["p50Ms"] <= each["p90Ms"] <= each["p99Ms"]
        assert all(f"`{field}`" in manual for field in each)
    assert alone.call("GetServerInfo").session_count == 0
    assert re.search(r"^health +\d+", tenside.text("bench", "health", *QUICK), re.MULTILINE)


def test_it_fails_if_a_call_does_and_counts_the_reasons(start):
    caller = start("--max-steps=1")
    done = Commands(caller, caller.server.address).attempt("bench", "call", "--json", *QUICK)
    [summary] = json.loads(done.stdout)
    assert done.returncode == 1 and list(summary["errors"]) == ["LIMIT_EXCEEDED"]
