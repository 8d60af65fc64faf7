//! Where a run is: a stack with a frame for the program, and one for each subgraph that it is in.
//!
//! Only imported models have `If` and `Loop`. Their subgraphs read outer values only through their
//! inputs, and each is a program with its own stages and plans. Every trip of a loop is at least
//! one stage, so the engine checks the time and reserves memory for it as for any other. The trip's
//! number is a tensor, so trips with equal shapes share a plan.

use std::sync::Arc;

use foldhash::HashMap;
use tenside_core::kernel::Provenance;
use tenside_core::tensor::Device;

use crate::loops::{LoopRun, Next};
use crate::lower::Argument;
use crate::ops::{If, Op, TableOp};
use crate::program::Program;
use crate::stages::Stage;
use crate::value::Value;

pub(crate) struct Frame {
    pub(crate) program: Arc<Program>,
    /// Its arguments, until its first stage begins.
    pub(crate) given: Vec<(Value, Argument)>,
    /// The arguments, and the results of earlier stages, that are still needed.
    pub(crate) available: HashMap<Value, Argument>,
    /// The stage that is being planned or run, or whose control node is.
    pub(crate) stage_index: usize,
    /// No less than what the results of its earlier stages take.
    pub(crate) carried_bytes: u64,
    /// Is set while its control node is a loop that has not ended.
    open_loop: Option<Box<LoopRun>>,
}

impl Frame {
    fn new(program: Arc<Program>, arguments: impl IntoIterator<Item = Argument>) -> Self {
        let inputs = program.graph().inputs.iter().map(|input| input.value);
        Self {
            given: inputs.zip(arguments).collect(),
            available: HashMap::default(),
            program,
            stage_index: 0,
            carried_bytes: 0,
            open_loop: None,
        }
    }

    pub(crate) fn stage(&self) -> &Stage {
        &self.program.stages[self.stage_index]
    }

    pub(crate) fn is_at_last_stage(&self) -> bool {
        self.stage_index + 1 == self.program.stages.len()
    }

    /// The arguments of its stage.
    pub(crate) fn take_arguments(&mut self) -> Vec<(Value, Argument)> {
        let given = std::mem::take(&mut self.given);
        // A lone stage reads all of them, in their order.
        if self.program.stages.len() == 1 {
            return given;
        }
        self.available.extend(given);
        let inputs = &self.program.stages[self.stage_index].inputs;
        let mut arguments = Vec::with_capacity(inputs.len());
        for input in inputs {
            let argument = match input.is_last_use {
                true => self.available.remove(&input.value),
                false => self.available.get(&input.value).cloned(),
            };
            arguments.push((input.value, argument.expect("an earlier stage left it")));
        }
        arguments
    }

    /// Starts the control node that its stage ends with, if there is one.
    fn start_control(&mut self, operands: Vec<Argument>) -> Option<Next> {
        let node = self.stage().control_node(self.program.graph())?;
        match &node.op {
            Op::If(op) => Some(choose_branch(&self.program, op, operands)),
            Op::Loop(op) => {
                let body = self.program.subprogram(op.body.graph).clone();
                let run = LoopRun::new(op, body, node.provenance.clone(), operands);
                Some(self.open_loop.insert(Box::new(run)).next())
            }
            _ => None,
        }
    }

    /// Takes the outputs of a program that its control node ran.
    fn resume_control(&mut self, outputs: Vec<Argument>) -> Next {
        match &mut self.open_loop {
            Some(run) => {
                run.take_outputs(outputs);
                run.next()
            }
            None => Next::Done(outputs),
        }
    }

    fn end_control(&mut self, results: Vec<Argument>) {
        self.open_loop = None;
        self.carried_bytes += results.iter().map(Argument::nameless_bytes).sum::<u64>();
        let node = self.stage().control_node(self.program.graph());
        let values = node.expect("its stage has one").results.clone();
        self.available.extend(values.into_iter().zip(results));
    }
}

/// The operands are the condition, and then what each branch captures.
fn choose_branch(program: &Program, op: &If, mut operands: Vec<Argument>) -> Next {
    let of_otherwise = operands.split_off(1 + op.then.captured.len());
    let (branch, arguments) = match operands.remove(0).number() != 0.0 {
        true => (&op.then, operands),
        false => (&op.otherwise, of_otherwise),
    };
    Next::Run(program.subprogram(branch.graph).clone(), arguments)
}

pub(crate) struct Frames {
    pub(crate) outermost: Frame,
    /// The innermost is last.
    nested: Vec<Frame>,
    /// The operands of the op on a table that the run has come to.
    pub(crate) table_operands: Option<Vec<Argument>>,
}

impl Frames {
    pub(crate) fn new(
        program: Arc<Program>,
        arguments: impl IntoIterator<Item = Argument>,
    ) -> Self {
        Self {
            outermost: Frame::new(program, arguments),
            nested: Vec::new(),
            table_operands: None,
        }
    }

    pub(crate) fn is_nested(&self) -> bool {
        !self.nested.is_empty()
    }

    pub(crate) fn current(&self) -> &Frame {
        self.nested.last().unwrap_or(&self.outermost)
    }

    pub(crate) fn current_mut(&mut self) -> &mut Frame {
        self.nested.last_mut().unwrap_or(&mut self.outermost)
    }

    /// The device of the model whose subgraph the run is in. Only the outermost graph can mix models.
    pub(crate) fn model_device(&self) -> Option<Device> {
        let frame = &self.outermost;
        let node = frame.stage().control_node(frame.program.graph())?;
        node.location.model_device.filter(|_| self.is_nested())
    }

    /// No less than what the results of earlier stages take.
    pub(crate) fn carried_bytes(&self) -> u64 {
        let of_frame = |frame: &Frame| {
            frame.carried_bytes + frame.open_loop.as_deref().map_or(0, LoopRun::held_bytes)
        };
        of_frame(&self.outermost) + self.nested.iter().map(of_frame).sum::<u64>()
    }

    /// Moves on from a stage that has run, given what it hands over. Every branch and every trip
    /// has a stage, so whoever runs the stages can stop any loop.
    pub(crate) fn advance(&mut self, handover: Vec<Argument>) {
        if self.table_node().is_some() {
            self.table_operands = Some(handover);
            return;
        }
        let next = if self.current().is_at_last_stage() {
            self.nested.pop();
            Some(self.current_mut().resume_control(handover))
        } else {
            self.current_mut().start_control(handover)
        };
        match next {
            Some(Next::Run(program, arguments)) => {
                return self.nested.push(Frame::new(program, arguments));
            }
            Some(Next::Done(results)) => self.current_mut().end_control(results),
            None => {}
        }
        self.current_mut().stage_index += 1;
    }

    /// The op on a table that the current stage ends with.
    pub(crate) fn table_node(&self) -> Option<(&TableOp, &Provenance)> {
        let frame = self.current();
        let node = frame.stage().control_node(frame.program.graph())?;
        match &node.op {
            Op::TableOp(op) => Some((op, &node.provenance)),
            _ => None,
        }
    }

    /// Moves on from an op on a table.
    pub(crate) fn end_table_op(&mut self, results: Vec<Argument>) {
        let frame = self.current_mut();
        frame.end_control(results);
        frame.stage_index += 1;
    }
}

#[cfg(test)]
mod tests;
