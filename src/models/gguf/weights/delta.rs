//! The tensors of a gated delta layer. transformers has the value heads of each key head side by side, and llama.cpp has the first
//! value head of every key head, then the second, and so on.

use crate::Precision;
use crate::error::Result;
use crate::io::Entry;
use crate::nn::GatedDeltaConfig;

/// `entry`, which GGUF calls `part`, as transformers has it. It is for a model of this `precision`.
pub(super) fn as_theirs(
    entry: &Entry,
    part: &str,
    sizes: GatedDeltaConfig,
    precision: Precision,
) -> Result<Entry> {
    let GatedDeltaConfig { key_heads, key_dim, value_heads, value_dim, .. } = sizes;
    let group = value_heads / key_heads;
    let is_in_order = group == 1 || key_heads == 1;
    let place_of = move |head: usize| head % group * key_heads + head / group;
    // The value heads have `width` rows each, from `start` on.
    let by_rows = |start: usize, width: usize| {
        if entry.sizes().first() != Some(&(start + value_heads * width)) {
            return Err(entry.error(format_args!("does not have the rows of {value_heads} value heads")));
        }
        if is_in_order {
            return Ok(entry.clone());
        }
        Ok(entry.reordered(move |row| match row.checked_sub(start) {
            Some(within) => start + place_of(within / width) * width + within % width,
            None => row,
        }))
    };
    let after_keys = 2 * key_heads * key_dim;
    match (part, entry.sizes()) {
        ("attn_qkv", _) => by_rows(after_keys, value_dim),
        ("attn_gate", _) => by_rows(0, value_dim),
        ("ssm_alpha" | "ssm_beta" | "ssm_dt", _) => by_rows(0, 1),
        // The file has the negated rates, and not their logarithms.
        ("ssm_a", _) => Ok(by_rows(0, 1)?.mapped(|rate| libm::logf(-rate))),
        ("ssm_conv1d", &[channels, kernel]) => {
            by_rows(after_keys, value_dim)?.reshaped(&[channels, 1, kernel])
        }
        ("ssm_out", &[rows, columns]) if columns == value_heads * value_dim && !is_in_order => {
            // A block that holds features of two heads cannot be cut. Its values are then quantized again, in 8 bits.
            let cuts_blocks =
                entry.encoding().is_some_and(|encoding| !value_dim.is_multiple_of(encoding.values));
            let whole = if cuts_blocks { entry.mapped(|weight| weight) } else { entry.clone() };
            let by_head = whole.reshaped(&[rows * value_heads, value_dim])?;
            let moved = by_head.reordered(move |row| row - row % value_heads + place_of(row % value_heads));
            let moved = moved.reshaped(&[rows, columns])?;
            Ok(if cuts_blocks && precision == Precision::Stored { moved.in_q8_0() } else { moved })
        }
        _ => Ok(entry.clone()),
    }
}
