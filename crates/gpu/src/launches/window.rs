//! Convolution, pooling and resizing.

use tenside_core::error::Result;
use tenside_core::kernel::{
    Compute, Conv, Filter, Operand, Pool, PoolKind, Resample, SHRINK, Window,
};
use tenside_core::tensor::DType;

use super::{Launch, TILE, Template, bits};

fn on_images(template: Template, input: &Operand, output: &Operand) -> Launch {
    Launch::new(template, input.count().max(output.count()))
        .rows("input", input)
        .size("height", input.size_from_end(1))
        .size("width", input.size_from_end(0))
        .size("out_height", output.size_from_end(1))
        .size("out_width", output.size_from_end(0))
}

/// A launch with a thread for each element of the output.
fn on_elements(template: Template, input: &Operand, output: &Operand) -> Launch {
    let launch = on_images(template, input, output).flat("output", output);
    launch.size("count", output.count()).threads(output.count())
}

fn with_windows(launch: Launch, windows: &[Window; 2]) -> Launch {
    let axes = ["y", "x"].into_iter().zip(windows);
    axes.fold(launch, |launch, (axis, window)| {
        launch
            .size(format!("{axis}_size"), window.size)
            .size(format!("{axis}_stride"), window.stride)
            .size(format!("{axis}_dilation"), window.dilation)
            .size(format!("{axis}_before"), window.before)
            .size(format!("{axis}_after"), window.after)
    })
}

pub(super) fn conv(conv: &Conv) -> Result<Launch> {
    let output = &conv.output;
    let groups = conv.groups;
    let spread = |vector: &Operand| {
        vector
            .insert_axis(1)
            .insert_axis(1)
            .broadcast_to(output.shape())
    };
    let [scales, bias] = [&conv.scales, &conv.bias].map(|x| x.as_ref().map(spread).transpose());
    let filters = output.shape()[1] / groups;
    let columns = output.count() / output.shape()[1];
    let launch = on_images(Template::Conv, &conv.input, output);
    Ok(with_windows(launch, &conv.windows)
        .define("T", Compute::of(conv.input.dtype).dtype())
        .lines("weight", &conv.weight, 3)
        .lines("scales", &scales?, 2)
        .lines("bias", &bias?, 2)
        .lines("output", output, 2)
        .size("images", output.shape()[0])
        .size("groups", groups)
        .size("filters", filters)
        .size("channels", conv.weight.shape()[1])
        .blocks(groups * filters.div_ceil(TILE) * columns.div_ceil(TILE)))
}

pub(super) fn pool(pool: &Pool, wide: DType) -> Launch {
    let (dtype, takes_mean, exclude_padding) = match pool.kind {
        PoolKind::Max => (Compute::of(pool.input.dtype).dtype(), false, false),
        PoolKind::Mean { exclude_padding } => (wide, true, exclude_padding),
    };
    let launch = on_elements(Template::Pool, &pool.input, &pool.output);
    with_windows(launch, &pool.windows)
        .define("T", dtype)
        .float("shrink", SHRINK)
        .float("large_unit", SHRINK.recip())
        .setting("takes_mean", takes_mean)
        .setting("exclude_padding", exclude_padding)
}

pub(super) fn resample(resample: &Resample) -> Launch {
    let (reach, nudge) = match resample.filter {
        Filter::Nearest => (0u8, 0.0),
        Filter::NearestExact => (0, 0.5),
        Filter::Linear => (1, 0.0),
        Filter::Cubic => (2, 0.0),
    };
    let [input, output] =
        [&resample.input, &resample.output].map(|x| if reach == 0 { bits(x) } else { x.clone() });
    on_elements(Template::Resample, &input, &output)
        .define("T", Compute::of(input.dtype).dtype())
        .define("METHOD", if reach == 0 { "picking" } else { "blending" })
        .float("y_step", resample.step(0))
        .float("x_step", resample.step(1))
        .float("nudge", nudge)
        .setting("reach", reach)
        .setting("antialias", resample.antialias)
        .setting("align_corners", resample.align_corners)
}
