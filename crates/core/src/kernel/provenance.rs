//! Which step of a program a node or a kernel came from, for errors and timings.

use std::sync::Arc;

use crate::error::Error;

/// The default is for work that belongs to no step, such as preparing a reply.
#[derive(Clone, Debug, Default)]
pub struct Provenance {
    /// The step's index, and its op's name.
    pub step: Option<(usize, &'static str)>,
    pub label: Option<Arc<str>>,
    /// Set if the step is in a program that another one called.
    pub call: Option<Arc<CallSite>>,
}

#[derive(Debug)]
pub struct CallSite {
    /// The `call` step.
    pub caller: Provenance,
    /// The name of the program that it calls.
    pub program: Arc<str>,
}

impl Provenance {
    /// The step's index in the outermost program.
    pub fn outermost_step(&self) -> Option<usize> {
        match &self.call {
            Some(call) => call.caller.outermost_step(),
            None => self.step.map(|(index, _)| index),
        }
    }

    /// Prefixes an error with the step that it came from, and the calls that led there.
    pub fn locate(&self, mut error: Error) -> Error {
        if let Some((index, op)) = self.step {
            error = error.context(match &self.label {
                Some(label) => format!("step {index} ({op}) at {label:?}"),
                None => format!("step {index} ({op})"),
            });
        }
        match &self.call {
            Some(call) => {
                let in_callee = error.context(format!("in {:?}", call.program));
                call.caller.locate(in_callee)
            }
            None => error,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::error;

    #[test]
    fn an_error_names_each_call_and_label_from_the_outside_in() {
        let caller = Provenance {
            step: Some((1, "call")),
            ..Provenance::default()
        };
        let inner = Provenance {
            step: Some((3, "matmul")),
            label: Some("model.py:12\n".into()),
            call: Some(Arc::new(CallSite {
                caller,
                program: "shared/embed".into(),
            })),
        };
        assert_eq!(inner.outermost_step(), Some(1));
        assert_eq!(
            inner.locate(error!(InvalidShape, "wrong")).message,
            r#"step 1 (call): in "shared/embed": step 3 (matmul) at "model.py:12\n": wrong"#
        );
    }
}
