//! A reply's text, and stop strings.

use serde_json::json;
use shapewise::io::Config;

pub use super::sampling::assert_drawn;
use super::sampling::files_with;
use super::*;
use crate::model_inputs::byte_level;

/// A random model with a few more logits than the tokenizers of `model_inputs` have tokens.
pub fn byte_model() -> Model {
    const CONFIG: &str = r#"{"model_type": "llama", "vocab_size": 270, "hidden_size": 16, "intermediate_size": 16,
        "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 4096}"#;
    on_test_device(Box::new(Llama::new(&Config::from_json(CONFIG).unwrap(), &mut Rng::new(0)).unwrap()))
}

pub const PROMPT: u32 = 268;
pub const END: u32 = 269;

/// Makes a model say `tokens` after `PROMPT`, and then `END`.
pub fn scripted(sampling: Sampling, tokens: &[u32]) -> Sampling {
    let all = [&[PROMPT], tokens, &[END]].concat();
    sampling.sequence_bias((2..=all.len()).map(|len| (all[..len].to_vec(), 1e4)).collect())
}

fn saying(tokenizer: &Tokenizer, text: &str, max_tokens: usize) -> Result<Request> {
    let sampling = scripted(Sampling::greedy(), &tokenizer.encode(text)?);
    Ok(Request::new(max_tokens, sampling).stop_at(vec![END]).decode_with(tokenizer.decoder(&[])))
}

#[test]
fn a_stop_string_is_held_back_and_cut_off() -> Result<()> {
    use Ending::*;
    let (model, tokenizer) = (byte_model(), Tokenizer::load(&byte_level(&folder("stop_strings")))?);
    // Each byte is a token. The bars part the pieces that are given out.
    let cases: &[(&str, &[&str], usize, &str, Ending, usize)] = &[
        ("a日本", &[], 99, "a|日|本", EndToken, 8),
        ("xabcy", &["abc"], 99, "x", StopString, 4),
        ("xabdy", &["abc"], 99, "x|abd|y", EndToken, 6),
        ("aaab!", &["aab"], 99, "a", StopString, 4),
        ("abcd", &["abcd", "bc"], 99, "a", StopString, 3),
        ("日本語です", &["本語"], 99, "日", StopString, 9),
        ("xab", &["abc"], 99, "x|ab", EndToken, 4),
        ("xabc", &["abc"], 3, "x|ab", Limit, 3),
        ("xabc", &["abc"], 4, "x", StopString, 4),
        ("abc", &["abc"], 99, "", StopString, 3),
        ("a日", &["b"], 3, "a|\u{fffd}", Limit, 3),
    ];
    let mut batch = SessionBatch::new(model.clone());
    let mut streams = std::collections::BTreeMap::new();
    for &(text, stops, max_tokens, pieces, ending, tokens) in cases {
        let request = saying(&tokenizer, text, max_tokens)?.stop_strings(stops.iter().copied());
        let mut own = session(&model, &[PROMPT]);
        let given = own.generate(request.clone()).text().collect::<Result<Vec<_>>>()?;
        assert_eq!((&given.join("|")[..], own.reply().ending()), (pieces, Some(ending)), "{text}");
        assert_eq!(own.tokens().len() - 1, tokens, "{text}");
        assert_eq!(own.reply().stop_string(), stops.last().copied().filter(|_| ending == StopString));
        streams
            .insert(batch.join(session(&model, &[PROMPT]), request), (Vec::<String>::new(), pieces, ending));
    }
    while !batch.is_empty() {
        for event in batch.step()? {
            let (ticket, reply) = match &event {
                Event::Token(ticket, _) => (ticket, batch.reply(*ticket)),
                Event::Finished(ticket, session, _) => (ticket, Some(session.reply())),
            };
            let (given, pieces, wanted) = streams.get_mut(ticket).unwrap();
            let new = reply.map(|reply| reply.text()[given.concat().len()..].to_owned());
            given.extend(new.filter(|new| !new.is_empty()));
            if let Event::Finished(_, _, ending) = event {
                assert_eq!((&given.join("|")[..], ending?), (*pieces, *wanted));
            }
        }
    }
    Ok(())
}

#[test]
fn a_models_files_may_name_stop_strings() -> Result<()> {
    let (model, tokenizer) = (byte_model(), Tokenizer::load(&byte_level(&folder("stop_strings_in_files")))?);
    for stops in [json!("cd"), json!(["x", "cd"])] {
        let sampling =
            scripted(files_with(&json!({"stop_strings": stops})).sampling()?, &tokenizer.encode("abcde")?);
        let request = Request::new(9, sampling).decode_with(tokenizer.decoder(&[]));
        let text =
            Generation::for_request(&*model, &[PROMPT], request)?.text().collect::<Result<String>>()?;
        assert_eq!(text, "ab");
    }
    Ok(())
}

#[test]
fn text_needs_a_decoder_and_is_whole_after_an_error() -> Result<()> {
    let (model, tokenizer) = (byte_model(), Tokenizer::load(&byte_level(&folder("text_after_error")))?);
    let mut own = session(&model, &[PROMPT]);
    let items: Vec<_> = own.generate(greedy(3)).text().collect();
    assert!(matches!(items[..], [Err(Error::InvalidInput { .. })]) && own.tokens() == [PROMPT]);

    // The context is full after two tokens.
    own.set_tokens(&[PROMPT; 4095])?;
    assert!(own.generate(saying(&tokenizer, "abc", 9)?.stop_strings(["abc"])).any(|token| token.is_err()));
    assert_eq!((own.reply().text(), own.reply().ending()), ("ab", None));
    Ok(())
}
