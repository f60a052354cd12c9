//! Builds a model, and fills it from its files. The config is checked before any weights are fetched.

use std::collections::BTreeMap;

use super::fields::Fields;
use super::{Classes, ModelFiles, limits};
use crate::io::Config;
use crate::module::{NamedParam, named_params, weights};
use crate::prelude::*;
use crate::tensor::shape_error;

/// `as_ours` gives the file's tensors the model's names and layouts.
pub(super) fn load<M: Module>(
    files: &ModelFiles,
    precision: Precision,
    new: impl FnOnce(&Config, &mut Rng) -> Result<M>,
    as_ours: impl FnOnce(TensorFile) -> Result<TensorFile>,
) -> Result<M> {
    let mut model = build(files, new)?;
    model.set_precision(precision)?;
    fill(model, files, precision, as_ours)
}

pub(super) fn build<M>(files: &ModelFiles, new: impl FnOnce(&Config, &mut Rng) -> Result<M>) -> Result<M> {
    shape_error::attempt(|| new(files.config(), &mut Rng::new(0)))
        .map_err(|mismatch| files.config().error(mismatch))?
}

/// For a model that has its precision.
pub(super) fn fill<M: Module>(
    model: M,
    files: &ModelFiles,
    precision: Precision,
    as_ours: impl FnOnce(TensorFile) -> Result<TensorFile>,
) -> Result<M> {
    let all = named_params(&model);
    fill_parts(model, all, &as_ours(files.weights()?)?, precision)
}

fn fill_parts<M: Module>(
    mut model: M,
    parts: Vec<NamedParam>,
    file: &TensorFile,
    precision: Precision,
) -> Result<M> {
    if precision == Precision::Stored {
        Precision::follow(file, &parts)?;
    }
    weights::load(parts, file)?;
    model.set_training(false);
    Ok(model)
}

/// A layer of a classifier's head. It stays f32 in any precision, so that it can be trained.
pub(super) fn head_layer<I: Dim, O: Dim>(inputs: Size<I>, outputs: Size<O>, rng: &mut Rng) -> Dense<I, O> {
    let mut layer = Dense::new_sized(inputs, outputs, rng);
    layer.set_precision_rule(|_| Precision::F32);
    layer
}

/// For a classifier whose head has layers at the paths `head`. If `files` have new labels, the last
/// of those keeps its random weights, and so do the others unless the files have them.
pub(super) fn load_with_head<M: Module>(
    files: &ModelFiles,
    precision: Precision,
    new: impl FnOnce(&Config, &mut Rng) -> Result<M>,
    head: &[&str],
    our_name: impl Fn(&str) -> Option<String>,
) -> Result<M> {
    let is_in =
        |name: &str, layers: &[&str]| name.rsplit_once('.').is_some_and(|(layer, _)| layers.contains(&layer));
    let mut model = build(files, new)?;
    model.set_precision(precision)?;

    let is_new = |name: &str| files.has_new_labels() && is_in(name, &head[head.len() - 1..]);
    let file = files.weights()?.renamed(|name| our_name(name).filter(|name| !is_new(name)))?;
    let mut parts = named_params(&model);
    if files.has_new_labels() {
        parts.retain(|part| !is_in(&part.paths[0], head) || file.entry(&part.paths[0]).is_some());
    }
    fill_parts(model, parts, &file, precision)
}

/// The number of a classifier's classes, in a config of transformers or of timm.
pub(super) fn classes(config: &Config) -> Result<Size<Classes>> {
    let labels: Option<BTreeMap<u32, String>> = config.optional("id2label")?;
    let field = if config.get("architecture").is_ok() { "num_classes" } else { "num_labels" };
    config.size_or(field, labels.map_or(2, |labels| labels.len()), limits::OUTPUTS)
}
