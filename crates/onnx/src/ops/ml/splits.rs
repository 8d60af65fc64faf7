//! Rewrites decision trees so that every node asks the same question, which lets all rows descend
//! all trees with the same few kernels.
//!
//! The question is whether a column is at most a threshold, to which NaN says no. Column `2 * f` is
//! feature `f`, and column `2 * f + 1` is its negation, for a test that NaN must answer the other way.

use tenside_core::backend::Cancel;
use tenside_core::error::{Result, ensure};

/// Each level takes a few nodes of the graph, and every row goes through all of them. A test for
/// equality counts as two levels, and a set as one more for each doubling of its size.
const MAX_DEPTH: usize = 4096;

#[derive(Clone, Copy)]
pub(super) enum Test<'a> {
    LessEqual(f64),
    Less(f64),
    GreaterEqual(f64),
    Greater(f64),
    Equal(f64),
    NotEqual(f64),
    /// The members are in rising order, and none is NaN.
    Member(&'a [f64]),
}

#[derive(Clone, Copy)]
pub(super) enum Child {
    Leaf(usize),
    Branch(usize),
}

/// A node that is not a leaf, as the model has it.
pub(super) struct Branch<'a> {
    pub(super) feature: u32,
    pub(super) test: Test<'a>,
    /// Whether NaN passes the test. It always passes `NotEqual`.
    pub(super) missing_passes: bool,
    pub(super) if_true: Child,
    pub(super) if_false: Child,
}

#[derive(Clone, Copy)]
pub(super) struct Split {
    pub(super) column: u64,
    pub(super) threshold: f64,
    /// The index of the next split if the column is at most the threshold.
    pub(super) yes: usize,
    pub(super) no: usize,
    /// How many questions it takes, at most, to reach a leaf from here.
    depth: usize,
}

pub(super) struct Splits {
    /// The first are the leaves, in their order. A leaf leads to itself.
    pub(super) all: Vec<Split>,
    /// The index at which each tree starts.
    pub(super) roots: Vec<usize>,
}

/// The threshold `t` for which `x <= t` is `x < bound`.
fn below(bound: f64) -> f64 {
    match bound {
        f64::NEG_INFINITY => f64::NAN,
        _ => bound.next_down(),
    }
}

#[derive(Clone, Copy)]
enum Progress {
    Unseen,
    /// The branches under it are being rewritten.
    Open,
    Done(usize),
}

impl Splits {
    /// Every child must be one of the branches or of the leaves. Branches may share a child.
    pub(super) fn new(
        branches: &[Branch],
        leaf_count: usize,
        roots: &[Child],
        cancel: &Cancel,
    ) -> Result<Self> {
        let leaf = |index| Split {
            column: 0,
            threshold: 0.0,
            yes: index,
            no: index,
            depth: 0,
        };
        let mut splits = Self {
            all: (0..leaf_count).map(leaf).collect(),
            roots: Vec::with_capacity(roots.len()),
        };
        let mut progress = vec![Progress::Unseen; branches.len()];
        for &root in roots {
            let index = splits.add_tree(branches, root, &mut progress, cancel)?;
            splits.roots.push(index);
        }
        ensure!(
            splits.depth() <= MAX_DEPTH,
            LimitExceeded,
            "a tree is past the limit of {MAX_DEPTH} levels"
        );
        Ok(splits)
    }

    pub(super) fn depth(&self) -> usize {
        let depths = self.roots.iter().map(|&root| self.all[root].depth);
        depths.max().unwrap_or(0)
    }

    /// Adds each branch under `root` after its children, and gives the root's index.
    fn add_tree(
        &mut self,
        branches: &[Branch],
        root: Child,
        progress: &mut [Progress],
        cancel: &Cancel,
    ) -> Result<usize> {
        // A child's index among the splits, or else the branch that must be added first.
        let place = |child, progress: &[Progress]| match child {
            Child::Leaf(index) => Ok(index),
            Child::Branch(branch) => match progress[branch] {
                Progress::Done(index) => Ok(index),
                _ => Err(branch),
            },
        };
        let mut path = Vec::new();
        loop {
            cancel.check()?;
            let needed = match path.last() {
                None => match place(root, progress) {
                    Ok(index) => return Ok(index),
                    Err(needed) => needed,
                },
                Some(&last) => {
                    let branch: &Branch = &branches[last];
                    match [branch.if_true, branch.if_false].map(|child| place(child, progress)) {
                        [Err(needed), _] | [_, Err(needed)] => needed,
                        [Ok(if_true), Ok(if_false)] => {
                            progress[last] = Progress::Done(self.add(branch, if_true, if_false));
                            path.pop();
                            continue;
                        }
                    }
                }
            };
            ensure!(
                matches!(progress[needed], Progress::Unseen),
                InvalidFile,
                "the nodes of a tree form a cycle"
            );
            progress[needed] = Progress::Open;
            path.push(needed);
        }
    }

    fn add(&mut self, branch: &Branch, if_true: usize, if_false: usize) -> usize {
        let feature = branch.feature;
        let passes = branch.missing_passes;
        let in_order = [if_true, if_false];
        let swapped = [if_false, if_true];
        match branch.test {
            Test::LessEqual(bound) => self.at_most(feature, bound, in_order, passes),
            Test::Less(bound) => self.at_most(feature, below(bound), in_order, passes),
            Test::GreaterEqual(bound) | Test::Greater(bound) if bound.is_nan() => {
                self.among(feature, &[], in_order, passes)
            }
            Test::GreaterEqual(bound) => self.at_most(feature, below(bound), swapped, !passes),
            Test::Greater(bound) => self.at_most(feature, bound, swapped, !passes),
            Test::Equal(value) => self.among(feature, &[value], in_order, passes),
            Test::NotEqual(value) => self.among(feature, &[value], swapped, false),
            Test::Member(members) => self.among(feature, members, in_order, passes),
        }
    }

    /// Adds a split that leads to `yes` if the feature is at most the bound.
    fn at_most(
        &mut self,
        feature: u32,
        bound: f64,
        [yes, no]: [usize; 2],
        nan_is_yes: bool,
    ) -> usize {
        let plain = Split {
            column: 2 * u64::from(feature),
            threshold: bound,
            yes,
            no,
            depth: 1 + self.all[yes].depth.max(self.all[no].depth),
        };
        let negated = Split {
            column: plain.column + 1,
            threshold: if bound.is_nan() {
                f64::INFINITY
            } else {
                below(-bound)
            },
            yes: no,
            no: yes,
            depth: plain.depth,
        };
        self.all.push(if nan_is_yes { negated } else { plain });
        self.all.len() - 1
    }

    /// Adds a binary search that leads to `yes` if the feature is one of the members.
    fn among(
        &mut self,
        feature: u32,
        members: &[f64],
        [yes, no]: [usize; 2],
        nan_is_yes: bool,
    ) -> usize {
        match *members {
            [] => self.at_most(feature, f64::NAN, [yes, no], nan_is_yes),
            [only] => {
                let not_above = self.at_most(feature, below(only), [no, yes], false);
                self.at_most(feature, only, [not_above, no], nan_is_yes)
            }
            _ => {
                let (low, high) = members.split_at(members.len() / 2);
                let sides =
                    [low, high].map(|part| self.among(feature, part, [yes, no], nan_is_yes));
                self.at_most(feature, low[low.len() - 1], sides, false)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NUMBERS: [f64; 8] = [
        f64::NEG_INFINITY,
        -1.0,
        -0.0,
        0.0,
        1.0,
        f64::MAX,
        f64::INFINITY,
        f64::NAN,
    ];

    fn branch(test: Test, missing_passes: bool, if_true: Child) -> Branch {
        Branch {
            feature: 0,
            test,
            missing_passes,
            if_true,
            if_false: Child::Leaf(0),
        }
    }

    fn rewritten(branches: &[Branch]) -> Result<Splits> {
        Splits::new(branches, 2, &[Child::Branch(0)], &Cancel::default())
    }

    fn leaf_of(splits: &Splits, x: f64) -> usize {
        (0..splits.depth()).fold(splits.roots[0], |index, _| {
            let split = splits.all[index];
            match [x, -x][split.column as usize] <= split.threshold {
                true => split.yes,
                false => split.no,
            }
        })
    }

    #[test]
    fn every_test_keeps_its_meaning() {
        for (x, bound) in NUMBERS.into_iter().flat_map(|x| NUMBERS.map(|y| (x, y))) {
            let members = [f64::NEG_INFINITY, 0.0, 0.5, 0.5, f64::MAX];
            let tests = [
                (Test::LessEqual(bound), x <= bound),
                (Test::Less(bound), x < bound),
                (Test::GreaterEqual(bound), x >= bound),
                (Test::Greater(bound), x > bound),
                (Test::Equal(bound), x == bound),
                (Test::NotEqual(bound), x != bound),
                (Test::Member(&members), members.contains(&x)),
                (Test::Member(&[]), false),
            ];
            for (nth, (test, holds)) in tests.into_iter().enumerate() {
                for missing_passes in [false, true] {
                    let splits = rewritten(&[branch(test, missing_passes, Child::Leaf(1))]);
                    assert_eq!(
                        leaf_of(&splits.unwrap(), x) == 1,
                        holds || (missing_passes && x.is_nan()),
                        "test {nth} of {x} against {bound}, with {missing_passes}"
                    );
                }
            }
        }
    }

    #[test]
    fn a_cycle_and_too_deep_a_tree_are_refused() {
        let chain = |len: usize, end: Child| {
            let children = (1..len).map(Child::Branch).chain([end]);
            let branches = children.map(|child| branch(Test::Less(0.0), false, child));
            rewritten(&branches.collect::<Vec<_>>()).map(|splits| splits.depth())
        };
        assert_eq!(chain(MAX_DEPTH, Child::Leaf(1)).unwrap(), MAX_DEPTH);
        let too_deep = chain(MAX_DEPTH + 1, Child::Leaf(1)).unwrap_err();
        assert!(too_deep.message.contains("4096 levels"));
        let cycle = chain(3, Child::Branch(1)).unwrap_err();
        assert!(cycle.message.contains("cycle"));
    }
}
