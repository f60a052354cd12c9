//! PEFT's adapters on embeddings. Ours have no room for one, so it is merged as it is loaded.

use std::collections::BTreeMap;

use crate::error::Result;
use crate::io::{Entry, TensorFile};
use crate::ir::DType;
use crate::module::Held;
use crate::tensor::on_cpu;

/// `[rank, ids]` and `[width, rank]`.
pub(super) const NAMES: [&str; 2] = ["lora_embedding_A", "lora_embedding_B"];

/// `file` with the merged table in place of each adapter. `scales` has their scales by the paths of their embeddings.
pub(super) fn merged(
    file: &TensorFile,
    scales: &BTreeMap<String, f64>,
    parts: &[Held],
) -> Result<TensorFile> {
    let mut entries: Vec<Entry> = file.entries().to_vec();
    for (path, &scale) in scales {
        let name = format!("{path}.weight");
        // An adapter for a table that the model lacks is listed later, with all else that is unexpected.
        let Some(Held { paths, slot, .. }) = parts.iter().find(|part| part.paths.contains(&name)) else {
            continue;
        };
        let [down, up] = NAMES.map(|matrix| file.required(&format!("{path}.{matrix}")));
        let (down, up) = (down?, up?);
        let table = match file.entry(&name) {
            Some(own) => own.read(DType::F32, true)?,
            None => on_cpu(slot.weights().decoded().array()?),
        };
        if !matches!((table.shape(), down.sizes(), up.sizes()), ([v, d], [r, ids], [width, rank]) if (v, d, r) == (ids, width, rank))
        {
            return Err(down.error(format_args!("and `{up}` do not fit a table of {:?}", table.shape())));
        }
        let change = down.read(DType::F32, true)?.t().matmul(&up.read(DType::F32, true)?.t());
        let sum = table.add(change.mul(change.number(scale)));

        entries.retain(|entry| ![down.name(), up.name(), &name].contains(&entry.name()));
        // A tied head goes on with the table that lies below the adapter.
        if let Some(own) = file.entry(&name) {
            let others = paths.iter().filter(|path| file.entry(path).is_none());
            entries.extend(others.map(|path| own.clone().named(path.clone())));
        }
        entries.push(down.holding(name, &sum.array()?)?);
    }
    file.with_entries(entries)
}
