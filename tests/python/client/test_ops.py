"""Every op function gives NumPy's answer, called at once or traced."""

import inspect
import operator

import numpy as np
import pytest
import tenside as ts
from client.checks import assert_same, normal, refused
from client.op_cases import CASES, IMAGE, KERNEL, G, N, X
from tenside.v1 import step_pb2, tensor_pb2
from tiny_files import write_tokenizer


@pytest.mark.parametrize("label", CASES)
def test_an_op_gives_numpys_answer(s, label):
    function, arrays, want = CASES[label]
    assert_same(function(*map(s.upload, arrays)), want)


@pytest.mark.parametrize("label", CASES)
def test_a_traced_op_gives_numpys_answer(s, label):
    function, arrays, want = CASES[label]
    program = s.program(function, parameters=[f"x{at}" for at in range(len(arrays))])
    assert_same(program(*arrays), want)


def test_the_cases_call_every_function_and_send_every_op_of_the_proto(
    s, runs, monkeypatch, tmp_path
):
    uncalled = set()

    def watched(name, function):
        uncalled.add(name)
        return lambda *args, **kwargs: uncalled.discard(name) or function(*args, **kwargs)

    for module in (ts, ts.nn):
        for name in module.__all__:
            if inspect.isfunction(getattr(module, name)) and name != "connect":
                monkeypatch.setattr(module, name, watched(name, getattr(module, name)))
    for function, arrays, _ in CASES.values():
        function(*map(s.upload, arrays))

    tokenizer = s.import_tokenizer(write_tokenizer(tmp_path))
    tokenizer.decode(tokenizer("a")["input_ids"])
    table = s.create_table(columns={"vector": ("f32", [4])})
    table.upsert(key=[1], vector=[G])
    table.get(table.search("vector", G, where=table["key"] > 0).keys)
    table.delete(table.count())

    assert uncalled == set()
    sent = {step.WhichOneof("op") for request in runs for step in request.steps}
    # Only a stored program has a `call` step.
    callee = s.program(lambda x: x)
    sent |= {step.op for step in s.program(lambda x: callee(x)).time_steps(G)}
    assert sent == {field.name for field in step_pb2.Step.DESCRIPTOR.oneofs_by_name["op"].fields}


def test_the_dtypes_are_those_of_the_proto():
    names = [name.removeprefix("DTYPE_").lower() for name in tensor_pb2.Dtype.keys()]  # noqa: SIM118
    assert list(ts.Dtype) == names[1:]


def test_a_dtype_equals_its_name_and_its_numpy_type(s):
    dtype = s.upload(np.int8([1])).dtype
    assert dtype == "i8" and dtype == np.int8 and dtype != np.int64 and dtype != "f32"
    assert (f"{dtype}", {"i8": 1}[dtype]) == ("i8", 1)
    with refused(ts.InvalidArgument, "INVALID_DTYPE", "no dtype 'f4'"):
        ts.zeros(1, dtype="f4")


ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]


@pytest.mark.parametrize("name", [*ARITHMETIC, "lt", "le", "gt", "ge", "eq", "ne"])
def test_an_operator_takes_a_tensor_an_array_or_a_scalar_on_either_side(s, name):
    apply, a, b = getattr(operator, name), np.float32([1, 2, 3.5]), np.float32([2, 2, 0.5])
    x = s.upload(a)
    for other, value in [(s.upload(b), b), (b, b), (2, 2), (1.5, 1.5), (np.float64(3), 3)]:
        assert_same(apply(x, other), apply(a, value))
        assert_same(apply(other, x), apply(value, a))


def test_the_other_operators(s):
    x = s.upload(X[0])
    assert_same([-x, +x, abs(x), x @ G, X @ x.T], [-X[0], X[0], abs(X[0]), X[0] @ G, X @ X[0].T])
    assert (x == None) is False  # noqa: E711


@pytest.mark.parametrize("apply", [operator.and_, operator.or_, operator.xor, lambda a, _: ~a])
def test_bitwise_operators_work_on_bools_and_integers_and_refuse_floats(s, apply):
    a, b = np.array([[False], [True]]), np.array([False, True])
    for left, right in [(a, b), (a, True), (N, N[0]), (N, 6)]:
        assert_same(apply(s.upload(left), right), apply(left, right))
    with refused(ts.InvalidArgument, "INVALID_DTYPE"):
        apply(s.upload(G), s.upload(G))


@pytest.mark.parametrize("apply", [operator.lshift, operator.rshift])
def test_a_shift_takes_a_scalar_on_either_side(s, apply):
    counts = np.int32([0, 1, 5])
    assert_same(apply(s.upload(N), 2), apply(N, 2))
    assert_same(apply(-40, s.upload(counts)), apply(-40, counts))


def test_embedding_bag_reads_a_table_of_blocks(s):
    table, bags = s.upload(normal(9, 64)).astype("q8_0"), np.array([[8, 0, 3], [1, 1, 2]])
    assert_same(ts.nn.embedding_bag(bags, table), table.astype("f32").numpy()[bags].mean(1))
    with refused(ts.InvalidArgument, "INVALID_SHAPE", "along its rows"):
        ts.nn.embedding_bag(bags, table.T)


@pytest.mark.parametrize("a", [False, True, np.True_])
@pytest.mark.parametrize("b", [False, True, 2])
def test_where_on_two_bools_gives_bool(s, a, b):
    mask = np.array([True, False])
    assert_same(ts.where(s.upload(mask), a, b), np.where(mask, a, b))
    assert_same(s.program(lambda x: ts.where(x, a, b))(mask), np.where(mask, a, b))
    with refused(ts.InvalidArgument, "INVALID_DTYPE"):
        ts.where(s.upload(N), a, b)


def test_linear_takes_a_vector_whose_rank_it_can_learn(s):
    bias, named = np.float32(2), s.upload(G, "w")
    for weight in (G, s.upload(G), named):
        assert_same(ts.nn.linear(s.upload(X), weight, bias), X @ G + bias)
    assert_same(s.program(lambda x: ts.nn.linear(x, G))(X), X @ G)
    with refused(ts.InvalidArgument, "INVALID_SHAPE", "write input @ weight"):
        s.program(lambda x: ts.nn.linear(x, named))(X)


def test_attention_takes_matrices_as_one_head_and_refuses_vectors(s):
    q, k, v = normal(3, 4), normal(5, 4), normal(5, 2)
    weights = np.exp(q @ k.T / 2)
    want = weights / weights.sum(-1, keepdims=True) @ v
    attend = ts.nn.scaled_dot_product_attention
    assert_same([attend(q, k, v), s.program(attend)(q, k, v)], [want, want])
    with refused(ts.InvalidArgument, "INVALID_ATTRIBUTE", r"f32\[4\]: rank 1 has no axis -2"):
        attend(q[0], k, v)


def test_integer_scalars_are_exact(s):
    assert (s.upload(np.int64([1])) + (2**62 + 1)).item() == 2**62 + 2
    assert (s.upload(np.uint64([1])) + (2**63 + 1)).item() == 2**63 + 2
    with pytest.raises(ts.InvalidArgument):
        s.upload(N) * 0.5


def test_an_array_operand_keeps_its_own_dtype(s):
    with refused(ts.InvalidArgument, "INVALID_DTYPE", "to_dtype"):
        s.upload(G) + np.ones(4)


@pytest.mark.parametrize("use", [np.asarray, np.exp, np.sum, lambda x: np.concatenate([x, x])])
def test_numpy_never_downloads_by_itself(s, use):
    with pytest.raises(TypeError):
        use(s.upload(G))


def test_an_op_of_several_steps_is_one_call(s, runs):
    x = s.upload(X)
    x[0, None, ..., 1:]
    ts.nn.layer_norm(x, (4,), G)
    assert [len(request.steps) > 1 for request in runs] == [True, True]


def test_fast_precision_is_sent_only_when_asked_for(s, runs):
    a, w = normal(3, 64), s.upload(normal(5, 64)).astype("q8_0")
    exact, fast = (a @ w.T).numpy(), ts.nn.linear(a, w, precision="fast").numpy()
    assert np.linalg.norm(fast - exact) < 2e-2 * np.linalg.norm(exact)
    sent = [step.matmul for request in runs for step in request.steps if step.HasField("matmul")]
    assert ["FAST" in str(matmul) for matmul in sent] == [False, True]


def test_temporaries_hide_no_tensor_of_the_session(s):
    names = ["result0", "input0", "input1", *(f"t{at}" for at in range(20))]
    tensors = [s.upload(np.int64([at]), name) for at, name in enumerate(names)]
    joined = ts.concat([np.int64([-1]), *tensors], axis=None)
    assert_same(joined, np.arange(-1, len(names)))


@pytest.mark.parametrize(
    "form",
    [
        lambda x: ts.nn.relu(x, inplace=True),
        lambda x: ts.nn.gelu(x, approximate="sigmoid"),
        lambda x: ts.nn.batch_norm(x, G, G, training=True),
        lambda x: ts.nn.scaled_dot_product_attention(x, x, x, dropout_p=0.1),
        lambda x: ts.nn.max_pool2d(x, 2, return_indices=True),
        lambda x: ts.nn.avg_pool2d(x, 2, divisor_override=3),
        lambda x: ts.nn.conv2d(x, KERNEL, stride=2, padding="same", groups=2),
        lambda x: ts.nn.interpolate(x, 4, mode="area"),
        lambda x: ts.nn.interpolate(x, 4, align_corners=True),
        lambda x: ts.nn.interpolate(x, scale_factor=2, recompute_scale_factor=True),
        lambda x: ts.nn.pad(x, (1, 1), "reflect", 3),
        lambda x: ts.reshape(x, -1, copy=False),
        lambda x: ts.split(x, [1, 1]),
        lambda x: ts.unique(x, axis=0),
        lambda x: ts.nonzero(x, as_tuple=True),
        lambda x: ts.searchsorted(G, x, sorter=[0, 1, 2, 3]),
        lambda x: ts.nn.embedding_bag([0], x[0, 0], [0, 1], include_last_offset=True),
        lambda x: ts.slice_update(x, 0, x[0]),
        lambda x: ts.full(1, 2**63 + 1, dtype="u64"),
    ],
)
def test_a_form_that_is_lacking_raises(s, form):
    with refused(ts.Unimplemented, "UNSUPPORTED"):
        form(s.upload(IMAGE))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x.T,
        lambda x: ts.permute_dims(x, ()),
        lambda x: ts.take(x, [0]),
        lambda x: ts.cumulative_sum(x),
        lambda x: ts.nn.layer_norm(x, (5,)),
        lambda x: ts.nn.rms_norm(x, (4, 4)),
        lambda x: ts.nn.interpolate(x, 8),
        lambda x: ts.nn.rope(x, np.arange(3), layout="half_split", base=10, frequencies=G[:2]),
        lambda x: ts.matmul(x, x.mT, precision="quick"),
        lambda x: ts.top_k(x, 1, mode="best"),
        lambda x: ts.searchsorted(G, x, side="after"),
    ],
)
def test_what_a_default_of_the_server_would_misread_is_refused(s, misuse):
    with pytest.raises(ts.InvalidArgument):
        misuse(s.upload(X))


def test_an_op_without_a_tensor_needs_a_session(client):
    with refused(ts.InvalidArgument, "SESSION_REQUIRED"):
        ts.zeros(1)
    with client.session() as outer, client.session() as inner:
        kept = [ts.zeros(1), ts.exp(G), ts.zeros(1, session=outer)]
        assert [tensor.name in inner for tensor in kept] == [True, True, False]
        assert kept[2].name in outer
