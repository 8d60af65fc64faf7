//! Reads how transformers' image processors would prepare a picture for a folder's model.

use serde_json::Value;
use tenside_core::error::Result;
use tenside_core::kernel::PictureFilter::{self, Bicubic, Bilinear, Lanczos, Nearest};
use tenside_core::kernel::PictureSize;

use crate::folder::Folder;
use crate::onnx_file::HOW_TO_IMPORT_RAW;
use crate::settings::{Settings, whole_number};

const MAX_SIDE: usize = 1 << 13;
/// From this size on, ConvNeXt's processor stretches a picture and crops nothing.
const CONVNEXT_STRETCH_SIDE: usize = 384;
const CONVNEXT_CROP_SHARE: f64 = 0.875;
const HALVES: [f64; 3] = [0.5; 3];
const CLIP_MEAN: [f64; 3] = [0.48145466, 0.4578275, 0.40821073];
const CLIP_STD: [f64; 3] = [0.26862954, 0.26130258, 0.27577711];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Resize {
    Exact(PictureSize),
    ShorterSide(usize),
}

/// A picture is resized, and then its centre is cropped. Each value becomes `value * scale + shift`.
#[derive(Debug, PartialEq)]
pub(crate) struct Processor {
    pub(crate) resize: Resize,
    pub(crate) filter: PictureFilter,
    pub(crate) size: PictureSize,
    pub(crate) scale: [f64; 3],
    pub(crate) shift: [f64; 3],
}

/// A processor's defaults.
struct Class {
    name: &'static str,
    /// The models that use it if no processor is named.
    model_types: &'static [&'static str],
    filter: PictureFilter,
    resize: Resize,
    /// Whether a `size` that is one number means a square, and not the shorter side.
    number_is_square: bool,
    crops: bool,
    crop_size: Option<PictureSize>,
    mean: [f64; 3],
    std: [f64; 3],
}

const fn square(side: usize) -> PictureSize {
    PictureSize {
        height: side,
        width: side,
    }
}

const VIT: Class = Class {
    name: "ViT",
    model_types: &["vit", "vit_mae", "vit_msn", "swin", "swinv2", "dinat"],
    filter: Bilinear,
    resize: Resize::Exact(square(224)),
    number_is_square: true,
    crops: false,
    crop_size: None,
    mean: HALVES,
    std: HALVES,
};
const CLIP: Class = Class {
    name: "CLIP",
    model_types: &["clip"],
    filter: Bicubic,
    resize: Resize::ShorterSide(224),
    number_is_square: false,
    crops: true,
    crop_size: Some(square(224)),
    mean: CLIP_MEAN,
    std: CLIP_STD,
};
const MOBILENET: Class = Class {
    name: "MobileNetV1",
    model_types: &["mobilenet_v1"],
    filter: Bilinear,
    resize: Resize::ShorterSide(256),
    mean: HALVES,
    std: HALVES,
    ..CLIP
};
const CONVNEXT: Class = Class {
    name: "ConvNext",
    model_types: &["convnext", "convnextv2", "cvt", "regnet", "resnet"],
    filter: Bicubic,
    resize: Resize::ShorterSide(384),
    number_is_square: false,
    ..VIT
};
const CLASSES: &[Class] = &[
    VIT,
    Class {
        name: "DeiT",
        model_types: &["deit"],
        filter: Bicubic,
        resize: Resize::Exact(square(256)),
        crops: true,
        crop_size: Some(square(224)),
        ..VIT
    },
    Class {
        name: "Beit",
        model_types: &["beit", "data2vec-vision"],
        filter: Bicubic,
        crop_size: Some(square(224)),
        ..VIT
    },
    CONVNEXT,
    CLIP,
    Class {
        name: "Bit",
        model_types: &["bit", "dinov2", "focalnet"],
        ..CLIP
    },
    MOBILENET,
    Class {
        name: "MobileNetV2",
        model_types: &["mobilenet_v2"],
        ..MOBILENET
    },
    Class {
        name: "Siglip",
        model_types: &["siglip"],
        filter: Bicubic,
        number_is_square: false,
        ..VIT
    },
];

impl Processor {
    /// Gives `None` if the folder has no processor.
    pub(crate) fn read(folder: &Folder) -> Result<Option<Self>> {
        let combined = folder.settings_file("processor_config.json")?;
        let combined = combined.settings()?;
        let own;
        let settings = if combined.get("image_processor").is_some() {
            combined.object("image_processor")?
        } else if folder.has("preprocessor_config.json") {
            own = folder.settings_file("preprocessor_config.json")?;
            own.settings()?
        } else {
            return Ok(None);
        };
        let class = class_of(settings, folder)?;
        Self::from_settings(settings, class).map(Some)
    }

    fn from_settings(settings: Settings, class: &Class) -> Result<Self> {
        settings.refuse_if_set(&["auto_map"], "a model's own code is never run")?;
        let others = ["do_pad", "use_square_size"];
        settings.refuse_if_set(&others, "that is not supported")?;
        if settings.flag("do_resize")? == Some(false) {
            return Err(settings.unsupported("do_resize", "pictures must be resized"));
        }
        let (resize, size) = geometry(settings, class)?;
        let filter = match settings.whole("resample", 0..=5)? {
            None => class.filter,
            Some(0) => Nearest,
            Some(1) => Lanczos,
            Some(2) => Bilinear,
            Some(3) => Bicubic,
            Some(_) => {
                return Err(settings.unsupported("resample", "only filters 0 to 3 are supported"));
            }
        };
        let factor = match settings.flag("do_rescale")? {
            Some(false) => 1.0,
            _ => settings.number("rescale_factor")?.unwrap_or(1.0 / 255.0),
        };
        let (mean, std) = match settings.flag("do_normalize")? {
            Some(false) => ([0.0; 3], [1.0; 3]),
            _ => (
                per_channel(settings, "image_mean")?.unwrap_or(class.mean),
                per_channel(settings, "image_std")?.unwrap_or(class.std),
            ),
        };
        if std.contains(&0.0) {
            return Err(settings.invalid("image_std", "nothing can be divided by 0"));
        }
        Ok(Self {
            resize,
            filter,
            size,
            scale: std.map(|std| factor / std),
            shift: [0, 1, 2].map(|channel| -mean[channel] / std[channel]),
        })
    }
}

fn class_of(settings: Settings, folder: &Folder) -> Result<&'static Class> {
    let unknown = || {
        let names: Vec<_> = CLASSES.iter().map(|class| class.name).collect();
        let names = names.join(", ");
        format!("only the image processors of {names} are supported; {HOW_TO_IMPORT_RAW}")
    };
    for key in ["image_processor_type", "feature_extractor_type"] {
        if let Some(name) = settings.text(key)? {
            let kinds = [
                "ImageProcessor",
                "ImageProcessorFast",
                "ImageProcessorPil",
                "FeatureExtractor",
            ];
            let stem = kinds.iter().find_map(|kind| name.strip_suffix(kind));
            let class = CLASSES.iter().find(|class| Some(class.name) == stem);
            return class.ok_or_else(|| settings.unsupported(key, unknown()));
        }
    }
    let config = folder.settings_file("config.json")?;
    let model_type = config.settings()?.text("model_type")?.unwrap_or_default();
    let class = (CLASSES.iter()).find(|class| class.model_types.contains(&model_type));
    class.ok_or_else(|| settings.unsupported("image_processor_type", unknown()))
}

/// The size that a picture is resized to, and the one that it is then cropped to.
fn geometry(settings: Settings, class: &Class) -> Result<(Resize, PictureSize)> {
    let is_square = (settings.flag("default_to_square")?).unwrap_or(class.number_is_square);
    let mut resize = size_in(settings, "size", is_square)?.unwrap_or(class.resize);
    let mut size = match resize {
        Resize::Exact(size) => Some(size),
        Resize::ShorterSide(_) => None,
    };
    if class.name == CONVNEXT.name {
        let Resize::ShorterSide(side) = resize else {
            return Err(settings.invalid("size", "this processor needs a shortest_edge"));
        };
        resize = convnext_resize(settings, side)?;
        size = Some(square(side));
    }
    let crops = settings.flag("do_center_crop")?.unwrap_or(class.crops);
    if !crops {
        let cause = "with no crop the pictures would differ in size";
        return Ok((
            resize,
            size.ok_or_else(|| settings.unsupported("size", cause))?,
        ));
    }
    let crop = match size_in(settings, "crop_size", true)? {
        Some(Resize::Exact(crop)) => crop,
        Some(_) => return Err(settings.invalid("crop_size", "it needs a height and a width")),
        None => settings.required("crop_size", class.crop_size)?,
    };
    if class.name == CONVNEXT.name && size != Some(crop) {
        return Err(settings.unsupported("crop_size", "a second crop is not supported"));
    }
    let least = match resize {
        Resize::Exact(size) => size,
        Resize::ShorterSide(side) => square(side),
    };
    if crop.height > least.height || crop.width > least.width {
        return Err(settings.unsupported("crop_size", "it must not be larger than \"size\""));
    }
    Ok((resize, crop))
}

fn convnext_resize(settings: Settings, side: usize) -> Result<Resize> {
    if side >= CONVNEXT_STRETCH_SIDE {
        return Ok(Resize::Exact(square(side)));
    }
    let share = settings.number("crop_pct")?.unwrap_or(CONVNEXT_CROP_SHARE);
    match (side as f64 / share) as usize {
        resized if (side..=MAX_SIDE).contains(&resized) => Ok(Resize::ShorterSide(resized)),
        _ => Err(settings.unsupported(
            "crop_pct",
            format_args!("it must be at most 1, and make no side longer than {MAX_SIDE}"),
        )),
    }
}

/// A size is one number, a height and a width in a list, or an object.
fn size_in(settings: Settings, key: &str, number_is_square: bool) -> Result<Option<Resize>> {
    let Some(value) = settings.get(key) else {
        return Ok(None);
    };
    let side = |value| {
        let cause = format_args!("a side must be from 1 to {MAX_SIDE} pixels");
        whole_number(value, 1..=MAX_SIDE).ok_or_else(|| settings.invalid(key, cause))
    };
    let exact = |height, width| {
        Ok(Some(Resize::Exact(PictureSize {
            height: side(height)?,
            width: side(width)?,
        })))
    };
    match value {
        Value::Array(sides) if sides.len() == 2 => exact(&sides[0], &sides[1]),
        Value::Object(members) => {
            let given = members.values().filter(|value| !value.is_null()).count();
            let member = |name| members.get(name).filter(|value| !value.is_null());
            match (given, ["height", "width", "shortest_edge"].map(member)) {
                (2, [Some(height), Some(width), _]) => exact(height, width),
                (1, [_, _, Some(shorter)]) => Ok(Some(Resize::ShorterSide(side(shorter)?))),
                _ => Err(settings.unsupported(
                    key,
                    "only a height and a width, or a shortest_edge, are supported",
                )),
            }
        }
        number if number_is_square => exact(number, number),
        number => Ok(Some(Resize::ShorterSide(side(number)?))),
    }
}

fn per_channel(settings: Settings, key: &str) -> Result<Option<[f64; 3]>> {
    let number = |value: &Value| value.as_f64().filter(|x| (*x as f32).is_finite());
    settings.typed(key, "one number, or a list of three", |value| {
        match value.as_array().map(Vec::as_slice) {
            Some([red, green, blue]) => Some([number(red)?, number(green)?, number(blue)?]),
            _ => Some([number(value)?; 3]),
        }
    })
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use serde_json::json;

    use super::*;

    fn geometry_of(class: &Class, value: Value) -> Result<(Resize, PictureSize)> {
        geometry(Settings::new(Path::new("p.json"), &value)?, class)
    }

    #[test]
    fn one_number_is_a_square_or_the_shorter_side_as_the_class_says() {
        let settings = || json!({"size": 300});
        let stretched = (Resize::Exact(square(300)), square(300));
        assert_eq!(geometry_of(&VIT, settings()).unwrap(), stretched);
        let cropped = (Resize::ShorterSide(300), square(224));
        assert_eq!(geometry_of(&CLIP, settings()).unwrap(), cropped);
    }

    #[test]
    fn convnext_crops_a_share_of_small_sizes_and_stretches_to_large_ones() {
        let of_size = |side| geometry_of(&CONVNEXT, json!({"size": side})).unwrap();
        assert_eq!(of_size(224), (Resize::ShorterSide(256), square(224)));
        assert_eq!(of_size(383), (Resize::ShorterSide(437), square(383)));
        assert_eq!(of_size(384), (Resize::Exact(square(384)), square(384)));
    }
}
