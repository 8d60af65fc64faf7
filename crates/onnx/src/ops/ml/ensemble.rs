//! The three tree ensemble ops, and the two ways in which their attributes list trees.

use std::collections::{HashMap, HashSet};

use tenside_core::error::{Result, bail, ensure, error};
use tenside_core::tensor::DType;

use super::attributes::{
    check_len, class_labels, floats_or_tensor, parallel_ints, tensor_elements,
};
use super::forest::{Aggregate, Forest, Vote};
use super::scores::{Transform, best_labels, binary_labels, binary_scores};
use super::splits::{Branch, Child, Splits, Test};
use crate::builder::{Builder, Tensor};
use crate::node::{Node, unsupported_setting};

/// Roughly the most memory that each node, member or vote takes while the trees are rewritten.
const BYTES_PER_ENTRY: usize = 384;
/// Indices of features and targets are below this, so that twice one fits in an i32.
const MAX_INDEX: usize = 1 << 30;

/// In the order of the numbers that `TreeEnsemble` has for them.
const AGGREGATES: [(&str, Aggregate); 4] = [
    ("AVERAGE", Aggregate::Average),
    ("SUM", Aggregate::Sum),
    ("MIN", Aggregate::Min),
    ("MAX", Aggregate::Max),
];

type Comparison = fn(f64) -> Test<'static>;

/// In the order of the numbers that `TreeEnsemble` has for them. Its next number tests membership.
const COMPARISONS: [(&str, Comparison); 6] = [
    ("BRANCH_LEQ", Test::LessEqual),
    ("BRANCH_LT", Test::Less),
    ("BRANCH_GTE", Test::GreaterEqual),
    ("BRANCH_GT", Test::Greater),
    ("BRANCH_EQ", Test::Equal),
    ("BRANCH_NEQ", Test::NotEqual),
];

fn by_name<T: Copy>(choices: &[(&str, T)], attribute: &str, name: &str) -> Result<T> {
    let found = choices.iter().find(|(own, _)| *own == name);
    let (_, choice) = found.ok_or_else(|| unsupported_setting(attribute, name))?;
    Ok(*choice)
}

fn by_number<T: Copy>(choices: &[(&str, T)], attribute: &str, number: i64) -> Result<T> {
    let found = usize::try_from(number).ok().and_then(|at| choices.get(at));
    let (_, choice) = found.ok_or_else(|| unsupported_setting(attribute, number))?;
    Ok(*choice)
}

fn index_below(what: &str, index: i64, end: usize) -> Result<usize> {
    let within = usize::try_from(index).ok().filter(|&index| index < end);
    within.ok_or_else(|| error!(InvalidFile, "there is no {what} {index}"))
}

fn target_count(node: &Node) -> Result<usize> {
    match usize::try_from(node.required("n_targets", Node::int)?) {
        Ok(count @ 1..MAX_INDEX) => Ok(count),
        _ => bail!(InvalidFile, "n_targets must be from 1 to 2^30"),
    }
}

/// The lists that both forms have, with an entry for each node.
struct NodeLists<'a> {
    features: &'a [i64],
    if_true: &'a [i64],
    if_false: &'a [i64],
    /// It may be empty.
    missing_passes: &'a [i64],
}

impl<'a> NodeLists<'a> {
    fn read(node: &Node<'a>, len: usize) -> Result<Self> {
        // These are hints for speed.
        node.has_no_effect("nodes_hitrates");
        node.has_no_effect("nodes_hitrates_as_tensor");
        let name = "nodes_missing_value_tracks_true";
        let missing_passes = node.ints(name)?.unwrap_or_default();
        if !missing_passes.is_empty() {
            check_len(name, missing_passes, len)?;
        }
        Ok(Self {
            features: parallel_ints(node, "nodes_featureids", len)?,
            if_true: parallel_ints(node, "nodes_truenodeids", len)?,
            if_false: parallel_ints(node, "nodes_falsenodeids", len)?,
            missing_passes,
        })
    }

    fn branch<'t>(&self, nth: usize, test: Test<'t>, children: [Child; 2]) -> Result<Branch<'t>> {
        Ok(Branch {
            feature: index_below("feature", self.features[nth], MAX_INDEX)? as u32,
            test,
            missing_passes: self.missing_passes.get(nth).is_some_and(|&flag| flag != 0),
            if_true: children[0],
            if_false: children[1],
        })
    }
}

/// Reads the older form, in which nodes and votes refer to a node by its tree's id and its own. Each
/// tree's root is listed first. The votes' attributes start with `prefix`.
fn forest_by_ids(b: &Builder, node: &Node, prefix: &str, target_count: usize) -> Result<Forest> {
    let modes = node.required("nodes_modes", |_, name| node.strings(name))?;
    let weights = floats_or_tensor(b, node, &format!("{prefix}_weights"))?;
    (b.state().charge).add((modes.len() + weights.len() / 8) * BYTES_PER_ENTRY)?;
    let trees = parallel_ints(node, "nodes_treeids", modes.len())?;
    let ids = parallel_ints(node, "nodes_nodeids", modes.len())?;
    let lists = NodeLists::read(node, modes.len())?;
    let thresholds = floats_or_tensor(b, node, "nodes_values")?;
    check_len("nodes_values", &thresholds, modes.len())?;

    let mut nodes = HashMap::with_capacity(modes.len());
    let mut seen_trees = HashSet::new();
    let mut roots = Vec::new();
    let mut leaf_count = 0;
    for (nth, mode) in modes.iter().enumerate() {
        b.cancel.check()?;
        let child = match mode.as_str() {
            "LEAF" => Child::Leaf(leaf_count),
            _ => Child::Branch(nth - leaf_count),
        };
        leaf_count += usize::from(mode == "LEAF");
        let [tree, id] = [trees[nth], ids[nth]];
        let is_new = nodes.insert([tree, id], child).is_none();
        ensure!(is_new, InvalidFile, "tree {tree} has node {id} twice");
        if seen_trees.insert(tree) {
            roots.push(child);
        }
    }
    let find = |tree: i64, id: i64| {
        b.cancel.check()?;
        let found = nodes.get(&[tree, id]).copied();
        found.ok_or_else(|| error!(InvalidFile, "tree {tree} has no node {id}"))
    };

    let mut branches = Vec::with_capacity(modes.len() - leaf_count);
    for (nth, mode) in modes.iter().enumerate().filter(|(_, mode)| *mode != "LEAF") {
        let test = by_name(&COMPARISONS, "nodes_modes", mode)?(thresholds[nth]);
        let if_true = find(trees[nth], lists.if_true[nth])?;
        let if_false = find(trees[nth], lists.if_false[nth])?;
        branches.push(lists.branch(nth, test, [if_true, if_false])?);
    }

    let of_votes = |name| parallel_ints(node, &format!("{prefix}_{name}"), weights.len());
    let voters = of_votes("treeids")?.iter().zip(of_votes("nodeids")?);
    let mut votes = Vec::with_capacity(weights.len());
    for (((&tree, &id), &target), &weight) in voters.zip(of_votes("ids")?).zip(&weights) {
        let target = index_below(prefix, target, target_count)?;
        // No row ends at a branch, though some exporters give those votes too.
        if let Child::Leaf(leaf) = find(tree, id)? {
            votes.push(Vote {
                leaf,
                target,
                weight,
            });
        }
    }
    Ok(Forest {
        splits: Splits::new(&branches, leaf_count, &roots, b.cancel)?,
        leaf_count,
        target_count,
        votes,
    })
}

/// Reads `TreeEnsemble`'s form, in which branches and leaves are listed apart and found by index.
fn forest_by_index(b: &Builder, node: &Node) -> Result<Forest> {
    let modes = tensor_elements(b, node, "nodes_modes")?;
    let thresholds = tensor_elements(b, node, "nodes_splits")?;
    let weights = tensor_elements(b, node, "leaf_weights")?;
    let mut members = tensor_elements(b, node, "membership_values")?;
    let roots = node.required("tree_roots", |_, name| node.ints(name))?;
    let entries = modes.len() + weights.len() + members.len() + roots.len();
    b.state().charge.add(entries * BYTES_PER_ENTRY)?;
    check_len("nodes_splits", &thresholds, modes.len())?;
    let lists = NodeLists::read(node, modes.len())?;
    let true_is_leaf = parallel_ints(node, "nodes_trueleafs", modes.len())?;
    let false_is_leaf = parallel_ints(node, "nodes_falseleafs", modes.len())?;
    let child = |index, is_leaf: i64| match is_leaf {
        0 => index_below("node", index, modes.len()).map(Child::Branch),
        _ => index_below("leaf", index, weights.len()).map(Child::Leaf),
    };

    let mut sets = members.split_mut(|member| member.is_nan());
    let mut branches = Vec::with_capacity(modes.len());
    for (nth, &mode) in modes.iter().enumerate() {
        b.cancel.check()?;
        let test = if mode == COMPARISONS.len() as f64 {
            let Some(set) = sets.next() else {
                bail!(InvalidFile, "membership_values has too few sets");
            };
            set.sort_unstable_by(f64::total_cmp);
            Test::Member(set)
        } else {
            by_number(&COMPARISONS, "nodes_modes", mode as i64)?(thresholds[nth])
        };
        let if_true = child(lists.if_true[nth], true_is_leaf[nth])?;
        let if_false = child(lists.if_false[nth], false_is_leaf[nth])?;
        branches.push(lists.branch(nth, test, [if_true, if_false])?);
    }

    let target_count = target_count(node)?;
    let vote = |(leaf, (&target, &weight))| {
        Ok(Vote {
            leaf,
            target: index_below("target", target, target_count)?,
            weight,
        })
    };
    let targets = parallel_ints(node, "leaf_targetids", weights.len())?;
    let votes = targets.iter().zip(&weights).enumerate().map(vote);
    let roots = roots.iter().map(|&root| child(root, 0));
    let roots = roots.collect::<Result<Vec<_>>>()?;
    Ok(Forest {
        splits: Splits::new(&branches, weights.len(), &roots, b.cancel)?,
        leaf_count: weights.len(),
        target_count,
        votes: votes.collect::<Result<_>>()?,
    })
}

/// The scores of the older ops, with their base values, in f32.
fn based_scores(b: &Builder, node: &Node, forest: &Forest, aggregate: Aggregate) -> Result<Tensor> {
    let mut scores = forest.scores(b, node.input(0)?, aggregate)?;
    let bases = floats_or_tensor(b, node, "base_values")?;
    if !bases.is_empty() {
        ensure!(
            bases.len() == forest.target_count,
            Unsupported,
            "base_values must have an entry for each of the {} scores that the trees give",
            forest.target_count
        );
        scores = b.add(&scores, b.float_vector(scores.dtype(), bases)?)?;
    }
    b.cast(&scores, DType::F32)
}

pub(super) fn regressor(b: &Builder, node: &Node) -> Result<Tensor> {
    let name = "aggregate_function";
    let aggregate = by_name(&AGGREGATES, name, node.string_or(name, "SUM")?)?;
    let forest = forest_by_ids(b, node, "target", target_count(node)?)?;
    Transform::of(node)?.apply(b, &based_scores(b, node, &forest, aggregate)?)
}

pub(super) fn classifier(b: &Builder, node: &Node) -> Result<Vec<Tensor>> {
    let labels = class_labels(node, "classlabels_int64s")?;
    let transform = Transform::of(node)?;
    let mut forest = forest_by_ids(b, node, "class", labels.len())?;
    let votes = &forest.votes;
    let is_binary = labels.len() == 2 && votes.windows(2).all(|two| two[0].target == two[1].target);
    // With votes for only one of two classes, they count for the second. They are shares of a
    // probability, unless some are negative.
    let total = f64::from(votes.iter().all(|vote| vote.weight >= 0.0));
    if is_binary && votes.iter().all(|vote| vote.target == 0) {
        forest.target_count = 1;
        let score = based_scores(b, node, &forest, Aggregate::Sum)?;
        let chosen = binary_labels(b, &score, total / 2.0, labels)?;
        return Ok(vec![chosen, binary_scores(b, &score, total, transform)?]);
    }
    let scores = based_scores(b, node, &forest, Aggregate::Sum)?;
    let chosen = match is_binary {
        true => binary_labels(b, &b.narrow(&scores, 1, 1, 1)?, total / 2.0, labels)?,
        false => best_labels(b, &scores, labels)?,
    };
    Ok(vec![chosen, transform.apply(b, &scores)?])
}

pub(super) fn tree_ensemble(b: &Builder, node: &Node) -> Result<Tensor> {
    let name = "aggregate_function";
    let aggregate = by_number(&AGGREGATES, name, node.int_or(name, 1)?)?;
    let name = "post_transform";
    let transform = by_number(&Transform::NAMED, name, node.int_or(name, 0)?)?;
    let x = node.input(0)?;
    let scores = forest_by_index(b, node)?.scores(b, x, aggregate)?;
    b.cast(&transform.apply(b, &scores)?, x.dtype())
}
