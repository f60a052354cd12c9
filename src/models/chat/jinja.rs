//! Jinja as transformers sets it up for chat templates.

use jiff::Zoned;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, StringInput, Value, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, escape_formatter, filters};

use super::{json, python};

pub(super) const NAME: &str = "chat template";
/// Some models have a second template, for conversations with tools.
pub(super) const FOR_TOOLS: &str = "tool_use";
/// The variable that is written at both ends of `{% generation %}`. It is empty unless the replies are looked for.
pub(super) const REPLY_MARK: &str = "shapewise_reply_mark";
/// The instructions that one rendering may take. A template comes with a model, and must not run for ever.
const FUEL: u64 = 50_000_000;

pub(super) fn environment(source: &str) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_fuel(Some(FUEL));
    // In Python, `None` is not.
    environment.add_test("iterable", |value: Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: Value| {
        matches!(value.kind(), ValueKind::String | ValueKind::Seq | ValueKind::Map | ValueKind::Undefined)
    });
    environment.set_formatter(|out, state, value| {
        let text = python::string(state, value)?;
        escape_formatter(out, state, &text)
    });
    environment.add_filter("string", python::string);
    environment.add_filter("join", join);
    environment.add_filter("tojson", json::to_json);
    environment.add_function("raise_exception", |message: String| Err::<String, _>(failure(message)));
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

pub(super) fn failure(problem: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, problem.to_string())
}

/// `{% generation %}` marks the replies for training, and renders as its contents between two `REPLY_MARK`s. Python reads
/// any line end as `\n`.
fn without_generation_tags(source: &str) -> String {
    // The mark stands between two tags, so that white space is trimmed on both sides as it is for one.
    let marked = |tag: &str| format!("{tag} %}}{{{{ {REPLY_MARK} }}}}{{% {tag}");
    let rewrite = |(at, piece): (usize, &str)| {
        let tag = piece.split_once("%}").filter(|_| at > 0).map(|(tag, _)| tag.trim_matches(['-', '+', ' ']));
        match tag {
            Some("generation") => piece.replacen("generation", &marked("if true"), 1),
            Some("endgeneration") => piece.replacen("endgeneration", &marked("endif"), 1),
            _ => piece.to_owned(),
        }
    };
    source.replace("\r\n", "\n").split("{%").enumerate().map(rewrite).collect::<Vec<_>>().join("{%")
}

/// The function `strftime_now`. Its clock stands still, so that all renderings of one prompt agree.
pub(super) fn clock() -> Value {
    let now = Zoned::now();
    Value::from_function(move |format: String| jiff::fmt::strtime::format(&format, &now).map_err(failure))
}

/// The usual filter, with floats as Python prints them.
fn join(
    state: &mut State,
    items: &Value,
    joiner: Option<StringInput<'_>>,
    attribute: Option<&str>,
    options: Kwargs,
) -> Result<Value, Error> {
    let printed = |item: Value| python::as_float(&item).map_or(item, |number| python::float(number).into());
    let items: Value = items.try_iter()?.map(printed).collect();
    filters::join(state, &items, joiner, attribute, options)
}
