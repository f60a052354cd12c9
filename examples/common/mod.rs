//! What the examples' command lines share: flags that check their values, and errors as one line.

#![allow(dead_code, unused_imports, reason = "no example uses all of it")]

pub mod pretrained;
mod training;

use std::io;
use std::path::Path;
use std::process::ExitCode;
use std::str::FromStr;

use clap::{ArgMatches, Args, Parser};
use shapewise::Device;
pub use training::{Interruption, keep_earlier, step_bar};

pub type Failure = Box<dyn std::error::Error>;

#[derive(Args)]
pub struct On {
    /// cpu, cuda:N, hip:N or best; with +mixed after it for mixed precision, or +tf32
    #[arg(long, default_value = "cpu")]
    pub device: Device,
}

/// Reads the command line, runs the example, and prints whatever goes wrong.
pub fn run<O: Parser>(example: impl FnOnce(O, &ArgMatches) -> Result<ExitCode, Failure>) -> ExitCode {
    // The warnings of the library and of this example, unless `RUST_LOG` asks for more or less.
    let filter = env_logger::Env::new().default_filter_or(concat!(
        "shapewise=warn,",
        env!("CARGO_CRATE_NAME"),
        "=warn"
    ));
    // What tokenizers traces is the user's text.
    env_logger::Builder::from_env(filter).filter_module("tokenizers", log::LevelFilter::Warn).init();
    let parsed =
        O::command().try_get_matches().and_then(|matches| Ok((O::from_arg_matches(&matches)?, matches)));
    match parsed.map_err(in_one_line).and_then(|(options, matches)| example(options, &matches)) {
        Ok(code) => code,
        // As under `| head`: the reader has seen all that it wants.
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {}", printable(&error.to_string()));
            ExitCode::FAILURE
        }
    }
}

/// With its control characters spelt out, apart from the ends of lines. A file's name may have any.
fn printable(message: &str) -> String {
    let spell = |letter: char| match letter.is_control() && letter != '\n' {
        true => letter.escape_default().to_string(),
        false => letter.to_string(),
    };
    message.chars().map(spell).collect()
}

/// Asked for help, it prints that and exits.
fn in_one_line(error: clap::Error) -> Failure {
    if !error.use_stderr() {
        error.exit();
    }
    let message = error.to_string();
    let first_paragraph: Vec<&str> =
        message.lines().take_while(|line| !line.is_empty()).map(str::trim).collect();
    first_paragraph.join(" ").trim_start_matches("error: ").into()
}

/// The text of a file in UTF-8, without a BOM.
pub fn read_text(path: &Path) -> Result<String, Failure> {
    let text =
        std::fs::read_to_string(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

pub fn checked<T: FromStr>(text: &str, is_valid: impl Fn(&T) -> bool, expected: &str) -> Result<T, String> {
    text.parse().ok().filter(is_valid).ok_or_else(|| format!("expected {expected}"))
}

pub fn at_least_one(text: &str) -> Result<usize, String> {
    checked(text, |&n| n >= 1, "a whole number of at least 1")
}

pub fn positive(text: &str) -> Result<f64, String> {
    checked(text, |x: &f64| x.is_finite() && *x > 0.0, "a number above 0")
}

pub fn not_negative(text: &str) -> Result<f64, String> {
    checked(text, |x: &f64| x.is_finite() && *x >= 0.0, "a number of at least 0")
}

pub fn share(text: &str) -> Result<f64, String> {
    checked(text, |x| (0.0..1.0).contains(x), "a number of at least 0 and below 1")
}

pub fn not_empty(text: &str) -> Result<String, String> {
    checked(text, |text: &String| !text.is_empty(), "at least one character")
}
