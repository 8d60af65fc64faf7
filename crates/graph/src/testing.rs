//! Builds and runs small graphs on the CPU, for the tests of this crate.

use std::sync::Arc;

use tenside_core::backend::{Backend, Backends, Cancel, Compiled, Queue};
use tenside_core::error::Result;
use tenside_core::kernel::{BinaryFn, Fusion, Kernel, Provenance, Scalar, UnaryFn};
use tenside_core::memory::{Budget, Pool};
use tenside_core::tensor::{DType, Device, Shape};
use tenside_cpu::{Cpu, InstructionSet};

use crate::ops::{self, Elements, Literal, Op, Term};
use crate::{
    Allowance, Argument, Delivery, Dim, Evaluation, Form, Graph, InputKind, Mode, Output, Planned,
    Program, Value,
};

/// The CPU, with the fusions that it accepts narrowed to a list.
#[derive(Clone)]
pub(crate) struct TestCpu {
    cpu: Arc<Cpu>,
    fusions: Option<Vec<Fusion>>,
}

impl Backend for TestCpu {
    fn device(&self) -> Device {
        Device::Cpu
    }

    fn budget(&self) -> &Arc<Budget> {
        self.cpu.budget()
    }

    fn accepts(&self, fusion: Fusion) -> bool {
        let is_listed = self
            .fusions
            .as_ref()
            .is_none_or(|all| all.contains(&fusion));
        is_listed && self.cpu.accepts(fusion)
    }

    fn compile(&self, kernel: &Kernel) -> Result<Compiled> {
        self.cpu.compile(kernel)
    }

    fn queue(&self) -> Result<Box<dyn Queue + '_>> {
        self.cpu.queue()
    }
}

impl Backends for TestCpu {
    fn open(&self, _: Device) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(self.clone()))
    }
}

/// A fetched result.
#[derive(Debug, PartialEq)]
pub(crate) struct Fetched {
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
    pub(crate) bytes: Vec<u8>,
}

impl Fetched {
    pub(crate) fn elements<T: bytemuck::Pod>(&self) -> Vec<T> {
        bytemuck::pod_collect_to_vec(&self.bytes)
    }
}

impl TestCpu {
    pub(crate) fn new() -> Self {
        let pool = Pool::new(Budget::server(64 << 20));
        Self {
            cpu: Arc::new(Cpu::new(InstructionSet::Avx512, 1, pool)),
            fusions: None,
        }
    }

    pub(crate) fn accepting(fusions: &[Fusion]) -> Self {
        Self {
            fusions: Some(fusions.to_vec()),
            ..Self::new()
        }
    }

    /// The plan of a program's first stage.
    pub(crate) fn plan(&self, program: &Arc<Program>, arguments: &[Argument]) -> Result<Planned> {
        let stage = fetching_all(program, arguments, Mode::Fast).begin_stage();
        Ok(stage.plan(self, Allowance::default())?.1)
    }

    pub(crate) fn run(
        &self,
        program: &Arc<Program>,
        arguments: &[Argument],
        mode: Mode,
    ) -> Result<Vec<Fetched>> {
        let mut evaluation = fetching_all(program, arguments, mode);
        loop {
            let planned;
            (evaluation, planned) = evaluation.begin_stage().plan(self, Allowance::default())?;
            let fetch = planned.views_to_fetch();
            let reserved = planned.plan.reserve(self.budget())?;
            let results = reserved.execute(&fetch, &Cancel::default())?;
            if evaluation.is_at_last_stage() {
                let outputs = planned.outputs.iter().zip(&results.fetched);
                let fetched = outputs.map(|(output, bytes)| Fetched {
                    dtype: output.value.dtype,
                    shape: output.value.shape().to_vec(),
                    bytes: bytes.to_vec(),
                });
                return Ok(fetched.collect());
            }
            evaluation.end_stage(&planned.outputs, &results);
        }
    }

    pub(crate) fn run_once(&self, graph: Graph, arguments: &[Argument]) -> Result<Vec<Fetched>> {
        self.run(&Program::new(graph).into(), arguments, Mode::Fast)
    }
}

pub(crate) fn fetching_all(
    program: &Arc<Program>,
    arguments: &[Argument],
    mode: Mode,
) -> Evaluation {
    let mut evaluation = Evaluation::new(program.clone(), arguments.to_vec(), Device::Cpu, mode);
    for (index, output) in program.graph().outputs.iter().enumerate() {
        evaluation.want_output(output.name.clone(), index, Delivery::Fetch(Form::Bytes));
    }
    evaluation
}

pub(crate) fn floats(shape: &[usize], values: impl IntoIterator<Item = f32>) -> Argument {
    let shape = Shape::new(shape.iter().copied()).unwrap();
    let values: Vec<f32> = values.into_iter().take(shape.count()).collect();
    let elements = Elements::from_bytes(bytemuck::cast_slice(&values).to_vec().into());
    Argument::Literal(Literal::new(DType::F32, shape, elements).unwrap())
}

/// f32 values of both signs, with no pattern that a kernel could be right by.
pub(crate) fn sample(shape: &[usize]) -> Argument {
    floats(shape, (1..).map(|nth| (nth as f32 * 12.9898).sin() * 2.0))
}

pub(crate) fn fixed(sizes: &[i64]) -> Vec<Dim> {
    sizes.iter().copied().map(Dim::Fixed).collect()
}

impl From<Value> for Term {
    fn from(value: Value) -> Self {
        Self::Value(value)
    }
}

impl From<f64> for Term {
    fn from(number: f64) -> Self {
        Self::Scalar(Scalar::Float(number))
    }
}

/// Short ways to add nodes, each as a step of its own.
impl Graph {
    pub(crate) fn parameter(&mut self, name: &str) -> Value {
        self.add_input(name, InputKind::Parameter)
    }

    pub(crate) fn next_step(&self) -> Provenance {
        Provenance {
            step: Some((self.nodes.len(), "op")),
            ..Provenance::default()
        }
    }

    pub(crate) fn step_with_results(&mut self, op: impl Into<Op>) -> Vec<Value> {
        let op = op.into();
        let names = vec![""; op.result_count()];
        self.add(op, &names, &self.next_step()).unwrap().to_vec()
    }

    pub(crate) fn step(&mut self, op: impl Into<Op>) -> Value {
        self.step_with_results(op)[0]
    }

    pub(crate) fn unary(&mut self, function: UnaryFn, input: Value) -> Value {
        self.step(ops::Unary { function, input })
    }

    pub(crate) fn binary(
        &mut self,
        function: BinaryFn,
        a: impl Into<Term>,
        b: impl Into<Term>,
    ) -> Value {
        self.step(ops::Arithmetic {
            function,
            a: a.into(),
            b: b.into(),
        })
    }

    pub(crate) fn matmul(&mut self, a: Value, b: Value) -> Value {
        self.step(ops::Matmul {
            a,
            b,
            transpose_a: false,
            transpose_b: false,
            bias: None,
            b_scales: None,
            dtype: None,
            fast: false,
        })
    }

    pub(crate) fn top_k(&mut self, input: Value, k: i64) -> Vec<Value> {
        self.step_with_results(ops::TopK {
            input,
            k: Dim::Fixed(k),
            axis: -1,
            smallest: false,
            mask: None,
        })
    }

    /// The f32 vector 0, 1, 2 and so on.
    pub(crate) fn arange(&mut self, len: i64) -> Value {
        self.step(ops::Arange {
            dtype: DType::F32,
            start: 0.0.into(),
            step: Scalar::Int(1),
            stop: None,
            length: Some(Dim::Fixed(len)),
        })
    }

    pub(crate) fn nonzero(&mut self, input: Value) -> Value {
        let op = self.begin_nonzero(input, &self.next_step()).unwrap();
        self.step(op)
    }

    /// Names the outputs `y0`, `y1` and so on.
    pub(crate) fn returning(mut self, values: &[Value]) -> Self {
        let output = |(nth, &value)| Output {
            name: format!("y{nth}"),
            value,
        };
        self.outputs = values.iter().enumerate().map(output).collect();
        self
    }
}
