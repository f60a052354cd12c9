//! Replies that are held to a JSON schema or a regex. The model is random, so only the guide makes sense of them.
#![cfg(feature = "pretrained")]

use serde_json::{Value, json};
use shapewise::models::session::*;
use shapewise::models::*;
use shapewise::prelude::*;

use crate::common::*;
use crate::model_inputs::{byte_fallback, byte_level};
use crate::requests::alone;
use crate::requests::text::{END, PROMPT, assert_drawn, byte_model, scripted};
use crate::sessions::{finish, greedy, session};

fn tokenizers(name: &str) -> [Tokenizer; 2] {
    [Tokenizer::load(&byte_level(&folder(name))).unwrap(), byte_fallback(&folder(name))]
}

fn guided(tokenizer: &Tokenizer, guide: &Guide, sampling: Sampling) -> Request {
    Request::new(2000, sampling).guide(guide).stop_at(vec![END]).decode_with(tokenizer.decoder(&[]))
}

#[test]
fn each_reply_is_valid_under_its_schema_alone_and_in_a_batch() -> Result<()> {
    let person = json!({"type": "object", "required": ["name", "age"], "additionalProperties": false, "properties": {
        "name": {"type": "string", "minLength": 1, "maxLength": 5}, "age": {"type": "integer", "minimum": 3, "maximum": 120}}});
    let tree = json!({"$ref": "#/$defs/tree", "$defs": {"tree": {"anyOf": [
        {"type": "null"}, {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1}]}}});
    fn is_tree(value: &Value) -> bool {
        value.is_null() || value.as_array().is_some_and(|items| items.len() <= 1 && items.iter().all(is_tree))
    }
    let cases: [(Value, fn(&Value) -> bool); 5] = [
        (person, |value| {
            let name = value["name"].as_str().unwrap().chars().count();
            value.as_object().unwrap().len() == 2
                && (1..=5).contains(&name)
                && (3..=120).contains(&value["age"].as_i64().unwrap())
        }),
        (json!({"enum": ["日本", "a b", 7]}), |value| *value == "日本" || *value == "a b" || *value == 7),
        (json!({"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3}), |value| {
            value
                .as_array()
                .is_some_and(|items| (2..=3).contains(&items.len()) && items.iter().all(Value::is_boolean))
        }),
        (json!({"type": "integer", "minimum": 1, "maximum": 500}), |value| {
            (1..=500).contains(&value.as_i64().unwrap())
        }),
        (tree, is_tree),
    ];
    let model = byte_model();
    let mut batch = SessionBatch::new(model.clone());
    for tokenizer in tokenizers("guided_schemas") {
        for (schema, is_valid) in &cases {
            let guide = Guide::json_schema(&tokenizer, schema)?;
            let samplings = [
                Sampling::greedy(),
                Sampling::temperature(1.),
                Sampling::temperature(1.).top_k(9).top_p(0.9),
            ];
            let requests = samplings.map(|sampling| guided(&tokenizer, &guide, sampling).seed(1));
            requests.iter().for_each(|request| _ = batch.join(session(&model, &[PROMPT]), request.clone()));
            for ((served, ending), request) in finish(&mut batch)?.into_iter().zip(requests) {
                let text = served.reply().text();
                assert!(matches!(ending?, Ending::GuideComplete | Ending::EndToken), "{text}");
                assert!(is_valid(&serde_json::from_str(text).expect(text)), "{text} under {schema}");
                assert_eq!(alone(&model, &[PROMPT], request)?.reply().text(), text);
            }
        }
    }
    Ok(())
}

#[test]
fn a_guide_lets_through_what_matches_and_no_early_end() -> Result<()> {
    let model = byte_model();
    let [tokenizer, _] = tokenizers("guided_scripts");
    let said = |guide: Guide, text: &str| -> Result<(String, Option<Ending>)> {
        let request = guided(&tokenizer, &guide, scripted(Sampling::greedy(), &tokenizer.encode(text)?));
        alone(&model, &[PROMPT], request)
            .map(|session| (session.reply().text().to_owned(), session.reply().ending()))
    };
    let object = "{\n  \"a\": [1.5, null, \"é\\n\"], \"b\":{}\n}";
    assert_eq!(said(Guide::json_object(&tokenizer)?, object)?, (object.into(), Some(Ending::GuideComplete)));
    assert_eq!(said(Guide::regex(&tokenizer, "[0-9]+")?, "123")?, ("123".into(), Some(Ending::EndToken)));
    assert_eq!(
        said(Guide::regex(&tokenizer, "ab/cd")?, "ab")?,
        ("ab/cd".into(), Some(Ending::GuideComplete))
    );

    // A model that wants nothing but white space still comes to an end.
    let spaces =
        Sampling::greedy().logit_bias(tokenizer.encode(" \n\t")?.into_iter().map(|token| (token, 1e4)));
    let guide =
        Guide::json_schema(&tokenizer, &json!({"type": "array", "items": {"const": 1}, "maxItems": 1}))?;
    assert_eq!(
        alone(&model, &[PROMPT], guided(&tokenizer, &guide, spaces))?.reply().ending(),
        Some(Ending::GuideComplete)
    );
    Ok(())
}

#[test]
fn a_guided_text_keeps_its_first_space_and_has_no_special_token() -> Result<()> {
    let (model, [_, tokenizer]) = (byte_model(), tokenizers("guided_spaces"));
    let [space_a, start] = [258, 259];
    let guide = Guide::regex(&tokenizer, " a<s>")?;
    let request = guided(&tokenizer, &guide, scripted(Sampling::greedy(), &[space_a, start]));
    let session = alone(&model, &[PROMPT], request)?;
    assert_eq!((session.reply().text(), session.tokens().len()), (" a<s>", 5));
    Ok(())
}

#[test]
fn a_guide_draws_in_proportion_among_the_tokens_that_it_allows() -> Result<()> {
    let (model, [_, tokenizer]) = (byte_model(), tokenizers("guided_draws"));
    let guide = Guide::regex(&tokenizer, "[x-z]")?;
    let [w, x, y, z] = [b'w', b'x', b'y', b'z'].map(u32::from);
    let mut start = session(&model, &[PROMPT]);
    let logits = start.scores()?;
    // Half of the first draws are refused. Top-k comes after the guide, and so leaves two tokens.
    let biases = [(w, 10f32), (x, 6.), (y, 3.), (z, 1.)]
        .map(|(token, odds)| (token, 50. + odds.ln() - logits[token as usize]));
    let sampling = Sampling::temperature(1.).logit_bias(biases);
    for (sampling, shares) in
        [(sampling.clone(), &[0.6, 0.3, 0.1][..]), (sampling.top_k(2), &[2. / 3., 1. / 3.])]
    {
        let mut counts = [0; 270];
        for seed in 0..1500 {
            let request = Request::new(1, sampling.clone()).guide(&guide).seed(seed);
            counts[start.fork().generate(request).next().unwrap()? as usize] += 1;
        }
        assert_drawn("guided", &counts, &Vec::from_iter((x as usize..).zip(shares.iter().copied())));
    }
    Ok(())
}

#[test]
fn a_bad_schema_or_regex_is_an_error_that_names_the_cause() {
    let [tokenizer, _] = tokenizers("guided_errors");
    let deep = (0..40).fold(json!({}), |inner, _| json!({"properties": {"a": inner}}));
    let chain: serde_json::Map<_, _> = (0..1500)
        .map(|at| (format!("{at}"), json!({"items": {"$ref": format!("#/$defs/{}", at + 1)}})))
        .collect();
    let schemas = [
        (json!({"type": "text"}), "text"),
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (json!({"type": "integer", "minimum": 5, "maximum": 3}), "minimum"),
        (json!({"$ref": "#/$defs/missing"}), "missing"),
        (json!({"$ref": "other.json"}), "other.json"),
        (json!({"$ref": "#"}), "schema"),
        (json!({"$ref": "#/$defs/0", "$defs": chain}), "schema"),
        (json!({"x-guidance": {"lenient": true}}), "x-guidance"),
        (json!(false), "an object"),
        (json!({"const": "a".repeat(Guide::MAX_SCHEMA_BYTES)}), "limit is 131072"),
        (deep, "more than 64 deep"),
    ];
    for (schema, cause) in schemas {
        let outcome = Guide::json_schema(&tokenizer, &schema);
        assert!(matches!(outcome, Err(Error::InvalidInput { .. })), "{cause}: {outcome:?}");
        assert_contains(&error_message(outcome), &["the JSON schema cannot be used", cause]);
    }
    for pattern in ["(a", "a(?=b)", "[a&&b]", &"a".repeat(9000), &("(".repeat(4000) + &")".repeat(4000))] {
        assert_contains(&error_message(Guide::regex(&tokenizer, pattern)), &["the regex cannot be used"]);
    }
}

#[test]
fn a_guide_that_leaves_no_token_fails_only_its_own_request() -> Result<()> {
    let (model, [_, tokenizer]) = (byte_model(), tokenizers("guided_dead_end"));
    let mut batch = SessionBatch::new(model.clone());
    let banning = Sampling::greedy().suppress_tokens(vec![b'y'.into()]);
    batch.join(session(&model, &[PROMPT]), guided(&tokenizer, &Guide::regex(&tokenizer, "xy")?, banning));
    batch.join(session(&model, &[PROMPT]), greedy(4));
    let mut finished = finish(&mut batch)?;
    assert_eq!(finished.remove(1).1?, Ending::Limit);
    let (failed, ending) = finished.remove(0);
    assert_contains(&error_message(ending), &["the guide allows no token"]);
    assert_eq!((failed.reply().text(), failed.tokens().len()), ("x", 2));
    Ok(())
}
