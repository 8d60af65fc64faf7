//! The form that a program has between a front end and the kernels.
//!
//! A front end builds a [`Graph`] of typed [ops](ops::Op). [`passes`] simplify it, once. A
//! [`Program`] is that graph cut into stages. An [`Evaluation`] lowers each stage for its
//! arguments' shapes, fuses the kernels and has the backends compile them, unless the program has a
//! cached plan for those shapes. The result is a [`Plan`], which reserves its memory and runs.

// From the top layer down. A layer imports only from those below it.

pub mod batching;

mod evaluation;
mod parts;

mod frames;

mod loops;

mod program;

mod stages;
mod table_uses;

mod cache;

pub mod passes;

mod computation;

mod plan;

mod fusion;

mod lower;

mod raw_input;
mod sides;

mod graph;

mod location;

pub mod ops;

mod memory_order;

mod kernels;

mod allowance;

mod value;

#[cfg(test)]
mod testing;

pub use self::allowance::Allowance;
pub use self::cache::Retained;
pub use self::computation::Computation;
pub use self::evaluation::{DryRun, Evaluation, Mode, Planned, TableCall, Unplanned, Wanted};
pub use self::graph::{Graph, Input, InputKind, MAX_NESTING, Node, Output, ValueName};
pub use self::kernels::{KernelGraph, Origin};
pub use self::location::Location;
pub use self::lower::{Argument, check_known_nodes};
pub use self::parts::Part;
pub use self::plan::{
    Delivery, Form, Payer, Plan, PlannedValue, Profile, Reserved, Results, StopAt, Traffic,
    Transfers, check_rows,
};
pub use self::program::Program;
pub use self::raw_input::{TextGroup, TextLoop};
pub use self::table_uses::{MAX_TABLES, TableUse};
pub use self::value::{Dim, Value};
