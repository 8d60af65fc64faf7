"""The chart refuses values that would give an open or a broken pool."""

import json

import pytest
from deploy.programs import Refused, output

from deploy import manifests

pytestmark = pytest.mark.ci


def test_helm_finds_no_fault(tmp_path):
    (tmp_path / "values.json").write_text(json.dumps(manifests.FULL_VALUES))
    output("helm", "lint", "--strict", manifests.CHART, f"--values={tmp_path}/values.json")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": ""}, "set image"),
        ({"tokenSecret": ""}, "set tokenSecret"),
        ({"replicas": 17}, "above maxReplicas"),
        ({"tlsSecrets": "tls"}, "tlsSecrets"),
        ({"flags": {"replica": "one"}}, "flags.replica is the chart's"),
        ({"flags": {"pool": False}}, "flags.pool is the chart's"),
        ({"volumes": {"models": {"mark": "mmap"}}}, "source"),
    ],
)
def test_bad_values_are_refused(values, message):
    with pytest.raises(Refused, match=message):
        manifests.chart(manifests.LEAST_VALUES | values)


def test_a_release_name_that_would_break_session_ids_is_refused():
    with pytest.raises(Refused, match="no dot"):
        manifests.chart(manifests.LEAST_VALUES, release="pool.v2")
