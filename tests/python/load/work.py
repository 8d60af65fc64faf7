"""The soak's ordinary work. Each function makes a few calls and checks every answer exactly."""

import hashlib

import numpy as np
from service.observing import KIB, MIB
from tenside.v1 import service_pb2
from wire import decode, encode, raw, step

NOISE = memoryview(np.random.default_rng(0).bytes(64 * MIB))

# Small whole numbers, whose products and sums f32 holds exactly.
ROWS = np.random.default_rng(1).integers(-8, 9, (2048, 512)).astype(np.float32)
WEIGHTS = np.random.default_rng(2).integers(-8, 9, (512, 512)).astype(np.float32)
PRODUCT = ROWS @ WEIGHTS.T
PAIR = ["shared/left", "shared/right"]


def share(caller):
    """Binds what the work expects under shared/."""
    caller.upload("shared/weights", WEIGHTS)
    steps = [step("matmul", "y", a="x", b="shared/weights", transpose_b=True)]
    caller.call("RegisterProgram", name="shared/layer", parameters="x", steps=steps, results="y")
    for name in PAIR:
        caller.upload(name, np.zeros(64 * KIB, np.int64))


def noise(tenant, least, most):
    size = tenant.size_between(least, most)
    start = tenant.random.randrange(len(NOISE) - size)
    return NOISE[start : start + size]


def some_rows(tenant, most):
    count = tenant.size_between(1, most)
    start = tenant.random.randrange(len(ROWS) - count)
    return slice(start, start + count)


def upload_requests(name, data, chunk, stop=None, offset=0, **header):
    """The messages that upload `data` as u8, as far as byte `stop`."""
    header |= dict(name=name, dtype="DTYPE_U8", shape=[len(data)], offset=offset)
    yield service_pb2.UploadRequest(header=header)
    sent = data[:stop]
    for start in range(offset, len(sent), chunk):
        yield service_pb2.UploadRequest(chunk=bytes(sent[start : start + chunk]))


def upload(caller, *arguments, **keywords):
    return caller.stub.Upload(upload_requests(*arguments, **keywords), **caller.options()).tensor


def check_download(caller, name, data, offset=0):
    first, position = True, offset
    for message in caller.call("Download", name=name, offset=offset):
        assert message.HasField("header") == first
        chunk, first = message.chunk, False
        same = chunk == bytes(data[position : position + len(chunk)])
        assert same, f"wrong answer: bytes from {position} of {name}"
        position += len(chunk)
    assert position == len(data), f"wrong answer: {position} of the {len(data)} bytes of {name}"


def check_array(tensor, wanted):
    assert np.array_equal(decode(tensor), wanted), "wrong answer: a result differs from NumPy's"


def transfer(tenant):
    name, data = tenant.fresh_name(), noise(tenant, 4 * KIB, 32 * MIB)
    sha256 = hashlib.sha256(data).hexdigest() if tenant.random.random() < 0.2 else ""
    upload(tenant.session, name, data, tenant.size_between(64 * KIB, 8 * MIB), sha256=sha256)
    check_download(tenant.session, name, data)
    tenant.ledger.count("transfers")


def large_message(tenant):
    """A request and an answer of up to nearly the message limit."""
    data = noise(tenant, 256 * KIB, 60 * MIB)
    steps = [step("subtract", "y", a_int_value=255, b="x")]
    inputs = {"x": raw("u8", [len(data)], data)}
    answer = tenant.session.run(steps, inputs, fetch=["y"], max_fetch_bytes=64 * MIB)
    check_array(answer.outputs["y"], ~np.frombuffer(data, np.uint8))
    tenant.ledger.count("large messages")


def product(tenant):
    rows, session = some_rows(tenant, 2000), tenant.session
    x, half, y = (tenant.fresh_name() for _ in range(3))
    session.run(inputs={"x": ROWS[rows]}, keep={"x": x})
    session.call("ToDtype", name=half, input="shared/weights", dtype="DTYPE_F16")
    session.call("MatMul", name=y, a=x, b=half, transpose_b=True)
    check_download(session, y, PRODUCT[rows].tobytes())
    tenant.ledger.count("products")


def call_without_a_session(tenant):
    rows = some_rows(tenant, 32)
    answer = tenant.outside.run(inputs={"x": ROWS[rows]}, program="shared/layer")
    check_array(answer.outputs["y"], PRODUCT[rows])
    tenant.ledger.count("calls without a session")


def pipeline(tenant):
    """Each request of a stream grows what the one before it kept."""
    name, first = tenant.fresh_name(), tenant.random.randrange(len(ROWS) - 16)
    grow = step("concat", "grown", inputs=[name, "row"])
    runs = [dict(inputs={"row": encode(ROWS[first:first])}, keep={"row": name})] + [
        dict(steps=[grow], inputs={"row": encode(row[None])}, keep={"grown": name}, fetch=["grown"])
        for row in ROWS[first : first + 16]
    ]
    requests = (service_pb2.RunStreamRequest(run=run) for run in runs)
    _, *answers = tenant.session.stub.RunStream(requests, **tenant.session.options())
    assert len(answers) == 16
    for count, answer in enumerate(answers, 1):
        check_array(answer.run.outputs["grown"], ROWS[first : first + count])
    tenant.ledger.count("pipelines")


def swap(tenant):
    """Writers keep the pair's sum at zero, so a reader of half a swap would see another."""
    value = tenant.random.getrandbits(40)
    fills = [
        step("create", name, dtype="i64", shape=[64 * KIB], int_fill=sign * value)
        for name, sign in [("a", 1), ("b", -1)]
    ]
    tenant.session.run(fills, keep=dict(zip("ab", PAIR, strict=True)))
    steps = [step("add", "sum", a=PAIR[0], b=PAIR[1]), step("any", "torn", input="sum")]
    check_array(tenant.outside.run(steps, fetch=["torn"]).outputs["torn"], False)
    tenant.ledger.count("swaps")


def scatter_vectors(tenant):
    """Many small tensors and their names. Most go at random, and the rest pin their pages until the
    session ends."""
    count, width = tenant.random.randint(200, 3000), tenant.size_between(16, 2048)
    names = [f"scattered/{tenant.fresh_name()}" for _ in range(count)]
    steps = [
        step("create", name, dtype="i32", shape=[width], int_fill=nth)
        for nth, name in enumerate(names)
    ]
    tenant.session.run(steps, keep={name: name for name in names})
    kept = sorted(tenant.random.sample(range(count), count * 4 // 10))
    tenant.insist(tenant.session, "Release", names=set(names) - {names[nth] for nth in kept})
    steps = [step("stack", "all", inputs=[names[nth] for nth in kept])]
    steps.append(step("max", "y", input="all", axes=[1]))
    check_array(tenant.session.run(steps, fetch=["y"]).outputs["y"], kept)
    tenant.ledger.count("scattered vectors")


def store_programs(tenant):
    """Each is run, so that it keeps a plan, and stays until the session ends."""
    for _ in range(tenant.random.randint(1, 8)):
        name, rounds = f"programs/{tenant.fresh_name()}", tenant.random.randint(20, 200)
        steps = [step("add", "x", a="x", b_value=1), step("copy", "x", input="x")] * 2 * rounds
        tenant.session.call("RegisterProgram", name=name, parameters="x", steps=steps, results="x")
        answer = tenant.session.run(program=name, inputs={"x": ROWS[0]})
        check_array(answer.outputs["x"], ROWS[0] + 2 * rounds)
    tenant.ledger.count("stored programs")


class Hoard:
    """A large part of the server's memory, as one tensor, or as many pooled or heap ones."""

    def __init__(self, tenant):
        wanted = int(tenant.limit * tenant.random.uniform(0.05, 0.35))
        piece = tenant.random.choice(
            [wanted, wanted // 50, tenant.size_between(64 * KIB, 127 * KIB)]
        )
        self._tenant, self._elements = tenant, piece // 8
        self._names = [f"hoard/{at}" for at in range(wanted // piece)]
        self._base = tenant.random.getrandbits(30)
        self.size = 8 * self._elements * len(self._names)
        self.is_held = False
        steps = [
            step("create", name, dtype="i64", shape=[self._elements], int_fill=self._base + at)
            for at, name in enumerate(self._names)
        ]
        self._request = service_pb2.RunRequest(steps=steps, keep={n: n for n in self._names})

    def ask(self):
        self._tenant.session.stub.Run(self._request, **self._tenant.session.options())
        self.is_held = True

    def check(self):
        """No other client's work has written to it."""
        ends = [
            step(op, f"{op} {name}", input=name) for name in self._names for op in ("min", "max")
        ]
        ends.append(step("stack", "ends", inputs=[each.outputs[0] for each in ends]))
        answer = self._tenant.insist(self._tenant.session, "Run", steps=ends, fetch=["ends"])
        check_array(answer.outputs["ends"], np.repeat(self._base + np.arange(len(self._names)), 2))
        self._tenant.ledger.count("hoards")
