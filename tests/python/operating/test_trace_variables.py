"""The standard OTEL_* variables mean what OpenTelemetry's specification says."""

import os
import subprocess

import grpc
import pytest
from operating.collector import Collector
from operating.test_traces import PARENT, TRACE
from service.observing import PATIENCE, eventually
from wire import Caller

pytestmark = pytest.mark.ci

ENDPOINT = "EXPORTER_OTLP_ENDPOINT"
# What `run` calls: with no parent, with a sampled one, and with one that is not sampled.
ROOT, SAMPLED, UNSAMPLED = "CreateSession", "List", "GetServerInfo"


def environment(variables):
    return os.environ | {f"OTEL_{name}": str(value) for name, value in variables.items()}


@pytest.fixture
def run(start):
    """Makes three calls on a server with these flags and OTEL_ variables. Gives its warnings."""

    def run(*flags, **variables):
        caller = start(*flags, env=environment(variables), stderr=subprocess.PIPE)
        caller.call(ROOT)
        for method, sampled in [(SAMPLED, "01"), (UNSAMPLED, "00")]:
            child = Caller(caller.channel)
            child.metadata.append(("traceparent", f"00-{TRACE}-{PARENT}-{sampled}"))
            child.call(method)
        caller.channel.close()
        caller.server.process.terminate()
        _, log = caller.server.process.communicate(timeout=PATIENCE)
        assert caller.server.process.returncode == 0
        return "\n".join(line for line in log.splitlines() if " INFO " not in line)

    return run


@pytest.fixture
def traced(run, collector):
    """`run` with the collector in the flag."""
    return lambda **variables: run(f"--otlp-endpoint={collector.url}", **variables)


def test_the_endpoints_variable_turns_traces_on(run, collector):
    assert run(**{ENDPOINT: collector.url}) == ""
    assert set(collector.spans()) == {ROOT, SAMPLED}


def test_an_endpoint_without_a_scheme_is_plain_if_it_is_insecure(run, collector):
    assert run(**{ENDPOINT: collector.address}, EXPORTER_OTLP_INSECURE="TRUE") == ""
    assert collector.spans()


def test_the_endpoint_for_traces_wins_over_the_general_one(run, collector):
    with Collector() as general:
        run(**{ENDPOINT: general.url}, EXPORTER_OTLP_TRACES_ENDPOINT=collector.url)
    assert collector.spans() and not general.spans()


@pytest.mark.parametrize("given_as", ["flag", "variable"])
def test_tensides_own_setting_wins(run, collector, monkeypatch, given_as):
    flags = [f"--otlp-endpoint={collector.url}"] * (given_as == "flag")
    if not flags:
        monkeypatch.setenv("TENSIDE_OTLP_ENDPOINT", collector.url)
    with Collector() as other:
        run(
            *flags,
            EXPORTER_OTLP_TRACES_ENDPOINT=other.url,
            EXPORTER_OTLP_PROTOCOL="http/protobuf",
            TRACES_EXPORTER="none",
        )
    assert collector.spans() and not other.spans()


@pytest.mark.parametrize(
    ("value", "is_disabled", "warns"),
    [("true", True, False), ("TRUE", True, False), ("false", False, False), ("1", False, True)],
)
def test_the_sdk_can_be_disabled(traced, collector, value, is_disabled, warns):
    assert ("OTEL_SDK_DISABLED" in traced(SDK_DISABLED=value)) == warns
    assert bool(collector.spans()) != is_disabled


def test_the_exporter_can_be_none(run, collector):
    assert run(**{ENDPOINT: collector.url}, TRACES_EXPORTER="none") == ""
    assert not collector.spans()


def test_an_empty_variable_is_unset(run, collector):
    names = """SDK_DISABLED SERVICE_NAME RESOURCE_ATTRIBUTES TRACES_EXPORTER TRACES_SAMPLER
        PROPAGATORS BSP_MAX_QUEUE_SIZE CONFIG_FILE""".split()  # noqa: SIM905
    for option in ("ENDPOINT", "HEADERS", "INSECURE", "PROTOCOL", "TIMEOUT", "COMPRESSION"):
        names.append(f"EXPORTER_OTLP_TRACES_{option}")
    general = {ENDPOINT: collector.address, "EXPORTER_OTLP_INSECURE": "true"}
    assert run(**dict.fromkeys(names, ""), **general, EXPORTER_OTLP_HEADERS="key=a") == ""
    assert set(collector.spans()) == {ROOT, SAMPLED}
    assert (collector.resource()["service.name"], collector.headers["key"]) == ("tenside", "a")


@pytest.mark.parametrize(
    ("name", "value", "is_traced"),
    [
        ("EXPORTER_OTLP_PROTOCOL", "http/protobuf", False),
        ("EXPORTER_OTLP_TRACES_PROTOCOL", "http/json", False),
        ("EXPORTER_OTLP_TRACES_ENDPOINT", "ftp://secret@127.0.0.1", False),
        ("TRACES_EXPORTER", "zipkin", False),
        ("TRACES_EXPORTER", "otlp,console", True),
        ("EXPORTER_OTLP_PROTOCOL", "pigeon\nforged", True),
        ("EXPORTER_OTLP_TIMEOUT", "10s", True),
        ("EXPORTER_OTLP_COMPRESSION", "brotli", True),
        ("EXPORTER_OTLP_HEADERS", "authorization: secret", True),
        ("RESOURCE_ATTRIBUTES", "a=1,b", True),
        ("TRACES_SAMPLER", "xray", True),
        ("PROPAGATORS", "b3", True),
        ("BSP_MAX_QUEUE_SIZE", "0", True),
        ("BSP_MAX_QUEUE_SIZE", str(1 << 40), True),
        ("BSP_MAX_EXPORT_BATCH_SIZE", "0", True),
        ("BSP_SCHEDULE_DELAY", "-1", True),
        ("CONFIG_FILE", "otel.yaml", True),
        ("METRICS_EXPORTER", "otlp", True),
    ],
)
def test_what_is_not_followed_is_named_in_one_warning(run, collector, name, value, is_traced):
    [warning] = run(**{ENDPOINT: collector.url, name: value}).splitlines()
    assert f"OTEL_{name}" in warning and "secret" not in warning
    assert set(collector.spans()) == ({ROOT, SAMPLED} if is_traced else set())


def test_headers_are_decoded_and_those_for_traces_win(traced, collector):
    traced(
        EXPORTER_OTLP_HEADERS="general=1",
        EXPORTER_OTLP_TRACES_HEADERS="Authorization=Basic%20a2V5==, team = search",
    )
    assert collector.headers.items() >= {"authorization": "Basic a2V5==", "team": "search"}.items()
    assert "general" not in collector.headers


@pytest.mark.parametrize("compression", ["gzip", "none"])
def test_spans_can_be_compressed(run, compression):
    # This collector refuses messages in gzip.
    no_gzip = ("grpc.compression_enabled_algorithms_bitset", 1 << grpc.Compression.NoCompression)
    with Collector() as stock, Collector(options=[no_gzip]) as plain:
        for collector in (stock, plain):
            run(f"--otlp-endpoint={collector.url}", EXPORTER_OTLP_COMPRESSION=compression)
    assert stock.spans()
    assert bool(plain.spans()) == (compression == "none")


def test_certificates_give_mutual_tls(run, ca):
    served, own = ca.issue(), ca.issue()
    pair = (served.key.read_bytes(), served.cert.read_bytes())
    with Collector(grpc.ssl_server_credentials([pair], ca.cert.read_bytes(), True)) as collector:
        variables = {ENDPOINT: collector.address, "EXPORTER_OTLP_CLIENT_CERTIFICATE": own.cert}
        warnings = run(**variables, EXPORTER_OTLP_CERTIFICATE=ca.cert.parent / "missing")
        assert "traces are off: cannot read OTEL_EXPORTER_OTLP_CERTIFICATE" in warnings
        run(**variables, EXPORTER_OTLP_CERTIFICATE=ca.cert, EXPORTER_OTLP_CLIENT_KEY=own.key)
    assert collector.spans()


@pytest.mark.parametrize(("name", "expected"), [("", "listed"), ("named", "named")])
def test_resource_attributes_are_decoded_and_override_defaults(traced, collector, name, expected):
    listed = "service.name=listed,service.instance.id=pod-1,team=a%2Cb%20c"
    traced(SERVICE_NAME=name, RESOURCE_ATTRIBUTES=listed)
    wanted = {"service.name": expected, "service.instance.id": "pod-1", "team": "a,b c"}
    assert collector.resource().items() >= wanted.items()
    assert collector.resource()["telemetry.sdk.language"] == "rust"


@pytest.mark.parametrize(
    ("sampler", "ratio", "expected"),
    [
        ("ALWAYS_ON", "", {ROOT, SAMPLED, UNSAMPLED}),
        ("always_off", "", set()),
        ("traceidratio", "0", set()),
        ("traceidratio", "", {ROOT, SAMPLED, UNSAMPLED}),
        ("traceidratio", "-1", {ROOT, SAMPLED, UNSAMPLED}),
        ("parentbased_always_off", "", {SAMPLED}),
        ("parentbased_traceidratio", "0", {SAMPLED}),
    ],
)
def test_the_sampler_chooses_the_spans(traced, collector, sampler, ratio, expected):
    warnings = traced(TRACES_SAMPLER=sampler, TRACES_SAMPLER_ARG=ratio)
    assert set(collector.spans()) == expected
    assert bool(warnings) == (ratio == "-1")


@pytest.mark.parametrize(
    ("propagators", "continues"),
    [("none", False), ("baggage", False), ("b3, TraceContext", True)],
)
def test_propagators_decide_whether_a_trace_continues(traced, collector, propagators, continues):
    traced(PROPAGATORS=propagators)
    assert (collector.spans()[SAMPLED].trace_id.hex() == TRACE) == continues


@pytest.mark.parametrize("name", ["ATTRIBUTE_COUNT_LIMIT", "SPAN_ATTRIBUTE_COUNT_LIMIT"])
def test_attributes_can_be_limited(traced, collector, name):
    traced(**{name: 2})
    assert len(collector.spans()[ROOT].attributes) == 2


def test_batches_have_their_size(traced, collector):
    traced(BSP_MAX_EXPORT_BATCH_SIZE=1)
    assert len(collector.requests) == 2


def test_a_timeout_of_zero_is_none(start, collector):
    collector.answers.clear()
    variables = {"EXPORTER_OTLP_TIMEOUT": 0, "BSP_SCHEDULE_DELAY": 1}
    start(f"--otlp-endpoint={collector.url}", env=environment(variables)).call(ROOT)
    eventually(collector.spans)
    assert not collector.abandoned.wait(0.5)


@pytest.mark.parametrize("name", ["EXPORTER_OTLP_TIMEOUT", "BSP_EXPORT_TIMEOUT"])
def test_an_export_is_given_up_after_its_timeout(start, collector, name):
    collector.answers.clear()
    variables = {"EXPORTER_OTLP_TIMEOUT": 600_000, "BSP_SCHEDULE_DELAY": 1} | {name: 1000}
    start(f"--otlp-endpoint={collector.url}", env=environment(variables)).call(ROOT)
    assert collector.abandoned.wait(PATIENCE)
