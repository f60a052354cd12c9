//! What can go wrong when a graph is evaluated, a shape converted or a step taken.

use std::fmt;
use std::panic::Location;

/// `Result` with this library's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error of this library. `Debug` prints the same readable message as `Display`.
#[derive(thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its fields")]
pub enum Error {
    /// Run-time sizes do not fit what an operation or a typed shape needs.
    #[error("{op}: {problem}")]
    #[non_exhaustive]
    Shape { op: &'static str, problem: String },
    /// An index tensor held a value outside its axis.
    #[error("index {index} is out of range for an axis of size {size}, in the op built at {site}")]
    #[non_exhaustive]
    Index { index: i128, size: usize, site: &'static Location<'static> },
    /// A tensor has more bytes than an address can count.
    #[error("a tensor of shape {sizes:?} is too large: its size in bytes overflows")]
    #[non_exhaustive]
    TooLarge { sizes: Vec<usize> },
    /// The system refused an allocation.
    #[error("cannot allocate {bytes} bytes; try a smaller batch or model")]
    #[non_exhaustive]
    OutOfMemory { bytes: usize },
    /// A device is missing, or cannot do what was asked.
    #[error("{problem}")]
    #[non_exhaustive]
    Device { problem: String },
    /// An optimizer was given gradients that are not finite.
    #[error(
        "step refused, nothing changed: a gradient or the gradients' norm is NaN or infinite; \
         try a lower learning rate"
    )]
    NonFiniteGradients,
    /// An optimizer was given gradients of weights that have changed since.
    #[error("refused, nothing changed: the gradient of `{path}` belongs to older weights; compute it again")]
    #[non_exhaustive]
    StaleGradients { path: String },
    /// An optimizer was given gradients of some other model.
    #[error("refused, nothing changed: the gradient of `{path}` belongs to another model")]
    #[non_exhaustive]
    ForeignGradients { path: String },
    /// A setting lies outside its range.
    #[error("{name} must be {expected}, but is {value}")]
    #[non_exhaustive]
    Setting { name: &'static str, expected: &'static str, value: f64 },
    /// Something that has no gradient was applied to a tensor that is being differentiated.
    #[error("{op} has no gradient: do it before taking the gradient, or `detach` its input")]
    #[non_exhaustive]
    NoGradient { op: &'static str },
    /// A tensor was read that has no value.
    #[error("a function cannot read values while it is being traced: they may change from call to call")]
    NoValue,
}

impl Error {
    pub(crate) fn shape(op: &'static str, problem: impl Into<String>) -> Self {
        Self::Shape { op, problem: problem.into() }
    }

    pub(crate) fn device(problem: impl Into<String>) -> Self {
        Self::Device { problem: problem.into() }
    }

    pub(crate) fn check_setting(
        name: &'static str,
        value: f64,
        ok: bool,
        expected: &'static str,
    ) -> Result<()> {
        if ok { Ok(()) } else { Err(Self::Setting { name, expected, value }) }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
