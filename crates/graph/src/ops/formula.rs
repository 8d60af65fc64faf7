//! Builds a map kernel: an expression over operands that broadcast.

use smallvec::SmallVec;
use tenside_core::error::Result;
use tenside_core::kernel::{BinaryFn, Compute, Expr, Map, Node, NodeId, Operand, Scalar, UnaryFn};
use tenside_core::tensor::{DType, Shape};

use crate::kernels::KernelGraph;
use crate::memory_order::MemoryOrder;

/// The value of a formula is that of the node added last.
pub(super) struct Formula {
    compute: Compute,
    expr: Expr,
    inputs: SmallVec<[Operand; 2]>,
}

impl Formula {
    /// A formula in the type that computes on `dtype`.
    pub(super) fn new(dtype: DType) -> Self {
        Self {
            compute: Compute::of(dtype),
            expr: Expr::new(),
            inputs: SmallVec::new(),
        }
    }

    pub(super) fn compute(&self) -> Compute {
        self.compute
    }

    pub(super) fn push(&mut self, node: Node) -> NodeId {
        self.expr.push(node);
        self.expr.len() - 1
    }

    pub(super) fn input(&mut self, operand: &Operand) -> NodeId {
        self.inputs.push(operand.clone());
        self.push(Node::Input(self.inputs.len() - 1))
    }

    pub(super) fn constant(&mut self, value: f64) -> NodeId {
        self.push(Node::Constant(Scalar::Float(value)))
    }

    pub(super) fn unary(&mut self, function: UnaryFn, x: NodeId) -> NodeId {
        self.push(Node::Unary(function, x))
    }

    pub(super) fn binary(&mut self, function: BinaryFn, a: NodeId, b: NodeId) -> NodeId {
        self.push(Node::Binary(function, a, b))
    }

    pub(super) fn with_constant(&mut self, function: BinaryFn, a: NodeId, b: f64) -> NodeId {
        let b = self.constant(b);
        self.binary(function, a, b)
    }

    pub(super) fn with_input(&mut self, function: BinaryFn, a: NodeId, b: &Operand) -> NodeId {
        let b = self.input(b);
        self.binary(function, a, b)
    }

    /// Evaluates it into a new tensor of the shape that its inputs broadcast to.
    pub(super) fn finish(self, kernels: &mut KernelGraph, dtype: DType) -> Result<Operand> {
        let mut shapes = self.inputs.iter().map(Operand::shape);
        let shape = shapes.try_fold(Shape::default(), |a, b| Shape::broadcast(&a, b))?;
        self.finish_as(kernels, dtype, shape)
    }

    pub(super) fn finish_as(
        mut self,
        kernels: &mut KernelGraph,
        dtype: DType,
        shape: Shape,
    ) -> Result<Operand> {
        self.broadcast_inputs(&shape)?;
        let order = kernels.inherited_order(&self.inputs);
        let Some(order) = order.filter(|_| !self.expr.contains(&Node::Position)) else {
            let output = kernels.output(dtype, shape)?;
            self.emit(kernels, output.clone());
            return Ok(output);
        };
        let output = kernels.ordered_output(dtype, &shape, &order)?;
        self.emit_in_order(kernels, &output, &order);
        Ok(output)
    }

    /// Evaluates it into a view, to whose shape its inputs broadcast.
    pub(super) fn write(mut self, kernels: &mut KernelGraph, output: &Operand) -> Result<()> {
        self.broadcast_inputs(output.shape())?;
        match kernels.inherited_order([output]) {
            Some(order) if !self.expr.contains(&Node::Position) => {
                self.emit_in_order(kernels, output, &order);
            }
            _ => self.emit(kernels, output.clone()),
        }
        Ok(())
    }

    fn broadcast_inputs(&mut self, shape: &Shape) -> Result<()> {
        for input in &mut self.inputs {
            *input = input.broadcast_to(shape)?;
        }
        Ok(())
    }

    fn emit_in_order(mut self, kernels: &mut KernelGraph, output: &Operand, order: &MemoryOrder) {
        for input in &mut self.inputs {
            *input = order.arrange(input);
        }
        self.emit(kernels, order.arrange(output));
    }

    fn emit(self, kernels: &mut KernelGraph, output: Operand) {
        kernels.emit(Map {
            expr: self.expr,
            compute: self.compute,
            inputs: self.inputs,
            output,
        });
    }
}
