//! The classes of dims, and choosing a type by a dim's class. For a generic dim the choice stays open.

use super::{Const, Dim, Dyn, One};

pub trait Class {
    type IfOne<Then: Dim, Else: Dim>: Dim;
    type IfDyn<Then: Dim, Else: Dim>: Dim;
    type IfFormula<Then: Dim, Else: Dim>: Dim;
}

macro_rules! classes {
    ($($(#[$doc:meta])* $class:ident: $if_one:ident, $if_dyn:ident, $if_formula:ident;)*) => {$(
        $(#[$doc])*
        pub enum $class {}

        impl Class for $class {
            type IfOne<Then: Dim, Else: Dim> = $if_one;
            type IfDyn<Then: Dim, Else: Dim> = $if_dyn;
            type IfFormula<Then: Dim, Else: Dim> = $if_formula;
        }
    )*};
}
classes! {
    /// That of `One`.
    Unit: Then, Else, Else;
    /// That of `Dyn`.
    Nameless: Else, Then, Else;
    /// That of sums, windows and the like.
    Formula: Else, Else, Then;
    /// That of constants and names.
    Plain: Else, Else, Else;
}

pub type IfOne<D, Then, Else> = <<D as Dim>::Class as Class>::IfOne<Then, Else>;
pub type IfDyn<D, Then, Else> = <<D as Dim>::Class as Class>::IfDyn<Then, Else>;
pub type IfFormula<D, Then, Else> = <<D as Dim>::Class as Class>::IfFormula<Then, Else>;

/// A constant, a `1` or a name.
// A trait, because impls that must not overlap can differ in a bound, but not in an associated type.
#[diagnostic::on_unimplemented(
    message = "`into` gives a constant or a name, and `{Self}` is generic or a formula",
    note = "write `.respell()`, which the build checks"
)]
pub trait NoFormula: Dim {}
#[diagnostic::do_not_recommend]
impl<const N: usize> NoFormula for Const<N> {}
#[diagnostic::do_not_recommend]
impl NoFormula for One {}
#[diagnostic::do_not_recommend]
impl NoFormula for Dyn {}
