"""Corners on which tensor libraries have shipped bugs, each with its right answer spelt out."""

import numpy as np
import pytest
from wire import NUMPY_DTYPES, raw, refused, step

F32, F16, NAN, INF = np.float32, np.float16, np.nan, np.inf


@pytest.fixture(params=["best", "least"])
def on(request, servers):
    """A caller, on the most and on the least capable instruction set."""
    return list(servers.by_name.values())[0 if request.param == "best" else -1]


def apply(caller, op, x, **fields):
    return caller.fetch([step(op, "y", input="x", **fields)], {"x": x})[0]


def product(caller, a, b, views=()):
    return caller.fetch([*views, step("matmul", "y", a="a", b="b")], {"a": a, "b": b})[0]


def same(got, wanted):
    np.testing.assert_array_equal(got, wanted, strict=True)


def test_f32_to_f16_rounds_overflows_and_keeps_subnormals(on):
    bits = apply(on, "to_dtype", F32([0.3, 65520, 1e-6] * 11), dtype="f16").view(np.uint16)
    assert bits.tolist() == [0x34CD, 0x7C00, 0x0011] * 11


def test_the_least_f16_widens(on):
    assert (
        apply(on, "to_dtype", np.uint16([1] * 33).view(F16), dtype="f32").tolist() == [2**-24] * 33
    )


def test_no_nan_rounds_to_another_bf16(on):
    nans = np.uint32([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF] * 11).view(F32)
    assert np.isnan(apply(on, "to_dtype", nans, dtype="bf16").astype(F32)).all()


def test_f64_to_f16_rounds_once(on):
    values = np.float64([1 + 2**-11 + 2**-22, 1 + 2**-11 + 2**-40])
    assert apply(on, "to_dtype", values, dtype="f16").view(np.uint16).tolist() == [0x3C01] * 2


@pytest.mark.parametrize("zero", [dict(b_value=0), dict(b_int_value=0)])
def test_an_i64_never_passes_through_a_float(on, zero):
    values = np.int64([16_777_217, 2**53 + 1, -(2**63) + 1])
    with on.session() as session:
        session.upload("x", values)
        session.call("View", name="v", input="x", reshape={"shape": [3, 1]})
        session.run([step("add", "y", a="v", **zero)], keep={"y": "y"})
        same(session.download("y"), values[:, None])


@pytest.mark.parametrize("shape", [[2**32, 2**32], [2**32, 0, 2**32], [-2]])
def test_a_shape_that_overflows_or_is_negative_is_refused(on, shape):
    with refused("INVALID_SHAPE"):
        on.fetch([step("create", "y", dtype="u8", shape=shape, fill=0)])


@pytest.mark.parametrize("stride", [1, 2**63 - 1, -1, -(2**63)])
def test_slice_bounds_that_overflow_are_clamped(on, stride):
    x = np.arange(5)
    for start, stop in [(1, 2**63 - 1), (-(2**63), 2**63 - 1), (2**63 - 1, -(2**63))]:
        ranges = [dict(start=start, stop=stop, step=stride)]
        assert apply(on, "slice", x, ranges=ranges).tolist() == x.tolist()[start:stop:stride]


def test_strides_that_leave_the_storage_are_refused(on):
    with refused("INVALID_SHAPE"):
        apply(on, "as_strided", np.arange(6), shape=[3, 2], strides=[100, 1])


def test_as_strided_on_a_view_counts_from_the_view_and_stays_inside_it(on):
    def strided(**fields):
        view = step("slice", "v", input="x", ranges=[dict(start=4, stop=8)])
        return on.fetch([view, step("as_strided", "y", input="v", **fields)], {"x": np.arange(12)})

    assert strided(shape=[2], strides=[2], offset=1)[0].tolist() == [5, 7]
    for offset in (-1, 3):
        with refused("INVALID_SHAPE"):
            strided(shape=[2], strides=[1], offset=offset)


def test_empty_tensors_and_axes_of_one_are_contiguous_with_any_strides(on):
    steps = [
        step("as_strided", "empty", input="x", shape=[4, 0, 4], strides=[7, -3, 100]),
        step("transpose", "column", input="x"),
    ]
    with on.session() as session:
        kept = session.run(steps, {"x": np.ones((1, 3))}, keep={"empty": "", "column": ""}).tensors
    assert kept["empty"].contiguous and kept["column"].contiguous


def test_a_huge_broadcast_is_free_and_its_copy_is_refused(on):
    with on.session() as session:
        session.run(
            [step("broadcast_to", "v", input="x", shape=[2**40])], {"x": F32([1])}, keep={"v": "v"}
        )
        assert session.call("GetSession").session.memory_used_bytes < 4096
        with refused("MEMORY_LIMIT", "RESOURCE_EXHAUSTED"):
            session.run([step("contiguous", "y", input="v")], keep={"y": "y"})


def test_concat_honours_a_views_offset(on):
    steps = [
        step("slice", "v", input="x", ranges=[dict(start=1, stop=3)]),
        step("concat", "y", inputs=["v"]),
    ]
    same(on.fetch(steps, {"x": np.arange(12).reshape(4, 3)})[0], np.arange(3, 9).reshape(2, 3))


def test_concat_takes_an_empty_part(on):
    inputs = {"a": np.arange(6.0).reshape(2, 3), "b": np.ones((2, 0))}
    same(on.fetch([step("concat", "y", inputs=["a", "b"], axis=1)], inputs)[0], inputs["a"])


def test_squeezing_everything_gives_rank_0(on):
    same(apply(on, "squeeze", F32([[7]])), np.array(7, F32))


def test_matmul_takes_a_repeated_batch_and_strided_rows(on):
    a, b = np.arange(24, dtype=F32).reshape(6, 4), np.arange(20, dtype=F32).reshape(4, 5)
    repeated = [
        step("broadcast_to", name, input=name, shape=[3, *x.shape])
        for name, x in [("a", a), ("b", b)]
    ]
    same(product(on, a, b, repeated), np.stack([a @ b] * 3))
    every_other = [step("slice", name, input=name, ranges=[dict(step=2)]) for name in "ab"]
    same(product(on, a[:, :2], b, every_other), a[::2, :2] @ b[::2])


def test_matmul_of_nothing_and_of_zero_times_infinity(on):
    same(product(on, np.ones((2, 0), F32), np.ones((0, 3), F32)), np.zeros((2, 3), F32))
    with refused("INVALID_SHAPE"):
        product(on, np.ones((0, 2), F32), np.ones((3, 4), F32))
    same(product(on, F32([[0]]), F32([[INF]])), F32([[NAN]]))


@pytest.mark.parametrize(
    ("length", "place"), [(3, 0), (3, 1), (3, 2), (99, 31), (99, 98), (99_999, 70_001)]
)
def test_a_nan_wins_and_sorts_as_largest_wherever_it_sits(on, length, place):
    x = np.resize(F32([3, INF, 5]), length)
    x[place] = -NAN
    assert np.isnan(apply(on, "max", x)) and np.isnan(apply(on, "min", x))
    assert apply(on, "argmax", x) == apply(on, "argmin", x) == apply(on, "argsort", x)[-1] == place
    assert on.fetch([step("top_k", ["", "i"], input="x", k=1)], {"x": x}, ["i"])[0] == [place]


def test_an_empty_axis_has_a_sum_but_no_extreme(on):
    x = np.ones((2, 0), F32)
    same(apply(on, "sum", x, axes=[1]), F32([0, 0]))
    for op, fields in [("max", dict(axes=[1])), ("argmax", dict(axis=1))]:
        with refused("INVALID_SHAPE"):
            apply(on, op, x, **fields)


@pytest.mark.parametrize("axes", [[0, 0], [0, -1]])
def test_an_axis_is_reduced_once(on, axes):
    with refused("INVALID_ATTRIBUTE"):
        apply(on, "sum", np.ones(3), axes=axes)


@pytest.mark.parametrize(("dtype", "count"), [("f16", 4096), ("bf16", 4096), ("f32", 2**24 + 1000)])
def test_a_long_sum_loses_nothing(on, dtype, count):
    steps = [step("create", "x", dtype=dtype, shape=[count], fill=1), step("sum", "y", input="x")]
    same(on.fetch(steps)[0], np.array(count, NUMPY_DTYPES[dtype]))


@pytest.mark.parametrize("repeats", [1, 1001])
def test_layer_norm_survives_a_large_mean(on, repeats):
    y = apply(on, "layer_norm", F32([40000, 40001, 40002, 40003] * repeats))
    np.testing.assert_allclose(y, [-1.3416, -0.4472, 0.4472, 1.3416] * repeats, atol=1e-4)


@pytest.mark.parametrize(
    ("op", "x", "fields", "wanted"),
    [
        ("layer_norm", F32([1, 2, 3, 4]) * 1e20, {}, [-1.3416, -0.4472, 0.4472, 1.3416]),
        ("layer_norm", F32([1e36] * 768), {}, [0] * 768),
        ("rms_norm", F32([1, 2, 3, 4]) * 1e20, {}, [0.36515, 0.7303, 1.09545, 1.4606]),
        ("vector_norm", F32([0.01, 0.02]), dict(p=200), 0.02),
        ("vector_norm", np.float64([3e200, 4e200]), {}, 5e200),
        ("normalize", F32([2.4e38, 3.2e38]), {}, [0.6, 0.8]),
    ],
)
def test_a_norm_does_not_overflow_or_underflow_on_the_way(on, op, x, fields, wanted):
    np.testing.assert_allclose(apply(on, op, x, **fields), wanted, rtol=1e-4)


def test_layer_norm_applies_a_weight_that_has_no_bias(on):
    [y] = on.fetch(
        [step("layer_norm", "y", input="x", weight="w")], {"x": F32([0, 2]), "w": F32([2, 3])}
    )
    np.testing.assert_allclose(y, [-2, 3], rtol=1e-4)


def test_one_causal_query_sees_every_key_and_a_masked_one_gives_zeros(on):
    inputs = {
        "q": np.zeros((1, 1, 4), F32),
        "k": np.ones((1, 8, 4), F32),
        "v": F32(np.arange(8)).reshape(1, 8, 1),
    }
    operands = dict(query="q", key="k", value="v")
    assert on.fetch([step("attention", "y", **operands, causal=True)], inputs)[0].item() == 3.5
    for mask in (np.zeros(8, bool), np.full(8, -INF, F32)):
        assert (
            on.fetch([step("attention", "y", **operands, mask="m")], inputs | {"m": mask})[0].item()
            == 0
        )


def test_a_scalar_applies_in_the_compute_type_or_is_refused(on):
    with refused("INVALID_ATTRIBUTE"):
        on.fetch([step("multiply", "y", a="x", b_value=0.5)], {"x": np.int32([3])})
    [y] = on.fetch([step("multiply", "y", a="x", b_value=1e5)], {"x": F16([0.001])})
    # The f16 nearest to 0.001 is 0.0010004, and that nearest to 100.04 is 100.06.
    same(y, F16([F32(F16(0.001)) * 1e5]))
    assert round(y.item()) == 100


def test_a_steep_leaky_relu_and_a_negative_base(on):
    same(apply(on, "leaky_relu", F32([1, -1]), negative_slope=2), F32([1, -2]))
    same(on.fetch([step("pow", "y", a="x", b_value=2)], {"x": F32([-2])})[0], F32([4]))


@pytest.mark.parametrize("index", [np.int64(3), np.int8(-4), np.uint64(2**64 - 1)])
def test_an_index_out_of_range_is_named(on, index):
    with refused("INDEX_OUT_OF_RANGE", naming=f"index {index} "):
        on.fetch([step("take", "y", input="x", indices="i")], {"x": F32([1, 2, 3]), "i": index})


def test_any_bool_byte_but_0_is_true_and_downloads_as_1(on):
    with on.session() as session:
        session.upload("x", raw("bool", [4], [0, 1, 2, 128]))
        assert session.download("x").view(np.uint8).tolist() == [0, 1, 1, 1]
        assert session.run(fetch=["x"]).outputs["x"].data == bytes([0, 1, 1, 1])
        assert session.fetch([step("sum", "y", input="x")]) == [3]
        [equal] = session.fetch([step("equal", "y", a="x", b="true")], {"true": np.True_})
    assert equal.tolist() == [False, True, True, True]


def test_log_softmax_keeps_a_small_log_probability(on):
    np.testing.assert_allclose(apply(on, "log_softmax", F32([20, 0]))[0], -np.exp(-20), rtol=1e-5)


def test_attentions_memory_does_not_grow_with_the_square_of_the_sequence(on):
    def peak(length):
        steps = [
            step("create", "x", dtype="f32", shape=[2, length, 16], fill=1),
            step("attention", "y", query="x", key="x", value="x", causal=True),
        ]
        return on.run(steps, fetch=["y"], dry_run=True).peak_bytes

    assert peak(100_000) <= 100 * peak(1000)
