//! The table between a `const N: usize` and typenum's numbers, which stable Rust cannot compute. It is no part of the API
//! of `shapewise`.
//!
//! It is a crate of its own so that its thousands of impls are checked once, beside the other dependencies.

use typenum::{B0, B1, UInt, UTerm};

/// A size.
pub struct Literal<const N: usize>;

/// The size 1 as the table gives it, so that it can become a dim of its own.
pub struct Unit;

/// A size that the table has.
#[diagnostic::on_unimplemented(
    message = "cannot compute with the size `{Self}`, which is generic or outside the table of sizes",
    note = "the table has 0 to 1025, and the multiples of 16 to 8192 and of 128 to 65536",
    note = "write `.respell::<shape![..]>()`, which the build checks"
)]
pub trait ToNumber {
    /// In typenum's terms.
    type Number;
}

/// A number that the table has.
#[diagnostic::on_unimplemented(
    message = "a dim works out to a number that is outside the table of sizes",
    label = "the type checker cannot name the result",
    note = "the table has 0 to 1025, and the multiples of 16 to 8192 and of 128 to 65536",
    note = "write `.respell::<shape![..]>()`, which the build checks"
)]
pub trait ToSize {
    /// A [`Literal`], or [`Unit`].
    type Size;
}

/// A row of the table that has an entry for the bits `High`.
#[diagnostic::on_unimplemented(
    message = "a dim works out to a number that is outside the table of sizes",
    label = "the type checker cannot name the result",
    note = "the table has 0 to 1025, and the multiples of 16 to 8192 and of 128 to 65536",
    note = "write `.respell::<shape![..]>()`, which the build checks"
)]
pub trait Entry<High> {
    /// A [`Literal`].
    type Size;
}

include!(concat!(env!("OUT_DIR"), "/table.rs"));
