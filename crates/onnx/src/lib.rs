//! The front end for ONNX: reads a model's file, and translates it to a graph.

// From the top layer down. A layer imports only from those below it.

mod translate;

pub mod model;

mod element_type;

pub use self::element_type::ElementType;
pub use self::translate::{Axis, Imported, Options, TensorType, translate};
