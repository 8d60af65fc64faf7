//! Reductions and running sums, as folds in the widest type that the GPU computes fast.
//!
//! A line is the elements that fold to one result. Long lines are cut into segments, depending only
//! on the shape, and a further launch folds the segments' totals. So no sum depends on timing.
//!
//! A total that may overflow or underflow has a [`Guard`]. The threads that find it out of range
//! fold their segment again with scaled elements, and record the scale as the total's unit. So the
//! common case needs no further launch.

use tenside_core::error::Result;
use tenside_core::kernel::{Compute, Operand, Reduce, ReduceKind, SHRINK, Walk};
use tenside_core::tensor::DType;

use super::{KernelLaunches, Launch, THREADS, Template, lines_of};

/// About as many threads as a large GPU runs at once.
const TARGET_THREADS: usize = 1 << 18;
/// A segment gives each of its threads at least this many elements.
const MIN_ELEMENTS_PER_THREAD: usize = 64;

/// How threads share the lines along an operand's last axes.
#[derive(Clone, Copy)]
struct Partition {
    lines: usize,
    length: usize,
    /// How many threads share one segment.
    group: usize,
    segments: usize,
    span: usize,
}

impl Partition {
    fn new(input: &Operand, axes: usize, largest_group: usize) -> Self {
        let (lines, length) = lines_of(input, axes);
        let split = input.rank() - axes;
        let [across, along] =
            [0..split, split..input.rank()].map(|some| Walk::over(&input.layout, some));
        let lines_are_adjacent = across.run_len() >= 32 && across.step().abs() < along.step().abs();
        let group = match length {
            _ if lines_are_adjacent => 1,
            ..16 => 1,
            16..2048 => 32,
            _ => largest_group,
        };
        let wanted = TARGET_THREADS / lines.saturating_mul(group);
        let span = length
            .div_ceil(wanted.max(1))
            .max(group * MIN_ELEMENTS_PER_THREAD);
        Self {
            lines,
            length,
            group,
            segments: length.div_ceil(span).max(1),
            span,
        }
    }

    fn launch(self, template: Template) -> Launch {
        Launch::new(template, self.lines * self.length)
            .size("lines", self.lines)
            .size("length", self.length)
            .size("segments", self.segments)
            .size("span", self.span)
            .setting("group", self.group)
            .threads((self.lines * self.segments).saturating_mul(self.group))
    }
}

/// The names of two template functions: one gives the initial total, and one combines two totals.
type Monoid = (&'static str, &'static str);

const SUM: Monoid = ("zero", "add");
const PRODUCT: Monoid = ("one", "multiply");
const LARGEST: Monoid = ("lowest", "maximum");
const SMALLEST: Monoid = ("highest", "minimum");
const LARGEST_MAGNITUDE: Monoid = ("zero", "maximum");

/// What keeps a segment's total in range. A guarded total has a unit, by which the finished total
/// is multiplied.
#[derive(Clone, Copy, PartialEq)]
enum Guard {
    None,
    /// A sum that is too large is taken again, with each element times `factor`. That must multiply
    /// each term by [`SHRINK`].
    Shrinking {
        factor: f64,
    },
    /// A sum of powers that overflows or underflows is computed again, with each element divided by
    /// the one that has the largest power.
    Rescaling,
    /// The elements are the totals of guarded segments, which are brought to one unit.
    Merging,
}

impl Guard {
    fn name(self) -> &'static str {
        match self {
            Self::None => "unguarded",
            Self::Shrinking { .. } => "shrinking",
            Self::Rescaling => "rescaling",
            Self::Merging => "merging",
        }
    }
}

#[derive(Clone, Copy)]
struct Fold<'a> {
    /// The dtype of the terms and the total.
    dtype: DType,
    monoid: Monoid,
    /// The template functions that turn an element into a term, and the total into the result.
    term: &'static str,
    finish: &'static str,
    /// A parameter of those functions, which they read as `p.figure`.
    figure: f64,
    known: Option<&'a Operand>,
    /// The template's function that gives the origin from which a line's deviations are measured.
    origin: &'static str,
    guard: Guard,
    /// The term that says how a total grows with its unit, and the monoid that finds the unit for
    /// which that term is largest.
    power: &'static str,
    dominant: Monoid,
    /// The unit of each element, if the elements are guarded totals.
    units: Option<&'a Operand>,
    /// The template's function that writes a total.
    store: &'static str,
    /// Where an unfinished total's unit goes.
    new_units: Option<&'a Operand>,
    /// The lower bound of a divisor.
    eps: f64,
}

impl Fold<'_> {
    fn new(dtype: DType, monoid: Monoid) -> Self {
        Self {
            dtype,
            monoid,
            term: "as_is",
            finish: "unchanged",
            figure: 0.0,
            known: None,
            origin: "no_origin",
            guard: Guard::None,
            power: "absolute",
            dominant: LARGEST_MAGNITUDE,
            units: None,
            store: "store_finished",
            new_units: None,
            eps: 0.0,
        }
    }

    fn term(self, term: &'static str) -> Self {
        Self { term, ..self }
    }

    fn finish(self, finish: &'static str, figure: f64) -> Self {
        Self {
            finish,
            figure,
            ..self
        }
    }

    /// The output is `[lines.., segments]`.
    fn launch(
        self,
        launches: &mut KernelLaunches,
        partition: Partition,
        input: &Operand,
        axes: usize,
        output: &Operand,
    ) {
        let factor = match self.guard {
            Guard::Shrinking { factor } => factor,
            _ => 1.0,
        };
        // Between these, a total has lost nothing to underflow, and has room to be added to others.
        let min_total = Compute::of(self.dtype).min_normal().sqrt();
        let max_total = min_total.recip();
        let of_divisors = Compute::of(output.dtype);
        let launch = partition
            .launch(Template::Fold)
            .define("T", self.dtype)
            .define("Element", launches.wide(input.dtype))
            .define("START", self.monoid.0)
            .define("COMBINE", self.monoid.1)
            .define("TERM", self.term)
            .define("FINISH", self.finish)
            .define("ORIGIN", self.origin)
            .define("GUARD", self.guard.name())
            .define("POWER", self.power)
            .define("NEUTRAL", self.dominant.0)
            .define("DOMINANT", self.dominant.1)
            .define("STORE", self.store)
            .lines("input", input, axes)
            .flat("known", self.known)
            .rows("units", self.units)
            .rows("output", output)
            .rows("new_units", self.new_units)
            .float("figure", self.figure)
            .float("factor", factor)
            .float("large_unit", SHRINK.recip())
            .float("min_total", min_total)
            .float("max_total", max_total)
            .float("eps", self.eps)
            .float("min_divisor", of_divisors.min_normal())
            .float("max_divisor", of_divisors.max_finite());
        launches.launch(launch);
    }

    /// Writes each segment's total as it is, and its unit if it has one.
    fn launch_unfinished(
        self,
        launches: &mut KernelLaunches,
        partition: Partition,
        input: &Operand,
        axes: usize,
    ) -> Result<(Operand, Option<Operand>)> {
        let sizes = [partition.lines, partition.segments];
        let totals = launches.temporary(self.dtype, &sizes)?;
        let units = (self.guard != Guard::None).then(|| launches.temporary(self.dtype, &sizes));
        let units = units.transpose()?;
        let unfinished = Fold {
            finish: "unchanged",
            store: "store_unfinished",
            new_units: units.as_ref(),
            ..self
        };
        unfinished.launch(launches, partition, input, axes, &totals);
        Ok((totals, units))
    }

    fn run(
        self,
        launches: &mut KernelLaunches,
        input: &Operand,
        axes: usize,
        output: &Operand,
    ) -> Result<()> {
        let partition = Partition::new(input, axes, THREADS);
        if partition.segments == 1 {
            self.launch(
                launches,
                partition,
                input,
                axes,
                &output.insert_axis(output.rank()),
            );
            return Ok(());
        }
        let (totals, units) = self.launch_unfinished(launches, partition, input, axes)?;
        let rest = Fold {
            term: "as_is",
            known: None,
            origin: "no_origin",
            guard: units.as_ref().map_or(Guard::None, |_| Guard::Merging),
            units: units.as_ref(),
            ..self
        };
        rest.run(launches, &totals, 1, output)
    }
}

pub(super) fn reduce(launches: &mut KernelLaunches, reduce: &Reduce) -> Result<()> {
    let Reduce {
        kind,
        axes,
        input,
        output,
    } = reduce;
    let (lines, length) = lines_of(input, *axes);
    let dtype = launches.wide(input.dtype);
    // Totals in a wider type than the elements have room for any sum of them or of their squares.
    let may_overflow = input.dtype.is_float() && dtype == Compute::of(input.dtype).dtype();
    let of = |monoid| Fold::new(dtype, monoid);
    let sum = |factor| Fold {
        guard: match may_overflow {
            true => Guard::Shrinking { factor },
            false => Guard::None,
        },
        ..of(SUM)
    };
    let deviations = |term, factor, divisor| Fold {
        origin: "origin_if_flat",
        ..sum(factor).term(term).finish("divided", divisor)
    };
    let truths = |finish| Fold::new(DType::I64, SUM).finish(finish, 0.0);
    let place = Fold::new(DType::I64, SMALLEST).term("place_if_known");
    let count = length as f64;
    // Some reductions need an earlier fold of each line, such as the mean for a variance.
    let (first, fold) = match *kind {
        ReduceKind::Sum => (None, sum(SHRINK)),
        ReduceKind::Prod => (None, of(PRODUCT)),
        ReduceKind::Mean => (None, sum(SHRINK).finish("divided", count)),
        ReduceKind::Max => (None, of(LARGEST)),
        ReduceKind::Min => (None, of(SMALLEST)),
        ReduceKind::Any => (None, truths("unchanged").term("if_nonzero")),
        ReduceKind::All => (None, truths("if_none").term("if_zero")),
        ReduceKind::ArgMax => (Some(of(LARGEST)), place),
        ReduceKind::ArgMin => (Some(of(SMALLEST)), place),
        ReduceKind::Var { correction } => {
            let divisor = (count - correction).max(0.0);
            let mean = deviations("deviation", SHRINK, count);
            let variance = deviations("squared_deviation", SHRINK.sqrt(), divisor);
            (Some(mean), variance)
        }
        ReduceKind::Norm { p } => (None, norm(dtype, p, may_overflow)),
        ReduceKind::Divisor { p, eps } => {
            let divisor = Fold {
                store: "store_divisor",
                eps,
                ..norm(dtype, p, may_overflow)
            };
            (None, divisor)
        }
    };
    let known = first.map(|first| {
        let known = launches.temporary(dtype, &[lines])?;
        first.run(launches, input, *axes, &known).map(|()| known)
    });
    let known = known.transpose()?;
    let known = known.as_ref();
    Fold { known, ..fold }.run(launches, input, *axes, output)
}

fn norm(dtype: DType, p: f64, may_overflow: bool) -> Fold<'static> {
    let powers = |term, finish, is_guarded| Fold {
        guard: match is_guarded {
            true => Guard::Rescaling,
            false => Guard::None,
        },
        power: term,
        dominant: if p > 0.0 { LARGEST_MAGNITUDE } else { SMALLEST },
        ..Fold::new(dtype, SUM).term(term).finish(finish, p)
    };
    match p {
        0.0 => Fold::new(dtype, SUM).term("if_nonzero"),
        1.0 => powers("absolute", "unchanged", may_overflow),
        2.0 => powers("squared", "rooted", may_overflow),
        f64::INFINITY => Fold::new(dtype, LARGEST_MAGNITUDE).term("absolute"),
        f64::NEG_INFINITY => Fold::new(dtype, SMALLEST).term("absolute"),
        _ => powers("raised", "unraised", true),
    }
}

pub(super) fn scan(launches: &mut KernelLaunches, input: &Operand, output: &Operand) -> Result<()> {
    let partition = Partition::new(input, 1, 32);
    let dtype = launches.wide(input.dtype);
    let mut carries = None;
    if partition.segments > 1 {
        let totals =
            carries.insert(launches.temporary(dtype, &[partition.lines, partition.segments])?);
        Fold::new(dtype, SUM).launch(launches, partition, input, 1, totals);
        scan(launches, totals, totals)?;
    }
    let launch = partition.launch(Template::Scan).define("T", dtype);
    let launch = launch.rows("input", input).rows("output", output);
    launches.launch(launch.rows("carries", &carries));
    Ok(())
}
