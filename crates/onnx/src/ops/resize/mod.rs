//! Resize and Upsample. The resize kernel takes the last two axes where it gives ONNX's result, and
//! any other axis is resampled by gathering.

// From the top layer down. A layer imports only from those below it.

mod gather;
mod kernel;

mod axis;

mod method;

use tenside_core::error::Result;
use tenside_core::kernel::UnaryFn;

use self::axis::resized_axes;
use self::method::Method;
use super::interpolation::{Filter, to_float};
use super::translation::Family;
use super::translation::Translation::One;
use crate::builder::{Builder, Tensor};
use crate::node::Node;

pub(super) const OPS: Family = &[("Resize", One(resize)), ("Upsample", One(resize))];

fn resize(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let method = Method::of(node)?;
    let mut axes = resized_axes(b, node, x, method.transformation)?;
    let last_two = x.rank() as i64 - 2;
    let planar = axes.split_off(axes.partition_point(|axis| axis.index < last_two));
    let kernel = kernel::plan(&method, &planar).filter(|_| x.rank() >= 2);
    if kernel.is_none() {
        axes.extend(planar.iter().cloned());
    }
    let keeps_dtype = method.filter == Filter::Nearest || (axes.is_empty() && x.dtype().is_float());
    let mut y = match keeps_dtype {
        true => x.clone(),
        false => to_float(b, x)?,
    };
    // Shrinking first keeps what lies between the passes small.
    axes.sort_by_key(|axis| !axis.is_known_to_shrink());
    for axis in &axes {
        y = gather::resample(b, &y, &method, axis)?;
    }
    if let Some(kernel) = kernel {
        y = kernel.apply(b, &y, &method, &planar)?;
    }
    if !keeps_dtype && !x.dtype().holds_floats() {
        y = b.unary(UnaryFn::Round, &y)?;
    }
    b.cast(&y, x.dtype())
}
