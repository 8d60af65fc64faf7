//! How a window slides along each spatial axis, as the attributes of convolutions and pools say.

use tenside_core::error::{Result, ensure};
use tenside_core::kernel::Scalar;
use tenside_core::tensor::DType;
use tenside_graph::Dim;
use tenside_graph::ops::{Border, PadMode};

use crate::builder::{Builder, Tensor};
use crate::node::{Node, unsupported_setting};

/// The most that the kernels take for a size, a stride, a dilation or a padding.
const MAX_ATTRIBUTE: i64 = i32::MAX as i64;

/// Window `i` covers the indices `i * stride + j * dilation - before`, for each tap `j` below `size`.
#[derive(Clone, Copy)]
pub(super) struct Window {
    pub(super) size: Dim,
    pub(super) stride: i64,
    pub(super) dilation: i64,
    pub(super) before: Dim,
    pub(super) after: Dim,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum AutoPad {
    NotSet,
    Valid,
    SameUpper,
    SameLower,
}

impl AutoPad {
    pub(super) fn of(node: &Node) -> Result<Self> {
        match node.string_or("auto_pad", "NOTSET")? {
            "NOTSET" | "" => Ok(Self::NotSet),
            "VALID" => Ok(Self::Valid),
            "SAME_UPPER" => Ok(Self::SameUpper),
            "SAME_LOWER" => Ok(Self::SameLower),
            other => Err(unsupported_setting("auto_pad", other)),
        }
    }

    pub(super) fn is_same(self) -> bool {
        matches!(self, Self::SameUpper | Self::SameLower)
    }

    /// The padding before and after an axis. An odd element goes first, except in `SameUpper`.
    pub(super) fn split(self, b: &Builder, total: Dim) -> Result<[Dim; 2]> {
        let half = b.size_div(total, 2)?;
        let rest = b.size_sub(total, half)?;
        Ok(match self {
            Self::SameUpper => [half, rest],
            _ => [rest, half],
        })
    }
}

/// The lengths after the batch and the channels, of which there must be at least one.
pub(super) fn spatial_lens(x: &Tensor) -> Result<&[Dim]> {
    ensure!(
        x.rank() >= 3,
        InvalidShape,
        "{x} must have a batch, channels and at least one more axis"
    );
    Ok(&x.shape()[2..])
}

/// An attribute with `count` entries, which are all `min` by default.
pub(super) fn per_axis(node: &Node, name: &str, count: usize, min: i64) -> Result<Vec<i64>> {
    let Some(given) = node.ints(name)?.filter(|given| !given.is_empty()) else {
        return Ok(vec![min; count]);
    };
    let is_allowed = |number| (min..=MAX_ATTRIBUTE).contains(number);
    ensure!(
        given.len() == count && given.iter().all(is_allowed),
        InvalidAttribute,
        "{name} must have {count} entries from {min} to {MAX_ATTRIBUTE}"
    );
    Ok(given.to_vec())
}

/// The attribute `kernel_shape`, which must be there.
pub(super) fn kernel_shape(node: &Node, rank: usize) -> Result<Vec<Dim>> {
    ensure!(
        !node.required("kernel_shape", Node::ints)?.is_empty(),
        InvalidAttribute,
        "kernel_shape is empty"
    );
    let sizes = per_axis(node, "kernel_shape", rank, 1)?;
    Ok(sizes.into_iter().map(Dim::Fixed).collect())
}

pub(super) fn group_count(node: &Node, name: &str) -> Result<i64> {
    let groups = node.int_or(name, 1)?;
    ensure!(groups > 0, InvalidAttribute, "{name} must be positive");
    Ok(groups)
}

/// The weight's spatial lengths, which the attribute `kernel_shape` may repeat.
pub(super) fn kernel_sizes(node: &Node, x: &Tensor, weight: &Tensor) -> Result<Vec<Dim>> {
    let sizes = spatial_lens(weight)?;
    ensure!(
        x.rank() == weight.rank() && !sizes.contains(&Dim::Fixed(0)),
        InvalidShape,
        "{weight} is no kernel for {x}"
    );
    if let Some(stated) = node.ints("kernel_shape")? {
        let agrees = |(size, &own): (&Dim, &i64)| size.fixed().is_none_or(|size| size == own);
        ensure!(
            stated.len() == sizes.len() && sizes.iter().zip(stated).all(agrees),
            InvalidShape,
            "kernel_shape does not agree with the weight {weight}"
        );
    }
    Ok(sizes.to_vec())
}

/// Windows of these sizes, with the attributes `strides`, `dilations` and `pads`.
pub(super) fn explicit_windows(node: &Node, sizes: &[Dim]) -> Result<Vec<Window>> {
    let rank = sizes.len();
    let strides = per_axis(node, "strides", rank, 1)?;
    let dilations = per_axis(node, "dilations", rank, 1)?;
    let pads = per_axis(node, "pads", 2 * rank, 0)?;
    ensure!(
        AutoPad::of(node)? == AutoPad::NotSet || pads.iter().all(|&width| width == 0),
        InvalidAttribute,
        "pads and auto_pad cannot be used together"
    );
    let window = |axis: usize| Window {
        size: sizes[axis],
        stride: strides[axis],
        dilation: dilations[axis],
        before: pads[axis].into(),
        after: pads[rank + axis].into(),
    };
    Ok((0..rank).map(window).collect())
}

/// As [`explicit_windows`], with the padding that `auto_pad` gives to the spatial axes of `x`.
pub(super) fn windows_over(
    b: &Builder,
    node: &Node,
    x: &Tensor,
    sizes: &[Dim],
) -> Result<Vec<Window>> {
    let mut windows = explicit_windows(node, sizes)?;
    let auto_pad = AutoPad::of(node)?;
    if auto_pad.is_same() {
        for (window, &len) in windows.iter_mut().zip(spatial_lens(x)?) {
            let span = window.span(b)?;
            // How many elements there are from the start of the last window on.
            let last_part = if window.stride == 1 || span == Dim::Fixed(1) {
                Dim::Fixed(1)
            } else {
                let earlier = b.size_div(b.size_sub(len, 1)?, window.stride)?;
                b.size_sub(len, b.size_mul(earlier, window.stride)?)?
            };
            let total = b.size_max(b.size_sub(span, last_part)?, 0)?;
            [window.before, window.after] = auto_pad.split(b, total)?;
        }
    }
    Ok(windows)
}

/// The padding as Tenside's ops take it, if it is known before a run.
pub(super) fn fixed_padding(windows: &[Window]) -> Option<Vec<i64>> {
    let before = windows.iter().map(|window| window.before.fixed());
    let after = windows.iter().map(|window| window.after.fixed());
    before.chain(after).collect()
}

/// Stores the padding in a copy of `x`, and gives the windows that slide over that copy.
pub(super) fn apply_padding(
    b: &Builder,
    x: &Tensor,
    windows: &[Window],
    fill: impl Into<Scalar>,
) -> Result<(Tensor, Vec<Window>)> {
    let border = |(axis, window): (i64, &Window)| Border {
        axis,
        before: window.before,
        after: window.after,
    };
    let borders = (2..).zip(windows).map(border).collect();
    let padded = b.pad(x, borders, PadMode::Constant, fill)?;
    Ok((padded, windows.iter().map(Window::unpadded).collect()))
}

impl Window {
    /// A window that leaves its axis as it is.
    pub(super) const UNIT: Self = Self {
        size: Dim::Fixed(1),
        stride: 1,
        dilation: 1,
        before: Dim::Fixed(0),
        after: Dim::Fixed(0),
    };

    pub(super) fn unpadded(&self) -> Self {
        Self {
            before: Dim::Fixed(0),
            after: Dim::Fixed(0),
            ..*self
        }
    }

    /// How many elements lie from its first tap to its last.
    pub(super) fn span(&self, b: &Builder) -> Result<Dim> {
        b.size_add(b.size_mul(b.size_sub(self.size, 1)?, self.dilation)?, 1)
    }

    /// How many windows there are along an axis of `len`. In `ceil_mode`, the last may overhang the
    /// padding, unless it would start there.
    pub(super) fn count(&self, b: &Builder, len: Dim, ceil_mode: bool) -> Result<Dim> {
        // Fixed terms are summed first, so that an axis that keeps its length keeps its `Dim`.
        let margin = b.size_sub(b.size_add(self.before, self.after)?, self.span(b)?)?;
        let room = b.size_add(len, b.size_add(margin, self.stride)?)?;
        if !ceil_mode || self.stride == 1 {
            return b.size_div(room, self.stride);
        }
        let starts = b.size_div_ceil(b.size_add(len, self.before)?, self.stride)?;
        b.size_min(b.size_div_ceil(room, self.stride)?, starts)
    }

    /// The index of each window's first tap, as `i64[count, 1]`.
    pub(super) fn starts(&self, b: &Builder, count: Dim) -> Result<Tensor> {
        let windows = b.unsqueeze(&b.arange(DType::I64, count)?, &[1])?;
        b.sub(b.mul(windows, self.stride)?, self.before)
    }

    /// The index of each tap of each window, as `i64[count, size]`.
    pub(super) fn taps(&self, b: &Builder, count: Dim) -> Result<Tensor> {
        let offsets = b.mul(b.arange(DType::I64, self.size)?, self.dilation)?;
        b.add(self.starts(b, count)?, offsets)
    }
}

/// For each axis, the index of each tap of each window. They broadcast to `[sizes..., counts...]`.
pub(super) fn tap_grid(b: &Builder, windows: &[Window], counts: &[Dim]) -> Result<Vec<Tensor>> {
    let rank = windows.len();
    let of_axis = |(axis, (window, &count)): (usize, (&Window, &Dim))| {
        let mut shape = vec![Dim::Fixed(1); 2 * rank];
        shape[axis] = window.size;
        shape[rank + axis] = count;
        b.reshape(&b.transpose(&window.taps(b, count)?, &[1, 0])?, &shape)
    };
    let axes = windows.iter().zip(counts).enumerate();
    axes.map(of_axis).collect()
}

/// How many windows there are along each of these axes.
pub(super) fn counts(
    b: &Builder,
    windows: &[Window],
    lens: &[Dim],
    ceil_mode: bool,
) -> Result<Vec<Dim>> {
    let count = |(window, &len): (&Window, &Dim)| window.count(b, len, ceil_mode);
    windows.iter().zip(lens).map(count).collect()
}
