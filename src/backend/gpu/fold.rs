//! Reductions and running sums, as folds in a 64-bit type.
//!
//! Long lines are cut into segments by their shape alone, and the segments' totals are folded in
//! turn, so no sum depends on timing.

use super::{Job, Launch, THREADS, Template, lines_of, wide};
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

/// How terms make a total: the start, and the function that combines two.
type Monoid = (&'static str, &'static str);

const SUM: Monoid = ("T(0)", "add");
const PRODUCT: Monoid = ("T(1)", "multiply");
const LARGEST: Monoid = ("lowest<T>()", "maximum");
const SMALLEST: Monoid = ("highest<T>()", "minimum");

#[derive(Clone, Copy)]
struct Fold<'a> {
    /// Of the terms and the total.
    dtype: DType,
    monoid: Monoid,
    term: &'static str,
    finish: &'static str,
    /// A number for the expressions, as `p.figure`.
    figure: f64,
    known: Option<&'a Operand>,
}

impl Fold<'_> {
    fn new(dtype: DType, monoid: Monoid) -> Self {
        Self {
            dtype,
            monoid,
            term: "x",
            finish: "total",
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
    fn launch(self, cut: Cut, input: &Operand, axes: usize, output: &Operand) -> Launch {
        cut.launch(Template::Fold)
            .define("T", self.dtype)
            .define("Element", wide(input.dtype))
            .define("START", self.monoid.0)
            .define("COMBINE", self.monoid.1)
            .define("TERM", self.term)
            .define("FINISH", self.finish)
            .lines("input", input, axes)
            .flat("known", self.known)
            .rows("output", output)
            .float("figure", self.figure)
    }

    fn run(self, job: &mut Job, input: &Operand, axes: usize, output: &Operand) -> Result<()> {
        let cut = Cut::new(input, axes, THREADS);
        if cut.segments == 1 {
            job.launch(self.launch(cut, input, axes, &output.insert_axis(output.rank())));
            return Ok(());
        }
        let totals = job.temporary(self.dtype, &[cut.lines, cut.segments])?;
        let unfinished = self.finish("total", self.figure);
        job.launch(unfinished.launch(cut, input, axes, &totals));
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
    let ((lines, length), dtype) = (lines_of(input, *axes), wide(input.dtype));
    let of = |monoid| Fold::new(dtype, monoid);
    let quotient = |by| of(SUM).finish("total / p.figure", by);
    let truths = |finish| Fold::new(DType::I64, SUM).finish(finish, 0.0);
    let place = Fold::new(DType::I64, SMALLEST).term("x == known || x != x ? j : highest<T>()");
    // What must be known of each line first, and then the fold itself.
    let (first, fold) = match *kind {
        ReduceKind::Sum => (None, of(SUM)),
        ReduceKind::Prod => (None, of(PRODUCT)),
        ReduceKind::Mean => (None, quotient(length as f64)),
        ReduceKind::Max => (None, of(LARGEST)),
        ReduceKind::Min => (None, of(SMALLEST)),
        ReduceKind::Any => (None, truths("total").term("x != 0")),
        ReduceKind::All => (None, truths("T(total == 0)").term("x == 0")),
        ReduceKind::ArgMax => (Some(of(LARGEST)), place),
        ReduceKind::ArgMin => (Some(of(SMALLEST)), place),
        ReduceKind::Var { correction } => (
            Some(quotient(length as f64)),
            quotient((length as f64 - correction).max(0.0)).term("square(x - known)"),
        ),
        ReduceKind::Norm { p } => (None, norm(p)),
    };
    let known = first.map(|first| {
        let known = job.temporary(dtype, &[lines])?;
        first.run(job, input, *axes, &known).map(|()| known)
    });
    let known = known.transpose()?;
    let known = known.as_ref();
    Fold { known, ..fold }.run(job, input, *axes, output)
}

fn norm(p: f64) -> Fold<'static> {
    let (monoid, term, finish) = match p {
        0.0 => (SUM, "x != 0", "total"),
        1.0 => (SUM, "fabs(x)", "total"),
        2.0 => (SUM, "x * x", "sqrt(total)"),
        f64::INFINITY => (("T(0)", LARGEST.1), "fabs(x)", "total"),
        f64::NEG_INFINITY => (SMALLEST, "fabs(x)", "total"),
        _ => (SUM, "pow(fabs(x), p.figure)", "pow(total, 1 / p.figure)"),
    };
    Fold::new(DType::F64, monoid).term(term).finish(finish, p)
}

pub(super) fn scan(job: &mut Job, input: &Operand, output: &Operand) -> Result<()> {
    let (cut, dtype) = (Cut::new(input, 1, 32), wide(input.dtype));
    let mut carries = None;
    if cut.segments > 1 {
        let totals = carries.insert(job.temporary(dtype, &[cut.lines, cut.segments])?);
        job.launch(Fold::new(dtype, SUM).launch(cut, input, 1, totals));
        scan(job, totals, totals)?;
    }
    let launch = cut.launch(Template::Scan).define("T", dtype);
    let launch = launch.rows("input", input).rows("output", output);
    job.launch(launch.rows("carries", &carries));
    Ok(())
}
