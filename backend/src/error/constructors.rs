//! Constructors for the layers above. A variant may gain fields, so only this crate can write one out.

use std::panic::Location;
use std::path::PathBuf;

use super::Error;

macro_rules! constructors {
    ($($variant:ident { $($field:ident: $type:ty),* })*) => { paste::paste! {
        #[doc(hidden)]
        impl Error {
            $(
                pub fn [<$variant:snake>]($($field: $type),*) -> Self {
                    Self::$variant { $($field),* }
                }
            )*
        }
    }};
}

constructors! {
    BuiltBeforeClosure { site: &'static Location<'static> }
    Config { place: String, problem: String }
    ForeignGradients { path: String }
    Lost {}
    Mismatch { path: PathBuf, missing: Vec<String>, unexpected: Vec<String>, misshapen: Vec<(String, Vec<usize>, Vec<usize>)> }
    NameTaken { kind: &'static str, name: String }
    NewerFormat { path: PathBuf, found: u64, newest: u64 }
    NoGradient { op: &'static str }
    NoValue {}
    NonFiniteGradients {}
    NonFiniteLogits { highest: f32 }
    NotCompilable { problem: &'static str }
    NothingToTrain {}
    Op { name: String, problem: String }
    OutOfMemory { bytes: usize }
    Pattern { pattern: String, example: String }
    StaleGradients { path: String }
    TextTooLong { tokens: usize, context: usize }
    TextTooShort { tokens: usize, least: usize }
    TooLarge { sizes: Vec<usize> }
    UnknownName { kind: &'static str, name: String, closest: Vec<String> }
    UnknownToken { token: u32, vocabulary: usize }
    WrongGradient { input: usize, element: usize, gradient: f64, estimate: f64 }
}
