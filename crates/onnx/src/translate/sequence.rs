//! Sequences of tensors. They exist only during the import: each op on one becomes ops on tensors.

use std::rc::Rc;

use tenside_core::error::{Error, Result, bail, ensure, error};
use tenside_core::memory::Reservation;
use tenside_core::tensor::{DType, Shape};
use tenside_graph::Dim;

use crate::builder::{Builder, Tensor};
use crate::node::Node;

/// The most tensors that a sequence lists one by one.
const MAX_LISTED: usize = 4096;

#[derive(Clone, Default)]
pub(super) struct Sequence {
    segments: Rc<[Segment]>,
    /// Is set if the sequence is the parts of this.
    split: Option<Rc<Split>>,
    /// Pays for the segments, which each op on a sequence copies.
    _room: Option<Rc<Reservation>>,
}

#[derive(Clone)]
enum Segment {
    One(Tensor),
    /// Parts whose number is not known at import.
    Parts(Rc<Split>),
    Appended(Rc<Appended>),
    /// In a loop's body, what the sequence held before the trip. The address tells these apart.
    Earlier(Rc<u8>),
}

/// A tensor that is cut along an axis.
struct Split {
    whole: Tensor,
    axis: i64,
    /// The i64 vector of the parts' lengths. It is `None` if each is 1.
    lens: Option<Tensor>,
    keeps_axis: bool,
    count: Dim,
}

/// What a loop has appended, joined in every way that a later node could ask for. The ways that no
/// node asks for are dead code, and never run.
struct Appended {
    /// One for each axis.
    concatenated: Vec<Tensor>,
    stacked: Tensor,
    /// How many tensors each trip appended.
    counts: Tensor,
}

impl Split {
    fn part(&self, b: &Builder, position: &Tensor) -> Result<Tensor> {
        let Some(lens) = &self.lens else {
            let part = b.take(&self.whole, position, self.axis)?;
            return match self.keeps_axis {
                true => b.unsqueeze(&part, &[self.axis]),
                false => Ok(part),
            };
        };
        // The start stays a tensor, so that parts of one length share a plan.
        let len = b.take(lens, position, 0)?;
        let start = b.sub(b.take(&b.cumulative_sum(lens, 0)?, position, 0)?, &len)?;
        let indices = b.add(b.arange(DType::I64, b.size(&len)?)?, start)?;
        b.take(&self.whole, &indices, self.axis)
    }

    fn joined(&self, b: &Builder, axis: i64, on_new_axis: bool) -> Result<Tensor> {
        match (self.keeps_axis, on_new_axis) {
            (false, true) => b.move_axis(&self.whole, self.axis, axis),
            (true, false) if self.whole.axis(axis)? as i64 == self.axis => Ok(self.whole.clone()),
            _ => bail!(
                Unsupported,
                "the number of parts must be known before a run, to join them in this way"
            ),
        }
    }
}

impl Sequence {
    pub(super) fn of(b: &Builder, tensors: Vec<Tensor>) -> Result<Self> {
        Self::of_segments(b, tensors.into_iter().map(Segment::One).collect())
    }

    fn of_segments(b: &Builder, segments: Vec<Segment>) -> Result<Self> {
        ensure!(
            segments.len() <= MAX_LISTED,
            LimitExceeded,
            "a sequence is past the limit of {MAX_LISTED} tensors"
        );
        let room = b.budget.reserve(size_of_val(&segments[..]) as u64)?;
        Ok(Self {
            segments: segments.into(),
            split: None,
            _room: Some(room.into()),
        })
    }

    /// `SplitToSequence`.
    pub(super) fn split(b: &Builder, node: &Node) -> Result<Self> {
        let x = node.input(0)?;
        let axis = x.axis(node.int_or("axis", 0)?)? as i64;
        let keeps_axis = node.flag("keepdims", true)? || node.optional(1).is_some();
        let total = x.dim(axis)?;
        let mut whole = x.clone();
        let lens = match node.optional(1) {
            None => None,
            Some(each) if each.rank() == 0 => {
                let each = b.size(each)?;
                ensure!(
                    each.fixed().is_none_or(|len| len > 0),
                    InvalidShape,
                    "the length of a part must be positive"
                );
                let starts = b.mul(b.arange(DType::I64, b.size_div_ceil(total, each)?)?, each)?;
                Some(b.minimum(b.sub(total, starts)?, each)?).filter(|_| each != 1.into())
            }
            Some(lens) => {
                let lens = b.cast(lens, DType::I64)?;
                // Reshaping checks that the lengths add up.
                let mut shape = x.shape().to_vec();
                let are_ones = b.known_fill(&lens)? == Some(1);
                shape[axis as usize] = match are_ones {
                    true => lens.dims::<1>()?[0],
                    false => b.size(&b.sum(&lens, &[0], false)?)?,
                };
                whole = b.reshape(x, &shape)?;
                Some(lens).filter(|_| !are_ones)
            }
        };
        let [count] = lens.as_ref().map_or(Ok([whole.dim(axis)?]), Tensor::dims)?;
        let split = Rc::new(Split {
            whole,
            axis,
            lens,
            keeps_axis,
            count,
        });
        let segments = match count.fixed().map(|count| count as usize) {
            Some(0) => Vec::new(),
            Some(count @ ..=MAX_LISTED) => {
                let lens = split.lens.as_ref().map(|lens| b.sizes(lens));
                let parts = b.split(
                    &split.whole,
                    axis,
                    &lens.unwrap_or(Ok(vec![1.into(); count]))?,
                )?;
                let dropped = if keeps_axis { &[][..] } else { &[axis] };
                let parts = parts
                    .iter()
                    .map(|x| b.squeeze(x, dropped).map(Segment::One));
                parts.collect::<Result<_>>()?
            }
            _ => vec![Segment::Parts(split.clone())],
        };
        Ok(Self {
            split: Some(split),
            ..Self::of_segments(b, segments)?
        })
    }

    fn listed(&self) -> Result<Vec<Tensor>> {
        let tensor = |segment: &Segment| match segment {
            Segment::One(tensor) => Ok(tensor.clone()),
            _ => bail!(
                Unsupported,
                "the sequence's length must be known before a run"
            ),
        };
        self.segments.iter().map(tensor).collect()
    }

    pub(super) fn len(&self, b: &Builder) -> Result<Tensor> {
        let is_one = |segment: &&Segment| matches!(segment, Segment::One(_));
        let listed = self.segments.iter().filter(is_one).count();
        let mut len = b.scalar(DType::I64, listed as i64)?;
        for segment in self.segments.iter() {
            len = match segment {
                Segment::One(_) => continue,
                Segment::Parts(split) => b.add(len, b.size_scalar(split.count)?)?,
                Segment::Appended(all) => b.add(len, b.sum(&all.counts, &[0], false)?)?,
                Segment::Earlier(_) => return Err(only_appending()),
            };
        }
        Ok(len)
    }

    pub(super) fn at(&self, b: &Builder, position: &Tensor) -> Result<Tensor> {
        let position = b.reshape(position, &[])?;
        match (self.listed(), position.as_constant(), &self.split) {
            (Ok(mut all), Some(_), _) => Ok(all.swap_remove(index_of(b, &position, all.len(), 0)?)),
            (_, _, Some(split)) => split.part(b, &position),
            (all, ..) => {
                let all = all?;
                ensure!(
                    all.windows(2)
                        .all(|pair| pair[0].shape() == pair[1].shape()),
                    Unsupported,
                    "the position must be known before a run, since the shapes may differ"
                );
                b.take(&b.stack(&all, 0)?, &position, 0)
            }
        }
    }

    /// With no position, it appends.
    pub(super) fn insert(
        &self,
        b: &Builder,
        x: &Tensor,
        position: Option<&Tensor>,
    ) -> Result<Self> {
        let index = match position {
            Some(position) => index_of(b, position, self.listed()?.len(), 1)?,
            None => self.segments.len(),
        };
        let mut segments = self.segments.to_vec();
        segments.insert(index, Segment::One(x.clone()));
        Self::of_segments(b, segments)
    }

    /// With no position, it erases the last tensor.
    pub(super) fn erase(&self, b: &Builder, position: Option<&Tensor>) -> Result<Self> {
        let mut all = self.listed()?;
        let last = b.scalar(DType::I64, -1)?;
        all.remove(index_of(b, position.unwrap_or(&last), all.len(), 0)?);
        Self::of(b, all)
    }

    pub(super) fn joined(&self, b: &Builder, axis: i64, on_new_axis: bool) -> Result<Tensor> {
        let part = |segment: &Segment| match (segment, on_new_axis) {
            (Segment::One(x), false) => Ok(x.clone()),
            (Segment::One(x), true) => b.unsqueeze(x, &[axis]),
            (Segment::Parts(split), _) => split.joined(b, axis, on_new_axis),
            (Segment::Appended(all), false) => {
                Ok(all.concatenated[Shape::axis_of_rank(axis, all.concatenated.len())?].clone())
            }
            (Segment::Appended(all), true) => b.move_axis(&all.stacked, 0, axis),
            (Segment::Earlier(_), _) => Err(only_appending()),
        };
        let parts: Vec<_> = self.segments.iter().map(part).collect::<Result<_>>()?;
        b.concat(&parts, axis)
    }

    /// What a loop's body is given for a sequence that it carries.
    pub(super) fn before_trip() -> Self {
        Self {
            segments: [Segment::Earlier(Rc::new(0))].into(),
            ..Self::default()
        }
    }

    /// The pieces that a loop must gather, if a trip turns `before` into this.
    pub(super) fn pieces_since(&self, b: &Builder, before: &Self) -> Result<Vec<(Tensor, i64)>> {
        let new = match (&self.segments[..], &before.segments[..]) {
            ([Segment::Earlier(own), new @ ..], [Segment::Earlier(given)])
                if Rc::ptr_eq(own, given) =>
            {
                Self::of_segments(b, new.to_vec())?
            }
            _ => return Err(only_appending()),
        };
        if new.segments.is_empty() {
            return Ok(Vec::new());
        }
        let stacked = new.joined(b, 0, true)?;
        let mut pieces = Vec::new();
        for axis in 0..stacked.rank() as i64 - 1 {
            pieces.push((new.joined(b, axis, false)?, axis));
        }
        pieces.extend([(stacked, 0), (b.unsqueeze(&new.len(b)?, &[0])?, 0)]);
        Ok(pieces)
    }

    /// This sequence after a loop that gathered the pieces of [`Self::pieces_since`].
    pub(super) fn after_loop(&self, b: &Builder, gathered: &[Tensor]) -> Result<Self> {
        let [concatenated @ .., stacked, counts] = gathered else {
            return Ok(self.clone());
        };
        let appended = Segment::Appended(Rc::new(Appended {
            concatenated: concatenated.to_vec(),
            stacked: stacked.clone(),
            counts: counts.clone(),
        }));
        Self::of_segments(b, self.segments.iter().cloned().chain([appended]).collect())
    }
}

fn only_appending() -> Error {
    error!(
        Unsupported,
        "a loop can only append to a sequence that it carries"
    )
}

/// A position in a list, counted from its start. It may be one of `spare` places after the end.
fn index_of(b: &Builder, position: &Tensor, len: usize, spare: usize) -> Result<usize> {
    let Some([position]) = b
        .known_ints(position)?
        .and_then(|all| <[_; 1]>::try_from(all).ok())
    else {
        bail!(
            Unsupported,
            "the position must be one number that is known before a run"
        )
    };
    let index = if position < 0 {
        position + len as i64
    } else {
        position
    };
    let index = usize::try_from(index).ok().filter(|&at| at < len + spare);
    index.ok_or_else(|| {
        error!(
            IndexOutOfRange,
            "a sequence of {len} has no position {position}"
        )
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tenside_core::backend::{Backend, Backends, Cancel};
    use tenside_core::error::Reason;
    use tenside_core::memory::Budget;
    use tenside_core::tensor::Device;

    use super::*;

    struct NoBackends;

    impl Backends for NoBackends {
        fn open(&self, _: Device) -> Result<Arc<dyn Backend>> {
            unreachable!("nothing is computed")
        }
    }

    #[test]
    fn each_copy_of_a_sequence_is_charged_while_it_lives() {
        let (budget, cancel) = (Budget::server(1 << 20), Cancel::default());
        let b = Builder::new(&NoBackends, &budget, &cancel, 0);
        let x = Tensor::from_value(b.state().graph.new_value(""), DType::F32, Vec::new());
        let long = Sequence::of(&b, vec![x.clone(); 4000]).unwrap();
        let copies = || (0..100).map(|_| long.insert(&b, &x, None));
        let all_at_once: Result<Vec<_>> = copies().collect();
        assert_eq!(all_at_once.err().unwrap().reason, Reason::MemoryLimit);
        assert!(copies().all(|copy| copy.is_ok()));
    }
}
