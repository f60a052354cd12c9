//! Comparing dims: they are the same type, or else have the same value. `messages.rs` has each comparison.
//!
//! Stable Rust has one way to say "or else". A `dyn` type has its supertraits by the compiler's own impl, and only for
//! others does it take one of ours. So the pairs that are equal as they are spelt are supertraits, which serves generic
//! code too, and our impl works the rest out. The traits of a `dyn` type must get no associated types: with one, the
//! two impls could disagree, which is a known hole in rustc's soundness.

use std::marker::PhantomData;

use typenum::{B0, B1};

use super::class::{IfFormula, IfOne};
use super::messages::{BroadcastAre, BroadcastSpelt};
use super::named::Equivalent;
use super::simplify::{BothConstant, Kind};
use super::{Const, Dim};

/// `A: Name<B>`, a comparison of two dims with a message of its own. `or` lists more pairs that pass.
///
/// The compiler gives the message of the last trait that fails, so each of three steps has it: both dims can be worked
/// out, they are equal if they have names, and they are equal if they are numbers.
macro_rules! comparison {
    ($(#[$doc:meta])* $name:ident $([$($constant:ident: $type:ty),*])?, $(or [$($pair:tt),*],)? $message:literal) => { paste::paste! {
        $(#[$doc])*
        pub trait $name<Found, $($(const $constant: $type),*)?> {
            #[doc(hidden)]
            type Then<X>: Boxed<Type = X>;
        }
        impl<A: Dim, B: Dim, $($(const $constant: $type),*)?> $name<B, $($($constant),*)?> for A
        where
            dyn [<$name Spelt>]<A, B, $($($constant),*)?>: [<$name Are>]<A, B, $($($constant),*)?>,
        {
            type Then<X> = PhantomData<X>;
        }
        with_spellings! {
            comparison, @pairs $name [$($(const $constant: $type),*)?] [$($($constant),*)?] [message = $message] $($($pair)*)?
        }
    }};
    (@pairs $name:ident $generics:tt $arguments:tt $message:tt $(($a:ty, $b:ty))*) => {
        comparison! { @traits $name $generics $arguments $message $([$a, $b, $arguments])* }
    };
    (@traits $name:ident [$($generics:tt)*] [$($argument:ident),*] [$($message:tt)*] $([$a:ty, $b:ty, [$($same:tt)*]])*) => { paste::paste! {
        /// The two are equal.
        pub trait [<$name Are>]<A, B, $($generics)*> {}
        /// The pairs that are equal without being worked out.
        pub trait [<$name Spelt>]<A: Dim, B: Dim, $($generics)*>: $([<$name Are>]<$a, $b, $($same)*> +)* {}
        impl<T: ?Sized, A, B, X, Y, const M: usize, const N: usize, $($generics)*> [<$name Are>]<A, B, $($argument),*> for T
        where
            (): [<$name Known>]<A, B, $($argument,)* Then = (X, Y)>,
            (): [<$name Names>]<X, Y, $($argument,)* Then = (Const<M>, Const<N>)>,
            (): [<$name Sizes>]<M, N, $($argument),*>,
        {
        }

        step! {
            /// Both can be worked out.
            [<$name Known>] [$($generics)*] [$($argument),*] [A: Simplify, B: Simplify] => (A::Out, B::Out),
            $($message)*,
            note = "a generic dim equals only itself, and the type checker computes only with the sizes of its table",
            note = "if the two are one size, with any names in one order, write `.respell::<shape![..]>()`, which the build checks"
        }
        step! {
            /// Their values have the same names, if they have any.
            [<$name Names>] [$($generics)*] [$($argument),*] [A: NamesAgree<B>, B] => A::Sizes, $($message)*
        }

        /// Their values are the same number.
        #[diagnostic::on_unimplemented($($message)*)]
        pub trait [<$name Sizes>]<const A: usize, const B: usize, $($generics)*> {}
        #[diagnostic::do_not_recommend]
        impl<T, const N: usize, $($generics)*> [<$name Sizes>]<N, N, $($argument),*> for T {}
    }};
}

/// A comparison of the shapes `A` and `B`, which are `equal`, or of which the first `expands` to the second.
///
/// The message shows both shapes. Where they differ only in what a formula works out to, another gives that number.
macro_rules! shape_comparison {
    ($(#[$doc:meta])* $name:ident: equal, $($message:tt)*) => {
        shape_comparison! { @traits $(#[$doc])* $name [A: Resembles<B>, B: Resembles<A>] SameShape, $($message)* }
    };
    ($(#[$doc:meta])* $name:ident: expands, $($message:tt)*) => {
        shape_comparison! { @traits $(#[$doc])* $name [A: Resembles<B>, B] StretchesTo, $($message)* }
    };
    (@traits $(#[$doc:meta])* $name:ident $bounds:tt $by_value:ident, $($message:tt)*) => { paste::paste! {
        $(#[$doc])*
        pub trait $name<Found> {
            #[doc(hidden)]
            type Then<X>: Boxed<Type = X>;
        }
        impl<A, B: Shape> $name<B> for A
        where
            (): [<$name Axes>]<A, B, Then: $by_value<B>>,
        {
            type Then<X> = PhantomData<X>;
        }
        #[diagnostic::do_not_recommend]
        impl<A> $name<Undecided> for A {
            type Then<X> = PhantomData<X>;
        }

        step! {
            /// They fit, if their formulas work out as they must.
            [<$name Axes>] [] [] $bounds => A, message = $($message)*
        }
    }};
}

/// A trait that holds under some bounds, and then gives the next step a type. If it fails, there is no next error.
macro_rules! step {
    ($(#[$doc:meta])* $name:ident [$($generics:tt)*] [$($argument:ident),*] [$($bounds:tt)*] => $then:ty, $($message:tt)*) => {
        $(#[$doc])*
        #[diagnostic::on_unimplemented($($message)*)]
        pub trait $name<A, B, $($generics)*> {
            /// What the next step compares.
            type Then;
        }
        #[diagnostic::do_not_recommend]
        impl<$($bounds)*, $($generics)*> $name<A, B, $($argument),*> for () {
            type Then = $then;
        }
        // This never applies. With one impl the compiler would take it untried, and then report each bound that fails.
        #[diagnostic::do_not_recommend]
        impl<A, B, $($generics)*> $name<A, B, $($argument),*> for () where (A, B): Dim {
            type Then = ();
        }
    };
}
pub(super) use {comparison, shape_comparison, step};

/// A type in a wrapper, which the compiler can take off while it does not yet know what gave it.
pub trait Boxed {
    type Type;
}

impl<T> Boxed for PhantomData<T> {
    type Type = T;
}

pub type Unboxed<B> = <B as Boxed>::Type;

/// `$result`, once a comparison has passed. The compiler meets a failure here first, and then leaves out of its error
/// the impls and signatures that led there, which are half of its lines.
#[cfg(not(doc))]
macro_rules! after {
    ($left:ty: $comparison:path => $result:ty) => {
        $crate::shape::compare::Unboxed<<$left as $comparison>::Then<$result>>
    };
}
/// The reference shows the result alone.
#[cfg(doc)]
macro_rules! after {
    ($left:ty: $comparison:path => $result:ty) => {
        $result
    };
}
pub(crate) use after;

/// Two dims that have been worked out, and do not differ in their names.
pub trait NamesAgree<Other> {
    /// Two constants, which are equal if the dims are.
    type Sizes;
}

impl<A: Kind + SizesIf<B, BothConstant<A, B>>, B: Kind> NamesAgree<B> for A {
    type Sizes = A::Sizes;
}

pub trait SizesIf<Other, AreConstant> {
    type Sizes;
}

impl<A: Equivalent<B>, B> SizesIf<B, B0> for A {
    type Sizes = (Const<0>, Const<0>);
}

/// A constant that is still a formula lies beyond the table. It passes as `Otherwise`, and the build compares the two.
type Number<D, Otherwise> = IfFormula<D, Otherwise, IfOne<D, Const<1>, D>>;

impl<A: Dim, B: Dim> SizesIf<B, B1> for A {
    type Sizes = (Number<A, Number<B, Const<0>>>, Number<B, Number<A, Const<0>>>);
}

/// Broadcasting of two axes: they are the [`Same`](super::Same), or one of them is [`One`](super::One).
pub trait Stretch<Rhs> {
    /// The axis of the result: the left one, unless that is a `1` or a formula.
    type Out: Dim;
}

impl<A: Dim, B: Dim> Stretch<B> for A
where
    dyn BroadcastSpelt<A, B>: BroadcastAre<A, B>,
{
    type Out = IfOne<A, B, IfFormula<A, IfOne<B, A, B>, A>>;
}
