//! Measures a picture file, and decodes it whole and fitted to a size.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tenside_core::backend::Cancel;
use tenside_core::error::Result;
use tenside_core::kernel::{Fit, PictureFilter, PictureSize, Scaling};
use tenside_core::memory::Budget;

use super::expect_no_bug;

const MEMORY_LIMIT: u64 = 64 << 20;
const CHANNELS: usize = 3;
/// A larger picture is only fitted, as it would be under a memory limit.
const MAX_WHOLE_PIXELS: usize = 1 << 20;
/// A decoder that never looks at its deadline shows as a hang.
const DECODING_TIME: Duration = Duration::from_millis(50);

/// The bits of `choice` say how the picture is fitted.
pub fn decode_picture(file: &[u8], choice: u8) {
    let budget = Budget::server(MEMORY_LIMIT);
    expect_no_bug(decode_whole(file, &budget));
    expect_no_bug(decode_fitted(file, &fit_of(choice.into()), &budget));
    assert_eq!(budget.used(), 0, "memory is still reserved");
}

fn deadline() -> Cancel {
    Cancel::at(Some(Instant::now() + DECODING_TIME))
}

fn decode_whole(file: &[u8], budget: &Arc<Budget>) -> Result<()> {
    let PictureSize { height, width } = tenside_images::read_size(file)?;
    if height * width > MAX_WHOLE_PIXELS {
        return Ok(());
    }
    let mut pixels = vec![0; height * width * CHANNELS];
    tenside_images::decode(file, &mut pixels, budget, &deadline())
}

fn decode_fitted(file: &[u8], fit: &Fit, budget: &Arc<Budget>) -> Result<()> {
    let mut pixels = vec![0; fit.size.height * fit.size.width * CHANNELS];
    let size = tenside_images::decode_fitted(file, fit, &mut pixels, budget, &deadline())?;
    assert_eq!(tenside_images::read_size(file).ok(), Some(size));
    Ok(())
}

fn fit_of(choice: usize) -> Fit {
    let sides = [1, 5, 16, 67];
    let size = PictureSize {
        height: sides[choice & 3],
        width: sides[choice >> 2 & 3],
    };
    let scalings = [
        Scaling::Exact(size),
        Scaling::ShorterSide(9),
        Scaling::Cover,
        Scaling::Inside,
    ];
    let filters = [
        PictureFilter::Nearest,
        PictureFilter::Bilinear,
        PictureFilter::Bicubic,
        PictureFilter::Lanczos,
    ];
    Fit {
        scaling: scalings[choice >> 4 & 3],
        filter: filters[choice >> 6 & 3],
        size,
        fill: 0,
    }
}
