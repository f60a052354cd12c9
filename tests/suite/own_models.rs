//! Language models that are written from public parts, in sessions and batches.

use std::sync::Arc;

use shapewise::models::dims::{HiddenSize, Vocab};
use shapewise::models::session::*;
use shapewise::models::*;
use shapewise::nn::{Cache, Positions};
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
    let cases: [(Backbone, &str); 4] = [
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
    ];
    for (backbone, advice) in cases {
        let error = session(&hybrid(backbone), &[1, 2, 3]).scores().unwrap_err();
        assert!(matches!(error, Error::ModelFailed { .. }) && error.to_string().contains(advice), "{error}");
    }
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
