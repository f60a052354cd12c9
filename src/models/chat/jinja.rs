//! Jinja as transformers sets it up for chat templates.

use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Value};
use minijinja::{AutoEscape, Environment, Error, ErrorKind};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

pub(super) const NAME: &str = "chat template";
/// Some models have a second template, for conversations with tools.
pub(super) const FOR_TOOLS: &str = "tool_use";
/// The instructions that one rendering may take. A template comes with a model, and must not run for ever.
const FUEL: u64 = 50_000_000;
const MOST_INDENT: usize = 64;

pub(super) fn environment(source: &str) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_fuel(Some(FUEL));
    // In Python, `None` is not.
    environment.add_test("iterable", |value: Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_filter("tojson", to_json);
    environment.add_function("raise_exception", |message: String| Err::<String, _>(failure(message)));
    environment.add_function("strftime_now", |format: String| {
        jiff::fmt::strtime::format(&format, &jiff::Zoned::now()).map_err(failure)
    });
    add(&mut environment, NAME, source)?;
    Ok(environment)
}

pub(super) fn add(
    environment: &mut Environment<'static>,
    name: &'static str,
    source: &str,
) -> Result<(), Error> {
    environment.add_template_owned(name, without_generation_tags(source))
}

fn failure(problem: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, problem.to_string())
}

/// `{% generation %}` marks the replies for training, and renders as its contents. Python reads any line end as `\n`.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |(at, piece): (usize, &str)| {
        let tag = piece.split_once("%}").filter(|_| at > 0).map(|(tag, _)| tag.trim_matches(['-', '+', ' ']));
        match tag {
            Some("generation") => piece.replacen("generation", "if true", 1),
            Some("endgeneration") => piece.replacen("endgeneration", "endif", 1),
            _ => piece.to_owned(),
        }
    };
    source.replace("\r\n", "\n").split("{%").enumerate().map(rewrite).collect::<Vec<_>>().join("{%")
}

/// As Python's `json.dumps`, which the models were trained on: with spaces after separators, and no escapes for HTML.
fn to_json(value: Value, options: Kwargs) -> Result<String, Error> {
    fn write(value: &Value, formatter: impl Formatter) -> Result<String, Error> {
        let mut bytes = Vec::new();
        value.serialize(&mut Serializer::with_formatter(&mut bytes, formatter)).map_err(failure)?;
        String::from_utf8(bytes).map_err(failure)
    }
    let indent: Option<usize> = options.get("indent")?;
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(failure("`ensure_ascii` is not implemented"));
    }
    options.assert_all_used()?;
    match indent {
        Some(indent) => write(&value, PrettyFormatter::with_indent(&vec![b' '; indent.min(MOST_INDENT)])),
        None => write(&value, Spaced),
    }
}

struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        if first { Ok(()) } else { writer.write_all(b", ") }
    }

    fn begin_object_key<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }
}
