"""The linear models and preprocessing ops of `ai.onnx.ml` give ONNX Runtime's answers."""

import numpy as np
import pytest
import tenside as ts
from onnx_models.graphs import assert_agree, ml_node, model_of, node

pytestmark = pytest.mark.ci

X = np.random.default_rng(1).standard_normal((7, 3)).astype(np.float32)
WHOLE = np.array([[3, 0, -1], [1, 7, 0], [2, 2, 9]])
HOLES = np.where(WHOLE == 2, np.nan, WHOLE).astype(np.float32)
COEFFICIENTS = [0.5, -1.0, 2.0, 0.25, 0.75, -0.5, -2.0, 1.0, 0.125]
ROWS = {"x": ["rows", 3]}
LABELLED = ("label", "scores")


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"])
@pytest.mark.parametrize("x", [X, np.float64(X), WHOLE], ids=["f32", "f64", "i64"])
def test_a_linear_classifier(check_against_runtime, transform, x):
    model = ml_node(
        "LinearClassifier",
        {"x": x},
        LABELLED,
        shapes=ROWS,
        coefficients=COEFFICIENTS,
        intercepts=[0.5, 0.0, -1.0],
        classlabels_ints=[30, -10, 20],
        multi_class=1,
        post_transform=transform,
    )
    check_against_runtime(model, {"x": x}, {"x": np.zeros_like(x[:1])})


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
def test_a_linear_classifier_with_one_score_for_two_classes(check_against_runtime, transform):
    weights = dict(coefficients=COEFFICIENTS[:3], intercepts=[0.25], classlabels_ints=[5, 7])
    model = ml_node("LinearClassifier", {"x": X}, LABELLED, post_transform=transform, **weights)
    check_against_runtime(model, {"x": X})


@pytest.mark.parametrize(
    ("op", "x", "attributes"),
    [
        ("LinearRegressor", X, dict(coefficients=COEFFICIENTS[:3], intercepts=[2.0])),
        ("LinearRegressor", X, dict(coefficients=COEFFICIENTS, targets=3)),
        (
            "LinearRegressor",
            np.float32([[0.001], [0.2], [0.9]]),
            dict(coefficients=[1.0], post_transform="PROBIT"),
        ),
        ("Scaler", X, dict(offset=[1.0, 2.0, 3.0], scale=[0.5, -1.0, 4.0])),
        ("Scaler", np.float64(X) + 1e9, dict(offset=[1e9], scale=[2.0])),
        ("Scaler", WHOLE, dict(offset=[0.5], scale=[2.0])),
        *(
            ("Normalizer", x, dict(norm=norm))
            for norm in ["MAX", "L1", "L2"]
            for x in [np.vstack([X, -abs(X), 0 * X]), X[0], WHOLE]
        ),
        ("Binarizer", X, dict(threshold=0.25)),
        ("Binarizer", np.float32(WHOLE), {}),
        ("Imputer", HOLES, dict(imputed_value_floats=[4.0, 5.0, 6.0], replaced_value_float=np.nan)),
        ("Imputer", HOLES, dict(imputed_value_floats=[4.0])),
        ("Imputer", WHOLE, dict(imputed_value_int64s=[4, 5, 6], replaced_value_int64=2)),
        ("OneHotEncoder", WHOLE, dict(cats_int64s=[7, 0, 2, 5])),
        ("OneHotEncoder", np.float32([1.5, -0.5, 2]), dict(cats_int64s=[2, 1, 0], zeros=0)),
        ("LabelEncoder", WHOLE, dict(keys_int64s=[9, 0, -1], values_floats=[0.5, 1.5, 2.5])),
        ("LabelEncoder", WHOLE, dict(keys_int64s=[2], values_int64s=[2**62], default_int64=8)),
        ("LabelEncoder", HOLES, dict(keys_floats=[7.0, np.nan, -0.0], values_int64s=[4, 5, 6])),
    ],
)
def test_an_op_on_features(check_against_runtime, op, x, attributes):
    check_against_runtime(ml_node(op, {"x": x}, opset=4, **attributes), {"x": x})


@pytest.mark.parametrize("x", [X, X[0], WHOLE[None]])
@pytest.mark.parametrize("indices", [np.array([2, 0, 2]), np.array([[1], [0]]), np.array(1)])
def test_features_are_extracted(check_against_runtime, x, indices):
    inputs = {"x": x, "indices": indices}
    check_against_runtime(ml_node("ArrayFeatureExtractor", inputs), inputs)


def test_features_are_cut_padded_and_joined(check_against_runtime):
    inputs = {"a": X[:3], "b": np.float32(WHOLE), "c": X[:6].reshape(3, 2, 3)}
    shapes = {"a": ["rows", "width"]}
    model = ml_node("FeatureVectorizer", inputs, shapes=shapes, inputdimensions=[2, 5, 6])
    check_against_runtime(model, inputs, inputs | {"a": X[:3, :1]})


def test_the_last_of_a_repeated_key_wins(s, path_of):
    lists = dict(keys_int64s=[1, 2, 1], values_int64s=[4, 5, 6])
    x = np.array([1, 2, 3])
    model = s.import_model(path_of(ml_node("LabelEncoder", {"x": x}, opset=4, **lists)))
    assert_agree(model(x=x), {"y": np.array([6, 5, -1])})


def test_an_unknown_category_gives_zeros_or_fails_the_run(s, path_of):
    x = np.float32([np.nan, 3, 1])

    def encoder(zeros):
        model = ml_node("OneHotEncoder", {"x": x}, cats_int64s=[0, 1], zeros=zeros)
        return s.import_model(path_of(model))

    assert_agree(encoder(1)(x=x), {"y": np.float32([[0, 0], [0, 0], [0, 1]])})
    with pytest.raises(ts.IndexOutOfRange, match="OneHotEncoder"):
        encoder(0)(x=x)


def test_zip_map_gives_its_scores(s, path_of):
    from onnx import TensorProto, helper

    zip_map = node("ZipMap", "x", domain="ai.onnx.ml", classlabels_int64s=[4, 5, 6])
    model = model_of([zip_map], {"x": X})
    score = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(TensorProto.INT64, score))
    model.graph.output[0].type.CopyFrom(maps)
    assert_agree(s.import_model(path_of(model))(x=X), {"y": X}, tolerance=0)


@pytest.mark.parametrize(
    ("op", "name", "attributes"),
    [
        ("LinearClassifier", "classlabels_strings", dict(coefficients=COEFFICIENTS)),
        ("TreeEnsembleClassifier", "classlabels_strings", {}),
        ("ZipMap", "classlabels_strings", {}),
        ("OneHotEncoder", "cats_strings", {}),
        ("LabelEncoder", "values_strings", dict(keys_floats=[1.0, 2.0, 3.0])),
    ],
)
def test_strings_are_refused_by_name(s, path_of, op, name, attributes):
    model = ml_node(op, {"x": X}, **attributes, **{name: ["a", "b", "c"]})
    with pytest.raises(ts.Unimplemented, match=f"(?s){op}.*{name}"):
        s.import_model(path_of(model))
