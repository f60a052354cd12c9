//! What `Op::Check` demands of values that only a run knows.

use super::{DType, Site};
use crate::error::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Requirement {
    /// A total fits this type.
    NoOverflow(DType),
    /// The positions of each packed document are consecutive.
    WholeDocuments,
    /// An op can take the values of its input. The text says what is wrong with others.
    ValidInput(&'static str),
}

impl Requirement {
    /// For the op that was built at `site`, and does not meet it.
    pub fn error(self, site: Site) -> Error {
        match self {
            Self::NoOverflow(dtype) => Error::Overflow { dtype, site },
            Self::WholeDocuments => Error::SplitDocument { site },
            Self::ValidInput(problem) => {
                Error::invalid_input(format_args!("{problem}, in the op built at {site}"))
            }
        }
    }
}
