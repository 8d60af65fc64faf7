"""No program, however odd, meets a bug. Refusals alone would prove little, so many must run."""

import random

import grpc
import numpy as np
import pytest
from properties.outcomes import attempt
from properties.steps import CALLEE, OPS, TABLE, TOKENIZER, add_step
from service.observing import eventually
from tenside.v1 import service_pb2, table_pb2
from tiny_files import write_tokenizer
from wire import dtype_name

RUNS_OF_EACH_OP = 16
MAX_ATTEMPTS = 3000
STRING_ATTEMPTS = 12
CHAINS, CHAIN_ATTEMPTS = 60, 25


@pytest.fixture
def session(start, seed, tmp_path):
    """Its limits end the work on a huge broadcast early. Many threads multiply scratch space."""
    instruction_set = ["avx512", "avx2", "portable"][seed % 3]
    flags = ["--memory-limit=64MiB", "--max-run-time=30ms", "--threads=8"]
    flags.append(f"--volume=v={tmp_path}")
    with start(*flags, f"--max-instruction-set={instruction_set}").session() as opened:
        opened.call("RegisterProgram", **CALLEE)
        opened.stub.CreateTable(table_pb2.CreateTableRequest(**TABLE), metadata=opened.metadata)
        eventually(lambda: imports_in_time(opened, write_tokenizer(tmp_path).name))
        yield opened


def imports_in_time(session, path):
    """On a busy machine, even a small import may not start within the limit on a run's time."""
    try:
        session.call("Import", volume="v", path=path, name=TOKENIZER)
    except grpc.RpcError as error:
        assert error.code() == grpc.StatusCode.DEADLINE_EXCEEDED, error
        return False
    return True


def run(session, rng, request, outputs):
    """The handles of the outputs, or None if the program was refused."""
    sent = service_pb2.RunRequest(keep={name: f"kept{nth}" for nth, name in enumerate(outputs)})
    sent.MergeFrom(request)
    if rng.random() < 0.3:
        sent.fetch.extend(outputs)
        sent.as_values = rng.random() < 0.5
    reply = attempt(session, "Run", sent)
    return reply and reply.tensors


def test_each_op_runs_or_refuses_whatever_it_is_given(session, seed):
    attempts = 0
    for op in OPS:
        rng, runs = random.Random(f"{seed} {op}"), 0
        for _ in range(MAX_ATTEMPTS):
            request = service_pb2.RunRequest()
            outputs = add_step(rng, request, op)
            runs += run(session, rng, request, outputs) is not None
            attempts += 1
            if runs == RUNS_OF_EACH_OP:
                break
        assert runs == RUNS_OF_EACH_OP, f"{op} is hardly ever valid; give steps.py a hint"
    assert len(OPS) * RUNS_OF_EACH_OP > attempts / 6


def test_each_op_runs_or_refuses_when_it_is_given_strings(session, seed):
    ran = set()
    for op in OPS:
        rng = random.Random(f"{seed} {op} on strings")
        for _ in range(STRING_ATTEMPTS):
            request = service_pb2.RunRequest()
            if run(session, rng, request, add_step(rng, request, op, dtype="string")) is not None:
                ran.add(op)
    assert {"copy", "slice", "equal", "isin", "tokenize", "decode_image"} <= ran
    assert not {"add", "sort", "to_dtype", "bitcast", "as_strided"} & ran


def compare_with_passes(session, program, name):
    """Whether a value could be fetched both as written and from a stored program, which agree."""
    fields = dict(inputs=program.inputs, fetch=[name], as_values=True)
    as_written = service_pb2.RunRequest(steps=program.steps, time_steps=True, **fields)
    if not (want := attempt(session, "Run", as_written)):
        return False
    session.call(
        "RegisterProgram", name="p", parameters=program.inputs, steps=program.steps, results=[name]
    )
    if not (got := attempt(session, "Run", service_pb2.RunRequest(program="p", **fields))):
        return False
    want, got = want.outputs[name], got.outputs[name]
    assert (got.dtype, got.shape, got.int_values) == (want.dtype, want.shape, want.int_values)
    assert got.string_values == want.string_values
    np.testing.assert_array_equal(got.values, want.values, err_msg=str(program))
    return True


def test_steps_on_the_results_of_others_are_refused_or_give_the_same_when_stored(session, seed):
    accepted = compared = 0
    for chain in range(CHAINS):
        rng, program, values = random.Random(f"{seed} {chain}"), service_pb2.RunRequest(), {}
        for _ in range(CHAIN_ATTEMPTS):
            longer = service_pb2.RunRequest()
            longer.CopyFrom(program)
            outputs = add_step(rng, longer, rng.choice(OPS), values)
            if handles := run(session, rng, longer, outputs):
                program, accepted = longer, accepted + 1
                for name in outputs:
                    values[name] = dtype_name(handles[name].dtype), list(handles[name].shape)
        compared += sum(compare_with_passes(session, program, name) for name in list(values)[-4:])
    assert accepted > CHAINS * CHAIN_ATTEMPTS / 4
    assert compared > CHAINS * 2
