//! The table between a `const N: usize` and typenum's numbers, which stable Rust cannot compute. It is no part of the API
//! of `shapewise`.
//!
//! It is a crate of its own so that its thousands of impls are checked once, beside the other dependencies.

use typenum::{B0, B1, IsLessOrEqual, UInt, UTerm};

/// A size.
pub struct Literal<const N: usize>;

/// The size 1 as the table gives it, so that it can become a dim of its own.
pub struct Unit;

/// What the table gives for a number that it does not have.
pub struct Beyond;

/// A size that the table has.
pub trait ToNumber {
    /// In typenum's terms.
    type Number;
}

/// Any of typenum's numbers.
pub trait ToSize {
    /// A [`Literal`], [`Unit`] or [`Beyond`].
    type Size;
}

/// A row of the table that has an entry for the bits `High`.
pub trait Entry<High> {
    /// A [`Literal`].
    type Size;
}

/// The bit that says whether `Row` reaches as far as `High`.
pub trait Lookup<Row, High> {
    /// Its entry, or [`Beyond`].
    type Size;
}

impl<Row: Entry<High>, High> Lookup<Row, High> for B1 {
    type Size = Row::Size;
}

impl<Row, High> Lookup<Row, High> for B0 {
    type Size = Beyond;
}

include!(concat!(env!("OUT_DIR"), "/table.rs"));
