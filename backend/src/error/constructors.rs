//! Constructors for the layers above. A variant may gain fields, so only this crate can write one out.

use std::fmt::Display;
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
    CacheFull { tokens: usize, capacity: usize }
    Config { place: String, problem: String }
    ForeignGradients { path: String }
    Lost {}
    Matrix { op: &'static str, problem: String }
    Mismatch { path: PathBuf, missing: Vec<String>, unexpected: Vec<String>, misshapen: Vec<(String, Vec<usize>, Vec<usize>)> }
    NameTaken { kind: &'static str, name: String }
    NewerFormat { path: PathBuf, found: u64, newest: u64 }
    NoGradient { op: &'static str }
    NoValue {}
    NonFiniteGradients { path: Option<String>, origin: Option<String> }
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
    UnknownLanguage { code: String, known: Vec<String> }
    UnknownName { kind: &'static str, name: String, closest: Vec<String> }
    UnknownToken { token: u32, vocabulary: usize }
    WrongGradient { input: usize, element: usize, gradient: f64, estimate: f64 }
    WrongModel {}
}

/// For the variants that hold only a message.
macro_rules! from_messages {
    ($($variant:ident)*) => { paste::paste! {
        #[doc(hidden)]
        impl Error {
            $(
                pub fn [<$variant:snake>](message: impl Display) -> Self {
                    Self::$variant { message: message.to_string() }
                }
            )*
        }
    }};
}

from_messages!(Adapters ChatTemplate InvalidInput ModelFailed Tokenizer Unsupported);
