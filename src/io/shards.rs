//! A model in several safetensors files, with a JSON index that says which holds each tensor.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;

use super::detect::{self, Format};
use super::entry::Contents;
use super::limits::{MAX_TENSORS, check_json, check_tensors};
use super::{InputFile, OwnFormat, safetensors};
use crate::backend::Bytes;
use crate::error::{Error, Result};

const USUAL: [&str; 2] = ["model.safetensors", "model.safetensors.index.json"];

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, PathBuf>,
}

impl Index {
    fn parse(bytes: &[u8], path: &Path) -> Result<Self> {
        check_json(bytes, MAX_TENSORS).map_err(|problem| Error::file(path, problem))?;
        serde_json::from_slice(detect::without_bom(bytes)).map_err(|error| {
            Error::file(path, format!("it is JSON, but no index of safetensors shards: {error}"))
        })
    }

    fn shards(&self) -> BTreeSet<&Path> {
        self.weight_map.values().map(PathBuf::as_path).collect()
    }
}

fn is_within_folder(shard: &Path) -> bool {
    shard.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

/// None if the index is missing or unreadable.
fn listed_shards(index: &Path) -> Vec<PathBuf> {
    let index = Bytes::of_file(index).ok().and_then(|bytes| Index::parse(&bytes, index).ok());
    index.map_or_else(Vec::new, |index| index.shards().into_iter().map(Path::to_owned).collect())
}

/// What becomes obsolete when the model in `folder` is saved as the one file `whole`: its index, and then its shards.
pub(crate) fn files_of_index(folder: &Path, whole: &str) -> Vec<PathBuf> {
    let index = folder.join(format!("{whole}.index.json"));
    let mut shards = listed_shards(&index);
    shards
        .retain(|shard| is_within_folder(shard) && shard.extension().is_some_and(|end| end == "safetensors"));
    let mut files = vec![index];
    files.extend(shards.iter().map(|shard| folder.join(shard)));
    files.retain(|file| file.is_file() && *file != folder.join(whole));
    files
}

/// Whether the index `name` lists only the file that it is named after, as some programs write it.
fn lists_only_whole(folder: &Path, name: &str) -> bool {
    listed_shards(&folder.join(name)) == [Path::new(name.trim_end_matches(".index.json"))]
}

/// Either that file is left over from an earlier save or the index is, and nothing tells which.
fn refuse_whole_beside_missing_shards(folder: &Path, index: &str) -> Result<()> {
    let whole = index.trim_end_matches(".index.json");
    if whole == index || !folder.join(whole).is_file() {
        return Ok(());
    }
    let shards = listed_shards(&folder.join(index));
    let Some(missing) = shards.iter().find(|shard| !folder.join(shard).exists()) else { return Ok(()) };
    let problem = format!(
        "it holds {whole} and also {index}, but its shard {} is missing; if {whole} is the model that you mean, \
         delete the index, and otherwise delete {whole} and fetch the shards",
        missing.display()
    );
    Err(Error::file(folder, problem))
}

/// The file to open for a model's folder.
pub(super) fn find_in(folder: &Path) -> Result<PathBuf> {
    let listing = folder.read_dir().map_err(Error::io("read", folder))?;
    let mut names: Vec<String> =
        listing.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect();
    // macOS leaves a `._` twin beside each file on foreign disks.
    names.retain(|name| !name.starts_with('.'));
    names.sort_unstable();
    let ending = |ending| names.iter().map(String::as_str).filter(move |name| name.ends_with(ending));
    let indexes: Vec<&str> = ending(".safetensors.index.json")
        .map(|name| if lists_only_whole(folder, name) { name.trim_end_matches(".index.json") } else { name })
        .collect();
    // Beside an index, the other files are its shards.
    let mut found = indexes.clone();
    found.extend(ending(".safetensors").filter(|name| !indexes.contains(name)));
    if found.iter().any(|name| USUAL.contains(name)) {
        found.retain(|name| USUAL.contains(name));
    } else if !indexes.is_empty() {
        found = indexes;
    }
    found.iter().try_for_each(|name| refuse_whole_beside_missing_shards(folder, name))?;
    match found[..] {
        [] => Err(Error::file(folder, "it is a folder, and holds no safetensors file")),
        [name] => Ok(folder.join(name)),
        _ => Err(Error::file(folder, format!("it holds several models; name one of {}", found.join(", ")))),
    }
}

pub(super) fn read(index: &[u8], path: &Path, find: &dyn Fn(&Path) -> Result<InputFile>) -> Result<Contents> {
    let index = Index::parse(index, path)?;
    let weight_map = &index.weight_map;
    let mut entries = Vec::new();
    for name in index.shards() {
        if !is_within_folder(name) {
            return Err(Error::file(path, format!("its shard {} lies outside its folder", name.display())));
        }
        let file = find(name)?;
        let shard: Arc<Path> = file.path().into();
        let bytes = file.map().map_err(Error::io("read the shard", &shard))?;
        let contents = detect::format(&bytes).and_then(|format| match format {
            Format::Safetensors => safetensors::read(&bytes, &shard),
            _ => Err("it is listed as a shard, but is no safetensors file".to_owned()),
        });
        let Contents { entries: held, metadata, sealed } =
            contents.map_err(|problem| Error::file(&shard, problem))?;
        OwnFormat::refuse_newer(&metadata, &shard)?;
        if let Some(sealed) = sealed {
            sealed.verify().map_err(|problem| Error::file(&shard, problem))?;
        }
        entries.extend(
            held.into_iter().filter(|entry| weight_map.get(&entry.name).is_none_or(|home| home == name)),
        );
        check_tensors(entries.len()).map_err(|problem| Error::file(path, problem))?;
    }
    let found: BTreeSet<&String> = entries.iter().map(|entry| &entry.name).collect();
    if let Some((name, shard)) = weight_map.iter().find(|(name, _)| !found.contains(name)) {
        return Err(Error::file(path, format!("it lists `{name}` in {}, which lacks it", shard.display())));
    }
    Ok(entries.into())
}
