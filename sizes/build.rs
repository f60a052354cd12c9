//! Writes the table.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::{env, fs, io};

/// Each range has the multiples of its step up to its end. shapewise's messages and its `docs/shapes.md` repeat them.
const RANGES: [(usize, usize); 3] = [(1, 4096), (8, 16384), (64, 65536)];

/// rustc compares all impls for one struct with each other, which for `UInt` would take seconds. So a number's lowest bits
/// choose a row, which is a struct of its own, and the others an entry of that.
const ROW_BITS: u32 = 8;
const ROWS: usize = 1 << ROW_BITS;

/// `high`, followed by the lowest `count` bits of `number`.
fn with_bits(high: &str, number: usize, count: u32) -> String {
    (0..count).rev().fold(high.to_owned(), |high, bit| format!("UInt<{high}, B{}>", number >> bit & 1))
}

fn typenum_of(number: usize) -> String {
    with_bits("UTerm", number, usize::BITS - number.leading_zeros())
}

fn row(low: usize) -> String {
    let number = with_bits("High", low, ROW_BITS);
    let ranges = RANGES.iter().filter(|&&(step, _)| low.is_multiple_of(step));
    let last = typenum_of(ranges.map(|&(_, end)| (end - low) / ROWS).max().expect("one step is 1"));
    format!(
        "pub struct Row{low};
        type InRow{low}<High> = {number};
        impl<High: IsLessOrEqual<{last}, Output: Lookup<Row{low}, High>>> ToSize for InRow{low}<High> {{
            type Size = <High::Output as Lookup<Row{low}, High>>::Size;
        }}"
    )
}

fn entry(size: usize) -> String {
    let literal = if size == 1 { "Unit".to_owned() } else { format!("Literal<{size}>") };
    let (high, low) = (typenum_of(size / ROWS), size % ROWS);
    let has_a_row = size >= ROWS / 2;
    let number = if has_a_row { format!("InRow{low}<{high}>") } else { typenum_of(size) };
    let spelling = match has_a_row {
        true => format!("impl Entry<{high}> for Row{low}"),
        false => format!("impl ToSize for {number}"),
    };
    format!(
        "impl ToNumber for Literal<{size}> {{ type Number = {number}; }} {spelling} {{ type Size = {literal}; }}"
    )
}

fn main() -> io::Result<()> {
    let sizes: BTreeSet<usize> = RANGES.iter().flat_map(|&(step, end)| (0..=end).step_by(step)).collect();
    let lines: Vec<String> = (0..ROWS).map(row).chain(sizes.into_iter().map(entry)).collect();
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo names a folder"));
    fs::write(folder.join("table.rs"), lines.join("\n"))
}
