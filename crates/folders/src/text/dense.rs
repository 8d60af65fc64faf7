//! sentence-transformers' Dense module: a linear layer on each text's vector, and an activation.

use tenside_core::error::Result;

use super::checkpoint::Checkpoint;
use super::layers::{Activation, Built, Layers};
use crate::folder::Folder;
use crate::settings::Settings;

const MAX_WIDTH: usize = 1 << 20;

/// `width` is that of its input. Gives that of its output too.
pub(super) fn read(folder: &Folder, settings: Settings, width: usize) -> Result<(Built, usize)> {
    let size = |key| settings.required(key, settings.whole(key, 1..=MAX_WIDTH)?);
    if size("in_features")? != width {
        let cause = format_args!("the module before it gives {width}");
        return Err(settings.invalid("in_features", cause));
    }
    let sizes = [width, size("out_features")?];
    let activation = activation(settings)?;
    let has_bias = settings.flag("bias")?.unwrap_or(true);
    let has_residual = settings.flag("use_residual")?.unwrap_or(false);

    let checkpoint = Checkpoint::open(folder)?;
    let mut layers = Layers::new(&checkpoint);
    let x = layers.vectors(width);
    let y = layers.linear(&["linear"], &x, sizes, has_bias)?;
    let mut y = layers.activate(activation, &y)?;
    if has_residual {
        let residual = match sizes[0] == sizes[1] {
            true => x,
            false => layers.linear(&["residual"], &x, sizes, false)?,
        };
        y = layers.add(&y, &residual)?;
    }
    Ok((layers.finish(y)?, sizes[1]))
}

fn activation(settings: Settings) -> Result<Activation> {
    const KEY: &str = "activation_function";
    let path = settings.text(KEY)?.unwrap_or("torch.nn.Tanh");
    let in_torch = path.strip_prefix("torch.nn.");
    Ok(match in_torch.and_then(|rest| rest.rsplit('.').next()) {
        Some("GELU") => Activation::Gelu,
        Some("Identity") => Activation::Identity,
        Some("ReLU") => Activation::Relu,
        Some("SiLU") => Activation::Silu,
        Some("Sigmoid") => Activation::Sigmoid,
        Some("Tanh") => Activation::Tanh,
        _ => {
            let cause = "only PyTorch's GELU, Identity, ReLU, SiLU, Sigmoid and Tanh are supported";
            return Err(settings.unsupported(KEY, cause));
        }
    })
}
