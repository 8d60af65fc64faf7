//! Reductions and running sums, as folds in the widest type that is quick.
//!
//! Long lines are cut into segments by their shape alone, and the segments' totals are folded in
//! turn, so no sum depends on timing.

use super::{Job, Launch, THREADS, Template, lines_of};
use crate::error::Result;
use crate::kernel::{Operand, Reduce, ReduceKind, Walk};
use crate::tensor::DType;

/// About what a large GPU runs at once.
const ENOUGH_THREADS: usize = 1 << 18;
/// A segment gives each of its threads at least this many elements.
const LEAST_EACH: usize = 64;

/// How threads share the lines along an operand's last axes.
#[derive(Clone, Copy)]
struct Cut {
    lines: usize,
    length: usize,
    /// Threads on one segment.
    group: usize,
    segments: usize,
    span: usize,
}

impl Cut {
    fn new(input: &Operand, axes: usize, largest_group: usize) -> Self {
        let ((lines, length), split) = (lines_of(input, axes), input.rank() - axes);
        let [across, along] =
            [0..split, split..input.rank()].map(|some| Walk::over(&input.layout, some));
        let side_by_side = across.run_len() >= 32 && across.step().abs() < along.step().abs();
        let group = match length {
            _ if side_by_side => 1,
            ..16 => 1,
            16..2048 => 32,
            _ => largest_group,
        };
        let wanted = ENOUGH_THREADS / lines.saturating_mul(group);
        let span = length.div_ceil(wanted.max(1)).max(group * LEAST_EACH);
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

/// How terms make a total: the functions that give the start, and that combine two.
type Monoid = (&'static str, &'static str);

const SUM: Monoid = ("zero", "add");
const PRODUCT: Monoid = ("one", "multiply");
const LARGEST: Monoid = ("lowest", "maximum");
const SMALLEST: Monoid = ("highest", "minimum");

#[derive(Clone, Copy)]
struct Fold<'a> {
    /// Of the terms and the total.
    dtype: DType,
    monoid: Monoid,
    /// What each element gives and what the total does, by their names in the template.
    term: &'static str,
    finish: &'static str,
    /// A number for those, as `p.figure`.
    figure: f64,
    known: Option<&'a Operand>,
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
    fn launch(self, job: &mut Job, cut: Cut, input: &Operand, axes: usize, output: &Operand) {
        let launch = cut
            .launch(Template::Fold)
            .define("T", self.dtype)
            .define("Element", job.wide(input.dtype))
            .define("START", self.monoid.0)
            .define("COMBINE", self.monoid.1)
            .define("TERM", self.term)
            .define("FINISH", self.finish)
            .lines("input", input, axes)
            .flat("known", self.known)
            .rows("output", output)
            .float("figure", self.figure);
        job.launch(launch);
    }

    fn run(self, job: &mut Job, input: &Operand, axes: usize, output: &Operand) -> Result<()> {
        let cut = Cut::new(input, axes, THREADS);
        if cut.segments == 1 {
            self.launch(job, cut, input, axes, &output.insert_axis(output.rank()));
            return Ok(());
        }
        let totals = job.temporary(self.dtype, &[cut.lines, cut.segments])?;
        let unfinished = self.finish("unchanged", self.figure);
        unfinished.launch(job, cut, input, axes, &totals);
        let rest = Fold::new(self.dtype, self.monoid).finish(self.finish, self.figure);
        rest.run(job, &totals, 1, output)
    }
}

pub(super) fn reduce(job: &mut Job, reduce: &Reduce) -> Result<()> {
    let Reduce {
        kind,
        axes,
        input,
        output,
    } = reduce;
    let ((lines, length), dtype) = (lines_of(input, *axes), job.wide(input.dtype));
    let of = |monoid| Fold::new(dtype, monoid);
    let quotient = |by| of(SUM).finish("divided", by);
    let truths = |finish| Fold::new(DType::I64, SUM).finish(finish, 0.0);
    let place = Fold::new(DType::I64, SMALLEST).term("place_if_known");
    // What must be known of each line first, and then the fold itself.
    let (first, fold) = match *kind {
        ReduceKind::Sum => (None, of(SUM)),
        ReduceKind::Prod => (None, of(PRODUCT)),
        ReduceKind::Mean => (None, quotient(length as f64)),
        ReduceKind::Max => (None, of(LARGEST)),
        ReduceKind::Min => (None, of(SMALLEST)),
        ReduceKind::Any => (None, truths("unchanged").term("if_nonzero")),
        ReduceKind::All => (None, truths("if_none").term("if_zero")),
        ReduceKind::ArgMax => (Some(of(LARGEST)), place),
        ReduceKind::ArgMin => (Some(of(SMALLEST)), place),
        ReduceKind::Var { correction } => (
            Some(quotient(length as f64)),
            quotient((length as f64 - correction).max(0.0)).term("squared_deviation"),
        ),
        ReduceKind::Norm { p } => (None, norm(dtype, p)),
    };
    let known = first.map(|first| {
        let known = job.temporary(dtype, &[lines])?;
        first.run(job, input, *axes, &known).map(|()| known)
    });
    let known = known.transpose()?;
    let known = known.as_ref();
    Fold { known, ..fold }.run(job, input, *axes, output)
}

fn norm(dtype: DType, p: f64) -> Fold<'static> {
    let (monoid, term, finish) = match p {
        0.0 => (SUM, "if_nonzero", "unchanged"),
        1.0 => (SUM, "absolute", "unchanged"),
        2.0 => (SUM, "squared", "rooted"),
        f64::INFINITY => (("zero", LARGEST.1), "absolute", "unchanged"),
        f64::NEG_INFINITY => (SMALLEST, "absolute", "unchanged"),
        _ => (SUM, "raised", "unraised"),
    };
    Fold::new(dtype, monoid).term(term).finish(finish, p)
}

pub(super) fn scan(job: &mut Job, input: &Operand, output: &Operand) -> Result<()> {
    let (cut, dtype) = (Cut::new(input, 1, 32), job.wide(input.dtype));
    let mut carries = None;
    if cut.segments > 1 {
        let totals = carries.insert(job.temporary(dtype, &[cut.lines, cut.segments])?);
        Fold::new(dtype, SUM).launch(job, cut, input, 1, totals);
        scan(job, totals, totals)?;
    }
    let launch = cut.launch(Template::Scan).define("T", dtype);
    let launch = launch.rows("input", input).rows("output", output);
    job.launch(launch.rows("carries", &carries));
    Ok(())
}
