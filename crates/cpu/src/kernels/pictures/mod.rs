//! Decodes pictures, each on one thread.

use tenside_core::error::Result;
use tenside_core::kernel::{DecodePicture, FitPictures, MeasurePicture, Operand};
use tenside_images::read_size;

use super::strings::operands::{FirstFailure, in_item, read_strings, whole_output};
use crate::runtime::context::Context;

pub(crate) fn measure(cx: &Context<'_>, kernel: &MeasurePicture) -> Result<()> {
    write_sizes(cx, &kernel.file, &kernel.size)
}

fn write_sizes(cx: &Context<'_>, files: &Operand, sizes: &Operand) -> Result<()> {
    // SAFETY: this is the only access to the output.
    let sizes = unsafe { whole_output::<i64>(cx, sizes) }.as_chunks_mut().0;
    for (index, file) in read_strings(cx, files).iter().enumerate() {
        cx.check_cancel()?;
        let size = read_size(file).map_err(|error| in_item(error, index))?;
        sizes[index] = [size.height as i64, size.width as i64];
    }
    Ok(())
}

pub(crate) fn decode(cx: &Context<'_>, kernel: &DecodePicture) -> Result<()> {
    let file = read_strings(cx, &kernel.file).get(0);
    // SAFETY: this is the only access to the output.
    let pixels = unsafe { whole_output(cx, &kernel.pixels) };
    tenside_images::decode(file, pixels, &cx.unplanned().budget, cx.cancel())
        .map_err(|error| in_item(error, 0))
}

pub(crate) fn fit(cx: &Context<'_>, kernel: &FitPictures) -> Result<()> {
    // No picture is decoded if any one's header is refused.
    write_sizes(cx, &kernel.files, &kernel.sizes)?;
    let files = read_strings(cx, &kernel.files);
    // SAFETY: this is the only access to the output.
    let pixels = unsafe { whole_output::<u8>(cx, &kernel.pixels) };
    let budget = &cx.unplanned().budget;
    let failure = FirstFailure::new();
    let decode = |(): &mut (), index: usize, pixels: &mut [u8]| {
        let file = files.get(index);
        failure.attempt(index, || {
            tenside_images::decode_fitted(file, &kernel.fit, pixels, budget, cx.cancel())
        });
        Ok(())
    };
    cx.chunks_with(pixels, pixels.len() / files.count(), || Ok(()), decode)?;
    failure.into_result()
}
