//! Language models that are written from public parts, in sessions and batches.

use std::sync::Arc;

use shapewise::models::dims::{HiddenSize, Vocab};
use shapewise::models::session::*;
use shapewise::models::*;
use shapewise::prelude::*;

use crate::common::*;
use crate::decoders::{assert_stored, decoder_fixture, expected};
use crate::sessions::{assert_scores, finish, greedy, random_tokens, session};

type Backbone = fn(&Hybrid, &Tokens, &Positions, &mut Cache) -> HiddenStates;

/// A convolution, which has a state, before attention with a bias by distance. It does not tell its vocabulary.
#[derive(Module)]
struct Hybrid {
    tokens: Embedding<Vocab, HiddenSize>,
    conv: CausalConv1d<HiddenSize, Const<3>>,
    head: Dense<HiddenSize, Vocab>,
    #[module(skip)]
    backbone: Backbone,
}

fn hybrid(backbone: Backbone) -> Arc<dyn LanguageModel> {
    let (rng, width, vocabulary) = (&mut Rng::new(0), HiddenSize::size(8), Vocab::size(24));
    let (tokens, conv) =
        (Embedding::new_sized(vocabulary, width, rng), CausalConv1d::new_sized(width, Size::fixed(), rng));
    Arc::new(Hybrid { tokens, conv, head: Dense::new_sized(width, vocabulary, rng), backbone })
}

fn alibi(x: &HiddenStates, positions: &Positions, cache: Option<&mut KvCache>) -> HiddenStates {
    let keys = cache.as_ref().map_or(x.size::<1>().get(), |cache| cache.capacity());
    let own =
        positions.to_tensor(x.size::<0>(), x.size::<1>()).cast::<f32>().unsqueeze::<1>().unsqueeze::<3>();
    let bias = (DynTensor::<f32>::arange_sized(Sizes::any([keys])) - own.into_dyn()) * 0.2;
    let options = AttentionOptions::new().causal().bias(&bias);
    let heads = x.clone().into_dyn().split_heads::<Const<2>>();
    let y = match cache {
        Some(cache) => cache.attend_with(&heads, &heads, &heads, &options),
        None => heads.attention_with(&heads, &heads, &options),
    };
    y.merge_heads().fit()
}

const ATTENTION: Backbone =
    |model, tokens, positions, cache| alibi(&model.tokens.forward(tokens), positions, cache.layer(3));
const BOTH: Backbone = |model, tokens, positions, cache| {
    let x = cache.with_state(1, |past| model.conv.forward_cached(&model.tokens.forward(tokens), past));
    alibi(&x, positions, cache.layer(0))
};

impl Forward<Tokens> for Hybrid {
    type Output = Logits;

    fn forward(&self, tokens: &Tokens) -> Logits {
        self.head(&self.hidden_states(tokens))
    }
}

impl LanguageModel for Hybrid {
    fn backbone(&self, tokens: &Tokens, positions: &Positions, cache: &mut Cache) -> HiddenStates {
        (self.backbone)(self, tokens, positions, cache)
    }

    fn head(&self, hidden: &HiddenStates) -> Logits {
        self.head.forward(hidden)
    }

    fn context(&self) -> usize {
        1000
    }
}

fn tokens_and_attentions_of_a_step(batch: &mut SessionBatch) -> Result<(usize, usize)> {
    let (events, profile) = Profile::record(|| batch.step());
    let attentions =
        profile.kernels().into_iter().filter(|kernel| kernel.name.starts_with("paged_attention"));
    Ok((events?.len(), attentions.map(|kernel| kernel.calls).sum()))
}

#[test]
fn a_model_with_a_bias_or_with_states_is_forked_rewound_and_batched() -> Result<()> {
    let rng = &mut Rng::new(0);
    for backbone in [ATTENTION, BOTH] {
        let model = hybrid(backbone);
        let mut first = session(&model, &random_tokens(45, rng));
        first.prefill()?;
        let mut batch = SessionBatch::new(model.clone());
        for at in 0..5 {
            let mut fork = first.fork();
            fork.rewind(45 - at % 2 * 20);
            fork.push(&random_tokens(at * 3, rng))?;
            batch.join(fork, greedy(6));
        }
        batch.step().and_then(|_| batch.step()).and_then(|_| batch.step())?;
        assert_eq!(tokens_and_attentions_of_a_step(&mut batch)?, (5, 1));
        for (mut session, _) in finish(&mut batch)? {
            assert_scores(&mut session, &model, 2e-5);
        }
    }
    Ok(())
}

#[test]
fn a_model_with_both_pages_and_states_shares_prefixes_under_a_budget() -> Result<()> {
    crate::requests::budget::serve_a_crowd(&hybrid(BOTH))
}

#[test]
fn a_token_that_the_model_does_not_know_fails_only_its_own_request() -> Result<()> {
    let model = hybrid(ATTENTION);
    let mut batch = SessionBatch::new(model.clone());
    for prompt in [[1, 2], [3, 24], [5, 6]] {
        batch.join(session(&model, &prompt), greedy(3));
    }
    let ends: Vec<_> =
        finish(&mut batch)?.into_iter().map(|(session, ending)| (session.tokens().len(), ending)).collect();
    assert!(
        matches!(ends[..], [(5, Ok(_)), (2, Err(Error::Index { index: 24, .. })), (5, Ok(_))]),
        "{ends:?}"
    );
    Ok(())
}

#[test]
fn a_model_that_misuses_the_cache_of_a_session_is_told_how() {
    let cases: [(Backbone, &str); 9] = [
        (
            |model, tokens, positions, cache| {
                alibi(&ATTENTION(model, tokens, positions, cache), positions, cache.layer(3))
            },
            "once in a pass",
        ),
        (
            |model, tokens, _, cache| {
                model.tokens.forward(tokens) * cache.layer(0).unwrap().position().cast::<f32>()
            },
            "`Positions`",
        ),
        (
            |model, tokens, positions, cache| {
                alibi(&model.tokens.forward(tokens), positions, cache.layer(tokens.size::<1>().get()))
            },
            "the same layers",
        ),
        (
            |model, tokens, _, cache| {
                cache.with_state(0, |state| *state = Some(Tensor::<shape![5]>::ones()));
                model.tokens.forward(tokens)
            },
            "must be the batch",
        ),
        (
            |model, tokens, positions, _| alibi(&model.tokens.forward(tokens), positions, None),
            "`cache.layer(i)`",
        ),
        (
            |model, tokens, _, cache| {
                let x = cache
                    .with_state(0, |past| model.conv.forward_cached(&model.tokens.forward(tokens), past));
                cache.with_state(0, |past| model.conv.forward_cached(&x, past))
            },
            "state 0 is used twice",
        ),
        (
            |model, tokens, _, cache| {
                let x = model.tokens.forward(tokens);
                cache.with_state(2, |state| *state = Some(x.clone()));
                x
            },
            "state 2 must be [1, 1, 8]",
        ),
        (
            |model, tokens, _, cache| {
                model.tokens.forward(tokens) * f32::from(cache.layer(0).unwrap().is_empty())
            },
            "`Positions`",
        ),
        (
            |model, tokens, _, cache| {
                let attention =
                    AttentionConfig::new(2, Dyn::size(4)).build(HiddenSize::size(8), &mut Rng::new(0));
                attention.forward_cached(&model.tokens.forward(tokens), None, cache.layer(0))
            },
            "only a `causal` layer",
        ),
    ];
    for (backbone, advice) in cases {
        let error = session(&hybrid(backbone), &[1, 2, 3]).scores().unwrap_err();
        assert!(matches!(error, Error::ModelFailed { .. }) && error.to_string().contains(advice), "{error}");
    }
}

#[test]
fn a_layer_that_is_used_twice_is_refused_in_a_search_too() {
    let model = hybrid(|model, tokens, positions, cache| {
        alibi(&ATTENTION(model, tokens, positions, cache), positions, cache.layer(3))
    });
    let error = model.decode(16).step(&Tokens::from_slice(&[1, 2], [1, 2]).unwrap()).unwrap_err();
    assert!(error.to_string().contains("once in a pass"), "{error}");
}

#[test]
fn the_check_finds_a_model_that_forgets_a_state_or_its_positions() -> Result<()> {
    for right in [ATTENTION, BOTH] {
        assert!(check_decoding(&*hybrid(right))? < 1e-5);
    }
    let wrong: [Backbone; 2] = [
        |model, tokens, _, _| model.conv.forward_cached(&model.tokens.forward(tokens), &mut None),
        |model, tokens, _, _| {
            let from_zero =
                Positions::new(tokens.size::<1>().get()).to_tensor(tokens.size::<0>(), tokens.size::<1>());
            model.tokens.forward(tokens) + from_zero.cast::<f32>().unsqueeze::<2>()
        },
    ];
    for backbone in wrong {
        assert!(check_decoding(&*hybrid(backbone))? > 1e-2);
    }
    Ok(())
}

#[test]
fn a_search_goes_on_with_the_sequences_that_it_selects() -> Result<()> {
    let (model, rng) = (hybrid(BOTH), &mut Rng::new(0));
    let mut texts = vec![random_tokens(35, rng), random_tokens(35, rng)];
    let mut decode = model.decode(70);
    decode.step(&Tokens::from_vec(texts.concat(), [2, 35])?)?;
    assert!(decode.select(&[2]).is_err());
    assert!(matches!(decode.step(&Tokens::from_vec(vec![], [2, 0])?), Err(Error::TextTooShort { .. })));
    for chosen in [&[1, 0, 1][..], &[2, 2, 1], &[2, 0, 0], &[1]] {
        decode.select(chosen)?;
        let next = random_tokens(chosen.len(), rng);
        texts = chosen.iter().zip(&next).map(|(&at, &token)| [&texts[at][..], &[token]].concat()).collect();
        let logits = decode.step(&Tokens::from_vec(next, [chosen.len(), 1])?)?;
        let len = texts[0].len();
        let whole = model.forward(&Tokens::from_vec(texts.concat(), [chosen.len(), len])?).at::<1>(len - 1);
        assert_near("logits", &values(&logits), &values(&whole), 2e-5, 2e-5);
    }
    Ok(())
}

fn on_the_host(x: &HiddenStates, function: fn(Vec<f32>) -> Result<Vec<f32>>) -> HiddenStates {
    CustomOp::host("own", |x: &HiddenStates| x.sizes(), move |x| function(x.to_vec()?)).call(x)
}

#[test]
fn any_error_of_the_model_fails_only_the_request_that_meets_it() -> Result<()> {
    let model = hybrid(|model, tokens, positions, cache| {
        let x = ATTENTION(model, tokens, positions, cache);
        let ids = &x * 0.0 + tokens.cast::<f32>().unsqueeze::<2>();
        x + on_the_host(&ids, |ids| if ids.contains(&13.0) { Err(Error::custom("not 13")) } else { Ok(ids) })
    });
    let mut batch = SessionBatch::new(model.clone());
    for prompt in [[1, 2], [13, 2]] {
        batch.join(session(&model, &prompt), greedy(1));
    }
    let ends: Vec<_> = finish(&mut batch)?.into_iter().map(|(_, ending)| ending).collect();
    assert!(matches!(&ends[..], [Ok(_), Err(error)] if error.to_string().contains("not 13")), "{ends:?}");
    Ok(())
}

#[test]
fn forks_on_rayons_threads_take_turns_with_a_host_op_that_uses_rayon_too() {
    use rayon::prelude::*;
    let model = hybrid(|model, tokens, positions, cache| {
        on_the_host(&ATTENTION(model, tokens, positions, cache), |x| {
            Ok(x.into_par_iter().map(slow_copy).collect())
        })
    });
    let first = session(&model, &[1, 2, 3]);
    let tokens = |fork: &mut Session| fork.generate(greedy(2)).collect::<Result<Vec<_>>>().unwrap();
    let alone = tokens(&mut first.fork());
    let (sender, receiver) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let mut forks: Vec<_> = (0..64).map(|_| first.fork()).collect();
        let pool = rayon::ThreadPoolBuilder::new().num_threads(4).build().unwrap();
        sender.send(pool.install(|| forks.par_iter_mut().map(tokens).collect::<Vec<_>>()))
    });
    let all = receiver.recv_timeout(std::time::Duration::from_secs(300)).expect("they wait for each other");
    assert_eq!(all, vec![alone; 64]);
}

/// Slow enough for other threads to take a share.
fn slow_copy(value: f32) -> f32 {
    std::thread::sleep(std::time::Duration::from_micros(100));
    value
}

#[test]
fn a_model_in_training_mode_decodes_without_its_dropout() -> Result<()> {
    let mut model = crate::models::load("gpt2", Precision::F32);
    let tokens = Tokens::from_slice(&[1, 2, 3], [1, 3])?;
    let last = |model: &dyn LanguageModel| values(&model.forward(&tokens).at::<1>(2));
    let evaluated = last(&*model);
    model.set_training(true);
    assert_ne!(last(&*model), evaluated);
    assert_near("decode", &values(&model.decode(3).step(&tokens)?), &evaluated, 2e-5, 2e-5);
    let model: Arc<dyn LanguageModel> = model.into();
    let scores: Vec<f64> = session(&model, &[1, 2, 3]).scores()?.into_iter().map(f64::from).collect();
    assert_near("session", &scores, &evaluated, 2e-5, 2e-5);
    assert_ne!(last(&*model), evaluated);
    Ok(())
}

#[test]
fn a_value_head_trains_on_the_hidden_states_that_give_the_logits() -> Result<()> {
    for name in ["gpt2", "llama", "mamba"] {
        let (model, (tokens, file)) =
            (crate::models::load(name, Precision::F32), crate::models::expected(name));
        let hidden = model.hidden_states(&tokens);
        assert_near(
            name,
            &values(&model.head(&hidden)),
            &file.get::<Any, f64>("logits")?.to_vec()?,
            3e-5,
            3e-5,
        );
        let value = Dense::new_sized(hidden.size::<2>(), Size::<One>::fixed(), &mut Rng::new(0));
        let both = (model, value);
        let (_, grads) = value_and_grad(&both, |(model, value)| {
            value.forward(&model.hidden_states(&tokens)).square().mean_all()
        });
        let (_, embedding) = &both.0.parameters()[0];
        assert!(
            grads.get(embedding).is_some_and(|slopes| values(&slopes).iter().any(|&slope| slope != 0.)),
            "{name}"
        );
    }
    Ok(())
}

#[allow(dead_code, reason = "it has a `main` of its own")]
#[path = "../../examples/mistral.rs"]
mod mistral;

#[test]
fn the_mistral_of_the_examples_gives_the_tokens_of_transformers_from_one_paged_pass() -> Result<()> {
    let (files, file) = (ModelFiles::open(decoder_fixture("mistral_window"))?, expected("mistral_window"));
    let mut model = mistral::Mistral::new(files.config(), &mut Rng::new(1))?;
    model.load_weights_from(&files.weights()?)?;
    let tokens: Tokens = file.get("tokens")?;
    assert_stored(&model.forward(&tokens), &file, "logits");

    let model: Arc<dyn LanguageModel> = Arc::new(model);
    let text = [&tokens.to_vec()?[..9], &file.get::<Any, u32>("greedy")?.to_vec()?].concat();
    let mut batch = SessionBatch::new(model.clone());
    for len in 9..25 {
        batch.join(session(&model, &text[..len]), greedy(text.len() - len));
    }
    batch.step().and_then(|_| batch.step())?;
    assert_eq!(tokens_and_attentions_of_a_step(&mut batch)?, (16, 2));
    let finished = finish(&mut batch)?;
    assert!(finished.len() == 16 && finished.iter().all(|(session, _)| session.tokens() == text));
    Ok(())
}
