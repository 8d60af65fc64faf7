//! Evaluates a forest. Every row descends every tree a level at a time, and then the votes of the
//! leaves that it has reached are combined.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::{BagMode, ScatterMode, UnaryFn};
use tenside_core::tensor::DType;
use tenside_graph::{Dim, ops};

use super::attributes::rows;
use super::splits::{Split, Splits};
use crate::builder::{Builder, Tensor};

/// What a leaf adds to one target.
pub(super) struct Vote {
    pub(super) leaf: usize,
    pub(super) target: usize,
    pub(super) weight: f64,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Aggregate {
    Average,
    Sum,
    Min,
    Max,
}

pub(super) struct Forest {
    pub(super) splits: Splits,
    pub(super) leaf_count: usize,
    pub(super) target_count: usize,
    pub(super) votes: Vec<Vote>,
}

impl Forest {
    /// Gives `[rows, targets]`, in f64 for f64 features and otherwise in f32. A target with no vote
    /// gets 0.
    pub(super) fn scores(&self, b: &Builder, x: &Tensor, aggregate: Aggregate) -> Result<Tensor> {
        ensure!(
            !self.splits.roots.is_empty(),
            InvalidFile,
            "it has no trees"
        );
        let dtype = match x.dtype() {
            DType::F64 => DType::F64,
            _ => DType::F32,
        };
        let leaves = self.descend(b, &rows(b, x)?)?;
        let mut vote_counts = vec![0; self.leaf_count];
        (self.votes.iter()).for_each(|vote| vote_counts[vote.leaf] += 1);
        let width = vote_counts.into_iter().max().unwrap_or(0);
        let scatter = |mode, start| self.scatter_votes(b, &leaves, width, dtype, mode, start);
        let extreme = |mode, start: f64| {
            let extremes = scatter(mode, start)?;
            b.select(&b.equal(&extremes, start)?, 0.0, &extremes)
        };
        let sums = match aggregate {
            Aggregate::Min => return extreme(ScatterMode::Min, f64::INFINITY),
            Aggregate::Max => return extreme(ScatterMode::Max, f64::NEG_INFINITY),
            _ if self.target_count <= 2 * width => self.sum_rows(b, &leaves, dtype)?,
            _ => scatter(ScatterMode::Add, 0.0)?,
        };
        match aggregate {
            Aggregate::Average => b.div(sums, self.splits.roots.len() as f64),
            _ => Ok(sums),
        }
    }

    /// The leaf that each row reaches in each tree.
    fn descend(&self, b: &Builder, x: &Tensor) -> Result<Tensor> {
        let splits = &self.splits.all;
        // Comparisons are exact in either.
        let is_narrow = x.dtype().is_float() && x.dtype() != DType::F64;
        let dtype = if is_narrow { DType::F32 } else { DType::F64 };
        let mut x = b.cast(x, dtype)?;
        let [row_count, feature_count] = x.dims()?;
        let last_feature = splits.iter().map(|split| split.column / 2).max();
        let last_feature = last_feature.unwrap_or(0) as i64;
        ensure!(
            feature_count.fixed().is_none_or(|len| last_feature < len),
            InvalidShape,
            "a tree reads feature {last_feature} of {x}"
        );
        let negates = splits.iter().any(|split| split.column % 2 == 1);
        if negates {
            let pairs = b.stack(&[x.clone(), b.unary(UnaryFn::Negative, &x)?], -1)?;
            x = b.reshape(&pairs, &[row_count, b.size_mul(feature_count, 2)?])?;
        }
        let indices = |of: &dyn Fn(&Split) -> i64| {
            let vector = b.int_vector(DType::I32, splits.iter().map(of).collect())?;
            shared(b, &vector)
        };
        let columns = indices(&|split| split.column as i64 / if negates { 1 } else { 2 })?;
        let if_yes = indices(&|split| split.yes as i64)?;
        let if_no = indices(&|split| split.no as i64)?;
        let thresholds = splits.iter().map(|split| match is_narrow {
            true => round_down(split.threshold).into(),
            false => split.threshold,
        });
        let thresholds = shared(b, &b.float_vector(dtype, thresholds.collect())?)?;

        let roots = self.splits.roots.iter().map(|&root| root as i64);
        let mut places = b.unsqueeze(&b.int_vector(DType::I32, roots.collect())?, &[0])?;
        for _ in 0..self.splits.depth() {
            let look_up = |table| b.take(table, &places, 0);
            let values = b.take_along(&x, &look_up(&columns)?, 1)?;
            let is_yes = b.less_equal(values, look_up(&thresholds)?)?;
            places = b.select(&is_yes, look_up(&if_yes)?, look_up(&if_no)?)?;
        }
        b.broadcast_to(&places, &[row_count, places.dim(1)?])
    }

    /// Room for a table with `width` entries for each leaf.
    fn table<T: Clone>(&self, b: &Builder, width: usize, fill: T) -> Result<Vec<T>> {
        let len = self.leaf_count.saturating_mul(width);
        b.state().charge.add(len.saturating_mul(size_of::<T>()))?;
        Ok(vec![fill; len])
    }

    fn table_shape(&self, width: usize) -> [Dim; 2] {
        [self.leaf_count, width].map(|len| Dim::Fixed(len as i64))
    }

    /// Sums the votes by giving each leaf a row of all targets, which suits leaves that vote for most.
    fn sum_rows(&self, b: &Builder, leaves: &Tensor, dtype: DType) -> Result<Tensor> {
        let mut weights = self.table(b, self.target_count, 0.0)?;
        for vote in &self.votes {
            weights[vote.leaf * self.target_count + vote.target] += vote.weight;
        }
        let shape = self.table_shape(self.target_count);
        let table = b.reshape(&b.float_vector(dtype, weights)?, &shape)?;
        let bags = ops::EmbeddingBag {
            table: b.value(&table)?,
            indices: b.value(leaves)?,
            offsets: None,
            weights: None,
            mode: BagMode::Sum,
            padding_index: None,
        };
        b.emit(bags, dtype, [leaves.dim(0)?, shape[1]])
    }

    /// Applies each vote to its target, whose score begins as `start`. A leaf with fewer than `width`
    /// votes gives the rest to a spare target.
    fn scatter_votes(
        &self,
        b: &Builder,
        leaves: &Tensor,
        width: usize,
        dtype: DType,
        mode: ScatterMode,
        start: f64,
    ) -> Result<Tensor> {
        let spare = self.target_count as i64;
        let mut targets = self.table(b, width, spare)?;
        let mut weights = self.table(b, width, 0.0)?;
        let mut placed = vec![0; self.leaf_count];
        for vote in &self.votes {
            let place = vote.leaf * width + placed[vote.leaf];
            placed[vote.leaf] += 1;
            targets[place] = vote.target as i64;
            weights[place] = vote.weight;
        }
        let [row_count, tree_count] = leaves.dims()?;
        let per_row = [row_count, b.size_mul(tree_count, width as i64)?];
        let of_leaves = |table: Tensor| {
            let table = b.reshape(&table, &self.table_shape(width))?;
            b.value(&b.reshape(&b.take(&table, leaves, 0)?, &per_row)?)
        };
        let shape = [row_count, Dim::Fixed(spare + 1)];
        let scatter = ops::Scatter {
            input: b.value(&b.full(dtype, &shape, start)?)?,
            indices: of_leaves(b.int_vector(DType::I32, targets)?)?,
            updates: of_leaves(b.float_vector(dtype, weights)?)?,
            axis: 1,
            mode,
        };
        b.narrow(&b.emit(scatter, dtype, shape)?, 1, 0, spare)
    }
}

/// A constant as one node of the graph, however many nodes read it.
fn shared(b: &Builder, constant: &Tensor) -> Result<Tensor> {
    let value = b.place(b.value(constant)?)?;
    let shape = constant.shape().to_vec();
    Ok(Tensor::from_value(value, constant.dtype(), shape))
}

/// The largest f32 that is not above the number.
fn round_down(number: f64) -> f32 {
    let nearest = number as f32;
    match f64::from(nearest) > number {
        true => nearest.next_down(),
        false => nearest,
    }
}
