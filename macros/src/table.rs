//! The table between `Const<N>` and typenum's numbers, which stable Rust cannot compute.

use std::collections::BTreeSet;

use proc_macro2::TokenStream;

/// Each range has the multiples of its step up to its end. The messages in `src/shape/` and `docs/shapes.md` repeat them.
const RANGES: [(usize, usize); 4] = [(1, 1025), (16, 4096), (128, 16384), (256, 65536)];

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
    format!(
        "pub struct Row{low};
        type InRow{low}<High> = {number};
        #[diagnostic::do_not_recommend]
        impl<High> Spell for InRow{low}<High> where Row{low}: Entry<High> {{ type Dim = <Row{low} as Entry<High>>::Dim; }}"
    )
}

fn entry(size: usize) -> String {
    let dim = if size == 1 { "One".to_owned() } else { format!("Const<{size}>") };
    let (high, low) = (typenum_of(size / ROWS), size % ROWS);
    let has_a_row = size >= ROWS / 2;
    let number = if has_a_row { format!("InRow{low}<{high}>") } else { typenum_of(size) };
    let spelling = match has_a_row {
        true => format!("impl Entry<{high}> for Row{low}"),
        false => format!("#[diagnostic::do_not_recommend] impl Spell for {number}"),
    };
    format!(
        "impl Evaluate for Const<{size}> {{ type Number = {number}; }} {spelling} {{ type Dim = {dim}; }}"
    )
}

/// From text, which takes a fraction of the time of building so many tokens one by one.
pub fn expand() -> TokenStream {
    let sizes: BTreeSet<usize> = RANGES.iter().flat_map(|&(step, end)| (0..=end).step_by(step)).collect();
    let source: String = (0..ROWS).map(row).chain(sizes.into_iter().map(entry)).collect();
    source.parse::<proc_macro::TokenStream>().expect("the table is Rust").into()
}
