//! The image processors of transformers that a recipe can stand for.

use crate::error::Result;
use crate::io::Config;
use crate::models::ModelFiles;
use crate::models::fields::Fields;
use crate::models::settings::Keys;

/// Pillow's numbers for bilinear and bicubic are 2 and 3.
const EVERY_PROCESSOR: Keys = Keys {
    only: r#"{"do_resize": [true], "resample": [2, 3], "do_pad": [false], "use_square_size": [false]}"#,
    ..Keys::NONE
};

const VIT: Keys = Keys { defaults: r#"{"size": 224, "resample": 2}"#, ..Keys::NONE };
const DEIT: Keys =
    Keys { defaults: r#"{"size": 256, "do_center_crop": true, "crop_size": 224}"#, ..Keys::NONE };
const BEIT: Keys = Keys { defaults: r#"{"size": 224, "crop_size": 224}"#, ..Keys::NONE };
const CLIP: Keys = Keys {
    defaults: r#"{"size": 224, "default_to_square": false, "do_center_crop": true, "crop_size": 224,
        "image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}"#,
    ..Keys::NONE
};
const CONVNEXT: Keys = Keys {
    defaults: r#"{"size": 384, "default_to_square": false}"#,
    only: r#"{"do_center_crop": [false]}"#,
    ..Keys::NONE
};

/// The settings of the processor that `config` or the model names, and whether it is ConvNeXt's, which resizes in a
/// way of its own.
pub(super) fn settings(config: &Config, model: &ModelFiles) -> Result<(Config, bool)> {
    let places = [
        (config, "image_processor_type"),
        (config, "feature_extractor_type"),
        (model.config(), "image_processor_type"),
    ];
    let mut named = None;
    for (table, key) in places.into_iter().rev() {
        if let Some(name) = table.optional::<String>(key)? {
            named = Some((table, key, name));
        }
    }
    let usual = match &model.config().or("model_type", String::new())?[..] {
        "resnet" => "ConvNext",
        "dinov2" => "Bit",
        _ => "ViT",
    };
    let (table, key, name) = named.unwrap_or((config, "", usual.to_owned()));
    let mut family = name.as_str();
    for ending in ["Fast", "Pil", "ImageProcessor", "FeatureExtractor"] {
        family = family.trim_end_matches(ending);
    }
    let keys = match family {
        "ViT" => VIT,
        "DeiT" => DEIT,
        "Beit" => BEIT,
        "Bit" | "CLIP" => CLIP,
        "ConvNext" => CONVNEXT,
        _ => return Err(table.not_implemented(key)),
    };
    EVERY_PROCESSOR.check(config)?;
    Ok((keys.apply(config)?, family == "ConvNext"))
}
