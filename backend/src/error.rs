//! What can go wrong when a graph is evaluated, a shape converted, a step taken or a file read.

mod constructors;
mod text;

use std::fmt;
use std::panic::Location;
use std::path::{Path, PathBuf};

pub use text::{Escaped, short_name};
use text::{line, lines};

use crate::ir::DType;

/// `Result` with this library's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error of this library. `Debug` prints the same readable message as `Display`.
///
/// A message shortens what is long, and spells out the control characters in names. The fields hold everything as it is.
#[derive(thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its fields")]
pub enum Error {
    /// Run-time sizes do not fit what an operation or a typed shape needs.
    #[error("{op}: {}", lines(problem))]
    #[non_exhaustive]
    Shape { op: &'static str, problem: String },
    /// An index tensor held a value outside its axis.
    #[error("index {index} is out of range for an axis of size {size}, in the op built at {site}")]
    #[non_exhaustive]
    Index { index: i128, size: usize, site: &'static Location<'static> },
    /// A sum or a product of integers does not fit their type.
    #[error("a total overflows {dtype}, in the op built at {site}; `cast` the tensor to a wider type first")]
    #[non_exhaustive]
    Overflow { dtype: DType, site: &'static Location<'static> },
    /// An id of packed documents came back after another one.
    #[error(
        "a document's id comes back after another id in its row, in the ids given at {site}; keep the tokens of each \
         document together, and give each stretch of padding an id of its own"
    )]
    #[non_exhaustive]
    SplitDocument { site: &'static Location<'static> },
    /// A tensor has more bytes than an address can count.
    #[error("a tensor of shape {} is too large: its size in bytes overflows", short_shape(sizes))]
    #[non_exhaustive]
    TooLarge { sizes: Vec<usize> },
    /// The system refused an allocation.
    #[error("cannot allocate {bytes} bytes; try a smaller batch or model")]
    #[non_exhaustive]
    OutOfMemory { bytes: usize },
    /// A device is missing, or cannot do what was asked.
    #[error("{}", lines(problem))]
    #[non_exhaustive]
    Device { problem: String },
    /// The ranks of a `Cluster` disagree, or one has left.
    #[error("{}", lines(problem))]
    #[non_exhaustive]
    Cluster { problem: String },
    /// An optimizer was given gradients that are not finite. `path` is that of the first such parameter, or of a buffer
    /// whose update is not finite. `origin` names the op, if the optimizer detects anomalies.
    #[error("step refused, nothing changed: {}", not_finite(path.as_deref(), origin.as_deref()))]
    #[non_exhaustive]
    NonFiniteGradients { path: Option<String>, origin: Option<String> },
    /// An optimizer was given gradients of weights that have changed since.
    #[error(
        "refused, nothing changed: the gradient of `{}` belongs to older weights; compute it again",
        short_name(path)
    )]
    #[non_exhaustive]
    StaleGradients { path: String },
    /// An optimizer was given gradients of some other model.
    #[error("refused, nothing changed: the gradient of `{}` belongs to another model", short_name(path))]
    #[non_exhaustive]
    ForeignGradients { path: String },
    /// A setting lies outside its range.
    #[error("{name} must be {expected}, but is {value}")]
    #[non_exhaustive]
    Setting { name: &'static str, expected: &'static str, value: f64 },
    /// A language model was given too few tokens.
    #[error("the text has {tokens} tokens, and needs at least {least}")]
    #[non_exhaustive]
    TextTooShort { tokens: usize, least: usize },
    /// A language model was given more tokens than its context holds.
    #[error("the text has {tokens} tokens, which are more than the model's context of {context}")]
    #[non_exhaustive]
    TextTooLong { tokens: usize, context: usize },
    /// No token can be chosen from a model's scores.
    #[error(
        "the model's highest score must be finite, but is {highest}; check its weights and their precision"
    )]
    #[non_exhaustive]
    NonFiniteLogits { highest: f32 },
    /// Something that has no gradient was applied to a tensor that is being differentiated.
    #[error("{op} has no gradient: do it before taking the gradient, or `detach` its input")]
    #[non_exhaustive]
    NoGradient { op: &'static str },
    /// A loss that was built before its gradient's closure, and so is a constant.
    #[error(
        "{site}: the loss was built before the closure, so no gradient reaches it; build it inside the closure, \
         from the closure's argument"
    )]
    #[non_exhaustive]
    BuiltBeforeClosure { site: &'static Location<'static> },
    /// An optimizer was given no gradient at all.
    #[error(
        "step refused, nothing changed: the loss depends on none of the parameters that train; build it inside the \
         closure, from the closure's argument"
    )]
    #[non_exhaustive]
    NothingToTrain,
    /// A tensor was read that has no value.
    #[error(
        "a function cannot read values while it is being traced: they may change from call to call; \
         inside `vmap`, an example has no value to read, or to update a buffer with, as `BatchNorm` does in training; \
         nor has a step inside `scan`, whose function runs only once: return the tensor as an output instead"
    )]
    #[non_exhaustive]
    NoValue,
    /// A custom op failed, or was differentiated without having a gradient.
    #[error("the op `{}` {}", short_name(name), lines(problem))]
    #[non_exhaustive]
    Op { name: String, problem: String },
    /// A factorization or a solve, perhaps in a gradient, met a matrix that is singular, not positive definite or not finite.
    #[error("{op}: {problem}")]
    #[non_exhaustive]
    Matrix { op: &'static str, problem: String },
    /// `gradcheck` found a wrong gradient. Inputs and elements count from 0.
    #[error(
        "the gradient of element {element} of input {input} is {gradient}, but finite differences give {estimate}"
    )]
    #[non_exhaustive]
    WrongGradient { input: usize, element: usize, gradient: f64, estimate: f64 },
    /// A config is malformed, or describes something that cannot be built. The place is in its file, if it has one.
    #[error("{}: {}", line(place), line(problem))]
    #[non_exhaustive]
    Config { place: String, problem: String },
    /// A registry has nothing of this name.
    #[error("no {kind} is registered as `{}`; {}", short_name(name), suggest(closest))]
    #[non_exhaustive]
    UnknownName { kind: &'static str, name: String, closest: Vec<String> },
    /// A registry has something of this name already.
    #[error(
        "the {kind} `{}` is registered already; use `replace` to put another in its place",
        short_name(name)
    )]
    #[non_exhaustive]
    NameTaken { kind: &'static str, name: String },
    /// A failure that has only its message, such as a plugin's from [`Error::custom`].
    #[error("{message}")]
    #[non_exhaustive]
    Custom { message: String },
    /// A pattern fits no path of the model.
    #[error(
        "the pattern `{}` matches no parameter; the paths are like `{}`",
        short_name(pattern),
        short_name(example)
    )]
    #[non_exhaustive]
    Pattern { pattern: String, example: String },
    /// The system could not read or write a file. From a `?` on an `io::Error`, which has none, the path is empty.
    #[error("cannot {action}{}: {}", spaced(&short_path(path)), line(&cause.to_string()))]
    #[non_exhaustive]
    Io { action: &'static str, path: PathBuf, cause: std::io::Error },
    /// A file is damaged, of the wrong kind, or lacks what was asked of it.
    #[error("{}: {}", short_path(path), line(problem))]
    #[non_exhaustive]
    File { path: PathBuf, problem: String },
    /// A file is in a format that only a later release knows.
    #[error(
        "{}: it has format version {found}, but this release reads only up to {newest}; upgrade shapewise",
        short_path(path)
    )]
    #[non_exhaustive]
    NewerFormat { path: PathBuf, found: u64, newest: u64 },
    /// A file's tensors are not those of the model. Each misshapen one has its name, the shape needed and that found.
    #[error(
        "{} does not fit the model, and nothing was loaded{}",
        short_path(path),
        list(missing, unexpected, misshapen)
    )]
    #[non_exhaustive]
    Mismatch {
        path: PathBuf,
        missing: Vec<String>,
        unexpected: Vec<String>,
        misshapen: Vec<(String, Vec<usize>, Vec<usize>)>,
    },
    /// A panic interrupted an evaluation that was overwriting this tensor in place.
    #[error(
        "weights, an optimizer's state or a cache were lost in a panic while they were being updated in place; \
         restore them from a checkpoint, or make them anew"
    )]
    #[non_exhaustive]
    Lost,
    /// The closure of a compiled step does something that later calls would not repeat.
    #[error("the step cannot be compiled: its closure {problem}")]
    #[non_exhaustive]
    NotCompilable { problem: &'static str },
    /// A language model was given a token that it does not have.
    #[error("the token {token} is not in the model's vocabulary of {vocabulary}")]
    #[non_exhaustive]
    UnknownToken { token: u32, vocabulary: usize },
    /// A KV cache has no room for this many positions.
    #[error("KvCache: {tokens} positions do not fit a capacity of {capacity}")]
    #[non_exhaustive]
    CacheFull { tokens: usize, capacity: usize },
    /// A session was given to the batch of another model.
    #[error("the session is of another model than the batch")]
    #[non_exhaustive]
    WrongModel,
    /// A model's function panicked, or had a shape error, while a step was built from it.
    #[error("{}", lines(message))]
    #[non_exhaustive]
    ModelFailed { message: String },
    /// An architecture, an option or an element type that this release does not implement.
    #[error("{}", lines(message))]
    #[non_exhaustive]
    Unsupported { message: String },
    /// A model cannot take this text, audio or label, whatever its shape.
    #[error("{}", lines(message))]
    #[non_exhaustive]
    InvalidInput { message: String },
    /// A chat template does not parse, or refuses a conversation.
    #[error("the chat template failed: {}", lines(message))]
    #[non_exhaustive]
    ChatTemplate { message: String },
    /// A tokenizer cannot be built, or cannot encode or decode what it was given.
    #[error("the tokenizer failed: {}", lines(message))]
    #[non_exhaustive]
    Tokenizer { message: String },
    /// A speech model does not know the language of this code.
    #[error("the model has no language `{}`, only {}", short_name(code), line(&known.join(", ")))]
    #[non_exhaustive]
    UnknownLanguage { code: String, known: Vec<String> },
    /// LoRA adapters cannot be attached, merged or saved as the model is now.
    #[error("{}", lines(message))]
    #[non_exhaustive]
    Adapters { message: String },
}

fn not_finite(path: Option<&str>, origin: Option<&str>) -> String {
    let Some(path) = path else {
        return "a gradient or the gradients' norm is NaN or infinite; try a lower learning rate".to_owned();
    };
    let advice = origin.unwrap_or("try a lower learning rate, or find the op with `detect_anomaly`");
    format!("the gradient of `{}` is NaN or infinite; {}", short_name(path), line(advice))
}

fn suggest(closest: &[String]) -> String {
    if closest.is_empty() {
        "there are none".to_owned()
    } else {
        format!("the closest are `{}`", line(&closest.join("`, `")))
    }
}

fn short_path(path: &Path) -> String {
    line(&path.to_string_lossy())
}

fn spaced(word: &str) -> String {
    if word.is_empty() { String::new() } else { format!(" {word}") }
}

fn short_shape(sizes: &[usize]) -> String {
    short_name(&format!("{sizes:?}"))
}

fn list(missing: &[String], unexpected: &[String], misshapen: &[(String, Vec<usize>, Vec<usize>)]) -> String {
    let missing = missing.iter().map(|name| format!("\n  missing: `{}`", short_name(name)));
    let unexpected = unexpected.iter().map(|name| format!("\n  unexpected: `{}`", short_name(name)));
    let misshapen = misshapen.iter().map(|(name, needed, found)| {
        let [needed, found] = [needed, found].map(|sizes| short_shape(sizes));
        format!("\n  misshapen: `{}` must be {needed}, but is {found}", short_name(name))
    });
    missing.chain(unexpected).chain(misshapen).collect()
}

impl Error {
    /// An error in words of one's own, for a plugin to return.
    pub fn custom(message: impl fmt::Display) -> Self {
        Self::Custom { message: message.to_string() }
    }

    #[doc(hidden)]
    pub fn shape(op: &'static str, problem: impl Into<String>) -> Self {
        Self::Shape { op, problem: problem.into() }
    }

    #[doc(hidden)]
    pub fn device(problem: impl Into<String>) -> Self {
        Self::Device { problem: problem.into() }
    }

    #[doc(hidden)]
    pub fn cluster(problem: impl Into<String>) -> Self {
        Self::Cluster { problem: problem.into() }
    }

    #[doc(hidden)]
    pub fn io(action: &'static str, path: &Path) -> impl Fn(std::io::Error) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause }
    }

    #[doc(hidden)]
    pub fn file(path: &Path, problem: impl Into<String>) -> Self {
        Self::File { path: path.to_owned(), problem: problem.into() }
    }

    #[doc(hidden)]
    pub fn check_not_negative(name: &'static str, value: f64) -> Result<()> {
        Self::check_setting(name, value, (0.0..=f32::MAX.into()).contains(&value), "finite and at least 0")
    }

    #[doc(hidden)]
    pub fn check_setting(name: &'static str, value: f64, ok: bool, expected: &'static str) -> Result<()> {
        if ok { Ok(()) } else { Err(Self::Setting { name, expected, value }) }
    }
}

impl From<std::io::Error> for Error {
    fn from(cause: std::io::Error) -> Self {
        Self::Io { action: "read or write", path: PathBuf::new(), cause }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
