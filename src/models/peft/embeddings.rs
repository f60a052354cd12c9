//! PEFT's adapters on embeddings. Ours have no room for one, so it is merged as it is loaded.

use std::collections::BTreeMap;

use crate::io::TensorFile;
use crate::nn::lora::Part;
use crate::prelude::*;

/// `[rank, ids]` and `[width, rank]`.
pub(super) const NAMES: [&str; 2] = ["lora_embedding_A", "lora_embedding_B"];

/// `file` with the merged table in place of each adapter. `scales` has their scales by the paths of their embeddings.
pub(super) fn merged<M: Module + ?Sized>(
    mut file: TensorFile,
    scales: &BTreeMap<String, f64>,
    model: &M,
    parts: &[Part],
) -> Result<TensorFile> {
    let parameters: BTreeMap<String, Param<Any>> = model.parameters().into_iter().collect();
    for (path, &scale) in scales {
        let name = format!("{path}.weight");
        // An adapter for a table that the model lacks is listed later, with all else that is unexpected.
        let Some(Part { paths, .. }) = parts.iter().find(|part| part.paths.contains(&name)) else { continue };
        let Some(base_table) = parameters.get(&paths[0]) else { continue };
        let matrices = NAMES.map(|matrix| format!("{path}.{matrix}"));
        let (down, up): (DynTensor, DynTensor) = (file.get(&matrices[0])?, file.get(&matrices[1])?);
        let table = match file.entry(&name) {
            Some(_) => file.get(&name)?,
            None => base_table.tensor().to_device(down.device())?,
        };
        let sizes = [&table, &down, &up].map(|matrix| matrix.sizes().to_vec());
        let fits = match sizes.each_ref().map(Vec::as_slice) {
            [&[ids, width], &[rank, down_ids], &[up_width, up_rank]] => {
                (ids, width, rank) == (down_ids, up_width, up_rank)
            }
            _ => false,
        };
        if !fits {
            let [table, down, up] = sizes;
            let problem = format!(
                "the adapter of `{path}` has the shapes {down:?} and {up:?}, which do not fit a table of {table:?}"
            );
            return Err(Error::file(file.path(), problem));
        }

        let mut entries = file.entries().to_vec();
        entries.retain(|entry| matrices.iter().all(|matrix| matrix != entry.name()));
        // A tied head goes on with the table that lies below the adapter.
        if let Some(own) = file.entry(&name) {
            let others = paths.iter().filter(|path| file.entry(path).is_none());
            entries.extend(others.map(|path| own.clone().named(path)));
        }
        file = file.with_entries(entries)?.with(name, &(table + down.t().matmul(&up.t()) * scale as f32))?;
    }
    Ok(file)
}
