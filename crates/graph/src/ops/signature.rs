//! The dtypes and shapes that a program declares for its parameters.

use std::fmt::{self, Write};
use std::sync::Arc;

use tenside_core::error::{Error, Reason, Result};
use tenside_core::kernel::{Operand, Scalar};
use tenside_core::tensor::{DType, Shape};

use super::fields::{Field, fields};
use super::lowering::{Lowered, Lowering, Operation};
use crate::value::Value;

fields! {
    /// Refuses arguments that do not fit. Its results are the named sizes. A single string fits a list
    /// of one, and the reverse. An empty list of any dtype fits a list of strings.
    pub struct CheckSignature {
        pub parameters: Vec<TypedParameter>,
        /// Each is the length of at least one axis.
        pub size_names: Vec<Arc<str>>,
    }
}

fields! {
    pub struct TypedParameter {
        pub name: Arc<str>,
        pub value: Value,
        /// `None` takes any dtype.
        pub dtype: Option<DType>,
        /// `None` takes any rank.
        pub shape: Option<Vec<AxisType>>,
    }
}

/// What a signature says about the length of one axis.
#[derive(Clone, Copy, Debug)]
pub enum AxisType {
    Any,
    Fixed(usize),
    /// An index into [`CheckSignature::size_names`].
    Named(usize),
}

impl Field for AxisType {
    fn print(&self, text: &mut String) -> fmt::Result {
        match self {
            Self::Any => write!(text, "?"),
            Self::Fixed(len) => write!(text, "{len}"),
            Self::Named(index) => write!(text, "#{index}"),
        }
    }
}

impl TypedParameter {
    /// The one dtype and shape that fit, if there is no choice. Blocks may lie along any axis.
    pub(crate) fn exact_type(&self) -> Option<(DType, Shape)> {
        let len = |axis: &AxisType| match *axis {
            AxisType::Fixed(len) => Some(len),
            _ => None,
        };
        let lens: Vec<_> = self
            .shape
            .as_ref()?
            .iter()
            .map(len)
            .collect::<Option<_>>()?;
        Some((
            (self.dtype).filter(|&dtype| dtype.block_len() == 1 && dtype != DType::String)?,
            Shape::new(lens).ok()?,
        ))
    }
}

/// A named size's value, and the parameter that first gave it.
type Binding<'a> = Option<(usize, &'a str)>;

impl CheckSignature {
    /// As in `i64[batch,length]`.
    fn declared_type(&self, parameter: &TypedParameter) -> String {
        let axis = |axis: &AxisType| match *axis {
            AxisType::Any => "?".into(),
            AxisType::Fixed(len) => len.to_string(),
            AxisType::Named(index) => self.size_names[index].to_string(),
        };
        let dtype = parameter.dtype.map_or("", DType::name);
        match &parameter.shape {
            Some(axes) => {
                let axes: Vec<String> = axes.iter().map(axis).collect();
                format!("{dtype}[{}]", axes.join(","))
            }
            None => dtype.into(),
        }
    }

    fn check_argument<'a>(
        &self,
        parameter: &'a TypedParameter,
        argument: &Operand,
        sizes: &mut [Binding<'a>],
    ) -> Result<()> {
        let refuse = |reason, detail: &str| {
            let declared = self.declared_type(parameter);
            let name = &parameter.name;
            let message =
                format!("the parameter {name:?} takes {declared}, not {argument}{detail}");
            Err(Error::new(reason, message))
        };
        let is_empty_list = parameter.dtype == Some(DType::String) && argument.shape()[..] == [0];
        if parameter.dtype.is_some_and(|dtype| dtype != argument.dtype) && !is_empty_list {
            return refuse(Reason::InvalidDtype, "");
        }
        let Some(axes) = &parameter.shape else {
            return Ok(());
        };
        let lens = match (parameter.dtype, &axes[..], &argument.shape()[..]) {
            (Some(DType::String), [_], []) => &[1][..],
            (Some(DType::String), [], [1]) => &[],
            (_, _, lens) => lens,
        };
        if axes.len() != lens.len() {
            return refuse(Reason::InvalidShape, "");
        }
        for (&axis, &len) in axes.iter().zip(lens) {
            match axis {
                AxisType::Fixed(fixed) if fixed != len => return refuse(Reason::InvalidShape, ""),
                AxisType::Named(index) => {
                    let (bound, giver) = *sizes[index].get_or_insert((len, &parameter.name));
                    if bound != len {
                        let size = &self.size_names[index];
                        let detail = format!("; {size} is {bound} in {giver:?}");
                        return refuse(Reason::InvalidShape, &detail);
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }
}

impl Operation for CheckSignature {
    fn result_count(&self) -> usize {
        self.size_names.len()
    }

    fn lower(&self, cx: &mut Lowering) -> Result<Vec<Lowered>> {
        let mut sizes = vec![None; self.size_names.len()];
        for parameter in &self.parameters {
            self.check_argument(parameter, cx.input(parameter.value), &mut sizes)?;
        }
        let lens = sizes.into_iter().flatten().map(|(len, _)| len as i128);
        Ok(lens
            .map(|len| Lowered::size(cx, Scalar::Int(len)))
            .collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Graph;
    use crate::testing::{TestCpu, sample};

    /// Takes `ids: f32[batch,?]` and `mask: [batch,2]`, and gives `batch`.
    fn run(ids: &[usize], mask: &[usize]) -> Result<Vec<i64>> {
        let mut graph = Graph::default();
        let mut typed = |name: &str, dtype, last_axis| TypedParameter {
            name: name.into(),
            value: graph.parameter(name),
            dtype,
            shape: Some(vec![AxisType::Named(0), last_axis]),
        };
        let parameters = vec![
            typed("ids", Some(DType::F32), AxisType::Any),
            typed("mask", None, AxisType::Fixed(2)),
        ];
        let batch = graph.step(CheckSignature {
            parameters,
            size_names: vec!["batch".into()],
        });
        let results =
            TestCpu::new().run_once(graph.returning(&[batch]), &[sample(ids), sample(mask)])?;
        Ok(results[0].elements())
    }

    #[test]
    fn a_named_size_is_bound_by_the_arguments() {
        assert_eq!(run(&[3, 9], &[3, 2]).unwrap(), [3]);
    }

    #[test]
    fn a_refusal_names_the_parameter_and_the_size_that_differs() {
        for (ids, mask, want) in [
            (&[3][..], &[3, 2], r#""ids" takes f32[batch,?], not f32[3]"#),
            (&[3, 9], &[3, 5], r#""mask" takes [batch,2], not f32[3,5]"#),
            (&[3, 9], &[4, 2], r#"not f32[4,2]; batch is 3 in "ids""#),
        ] {
            let refusal = run(ids, mask).unwrap_err();
            assert!(refusal.message.ends_with(want), "{refusal}");
        }
    }
}
