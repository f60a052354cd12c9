//! Loading a language model of any architecture.

use super::decoder::Families;
use super::fields::Fields;
use super::{Gpt2, LanguageModel, Mamba, ModelFiles};
use crate::Precision;
pub(super) use crate::decoding::check_length;
use crate::error::Result;

/// Loads whichever of the supported architectures the config names, in evaluation mode.
///
/// # Errors
/// If the architecture or one of its options is not implemented, or the weights do not fit it.
pub fn load_language_model(files: &ModelFiles, precision: Precision) -> Result<Box<dyn LanguageModel>> {
    let families = Families::new();
    Ok(match &files.config().kind("model_type", &[&["gpt2", "mamba"], &families.kinds()[..]].concat())?[..] {
        "gpt2" => Box::new(Gpt2::load(files, precision)?),
        "mamba" => Box::new(Mamba::load(files, precision)?),
        _ => Box::new(families.load(files, precision)?),
    })
}
