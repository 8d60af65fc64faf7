//! Ops that spread each element over a window: the transposed convolution, and Col2Im.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::ScatterMode;
use tenside_core::tensor::{DType, Shape};
use tenside_graph::Dim;
use tenside_graph::ops::{Border, PadMode};

use super::conv::slide;
use super::translation::Family;
use super::translation::Translation::One;
use super::window::{
    self, AutoPad, Window, explicit_windows, group_count, kernel_sizes, per_axis, spatial_lens,
    tap_grid,
};
use crate::builder::{Builder, Tensor};
use crate::node::Node;

pub(super) const OPS: Family = &[
    ("ConvTranspose", One(conv_transpose)),
    ("Col2Im", One(col2im)),
];

/// The outputs whose indices are the same modulo the strides, called a phase, are an ordinary
/// convolution with some of the taps. So one convolution with a channel for each phase gives them
/// all, and no zeros are put between the input's elements.
fn conv_transpose(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let weight = node.input(1)?;
    let groups = group_count(node, "group")?;
    let (windows, lens) = cropped_windows(b, node, x, weight)?;
    let rank = windows.len();
    let strides: Vec<_> = windows.iter().map(|own| Dim::Fixed(own.stride)).collect();
    let filters = b.size_mul(weight.dim(1)?, groups)?;
    let weight = weight_by_phase(b, weight, &windows, groups)?;
    let phase_count = b.size_product(&strides)?;
    let by_phase = |bias| {
        let (own, repeated) = match groups {
            1 => ([Dim::Fixed(1), filters], [phase_count, filters]),
            _ => ([filters, Dim::Fixed(1)], [filters, phase_count]),
        };
        b.flatten(&b.broadcast_to(&b.reshape(bias, &own)?, &repeated)?)
    };
    let bias = node.optional(2).map(by_phase).transpose()?;

    let mut phase_windows = Vec::new();
    let mut starts = Vec::new();
    for (window, &size) in windows.iter().zip(spatial_lens(&weight)?) {
        let (own, start) = phase_window(b, window, size)?;
        phase_windows.push(own);
        starts.push(start);
    }
    let phases = slide(b, x, &weight, bias.as_ref(), &phase_windows, groups)?;

    let counts = spatial_lens(&phases)?;
    let mut shape = vec![x.dim(0)?, filters];
    let (channels, filter_axis, first_phase_axis) = match groups {
        1 => ([&strides[..], &[filters]].concat(), rank as i64 + 1, 1),
        _ => ([&[filters], &strides[..]].concat(), 1, 2),
    };
    let apart = b.reshape(&phases, &[&shape[..1], &channels, counts].concat())?;
    let mut order = vec![0, filter_axis];
    for (nth, (&count, &stride)) in (0..).zip(counts.iter().zip(&strides)) {
        order.extend([2 + rank as i64 + nth, first_phase_axis + nth]);
        shape.push(b.size_mul(count, stride)?);
    }
    let interleaved = b.reshape(&b.transpose(&apart, &order)?, &shape)?;
    let mut crops = (2..).zip(starts.into_iter().zip(lens));
    crops.try_fold(interleaved, |y, (axis, (start, len))| {
        b.narrow(&y, axis, start, len)
    })
}

/// Windows whose padding is what is cut from the full output, and the lengths that are left. The
/// padding after an axis is negative where the output is longer than the windows reach.
fn cropped_windows(
    b: &Builder,
    node: &Node,
    x: &Tensor,
    weight: &Tensor,
) -> Result<(Vec<Window>, Vec<Dim>)> {
    let mut windows = explicit_windows(node, &kernel_sizes(node, x, weight)?)?;
    let rank = windows.len();
    let auto_pad = AutoPad::of(node)?;
    let extras = per_axis(node, "output_padding", rank, 0)?;
    let wanted = match node.ints("output_shape")? {
        None | Some([]) => None,
        // Some exporters list the batch and the channels too.
        Some([_, _, spatial @ ..]) if spatial.len() == rank => Some(spatial.to_vec()),
        Some(_) => Some(per_axis(node, "output_shape", rank, 0)?),
    };
    let mut lens = Vec::new();
    for (axis, (window, &len)) in windows.iter_mut().zip(spatial_lens(x)?).enumerate() {
        let strided = b.size_mul(len, window.stride)?;
        // The full output is this much longer than `strided`.
        let overlap = b.size_sub(window.span(b)?, window.stride)?;
        let cut = match &wanted {
            Some(wanted) => b.size_sub(b.size_add(strided, overlap)?, wanted[axis])?,
            None if auto_pad.is_same() => overlap,
            None => b.size_sub(b.size_add(window.before, window.after)?, extras[axis])?,
        };
        if wanted.is_some() || auto_pad.is_same() {
            let total = b.size_max(b.size_add(cut, extras[axis])?, 0)?;
            [window.before, _] = auto_pad.split(b, total)?;
        }
        window.after = b.size_sub(cut, window.before)?;
        lens.push(match &wanted {
            Some(wanted) => Dim::Fixed(wanted[axis]),
            None => b.size_add(strided, b.size_sub(overlap, cut)?)?,
        });
    }
    Ok((windows, lens))
}

/// The window that computes the phases of one axis with `size` taps, and the index among its
/// interleaved results at which the output starts.
fn phase_window(b: &Builder, window: &Window, size: Dim) -> Result<(Window, Dim)> {
    let mut own = Window {
        size,
        ..Window::UNIT
    };
    if window.stride == 1 {
        own.dilation = window.dilation;
    }
    let full_padding = b.size_sub(own.span(b)?, 1)?;
    let skipped = b.size_min(b.size_div(window.before, window.stride)?, full_padding)?;
    own.before = b.size_sub(full_padding, skipped)?;
    let last = b.size_sub(b.size_sub(window.span(b)?, 1)?, window.after)?;
    own.after = b.size_max(b.size_div(last, window.stride)?, 0)?;
    let start = b.size_sub(window.before, b.size_mul(skipped, window.stride)?)?;
    Ok((own, start))
}

/// Turns `[channels, filters / groups, sizes...]` into
/// `[filters * phases, channels / groups, taps of a phase...]`, with the taps reversed. With one
/// group the phases come before the filters, so that channels-last results interleave in long runs.
fn weight_by_phase(
    b: &Builder,
    weight: &Tensor,
    windows: &[Window],
    groups: i64,
) -> Result<Tensor> {
    let channels = b.size_div(weight.dim(0)?, groups)?;
    let mut filters = b.size_mul(weight.dim(1)?, groups)?;
    let mut apart = vec![Dim::Fixed(groups), channels, weight.dim(1)?];
    let mut sizes = Vec::new();
    let mut weight = weight.clone();
    for (axis, window) in (2..).zip(windows) {
        if window.stride > 1 && window.dilation > 1 {
            weight = dilate(b, &weight, axis, window)?;
        }
        let size = b.size_div_ceil(weight.dim(axis)?, window.stride)?;
        weight = extend_to(b, &weight, axis, b.size_mul(size, window.stride)?)?;
        filters = b.size_mul(filters, window.stride)?;
        apart.extend([size, Dim::Fixed(window.stride)]);
        sizes.push(size);
    }
    let tap_axes = (3..apart.len() as i64).step_by(2);
    let mut weight = b.reshape(&weight, &apart)?;
    for axis in tap_axes.clone() {
        weight = b.flip(&weight, axis)?;
    }
    let mut order = vec![0];
    order.extend(tap_axes.clone().map(|axis| axis + 1));
    order.insert(if groups == 1 { order.len() } else { 1 }, 2);
    order.push(1);
    order.extend(tap_axes);
    let weight = b.contiguous(&b.transpose(&weight, &order)?)?;
    b.reshape(&weight, &[&[filters, channels], &sizes[..]].concat())
}

/// Puts zeros between the taps on one axis.
fn dilate(b: &Builder, weight: &Tensor, axis: i64, window: &Window) -> Result<Tensor> {
    let columns = b.unsqueeze(weight, &[axis + 1])?;
    let spaced = extend_to(b, &columns, axis + 1, window.dilation.into())?;
    let mut shape = weight.shape().to_vec();
    shape[axis as usize] = b.size_mul(window.size, window.dilation)?;
    b.narrow(&b.reshape(&spaced, &shape)?, axis, 0, window.span(b)?)
}

fn extend_to(b: &Builder, x: &Tensor, axis: i64, len: Dim) -> Result<Tensor> {
    let border = Border {
        axis,
        before: Dim::Fixed(0),
        after: b.size_sub(len, x.dim(axis)?)?,
    };
    b.pad(x, vec![border], PadMode::Constant, 0)
}

/// Adds each element to its place in the padded image, and then cuts the padding off.
fn col2im(b: &Builder, node: &Node) -> Result<Tensor> {
    let x = node.input(0)?;
    let [batch, rows, _] = x.dims()?;
    let lens = b.sizes(node.input(1)?)?;
    let sizes = b.sizes(node.input(2)?)?;
    Shape::check_rank(2 * lens.len())?;
    ensure!(
        lens.len() == sizes.len() && !lens.is_empty(),
        InvalidShape,
        "image_shape and block_shape must have one entry for each spatial axis"
    );
    let windows = explicit_windows(node, &sizes)?;
    let counts = window::counts(b, &windows, &lens, false)?;
    let channels = b.size_div(rows, b.size_product(&sizes)?)?;
    let unpadded: Vec<_> = windows.iter().map(Window::unpadded).collect();
    let grid = tap_grid(b, &unpadded, &counts)?;
    let mut shape = vec![batch, channels];
    let mut places = b.scalar(DType::I64, 0)?;
    for ((window, &len), taps) in windows.iter().zip(&lens).zip(grid) {
        let padded = b.size_add(len, b.size_add(window.before, window.after)?)?;
        places = b.add(b.mul(places, padded)?, taps)?;
        shape.push(padded);
    }
    let places = b.unsqueeze(&b.flatten(&places)?, &[0, 1])?;
    let updates = b.reshape(x, &[batch, channels, places.dim(2)?])?;
    let area = b.size_product(&shape[2..])?;
    let zeros = b.broadcast_to(&b.scalar(x.dtype(), 0)?, &[batch, channels, area])?;
    let sums = b.scatter(&zeros, &places, &updates, 2, ScatterMode::Add)?;
    let mut crops = (2..).zip(windows.iter().zip(lens));
    crops.try_fold(b.reshape(&sums, &shape)?, |image, (axis, (window, len))| {
        b.narrow(&image, axis, window.before, len)
    })
}
