//! Language models against transformers (`tests/fixtures/make_models.py`), decoding, sampling and LoRA.

use std::path::PathBuf;

use shapewise::Profile;
use shapewise::io::TensorFile;
use shapewise::models::{self, *};
use shapewise::prelude::*;

use crate::common::*;

const NAMES: [&str; 5] = ["gpt2", "llama", "qwen2", "mistral", "mamba"];

pub fn model_fixture(name: &str) -> PathBuf {
    fixture_file("../models").join(name)
}

pub fn load(name: &str, precision: Precision) -> Box<dyn LanguageModel> {
    load_language_model(&ModelFiles::open(model_fixture(name)).unwrap(), precision).unwrap()
}

pub fn expected(name: &str) -> (Tokens, TensorFile) {
    let file = TensorFile::open(model_fixture(&format!("{name}.safetensors"))).unwrap();
    (file.get("tokens").unwrap(), file)
}

fn stored(file: &TensorFile, name: &str) -> Vec<f64> {
    file.get::<Any, f64>(name).unwrap().to_vec().unwrap()
}

fn part(tokens: &Tokens, start: usize, len: usize) -> Tokens {
    tokens.narrow_sized::<1, _>(start, models::dims::Seq::size(len))
}

#[test]
fn logits_and_losses_match_transformers() -> Result<()> {
    for (name, device) in
        NAMES.into_iter().flat_map(|name| [Device::cpu(), Device::reference()].map(|device| (name, device)))
    {
        let (mut model, (tokens, file)) = (load(name, Precision::F32), expected(name));
        model.to_device(device)?;
        assert_near(
            name,
            &values(&model.forward(&on(device, &tokens))),
            &stored(&file, "logits"),
            2e-5,
            2e-5,
        );
        assert_near(name, &values(&model.loss(&on(device, &tokens))?), &stored(&file, "loss"), 1e-5, 0.);
    }
    Ok(())
}

#[test]
fn gradients_match_transformers() {
    for name in ["mamba", "llama"] {
        let (model, (tokens, file)) = (load(name, Precision::F32), expected(name));
        let (_, mut grads) = value_and_grad(&model, |model| model.loss(&tokens).unwrap());
        grads.eval().unwrap();
        assert!(model.parameters().len() > 20);
        for (path, param) in model.parameters() {
            assert_near(&path, &values(&grads.get(&param).unwrap()), &stored(&file, &path), 1e-6, 1e-4);
        }
    }
}

#[test]
fn a_saved_model_loads_again_and_all_but_gpt2_keep_the_names_of_transformers() -> Result<()> {
    for name in NAMES {
        let (model, tokens, folder) = (load(name, Precision::F32), expected(name).0, folder("saved_model"));
        std::fs::copy(model_fixture(name).join("config.json"), folder.join("config.json")).unwrap();
        model.save_weights(folder.join("model.safetensors"))?;
        let again = load_language_model(&ModelFiles::open(&folder)?, Precision::F32)?;
        assert_eq!(bits(&again.forward(&tokens)), bits(&model.forward(&tokens)), "{name}");
        let (ours, theirs) = (TensorFile::open(&folder)?, TensorFile::open(model_fixture(name))?);
        let has_their_names = ours.entries().iter().all(|entry| theirs.entry(entry.name()).is_some());
        assert_eq!(has_their_names, name != "gpt2", "{name}");
    }
    Ok(())
}

#[test]
fn a_sequence_cannot_outgrow_the_context() -> Result<()> {
    let (model, tokens) = (load("llama", Precision::F32), Tokens::from_vec(vec![1; 129], [1, 129])?);
    let mut decode = model.decode(200);
    decode.feed(&part(&tokens, 0, 128)).eval()?;
    for message in
        [panic_message(|| model.forward(&tokens)), panic_message(|| decode.feed(&part(&tokens, 0, 1)))]
    {
        assert_contains(&message, &["129 tokens do not fit a context of 128"]);
    }
    let too_many = Tokens::from_vec(vec![1; 130], [1, 130])?;
    assert!(matches!(model.loss(&too_many), Err(Error::TextTooLong { tokens: 130, context: 128, .. })));
    Ok(())
}

#[test]
fn a_model_of_ones_own_generates() -> Result<()> {
    use models::dims::{HiddenSize, Vocab};
    use shapewise::nn::{Cache, Positions};

    /// Each token's row holds the logits of the next.
    #[derive(Module)]
    struct Bigram(Embedding<Vocab, HiddenSize>);

    impl Forward<Tokens> for Bigram {
        type Output = Logits;

        fn forward(&self, tokens: &Tokens) -> Logits {
            self.head(&self.hidden_states(tokens))
        }
    }

    impl LanguageModel for Bigram {
        fn backbone(&self, tokens: &Tokens, _: &Positions, _: &mut Cache) -> HiddenStates {
            self.0.forward(tokens)
        }

        fn head(&self, hidden: &HiddenStates) -> Logits {
            hidden.rename::<2, Vocab>()
        }

        fn context(&self) -> usize {
            5
        }
    }

    let model = Bigram(Embedding::new_sized(Vocab::size(3), HiddenSize::size(3), &mut Rng::new(0)));
    model.parameters()[0].1.set(&tensor(&[0., 0., 1., 1., 0., 0., 0., 1., 0.], &[3, 3]))?;
    let generation = Generation::new(&model, &[1, 0], 9, Sampling::greedy())?;
    assert_eq!(generation.collect::<Result<Vec<_>>>()?, [2, 1, 0, 2]);
    Ok(())
}

#[test]
fn decoding_gives_the_logits_of_the_whole_sequence() -> Result<()> {
    for (name, precision) in NAMES
        .map(|name| (name, Precision::F32))
        .into_iter()
        .chain([("llama", Precision::Q8), ("gpt2", Precision::BF16)])
    {
        for device in [Device::cpu(), Device::cpu().without_fusion()] {
            let (mut model, tokens) = (load(name, precision), on(device, &part(&expected(name).0, 0, 20)));
            model.to_device(device)?;
            let (whole, mut decode, mut seen) = (model.forward(&tokens), model.decode(23), 0);
            for len in [5, 1, 1, 2, 9, 1, 1] {
                let logits = decode.feed(&part(&tokens, seen, len));
                seen += len;
                let tolerance = if precision == Precision::Q8 { 1e-3 } else { 2e-5 };
                assert_near(
                    &format!("{name} at {seen}"),
                    &values(&logits),
                    &values(&whole.at::<1>(seen - 1)),
                    tolerance,
                    0.,
                );
            }
        }
    }
    Ok(())
}

#[test]
fn nothing_is_compiled_after_the_first_few_tokens() -> Result<()> {
    for name in ["gpt2", "llama", "mamba"] {
        let model = load(name, Precision::Q8);
        let mut generation = Generation::new(&*model, &[1, 2, 3], 70, Sampling::temperature(1.))?;
        generation.by_ref().take(4).try_for_each(|token| token.map(drop))?;
        let (tokens, profile) = Profile::record(|| generation.collect::<Result<Vec<u32>>>());
        assert_eq!((tokens?.len(), profile.plans_compiled), (66, 0), "{name}");
    }
    Ok(())
}

#[test]
fn generation_follows_transformers_and_stops_where_it_should() -> Result<()> {
    let (model, (tokens, file)) = (load("llama", Precision::F32), expected("llama"));
    let (prompt, greedy) = (&tokens.to_vec()?[..5], file.get::<Any, u32>("greedy")?.to_vec()?);
    let generation =
        |most| Generation::new(&*model, prompt, most, Sampling::greedy().repetition_penalty(1.5));
    assert_eq!(generation(12)?.collect::<Result<Vec<_>>>()?, greedy);
    let before_the_end: Vec<u32> = greedy.iter().copied().take_while(|&token| token != greedy[3]).collect();
    assert_eq!(generation(12)?.stop_at(vec![greedy[3]]).collect::<Result<Vec<_>>>()?, before_the_end);
    assert_eq!(
        (generation(0)?.count(), generation(usize::MAX)?.map(Result::unwrap).count()),
        (0, 128 - 5 + 1)
    );

    let refusal = |prompt: &[u32], sampling| {
        error_message(
            Generation::new(&*model, prompt, 1, sampling).and_then(Iterator::collect::<Result<Vec<_>>>),
        )
    };
    assert_contains(&refusal(&[1; 129], Sampling::greedy()), &["129 tokens", "context of 128"]);
    assert_contains(&refusal(&[], Sampling::greedy()), &["0 tokens"]);
    assert_contains(&refusal(&[24], Sampling::greedy()), &["token 24"]);
    assert_contains(&refusal(&[1], Sampling::temperature(1.).top_p(0.)), &["top-p must be above 0"]);
    Ok(())
}

#[test]
fn sampling_has_the_probabilities_of_transformers() -> Result<()> {
    const DRAWS: usize = 20_000;
    let expected = stored(&TensorFile::open(model_fixture("sampling.safetensors"))?, "probabilities");
    let (logits, rng) = ([1., -0.5, 2., 0.3, 1.5, -2., 0.9], &mut Rng::new(0));
    let cooler = || Sampling::temperature(0.7);
    for (sampling, expected) in
        [Sampling::temperature(1.), cooler(), cooler().top_k(5), cooler().top_k(5).top_p(0.8)]
            .into_iter()
            .zip(expected.chunks(7))
    {
        let (mut shares, sampling) = ([0.; 7], sampling.repetition_penalty(1.6));
        for _ in 0..DRAWS {
            shares[sampling.choose(&logits, &[2, 1, 2], rng)? as usize] += 1. / DRAWS as f64;
        }
        assert_near("shares", &shares, expected, 0.012, 0.);
        assert!(shares.iter().zip(expected).all(|(share, expected)| (*share == 0.) == (*expected == 0.)));
    }
    for logits in [&[][..], &[1., f32::NAN, 2.], &[f32::NEG_INFINITY]] {
        assert_contains(&error_message(cooler().choose(logits, &[], rng)), &["highest score must be finite"]);
    }
    Ok(())
}

#[test]
fn four_threads_that_share_a_model_get_the_answers_of_one() {
    for (name, precision) in [("llama", Precision::Q8), ("gpt2", Precision::F32), ("mamba", Precision::BF16)]
    {
        let model = load(name, precision);
        let answer = |seed: u32| -> Vec<u32> {
            let generation =
                Generation::new(&*model, &vec![seed; 1 + seed as usize], 40, Sampling::temperature(1.5));
            generation.unwrap().seed(seed.into()).map(Result::unwrap).collect()
        };
        let together = std::thread::scope(|scope| {
            [0, 1, 2, 3].map(|seed| scope.spawn(move || answer(seed))).map(|thread| thread.join().unwrap())
        });
        assert_eq!(together, [0, 1, 2, 3].map(answer));
        assert_ne!(together[0], together[1]);
    }
}

#[test]
fn a_caller_can_tell_what_is_not_implemented_from_a_bad_config() -> Result<()> {
    let resnet = shapewise::io::Config::of("").set("architecture", "resnet18").set("num_classes", 2);
    let refusal = |config| ResNet::new(&config, &mut Rng::new(0)).unwrap_err();
    assert!(matches!(refusal(resnet.clone().set("architecture", "resnet50")), Error::Unsupported { .. }));
    assert!(matches!(refusal(resnet.clone().set("global_pool", "max")), Error::Unsupported { .. }));
    assert!(matches!(refusal(resnet.set("num_classes", 0)), Error::Config { .. }));
    Ok(())
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    let cases = [
        ("llama", r#"{"model_type": "gemma"}"#, "the architecture `gemma` is not supported"),
        ("llama", r#"{"rope_parameters": {"rope_type": "spiral"}}"#, "the rope scaling `spiral`"),
        ("llama", r#"{"partial_rotary_factor": 0.5}"#, "`partial_rotary_factor` is 0.5"),
        ("llama", r#"{"hidden_act": "gelu"}"#, "`hidden_act` is \"gelu\""),
        ("llama", r#"{"quantization_config": {"bits": 4}}"#, "`quantization_config`"),
        ("llama", r#"{"num_key_value_heads": 3}"#, "4 query heads do not split among 3 key heads"),
        ("llama", r#"{"num_attention_heads": 0}"#, "at `num_attention_heads`"),
        (
            "llama",
            r#"{"intermediate_size": 21}"#,
            "misshapen: `model.layers.0.mlp.up_proj.weight` must be [21, 32]",
        ),
        ("gpt2", r#"{"scale_attn_by_inverse_layer_idx": true}"#, "`scale_attn_by_inverse_layer_idx`"),
        ("gpt2", r#"{"n_embd": null}"#, "missing field `n_embd`"),
        ("mamba", r#"{"use_bias": true}"#, "`use_bias` is true"),
    ];
    let folder = folder("refused_model");
    for (name, changes, cause) in cases {
        let parse = |text: &str| serde_json::from_str::<serde_json::Map<_, _>>(text).unwrap();
        let mut config = parse(&std::fs::read_to_string(model_fixture(name).join("config.json")).unwrap());
        config.extend(parse(changes));
        std::fs::write(folder.join("config.json"), serde_json::to_string(&config).unwrap()).unwrap();
        std::fs::copy(model_fixture(name).join("model.safetensors"), folder.join("model.safetensors"))
            .unwrap();
        assert_contains(
            &error_message(load_language_model(&ModelFiles::open(&folder).unwrap(), Precision::F32)),
            &[cause],
        );
    }
    assert_contains(
        &error_message(ResNet::load(&ModelFiles::open(&folder).unwrap())),
        &["`model_type` is \"mamba\""],
    );
    assert_contains(&error_message(ModelFiles::open(model_fixture(""))), &["it has no config.json"]);
}

#[test]
fn lora_trains_saves_and_merges_without_touching_the_base() -> Result<()> {
    let (path, tokens) = (folder("lora").join("adapters"), expected("llama").0);
    for precision in [Precision::Q8, Precision::BF16, Precision::F32] {
        let (mut model, mut optimizer) = (load("llama", precision), AdamW::new(0.01));
        let (base, before) = (weights(&model), values(&model.loss(&tokens)?));
        Lora::new(2).alpha(3.).on(["*.q_proj", "*.mlp"]).attach(&mut model, &mut Rng::new(0))?;
        assert_near("at first", &values(&model.loss(&tokens)?), &before, 1e-6, 0.);
        for _ in 0..10 {
            let (_, grads) = value_and_grad(&model, |model| model.loss(&tokens).unwrap());
            optimizer.step(&mut model, grads)?;
        }
        let (frozen, trained): (Vec<_>, Vec<_>) =
            model.parameters().into_iter().partition(|(_, param)| param.is_frozen());
        assert_eq!(
            (frozen.iter().map(|(_, param)| bits(&param.tensor())).collect(), trained.len()),
            (base, 2 * 4 * 2)
        );
        assert!(values(&model.loss(&tokens)?)[0] < before[0] - 0.3);

        Lora::save(&path, &model)?;
        assert_eq!(TensorFile::open(&path)?.entries().len(), trained.len() + 1);
        let mut other = load("llama", precision);
        Lora::load(&path, &mut other)?;
        assert_eq!(bits(&other.forward(&tokens)), bits(&model.forward(&tokens)));
        assert_contains(&error_message(Lora::load(&path, &mut other)), &["adapters already"]);
        if precision == Precision::F32 {
            // This file was written once, by the lines above. It must never be written again.
            let mut version_1 = load("llama", precision);
            Lora::load(model_fixture("adapters_v1.safetensors"), &mut version_1)?;
            assert_near(
                "version 1",
                &values(&version_1.loss(&tokens)?),
                &values(&model.loss(&tokens)?),
                1e-3,
                0.,
            );
            Lora::merge(&mut other)?;
            assert_near(
                "merged",
                &values(&other.forward(&tokens)),
                &values(&model.forward(&tokens)),
                5e-5,
                0.,
            );
            assert_eq!(other.parameters().len(), frozen.len());
        }
    }
    let mut unlike = load("qwen2", Precision::F32);
    assert_contains(
        &error_message(Lora::load(&path, &mut unlike)),
        &["unexpected: `model.layers.1.mlp", "misshapen: `model.layers.0.self_attn.q_proj.lora_A"],
    );
    assert_contains(
        &error_message(Lora::new(2).on(["*_head"]).attach(&mut unlike, &mut Rng::new(0))),
        &["`*_head` matches no"],
    );
    assert!(unlike.parameters().iter().all(|(_, param)| !param.is_frozen()));
    Ok(())
}

#[test]
fn an_adapter_adds_its_scaled_product_to_one_layer() -> Result<()> {
    let mut layer = Dense::from_params(Param::new(Tensor::new([[1f32, 2.]])), None);
    Lora::new(1).alpha(3.).attach(&mut layer, &mut Rng::new(0))?;
    layer.parameters()[1].1.set(&tensor(&[1., -1.], &[1, 2]))?;
    layer.parameters()[2].1.set(&tensor(&[10.], &[1, 1]))?;
    assert_values(&layer.forward(&Tensor::new([2., 1.])), &[4. + 3. * 10.]);
    let x = Tensor::new([2f32, 1.]);
    let mut traced = trace(&x, |x| layer.forward(x))?;
    Lora::merge(&mut layer)?;
    assert_values(&layer.forward(&x), &[34.]);
    assert_contains(&error_message(traced.call(&x)), &["trace it again"]);
    assert_values(&layer.weight.tensor(), &[31., -28.]);
    Ok(())
}
