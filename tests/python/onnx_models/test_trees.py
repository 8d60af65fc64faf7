"""Tree ensembles give ONNX Runtime's answers, and damaged ones are refused."""

import collections

import numpy as np
import pytest
import tenside as ts
from onnx_models.graphs import assert_agree, ml_node

pytestmark = pytest.mark.ci

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
FEATURES = 4
ROWS = {"x": ["rows", FEATURES]}
LABELLED = ("label", "scores")


def features(rows, dtype=np.float32):
    """Values that often equal a threshold, and missing ones."""
    values = [-2, -1, -0.5, 0, 0.5, 1, 2]
    if np.dtype(dtype).kind == "f":
        values += [np.nan, np.inf, -np.inf]
    return np.random.default_rng(rows).choice(values, (rows, FEATURES)).astype(dtype)


def forest(prefix, votes, modes=MODES, trees=9, depth=5):
    """The attributes of random trees. `votes(rng, tree)` gives a leaf's targets and weights."""
    rng, lists = np.random.default_rng(1), collections.defaultdict(list)

    def add(start, **entries):
        for name, entry in entries.items():
            lists[f"{start}_{name}"].append(entry)

    for tree in range(trees):
        # The first tree is a lone leaf.
        levels = [depth if tree == 0 else 0]
        for index, level in enumerate(levels):
            is_leaf = level == depth or (level > 0 and rng.random() < 0.2)
            add(
                "nodes",
                treeids=tree,
                nodeids=index,
                modes="LEAF" if is_leaf else str(rng.choice(modes)),
                featureids=int(rng.integers(FEATURES)),
                values=float(rng.integers(-1, 2)),
                truenodeids=0 if is_leaf else len(levels),
                falsenodeids=0 if is_leaf else len(levels) + 1,
                missing_value_tracks_true=int(rng.integers(2)),
                hitrates=1.0,
            )
            if not is_leaf:
                levels.extend([level + 1] * 2)
            for target, weight in votes(rng, tree) if is_leaf else []:
                add(prefix, treeids=tree, nodeids=index, ids=int(target), weights=float(weight))
    return dict(lists)


def for_all(count):
    return lambda rng, _: enumerate(rng.standard_normal(count))


def by_tree(count):
    return lambda rng, tree: [(tree % count, rng.standard_normal())]


def for_a_few(rng, _):
    return [(target, rng.standard_normal()) for target in rng.choice(20, rng.integers(1, 4), False)]


def check(check_against_runtime, op, outputs, dtype=np.float32, **attributes):
    calls = [{"x": features(rows, dtype)} for rows in (200, 1, 0)]
    model = ml_node(op, calls[0], outputs, shapes=ROWS, **attributes)
    check_against_runtime(model, *calls, tolerance=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("modes", [*([mode] for mode in MODES), MODES], ids=[*MODES, "mixed"])
def test_each_comparison(check_against_runtime, modes, dtype):
    trees = forest("target", for_all(1), modes)
    check(check_against_runtime, "TreeEnsembleRegressor", ["y"], dtype, n_targets=1, **trees)


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize(("count", "votes"), [(3, for_all(3)), (4, by_tree(4)), (20, for_a_few)])
def test_each_aggregate(check_against_runtime, aggregate, count, votes):
    options = dict(forest("target", votes), aggregate_function=aggregate, n_targets=count)
    if votes is not for_a_few:
        options["base_values"] = np.linspace(1, 2, count).tolist()
    check(check_against_runtime, "TreeEnsembleRegressor", ["y"], **options)


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"])
@pytest.mark.parametrize("votes", [for_all(3), by_tree(3)], ids=["bagged", "boosted"])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_three_classes(check_against_runtime, transform, votes, dtype):
    options = dict(classlabels_int64s=[30, -10, 20], post_transform=transform)
    trees = forest("class", votes)
    check(check_against_runtime, "TreeEnsembleClassifier", LABELLED, dtype, **options, **trees)


@pytest.mark.parametrize(
    ("target", "lowest", "options"),
    [
        (0, 0, {}),
        (0, -1 / 9, {}),
        (0, -1 / 9, dict(post_transform="LOGISTIC")),
        (0, -1 / 9, dict(post_transform="LOGISTIC", base_values=[0.125])),
        (1, 0, {}),
        (1, -1 / 9, dict(post_transform="SOFTMAX")),
    ],
)
def test_two_classes_with_votes_for_one(check_against_runtime, target, lowest, options):
    trees = forest("class", lambda rng, _: [(target, rng.uniform(lowest, 1 / 9))])
    options = dict(options, classlabels_int64s=[5, 7])
    check(check_against_runtime, "TreeEnsembleClassifier", LABELLED, **options, **trees)


def stump(prefix, ids, nodeids, weights, **changes):
    """One question: whether feature 0 is at most 0."""
    return {
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
        "nodes_featureids": [0, 0, 0],
        "nodes_values": [0.0, 0.0, 0.0],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        f"{prefix}_treeids": [0] * len(ids),
        f"{prefix}_ids": ids,
        f"{prefix}_nodeids": nodeids,
        f"{prefix}_weights": weights,
    } | changes


def test_two_classes_with_votes_for_both_give_the_better_one(s, path_of):
    # ONNX Runtime gives the label 1 wherever the second score is positive.
    x = np.float32([[-1], [1]])
    tree = stump("class", [0, 1, 0, 1], [1, 1, 2, 2], [0.75, 0.25, 0.125, 0.875])
    model = ml_node("TreeEnsembleClassifier", {"x": x}, LABELLED, classlabels_int64s=[5, 7], **tree)
    wanted = {"label": np.array([5, 7]), "scores": np.float32([[0.75, 0.25], [0.125, 0.875]])}
    assert_agree(s.import_model(path_of(model))(x=x), wanted)


def test_a_target_with_no_vote_gets_its_base_value(s, path_of):
    # ONNX Runtime gives it 0, against the specification.
    x = np.float32([[-1], [1]])
    tree = stump("target", [0, 2], [1, 2], [3.0, 4.0], n_targets=3, base_values=[0.5, 1.0, 2.0])
    model = s.import_model(path_of(ml_node("TreeEnsembleRegressor", {"x": x}, **tree)))
    assert_agree(model(x=x), {"y": np.float32([[3.5, 1, 2], [0.5, 1, 6]])})


def test_a_double_threshold_is_not_rounded_to_the_features(s, path_of):
    from onnx import numpy_helper

    x = np.float32([[0.1], [np.nextafter(np.float32(0.1), 0)]])
    thresholds = numpy_helper.from_array(np.float64([0.1, 0, 0]))
    tree = stump("target", [0, 0], [1, 2], [3.0, 4.0], nodes_values=None)
    tree |= dict(nodes_values_as_tensor=thresholds, n_targets=1)
    model = s.import_model(path_of(ml_node("TreeEnsembleRegressor", {"x": x}, **tree)))
    assert_agree(model(x=x), {"y": np.float32([[4], [3]])})


def indexed_forest(dtype):
    """The attributes of a `TreeEnsemble`: two full trees of three levels each."""
    from onnx.numpy_helper import from_array

    rng, places = np.random.default_rng(2), np.arange(14) % 7
    modes = rng.permutation(np.uint8([*range(6), *range(6), 6, 6]))
    is_last = places >= 3
    first = np.where(is_last, 2 * places - 6, 2 * places + 1) + np.arange(14) // 7 * (7 + is_last)
    return dict(
        opset=5,
        n_targets=3,
        tree_roots=[0, 7],
        nodes_modes=from_array(modes),
        nodes_featureids=rng.integers(FEATURES, size=14).tolist(),
        nodes_splits=from_array(rng.integers(-1, 2, 14).astype(dtype)),
        nodes_truenodeids=first.tolist(),
        nodes_falsenodeids=(first + 1).tolist(),
        nodes_trueleafs=is_last.astype(int).tolist(),
        nodes_falseleafs=is_last.astype(int).tolist(),
        nodes_missing_value_tracks_true=rng.integers(2, size=14).tolist(),
        # ONNX Runtime truncates a feature before it looks in a set, so none of these is 0.
        membership_values=from_array(np.array([2, -1, 3, np.nan, 1, -2, np.nan], dtype)),
        leaf_targetids=rng.integers(3, size=16).tolist(),
        leaf_weights=from_array(rng.standard_normal(16).astype(dtype)),
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("aggregate", "transform"), [(0, 0), (1, 3), (2, 0), (3, 0)])
def test_the_form_with_indices_and_sets(check_against_runtime, dtype, aggregate, transform):
    options = dict(indexed_forest(dtype), aggregate_function=aggregate, post_transform=transform)
    check(check_against_runtime, "TreeEnsemble", ["y"], dtype, **options)


def test_transforms_have_the_numbers_of_the_specification(s, path_of):
    # ONNX Runtime has these two the other way round.
    x = features(50)

    def scores(transform):
        model = ml_node("TreeEnsemble", {"x": x}, post_transform=transform, **indexed_forest("f4"))
        return s.import_model(path_of(model))(x=x)

    powers = np.exp(np.asarray(scores(0)["y"]))
    assert_agree(scores(1), {"y": powers / powers.sum(1, keepdims=True)})
    assert_agree(scores(2), {"y": powers / (1 + powers)})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(nodes_truenodeids=[0, 0, 0]), "cycle"),
        (dict(nodes_falsenodeids=[9, 0, 0]), "has no node 9"),
        (dict(nodes_nodeids=[0, 1, 1]), "node 1 twice"),
        (dict(nodes_featureids=[-1, 0, 0]), "no feature -1"),
        (dict(nodes_featureids=[4, 0, 0]), "reads feature 4"),
        (dict(nodes_values=[0.0]), "nodes_values has 1 entries"),
        (dict(nodes_modes=["BRANCH_ODD", "LEAF", "LEAF"]), "BRANCH_ODD"),
        (dict(target_ids=[0, 1]), "no target 1"),
        (dict(n_targets=0), "n_targets"),
        (dict(base_values=[1.0, 2.0]), "base_values"),
    ],
)
def test_a_damaged_tree_is_refused(s, path_of, changes, cause):
    tree = stump("target", [0, 0], [1, 2], [3.0, 4.0], n_targets=1) | changes
    with pytest.raises(ts.Error, match=cause):
        s.import_model(path_of(ml_node("TreeEnsembleRegressor", {"x": features(1)}, **tree)))
