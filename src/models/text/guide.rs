//! Holds a reply to a JSON schema or a regex, by the crate `llguidance`.

use std::fmt::Display;
use std::sync::{Arc, OnceLock};
use std::thread;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use super::Tokenizer;
use crate::decoding::{Constraint, Request};
use crate::error::{Error, Result};

/// What may stand between the parts of a JSON value. It is bounded, since a small model may write white space for ever.
const WHITE_SPACE: &str = r"\x20|\x0A[\x20\x09]{0,32}";
/// A longer token is never allowed, since the trie's depth is limited.
const MAX_TOKEN_BYTES: usize = 512;
/// The stack for compiling a grammar, and what each byte of its source adds. Only the part that is used takes memory.
const STACK: usize = 8 << 20;
const STACK_PER_BYTE: usize = 4 << 10;
/// llguidance limits the work of its lexer from one mask to the next, so a reply needs a mask at least once in so many tokens.
const TOKENS_PER_MASK: usize = 32;

/// A tokenizer's tokens as llguidance searches them. It is built for the first guide.
#[derive(Default)]
pub(super) struct Trie(OnceLock<Result<ParserFactory, String>>);

/// What a reply's text must match. It is compiled once, for one tokenizer, and serves any number of requests.
///
/// ```no_run
/// # use shapewise::models::session::{Guide, Request};
/// # use shapewise::models::{ModelFiles, Sampling, Tokenizer};
/// # let files = ModelFiles::open("model.gguf")?;
/// let tokenizer = Tokenizer::load(&files)?;
/// let guide = Guide::regex(&tokenizer, "yes|no")?;
/// let request = Request::new(5, Sampling::greedy()).guide(&guide).decode_with(tokenizer.decoder(&[]));
/// # Ok::<(), shapewise::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "grammar", alias = "response_format")]
pub struct Guide(Arc<Parser>);

crate::opaque::debug_as_name!([] Guide);

impl Guide {
    /// The most bytes of a schema, written without white space.
    pub const MAX_SCHEMA_BYTES: usize = 128 << 10;
    /// The most arrays and objects that may lie within each other in a schema.
    pub const MAX_SCHEMA_DEPTH: usize = 64;
    /// The most bytes of a regex.
    pub const MAX_REGEX_BYTES: usize = 8 << 10;

    /// JSON that is valid under `schema`. An object's properties come in the schema's order.
    ///
    /// # Errors
    /// [`Error::InvalidInput`] if the schema is malformed, too large or cannot be met, has a keyword that is not implemented, such as
    /// `uniqueItems`, or refers to another document.
    pub fn json_schema(tokenizer: &Tokenizer, schema: &Value) -> Result<Self> {
        const WHAT: &str = "the JSON schema";
        if is_deeper(schema, Self::MAX_SCHEMA_DEPTH) {
            return Err(refusal(
                WHAT,
                format_args!("it is nested more than {} deep", Self::MAX_SCHEMA_DEPTH),
            ));
        }
        let bytes = schema.to_string().len();
        check_size(WHAT, bytes, Self::MAX_SCHEMA_BYTES)?;
        let mut schema = match schema {
            Value::Object(_) => schema.clone(),
            Value::Bool(true) => json!({}),
            _ => return Err(refusal(WHAT, "it must be an object, or `true`")),
        };
        // A schema's own options for llguidance could turn its checks off, or put any text between the values.
        if schema.get("x-guidance").is_some() {
            return Err(refusal(WHAT, "`x-guidance` is not supported"));
        }
        schema["x-guidance"] = json!({"whitespace_pattern": WHITE_SPACE});
        Self::compile(tokenizer, WHAT, bytes, TopLevelGrammar::from_json_schema(schema))
    }

    /// Any JSON object.
    ///
    /// # Errors
    /// If the tokenizer cannot spell one.
    pub fn json_object(tokenizer: &Tokenizer) -> Result<Self> {
        Self::json_schema(tokenizer, &json!({"type": "object"}))
    }

    /// A text that `pattern` matches from its start to its end. The syntax is that of the crate `regex`.
    ///
    /// # Errors
    /// [`Error::InvalidInput`] if the pattern is malformed or too large, or matches nothing.
    pub fn regex(tokenizer: &Tokenizer, pattern: &str) -> Result<Self> {
        const WHAT: &str = "the regex";
        check_size(WHAT, pattern.len(), Self::MAX_REGEX_BYTES)?;
        Self::compile(tokenizer, WHAT, pattern.len(), TopLevelGrammar::from_regex(pattern))
    }

    fn compile(tokenizer: &Tokenizer, what: &str, bytes: usize, grammar: TopLevelGrammar) -> Result<Self> {
        let factory =
            tokenizer.trie.0.get_or_init(|| factory(tokenizer)).as_ref().map_err(Error::tokenizer)?;
        let build = || {
            let mut matcher = Matcher::new(factory.create_parser(grammar));
            // The first mask shows whether any text can match, and builds states that every request then has.
            matcher.compute_mask().map(|_| matcher).map_err(|error| refusal(what, error))
        };
        // llguidance follows a chain of `$ref`s by recursion, so a schema could overflow the caller's stack.
        let matcher = thread::scope(|scope| {
            let stack = STACK + bytes * STACK_PER_BYTE;
            let compiler = thread::Builder::new().stack_size(stack).spawn_scoped(scope, build);
            let outcome = compiler.map_err(|_| Error::out_of_memory(stack))?.join();
            outcome.unwrap_or_else(|_| Err(refusal(what, "llguidance has failed on it")))
        })?;
        Ok(Self(Arc::new(Parser { matcher, tokens: factory.tok_env().clone(), tokens_since_mask: 0 })))
    }
}

impl Request {
    /// Allows only tokens with which the reply's text can still match `guide`, and an end token only where it does. It ends with
    /// [`GuideComplete`](crate::models::session::Ending::GuideComplete) when nothing more may come. `max_tokens` or a stop string may
    /// cut the text short.
    #[must_use]
    pub fn guide(mut self, guide: &Guide) -> Self {
        self.constraint = Some(guide.0.duplicate());
        self
    }
}

fn refusal(what: &str, problem: impl Display) -> Error {
    Error::invalid_input(format_args!("{what} cannot be used: {problem}"))
}

fn check_size(what: &str, bytes: usize, limit: usize) -> Result<()> {
    if bytes > limit {
        return Err(refusal(what, format_args!("it has {bytes} bytes, and the limit is {limit}")));
    }
    Ok(())
}

fn is_deeper(value: &Value, depth: usize) -> bool {
    match value {
        Value::Array(items) => depth == 0 || items.iter().any(|item| is_deeper(item, depth - 1)),
        Value::Object(fields) => depth == 0 || fields.values().any(|field| is_deeper(field, depth - 1)),
        _ => false,
    }
}

fn factory(tokenizer: &Tokenizer) -> Result<ParserFactory, String> {
    let added = tokenizer.inner.get_added_vocabulary().get_added_tokens_decoder();
    let count = tokenizer.inner.get_vocab_size(true) as u32;
    let mut tokens = Vec::new();
    for token in 0..count {
        let bytes = tokenizer.token_bytes(token);
        let is_special = added.get(&token).is_some_and(|added| added.special);
        // One without bytes is never allowed. The marker is in no UTF-8.
        let is_text =
            !is_special && bytes.len() <= MAX_TOKEN_BYTES && !bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER);
        tokens.push(if is_text { bytes } else { Vec::new() });
    }
    // Each request has its own end tokens, so the trie's is one past the vocabulary, which nothing draws.
    tokens.push([&[TokTrie::SPECIAL_TOKEN_MARKER][..], b"<end>"].concat());
    let trie = TokTrie::from(&TokRxInfo::new(count + 1, count), &tokens);
    let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
    factory.quiet().limits_mut().verbose_errors = false;
    Ok(factory)
}

/// Where a reply stands in its grammar.
struct Parser {
    matcher: Matcher,
    tokens: TokEnv,
    tokens_since_mask: usize,
}

crate::opaque::debug_as_name!([] Parser);

impl Parser {
    /// Those of the tokenizer. A model may have more logits.
    fn vocabulary(&self) -> usize {
        self.tokens.tok_trie().vocab_size() - 1
    }

    fn allowed(&mut self) -> Result<SimpleVob> {
        self.tokens_since_mask = 0;
        self.matcher.compute_mask().map_err(failure)
    }
}

/// A grammar that is too complex shows that only when a text gets there.
fn failure(problem: impl Display) -> Error {
    refusal("the guide", problem)
}

impl Constraint for Parser {
    fn allows(&mut self, token: u32) -> Result<bool> {
        let is_text = (token as usize) < self.vocabulary() && !self.tokens.tok_trie().token(token).is_empty();
        Ok(is_text && self.matcher.validate_tokens(&[token]).map_err(failure)? == 1)
    }

    fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        let allowed = self.allowed()?;
        let (known, unknown) = logits.split_at_mut(self.vocabulary().min(logits.len()));
        unknown.fill(f32::NEG_INFINITY);
        for (logits, &bits) in known.chunks_mut(u32::BITS as usize).zip(allowed.as_slice()) {
            match bits {
                0 => logits.fill(f32::NEG_INFINITY),
                u32::MAX => {}
                _ => {
                    for (at, logit) in logits.iter_mut().enumerate() {
                        *logit = if bits >> at & 1 == 1 { *logit } else { f32::NEG_INFINITY };
                    }
                }
            }
        }
        Ok(())
    }

    fn can_end(&mut self) -> Result<bool> {
        self.matcher.is_accepting().map_err(failure)
    }

    fn push(&mut self, token: u32) -> Result<bool> {
        self.matcher.consume_token(token).map_err(failure)?;
        if self.matcher.is_stopped() {
            return Ok(true);
        }
        self.tokens_since_mask += 1;
        if self.tokens_since_mask >= TOKENS_PER_MASK {
            self.allowed()?;
        }
        Ok(false)
    }

    fn duplicate(&self) -> Box<dyn Constraint> {
        // A plain clone would share its lexer, and so its lock and its limits, with other requests.
        Box::new(Self { matcher: self.matcher.deep_clone(), tokens: self.tokens.clone(), ..*self })
    }
}
