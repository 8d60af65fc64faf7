//! Reads the kinds of field that many ops' messages have.

use tenside_core::error::{Result, bail, ensure};
use tenside_core::kernel::Scalar;
use tenside_core::tensor::DType;
use tenside_graph::ops::{Range, Term};
use tenside_graph::{Dim, Value};

use super::GraphBuilder;
use crate::proto::size::Kind;
use crate::proto::{self, Size, WireDType, arange, binary, clip, r#where};

/// An operand that may be a scalar, as a oneof has it.
pub(super) enum WireTerm {
    Name(String),
    Scalar(Scalar),
}

macro_rules! wire_terms {
    ($($oneof:ty: $name:ident, $float:ident, $int:ident;)+) => {
        $(impl From<$oneof> for WireTerm {
            fn from(case: $oneof) -> Self {
                type OneOf = $oneof;
                match case {
                    OneOf::$name(name) => Self::Name(name),
                    OneOf::$float(value) => Self::Scalar(Scalar::Float(value)),
                    OneOf::$int(value) => Self::Scalar(Scalar::Int(value.into())),
                }
            }
        })+
    };
}

wire_terms! {
    binary::Left: A, AValue, AIntValue;
    binary::Right: B, BValue, BIntValue;
    r#where::IfTrue: A, AValue, AIntValue;
    r#where::IfFalse: B, BValue, BIntValue;
    clip::Lower: Min, MinValue, MinIntValue;
    clip::Upper: Max, MaxValue, MaxIntValue;
    arange::First: DynamicStart, Start, IntStart;
}

pub(super) fn dtype_or(field: i32, default: DType) -> Result<DType> {
    Ok(DType::from_optional_wire(field)?.unwrap_or(default))
}

/// Reads an enum field.
pub(super) fn choice<T: TryFrom<i32>>(number: i32, field: &str) -> Result<T> {
    match T::try_from(number) {
        Ok(value) => Ok(value),
        Err(_) => bail!(InvalidAttribute, "there is no {field} number {number}"),
    }
}

fn check_not_both(is_fixed_given: bool, field: &str) -> Result<()> {
    ensure!(
        !is_fixed_given,
        InvalidAttribute,
        "give `{field}` or `dynamic_{field}`, not both"
    );
    Ok(())
}

impl GraphBuilder {
    pub(super) fn operand(&mut self, name: String) -> Result<Value> {
        ensure!(!name.is_empty(), InvalidProgram, "an operand is missing");
        Ok(self.look_up(name))
    }

    pub(super) fn optional(&mut self, name: String) -> Option<Value> {
        (!name.is_empty()).then(|| self.look_up(name))
    }

    pub(super) fn optional_term(
        &mut self,
        case: Option<impl Into<WireTerm>>,
    ) -> Result<Option<Term>> {
        Ok(match case.map(Into::into) {
            None => None,
            Some(WireTerm::Name(name)) => Some(Term::Value(self.operand(name)?)),
            Some(WireTerm::Scalar(number)) => Some(Term::Scalar(number)),
        })
    }

    /// The `a` or the `b` of an op that needs both.
    pub(super) fn term(&mut self, case: Option<impl Into<WireTerm>>) -> Result<Term> {
        match self.optional_term(case)? {
            Some(term) => Ok(term),
            None => bail!(InvalidProgram, "it needs both a and b"),
        }
    }

    /// A named size, or a tensor's one element, as a whole size.
    pub(super) fn whole_size(&mut self, name: String) -> Result<Value> {
        let value = self.operand(name)?;
        self.graph.whole_size(value, &self.provenance)
    }

    /// A number that is in an optional field, or in that field's `dynamic_` twin.
    pub(super) fn optional_dim(
        &mut self,
        field: &str,
        fixed: Option<i64>,
        dynamic: String,
    ) -> Result<Option<Dim>> {
        if dynamic.is_empty() {
            return Ok(fixed.map(Dim::Fixed));
        }
        check_not_both(fixed.is_some(), field)?;
        Ok(Some(Dim::Size(self.whole_size(dynamic)?)))
    }

    /// As [`Self::optional_dim`], for a field that is 0 when it is not given.
    pub(super) fn dim(&mut self, field: &str, fixed: i64, dynamic: String) -> Result<Dim> {
        let given = self.optional_dim(field, (fixed != 0).then_some(fixed), dynamic)?;
        Ok(given.unwrap_or(Dim::Fixed(0)))
    }

    /// A list that is in a field, or in that field's `dynamic_` twin.
    pub(super) fn dims(
        &mut self,
        field: &str,
        fixed: Vec<i64>,
        dynamic: Vec<Size>,
    ) -> Result<Vec<Dim>> {
        if dynamic.is_empty() {
            return Ok(fixed.into_iter().map(Dim::Fixed).collect());
        }
        check_not_both(!fixed.is_empty(), field)?;
        let dim = |size: Size| match size.kind {
            Some(Kind::Value(number)) => Ok(Dim::Fixed(number)),
            Some(Kind::Name(name)) => self.whole_size(name).map(Dim::Size),
            None => bail!(
                InvalidAttribute,
                "each of `dynamic_{field}` needs a `value` or a `name`"
            ),
        };
        dynamic.into_iter().map(dim).collect()
    }

    pub(super) fn ranges(&mut self, ranges: Vec<proto::Range>) -> Result<Vec<Range>> {
        let range = |m: proto::Range| {
            Ok(Range {
                axis: m.axis,
                start: self.optional_dim("start", m.start, m.dynamic_start)?,
                stop: self.optional_dim("stop", m.stop, m.dynamic_stop)?,
                step: self.optional_dim("step", m.step, m.dynamic_step)?,
            })
        };
        ranges.into_iter().map(range).collect()
    }
}
