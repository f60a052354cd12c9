//! The layers of a transformer and the ropes, against PyTorch and transformers (`tests/fixtures/make_layers.py`).

use serde_json::json;
use shapewise::io::Config;
use shapewise::models::encoder::TextBatch;
use shapewise::models::t5::T5;
use shapewise::models::vision::ImageClassifier;
use shapewise::models::whisper::{Spectrograms, Whisper};
use shapewise::models::{Images, ModelFiles, Tokens, dims};
use shapewise::nn::*;
use shapewise::prelude::*;

use crate::common::*;
use crate::decoders::assert_stored;

dim!(Hidden, HeadDim);

type Input = Tensor<shape![2, 5, 6]>;
type Heads = Tensor<shape![2, 3, 5, 8]>;

fn file(name: &str) -> TensorFile {
    TensorFile::open(fixture_file(&format!("../{name}.safetensors"))).unwrap()
}

fn expected() -> TensorFile {
    file("layers/expected")
}

/// Two rows that start at 3 and at 40.
fn positions() -> Positions {
    Positions::from_tensor(&expected().get::<shape![2, 5], u32>("positions").unwrap())
}

fn rotary() -> Rotary<Const<8>> {
    Rotary::new(100.0, Pairing::HalfSplit)
}

/// With the weights that are stored under `name`, it gives the output and the input's gradient that are.
#[track_caller]
fn check<M: Module>(name: &str, mut layer: M, forward: impl Fn(&M, &Input) -> Input) {
    layer.load_weights_from(&file(&format!("layers/{name}"))).unwrap();
    let x = Param::new(expected().get("x").unwrap());
    assert_stored(&forward(&layer, &x.tensor()), &expected(), name);
    let (_, grads) = value_and_grad(&x, |x| forward(&layer, &x.tensor()).sin().sum_all());
    assert_stored(&grads.get(&x).unwrap(), &expected(), &format!("{name}.gradient"));
}

#[test]
fn the_presets_are_the_layers_of_pytorch_and_transformers() {
    type D = Const<6>;
    let rng = &mut Rng::new(0);
    check("causal_self_attention", CausalSelfAttention::<D, Const<2>>::new(rng), Forward::forward);
    check("feed_forward", FeedForward::<D, Const<10>>::new(rng), Forward::forward);
    check("swi_glu", SwiGlu::<D, Const<10>>::new(rng), Forward::forward);
    check("decoder_block", DecoderBlock::<D, Const<2>, Const<10>>::new(0.0, rng), Forward::forward);
    check("decoder", Decoder::<D, Const<2>, Const<10>>::new(2, 0.0, rng), Forward::forward);
    let rotation = rotary().at_positions(&positions());
    let grouped = GroupedQueryAttention::<D, Const<6>, Const<2>, Const<8>>::new(rng);
    check("grouped_query_attention", grouped, |layer, x| layer.forward_cached(x, Some(&rotation), None));
}

#[test]
fn configs_build_the_same_layers() {
    let (hidden, rng) = (Size::<Const<6>>::fixed(), &mut Rng::new(0));
    let rotation = rotary().at_positions(&positions());
    let grouped = AttentionConfig::new(6, Size::fixed()).kv_heads(2).causal().without_bias();
    check("grouped_query_attention", grouped.build(hidden, rng).named(AttentionNames::LLAMA), |layer, x| {
        layer.forward_cached(x, Some(&rotation), None)
    });
    let swi_glu = MlpConfig::new(10, Activation::Custom(|x| x * x.sigmoid())).gated().without_bias();
    check("swi_glu", swi_glu.build(hidden, rng).named(MlpNames::LLAMA), Forward::forward);

    let attention = AttentionConfig::new(2, HeadDim::size(3)).fused().build(hidden, rng);
    let mlp = MlpConfig::new(10, Activation::GeluTanh).build(hidden, rng);
    check("decoder_block", TransformerBlock::new(LayerNorm::new(), attention, mlp), |block, x| {
        block.feed_forward(&block.attend(x, None, &AttentionOptions::new().causal(), None))
    });
}

#[test]
fn grouped_convolutions_of_one_and_three_axes_are_those_of_pytorch() -> Result<()> {
    let (x, rng): (Input, _) = (expected().get("x")?, &mut Rng::new(0));
    let mut sequences = GroupedConv1d::<6, 4, 2, 3>::new(rng);
    sequences.load_weights_from(&file("layers/grouped_conv1d"))?;
    assert_stored(&sequences.forward(&x.transpose::<1, 2>()), &expected(), "grouped_conv1d");
    let mut volumes = GroupedConv3d::<2, 4, 2, 2>::new(rng);
    volumes.load_weights_from(&file("layers/grouped_conv3d"))?;
    let heads: Heads = expected().get("heads")?;
    assert_stored(&volumes.forward(&heads.unsqueeze::<0>()), &expected(), "grouped_conv3d");
    Ok(())
}

#[test]
fn a_mistral_of_public_layers_has_the_logits_of_transformers_with_and_without_caches() -> Result<()> {
    #[derive(Module)]
    struct Mistral {
        #[module(rename = "model.embed_tokens")]
        tokens: Embedding<dims::Vocab, Hidden>,
        #[module(rename = "model.layers")]
        blocks: Vec<TransformerBlock<Hidden, HeadDim>>,
        #[module(rename = "model.norm")]
        norm: RmsNorm<Hidden>,
        lm_head: Dense<Hidden, dims::Vocab>,
    }
    let files = ModelFiles::open(fixture_file("../decoders/mistral_window"))?;
    let (config, rng) = (files.config(), &mut Rng::new(0));
    let size = |key: &str| config.get(key)?.parse::<usize>();
    let (hidden, head_dim) = (Hidden::size(size("hidden_size")?), HeadDim::size(size("head_dim")?));
    let vocab = Dim::size(size("vocab_size")?);
    let norm = RmsNorm::new_sized(hidden).eps(config.get("rms_norm_eps")?.parse()?);
    let attention = AttentionConfig::new(size("num_attention_heads")?, head_dim)
        .kv_heads(size("num_key_value_heads")?)
        .causal()
        .window(size("sliding_window")?)
        .without_bias();
    let mlp = MlpConfig::new(size("intermediate_size")?, Activation::Silu).gated().without_bias();
    let block = |_| {
        TransformerBlock::new(norm.clone(), attention.build(hidden, rng), mlp.build(hidden, rng))
            .named(BlockNames::LLAMA)
    };
    let mut model = Mistral {
        blocks: (0..size("num_hidden_layers")?).map(block).collect(),
        tokens: Embedding::new_sized(vocab, hidden, rng),
        lm_head: Dense::new_sized(hidden, vocab, rng).without_bias(),
        norm,
    };
    model.load_weights_from(&files.weights()?)?;
    let rotary = Rotary::from_config(config, head_dim)?;
    let logits = |tokens: &Tokens, start: usize, caches: &mut [KvCache]| {
        let rotation = rotary.at(start, tokens.size::<1>().get());
        let mut x = model.tokens.forward(tokens);
        for (at, block) in model.blocks.iter().enumerate() {
            x = block.forward_cached(&x, Some(&rotation), caches.get_mut(at));
        }
        model.lm_head.forward(&model.norm.forward(&x))
    };

    let expected = file("decoders/mistral_window");
    let tokens: Tokens = expected.get("tokens")?;
    assert_stored(&logits(&tokens, 0, &mut []), &expected, "logits");
    let mut caches = vec![KvCache::new(40); model.blocks.len()];
    let halves =
        [0, 20].map(|start| logits(&tokens.narrow_sized::<1, _>(start, Dim::size(20)), start, &mut caches));
    assert_stored(&Tensor::cat_all::<1, dims::Seq>(&halves), &expected, "logits");
    Ok(())
}

#[test]
fn attention_drops_nothing_through_a_cache() -> Result<()> {
    let (x, rng): (Input, _) = (expected().get("x")?, &mut Rng::new(0));
    let config = AttentionConfig::new(2, HeadDim::size(3)).causal();
    let mut layer = config.build(Size::<Const<6>>::fixed(), rng).dropout(0.5, rng);
    let (dropped, cached) = (layer.forward(&x), layer.forward_cached(&x, None, Some(&mut KvCache::new(8))));
    layer.set_training(false);
    let exact = values(&layer.forward(&x));
    assert_values(&cached, &exact);
    assert!(relative_error(&values(&dropped), &exact) > 0.1);
    Ok(())
}

#[test]
fn layers_that_cannot_be_built_or_called_say_why() {
    let (hidden, config) = (Hidden::size(6), AttentionConfig::new(4, HeadDim::size(2)));
    let build = |config: AttentionConfig<HeadDim>| config.build(hidden, &mut Rng::new(0));
    assert_contains(&panic_message(|| build(config.kv_heads(3))), &["MultiHeadAttention", "4", "3"]);
    assert_contains(&panic_message(|| build(config.kv_heads(0))), &["at least one head"]);
    assert_contains(
        &panic_message(|| build(config.fused().biases([true, false, true], true))),
        &["or for none"],
    );

    let x = Tensor::<_>::ones_sized(sizes![2, 5, hidden]);
    assert_contains(&panic_message(|| build(config.fused()).keys_and_values(&x)), &["a fused projection"]);
    assert_contains(
        &panic_message(|| build(config.source_size(4)).keys_and_values(&x)),
        &["takes 4 features"],
    );
    let mlp = MlpConfig::new(4, Activation::Relu).build(hidden, &mut Rng::new(0));
    let block = TransformerBlock::new(RmsNorm::new_sized(hidden), build(config), mlp);
    assert_contains(&panic_message(|| block.keys_and_values(&x)), &["without `cross_attention`"]);
    let rotation = Rotary::new_sized(HeadDim::size(2), 100.0, Pairing::HalfSplit).at(0, 4);
    let too_long = panic_message(|| block.forward_cached(&x, Some(&rotation), None));
    assert_contains(&too_long, &["it is for 4 positions, but is given 5"]);
}

#[test]
fn each_rope_scaling_turns_rows_at_their_own_positions_as_transformers_does() -> Result<()> {
    let (factor, original_context) = (4.0, 16);
    let (short_factor, long_factor) = (vec![1.0, 1.2, 1.5, 2.0], vec![1.5, 2.0, 3.0, 5.0]);
    let cases = [
        ("linear", json!({}), RopeScaling::Linear { factor }),
        (
            "llama3",
            json!({"low_freq_factor": 0.5, "high_freq_factor": 2.0}),
            RopeScaling::Llama3 { factor, original_context, low_freq_factor: 0.5, high_freq_factor: 2.0 },
        ),
        (
            "yarn",
            json!({"beta_fast": 2.0, "beta_slow": 0.25}),
            RopeScaling::Yarn {
                factor,
                original_context,
                beta_fast: 2.0,
                beta_slow: 0.25,
                truncate: true,
                attention_factor: 1.0 + 0.1 * factor.ln(),
            },
        ),
        ("dynamic", json!({}), RopeScaling::Dynamic { factor, original_context }),
        (
            "longrope",
            json!({"short_factor": short_factor, "long_factor": long_factor}),
            RopeScaling::LongRope {
                short_factor,
                long_factor,
                original_context,
                attention_factor: 1.5f64.sqrt(),
            },
        ),
    ];
    let heads: Heads = expected().get("heads")?;
    for (kind, mut keys, scaling) in cases {
        keys["rope_type"] = kind.into();
        keys["factor"] = factor.into();
        let config = json!({"max_position_embeddings": 16, "rope_theta": 100, "rope_scaling": keys});
        let from_config = Rotary::from_config(&Config::from_json(&config.to_string())?, Size::fixed())?;
        for rotary in [rotary().with_scaling(&scaling)?, from_config] {
            let turned = rotary.at_positions(&positions()).forward(&heads);
            assert_stored(&turned, &expected(), &format!("rope.{kind}"));
            // The same from a start, for one row at a time.
            assert_values(&rotary.at(3, 5).forward(&heads.at::<0>(0)), &values(&turned.at::<0>(0)));
            let later = rotary.at_position(&Tensor::new(40u32), 5);
            assert_values(&later.forward(&heads.at::<0>(1)), &values(&turned.at::<0>(1)));
        }
    }
    Ok(())
}

#[test]
fn a_rope_turns_a_part_of_a_head_or_neighbours_along_any_axis() -> Result<()> {
    let heads: Heads = expected().get("heads")?;
    let cases = [
        ("rope.default", rotary()),
        ("rope.partial", Rotary::partial(Size::fixed(), 4, 100.0, Pairing::HalfSplit)),
        ("rope.interleaved", Rotary::new(10_000.0, Pairing::Interleaved)),
    ];
    for (name, rotary) in cases {
        let rotation = rotary.at_positions(&positions());
        assert_stored(&rotation.forward(&heads), &expected(), name);
        assert_stored(
            &rotation.along::<1, _>(&heads.transpose::<1, 2>()).transpose::<1, 2>(),
            &expected(),
            name,
        );
    }
    Ok(())
}

#[test]
fn a_wrong_rope_says_why() {
    let rotation = rotary().at_positions(&positions());
    let three_rows = panic_message(|| rotation.forward(&Tensor::<shape![3, 5, 8]>::ones()));
    assert_contains(&three_rows, &["it is for 2 sequences, but is given 3"]);
    let too_wide =
        panic_message(|| Rotary::<Const<8>>::partial(Size::fixed(), 10, 100.0, Pairing::HalfSplit));
    assert_contains(&too_wide, &["cannot turn 10 features of 8"]);

    let scaled = |scaling| error_message(rotary().with_scaling(&scaling));
    assert_contains(&scaled(RopeScaling::Linear { factor: 0.0 }), &["factor", "above 0"]);
    let (short_factor, long_factor) = (vec![1.0; 4], vec![2.0; 3]);
    let long =
        RopeScaling::LongRope { short_factor, long_factor, original_context: 16, attention_factor: 1.0 };
    assert_contains(&scaled(long), &["4 pairs, but has 3 factors"]);
}

#[test]
fn t5_whisper_and_vit_have_the_hidden_states_of_transformers() -> Result<()> {
    let open = |name: &str| ModelFiles::open(fixture_file("../encoders").join(name));
    let texts = TextBatch::from_tokens(&[[5, 9, 2, 17]], 0)?;
    let t5 = T5::load(&open("t5")?, Precision::F32)?;
    assert_stored(&t5.encoder_states(&texts), &expected(), "t5.encoder");
    assert_stored(&t5.decoder_states(&texts, &texts.tokens), &expected(), "t5.decoder");

    let whisper = Whisper::load(&open("whisper")?, Precision::F32)?;
    let mel: Spectrograms = file("encoders/whisper").get("mel")?;
    assert_stored(&whisper.encoder_states(&mel), &expected(), "whisper.encoder");
    assert_stored(&whisper.decoder_states(&mel, &texts.tokens), &expected(), "whisper.decoder");

    let images: Images = file("encoders/vit").get("images")?;
    let states =
        |name| Ok::<_, Error>(ImageClassifier::load(&open(name)?, Precision::F32)?.hidden_states(&images));
    assert_stored(&states("vit")?.unwrap(), &expected(), "vit");
    assert!(states("resnet")?.is_none());
    Ok(())
}
