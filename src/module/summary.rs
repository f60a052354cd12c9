//! A model as a table.

use super::{NamedParam, Precision};
use crate::ir::count;

pub(super) fn table(named: &[NamedParam]) -> String {
    let mut rows = vec![["path", "shape", "count", ""].map(String::from)];
    let mut trainable = 0;
    let mut frozen = 0;
    let mut buffered = 0;
    for NamedParam { paths, slot, is_buffer } in named {
        let shape = slot.shape();
        let tied = paths[1..].iter().map(|path| format!("tied to {path}"));
        let (total, kind) = match (is_buffer, slot.is_frozen()) {
            (true, _) => (&mut buffered, Some("buffer")),
            (false, true) => (&mut frozen, Some("frozen")),
            (false, false) => (&mut trainable, None),
        };
        *total += count(&shape);
        let narrow = Some(Precision::of(&slot.weights())).filter(|&precision| precision != Precision::F32);
        let notes: Vec<String> = kind
            .map(String::from)
            .into_iter()
            .chain(narrow.map(|narrow| narrow.to_string()))
            .chain(tied)
            .collect();
        rows.push([paths[0].clone(), format!("{shape:?}"), count(&shape).to_string(), notes.join(", ")]);
    }
    let [paths, shapes, counts] =
        [0, 1, 2].map(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |[path, shape, count, notes]: &[String; 4]| {
        format!("{path:paths$}  {shape:shapes$}  {count:>counts$}  {notes}").trim_end().to_owned() + "\n"
    };
    let lines: String = rows.iter().map(line).collect();
    format!(
        "{lines}{} parameters: {trainable} trainable, {frozen} frozen; {buffered} in buffers",
        trainable + frozen
    )
}
