//! The registry, configs, and networks that are built from them.

use std::collections::BTreeSet;

use serde::Deserialize;
use shapewise::io::NamedTensors;
use shapewise::network::*;
use shapewise::prelude::*;

use crate::common::*;

fn build(toml: &str) -> Result<Network> {
    Network::new(&Config::from_toml(toml)?, &Registry::standard(), &mut Rng::new(0))
}

const CNN: &str = r#"
input = [2, 8, 8]
layers = [
    { type = "conv2d", outputs = 3, kernel = 3, padding = 1, bias = false, init = "he_normal" },
    { type = "batch_norm", momentum = 0.5 }, "relu", { type = "max_pool2d", kernel = 2 },
    { type = "dropout", rate = 0.25 }, "flatten", { type = "linear", inputs = 48, outputs = 4 },
]"#;

#[test]
fn a_config_trains_bit_for_bit_as_the_typed_model_does() -> Result<()> {
    let rng = &mut Rng::new(0);
    let conv = Conv2d::<2, 3, 3, 1, 1>::new(rng).init(Init::HeNormal, rng).without_bias();
    let (norm, dropout) = (BatchNorm::<Const<3>>::new().momentum(0.5), Dropout::new(0.25, rng));
    let mut typed =
        (conv, norm, Relu, MaxPool2d::<2>, dropout, Flatten::<Const<48>>::new(), Linear::<48, 4>::new(rng));
    let (x, y) = (normal(&[10, 2, 8, 8], rng), vector(&[0u8, 1, 2, 3, 0, 1, 2, 3, 0, 1]));
    let mut optimizer = AdamW::new(0.01).betas(0.8, 0.9).weight_decay(0.2).clip_norm(0.5).clip_value(0.1);
    optimizer = optimizer
        .schedule(Schedule::cosine(5, 0.1).warm_up(2))
        .group(ParamGroup::new(["*.bias"]).learning_rate(0.1));
    let batches = Batches::new((&x, &y), 4)?.shuffled(5);
    let trainer = Trainer::new(&mut typed, &mut optimizer, &batches).epochs(3).verbosity(Verbosity::Silent);
    let expected = trainer.fit(|model, (x, y)| cross_entropy(&model.forward(x), y))?;

    let training = Training::from_config(&Config::from_json(
        r#"{"loss": "cross_entropy", "epochs": 3, "batch_size": 4, "seed": 5, "verbosity": "silent", "optimizer": {
            "type": "adamw", "learning_rate": 0.01, "betas": [0.8, 0.9], "weight_decay": 0.2, "clip_norm": 0.5, "clip_value": 0.1,
            "schedule": {"type": "cosine", "steps": 5, "end": 0.1, "warm_up": 2}, "groups": [{"paths": ["*.bias"], "learning_rate": 0.1}]}}"#,
    )?)?;
    let mut network = build(CNN)?;
    assert_eq!(network.fit(&Registry::standard(), &training, &x, &y)?, expected);
    typed.set_training(false);
    assert_eq!((network.summary(), bits(&network.forward(&x))), (typed.summary(), bits(&typed.forward(&x))));
    Ok(())
}

#[test]
fn every_standard_layer_is_the_typed_one() -> Result<()> {
    type Typed = fn(&DynTensor, &mut Rng) -> DynTensor;
    type C<const N: usize> = Const<N>;
    let (sequence, image): (&[usize], &[usize]) = (&[4, 6], &[2, 4, 6]);
    let volume: &[usize] = &[2, 3, 4, 5];
    let cases: [(&str, &str, &[usize], Typed); 57] = [
        ("conv3d", "outputs = 4\nkernel = 2\ngroups = 2", volume, |x, rng| {
            GroupedConv3d::<2, 4, 2, 2>::new(rng).forward(x)
        }),
        ("conv_transpose1d", "outputs = 3\nkernel = 2", sequence, |x, rng| {
            ConvTranspose1d::<4, 3, 2>::new(rng).forward(x)
        }),
        (
            "conv_transpose2d",
            "outputs = 3\nkernel = 3\nstride = 2\npadding = 1\noutput_padding = 1",
            image,
            |x, rng| ConvTranspose2d::<2, 3, 3, 2, 1, 1>::new(rng).forward(x),
        ),
        ("conv_transpose3d", "outputs = 1\nkernel = 2\nstride = 2", volume, |x, rng| {
            ConvTranspose3d::<2, 1, 2, 2>::new(rng).forward(x)
        }),
        ("max_pool3d", "kernel = 2\nceil_mode = true", volume, |x, _| {
            x.max_pool(sizes![2, 2, 2], Ceil(Window::<2>))
        }),
        ("avg_pool3d", "kernel = 2", volume, |x, _| x.avg_pool(sizes![2, 2, 2], Window::<2>)),
        ("upsample2d", "mode = 'bilinear'", image, |x, _| x.upsample2d(Resampling::Bilinear)),
        ("group_norm", "groups = 2\neps = 0.5", sequence, |x, _| {
            GroupNorm::<C<2>, C<4>>::new().eps(0.5).forward(x)
        }),
        ("instance_norm", "affine = true", image, |x, _| InstanceNorm::<C<2>>::new().affine().forward(x)),
        ("swiglu", "hidden = 5", sequence, |x, rng| SwiGlu::<C<6>, C<5>>::new(rng).forward(x)),
        ("encoder_block", "heads = 2\nhidden = 5\npost_norm = true", sequence, |x, rng| {
            EncoderBlock::<C<6>, C<2>, C<5>>::new(0., rng).post_norm().forward(x)
        }),
        ("lstm", "hidden = 5\nlayers = 2\ndropout = 0.5", sequence, |x, rng| {
            Lstm::<C<6>, C<5>>::new(2, rng).dropout(0.5, rng).forward(x)
        }),
        ("lstm", "hidden = 5\nlayers = 2\nlast = true", sequence, |x, rng| {
            Lstm::<C<6>, C<5>>::new(2, rng).run(x, None, None).1.hidden.remove(1)
        }),
        ("gru", "hidden = 5\nbidirectional = true", sequence, |x, rng| {
            Gru::<C<6>, C<5>, Bidirectional>::new(1, rng).forward(x)
        }),
        ("gru", "hidden = 5\nlayers = 2\nbidirectional = true\nlast = true", sequence, |x, rng| {
            let (_, state) = Gru::<C<6>, C<5>, Bidirectional>::new(2, rng).run(x, None, None);
            state.hidden[2].cat::<1, _>(&state.hidden[3])
        }),
        ("relu6", "", sequence, |x, _| x.relu6()),
        ("selu", "", sequence, |x, _| x.selu()),
        ("mish", "", sequence, |x, _| x.mish()),
        ("hardsigmoid", "", sequence, |x, _| x.hardsigmoid()),
        ("hardswish", "", sequence, |x, _| x.hardswish()),
        ("leaky_relu", "", sequence, |x, _| x.leaky_relu(0.01)),
        ("leaky_relu", "slope = 0.3", sequence, |x, _| x.leaky_relu(0.3)),
        ("elu", "", sequence, |x, _| x.elu(1.0)),
        ("elu", "alpha = 0.5", sequence, |x, _| x.elu(0.5)),
        ("prelu", "", image, |x, _| x.leaky_relu(0.25)),
        ("upsample2d", "", image, |x, _| x.upsample2d(Resampling::Nearest)),
        ("linear", "outputs = 3", sequence, |x, rng| Linear::<6, 3>::new(rng).forward(x)),
        ("conv1d", "outputs = 3\nkernel = 2\nstride = 2", sequence, |x, rng| {
            Conv1d::<4, 3, 2, 2>::new(rng).forward(x)
        }),
        ("conv2d", "outputs = 3\nkernel = 2\ndilation = 2", image, |x, rng| {
            Convolution2d::<C<2>, C<3>, C<2>, C<2>, Window<1, 0, 2>>::new(rng).forward(x)
        }),
        ("max_pool1d", "kernel = 3\nstride = 2\npadding = 1", sequence, |x, _| x.max_pool1d::<3, 2, 1>()),
        ("avg_pool1d", "kernel = 2", sequence, |x, _| x.avg_pool1d::<2, 2, 0>()),
        ("max_pool2d", "kernel = 2", image, |x, _| x.max_pool2d::<2, 2, 0>()),
        ("avg_pool2d", "kernel = 2\nstride = 1", image, |x, _| x.avg_pool2d::<2, 1, 0>()),
        ("global_avg_pool2d", "", image, |x, _| GlobalAvgPool2d.forward(x)),
        ("flatten", "", image, |x, _| x.flatten_from::<1, C<48>>()),
        ("reshape", "sizes = [3, 8]", sequence, |x, _| x.reshape_sized(Sizes::any([3, 3, 8]))),
        ("layer_norm", "eps = 0.5", sequence, |x, _| LayerNorm::<C<6>>::new().eps(0.5).forward(x)),
        ("rms_norm", "", sequence, |x, _| RmsNorm::<C<6>>::new().forward(x)),
        ("batch_norm", "eps = 0.5", image, |x, _| BatchNorm::<C<2>>::new().eps(0.5).forward(x)),
        ("dropout", "rate = 0.5", sequence, |x, rng| Dropout::new(0.5, rng).forward(x)),
        ("embedding", "ids = 9\nwidth = 2", sequence, |x, rng| {
            Embedding::<C<9>, C<2>>::new(rng).forward(&x.cast::<u8>())
        }),
        ("learned_positions", "", sequence, |x, rng| LearnedPositions::<C<4>, C<6>>::new(rng).forward(x)),
        ("self_attention", "heads = 2", sequence, |x, rng| {
            CrossAttention::<C<6>, C<2>>::new(rng).forward(x, x)
        }),
        ("causal_self_attention", "heads = 3", sequence, |x, rng| {
            CausalSelfAttention::<C<6>, C<3>>::new(rng).forward(x)
        }),
        ("feed_forward", "hidden = 5", sequence, |x, rng| FeedForward::<C<6>, C<5>>::new(rng).forward(x)),
        ("decoder_block", "heads = 2\nhidden = 5\ndropout = 0.5", sequence, |x, rng| {
            DecoderBlock::<C<6>, C<2>, C<5>>::new(0.5, rng).forward(x)
        }),
        ("decoder", "layers = 2\nheads = 2\nhidden = 5", sequence, |x, rng| {
            Decoder::<C<6>, C<2>, C<5>>::new(2, 0., rng).forward(x)
        }),
        ("op", "name = 'cumsum'", sequence, |x, _| x.cumsum::<-1>()),
        ("relu", "", sequence, |x, _| x.relu()),
        ("gelu", "", sequence, |x, _| x.gelu()),
        ("gelu_tanh", "", sequence, |x, _| x.gelu_tanh()),
        ("silu", "", sequence, |x, _| x.silu()),
        ("sigmoid", "", sequence, |x, _| x.sigmoid()),
        ("tanh", "", sequence, |x, _| x.tanh()),
        ("softplus", "", sequence, |x, _| x.softplus()),
        ("softmax", "", sequence, |x, _| x.softmax::<-1>()),
        ("log_softmax", "", sequence, |x, _| x.log_softmax::<-1>()),
    ];
    let tested = BTreeSet::from_iter(cases.iter().map(|&(name, ..)| name));
    assert_eq!(Registry::standard().layers.names().collect::<BTreeSet<_>>(), tested);
    for (name, settings, input, typed) in cases {
        let network = build(&format!("input = {input:?}\n[[layers]]\ntype = '{name}'\n{settings}"))?;
        let x = normal(&[&[3], input].concat(), &mut Rng::new(1));
        let x = if name == "embedding" { x.abs().round() } else { x };
        let expected = typed(&x, &mut Rng::new(0));
        assert_eq!(
            (bits(&network.forward(&x)), network.output_sizes()),
            (bits(&expected), &expected.sizes()[1..]),
            "{name}"
        );
    }
    Ok(())
}

#[test]
fn ops_and_losses_run_by_name() -> Result<()> {
    let (registry, a, b) = (Registry::standard(), tensor(&[1f32, 2.], &[1, 2]), tensor(&[3f32, 5.], &[2, 1]));
    let matmul = registry.ops.get("matmul")?;
    assert_values(&matmul.forward(&[&a, &b])?, &[13.]);
    let gradients = matmul.backward(&[&a, &b], &tensor(&[10.], &[1, 1]))?;
    assert_eq!([values(&gradients[0]), values(&gradients[1])], [[30., 50.], [10., 20.]]);
    assert_contains(&error_message(matmul.forward(&[&a])), &["takes 2 inputs, but is given 1"]);
    assert_contains(
        &error_message(matmul.forward(&[&a, &a])),
        &["the left has 2 columns, the right has 1 rows"],
    );
    assert_contains(&error_message(matmul.backward(&[&a, &b], &a)), &["its result is [1, 1]", "[1, 2]"]);

    let (p, q, label) = (vector(&[0.25f32, 0.5]), vector(&[0.5f32, 3.]), tensor(&[1f32], &[]));
    let losses = [
        ("mse", &q, mse_loss(&p, &q)),
        ("l1", &q, l1_loss(&p, &q)),
        ("huber", &q, huber_loss(&p, &q, 1.)),
        ("binary_cross_entropy", &q, binary_cross_entropy(&p, &q)),
        ("binary_cross_entropy_with_logits", &q, binary_cross_entropy_with_logits(&p, &q)),
        ("kl_div", &q, kl_div_loss(&p, &q)),
        ("cross_entropy", &label, cross_entropy(&p, &Tensor::new(1u8))),
        ("nll", &label, nll_loss(&p, &Tensor::new(1u8))),
    ];
    assert_eq!(registry.losses.names().count(), losses.len());
    for (name, target, expected) in losses {
        assert_eq!(bits(&registry.losses.get(name)?.forward(&p, target)?), bits(&expected), "{name}");
    }
    for (label, cause) in
        [(0.5, "whole numbers that fit i64, but one is 0.5"), (f32::NAN, "is NaN"), (2., "index 2 is out")]
    {
        assert_contains(
            &error_message(registry.losses.get("cross_entropy")?.forward(&p, &tensor(&[label], &[]))?.item()),
            &[cause],
        );
    }
    let smoothed =
        registry.loss(&Config::of("cross_entropy").set("label_smoothing", 0.3))?.forward(&p, &label)?;
    assert_eq!(bits(&smoothed), bits(&CrossEntropy::new().label_smoothing(0.3).loss(&p, &Tensor::new(1u8))));
    assert_eq!(
        bits(&registry.loss(&Config::of("huber").set("delta", 0.1))?.forward(&p, &q)?),
        bits(&huber_loss(&p, &q, 0.1))
    );
    Ok(())
}

#[test]
fn rmsprop_and_a_positive_weight_are_named() -> Result<()> {
    let registry = Registry::standard();
    let loss = registry.loss(&Config::of("binary_cross_entropy_with_logits").set("positive_weight", 3))?;
    // At a logit of 0, a positive costs 3 ln 2 and a negative ln 2.
    assert_values(
        &loss.forward(&vector(&[0., 0.]), &vector(&[1., 0.]))?.into_dyn(),
        &[2. * std::f64::consts::LN_2],
    );

    let mut optimizer =
        registry.optimizer(&Config::of("rmsprop").set("learning_rate", 0.1).set("alpha", 0.75))?;
    let mut weight = Param::new(Tensor::new([1f32]));
    let (_, grads) = value_and_grad(&weight, |weight| weight.tensor().sum_all() * 4.);
    optimizer.step(&mut weight, grads)?;
    // The mean square is 16 / 4, so the step is 0.1 * 4 / 2.
    assert_values(&weight.tensor().into_dyn(), &[0.8]);
    Ok(())
}

#[test]
fn the_settings_of_convolutions_norms_and_recurrent_layers_are_checked() {
    let cases = [
        (
            "[4, 6]",
            "type = 'conv1d', outputs = 3, kernel = 2, groups = 2",
            "3 channels do not split into 2 groups",
        ),
        (
            "[4, 6]",
            "type = 'conv1d', outputs = 3, kernel = 2, output_padding = 1",
            "only a transposed convolution",
        ),
        (
            "[4, 6]",
            "type = 'conv_transpose1d', outputs = 3, kernel = 2, output_padding = 1",
            "must be below the stride",
        ),
        (
            "[4, 6]",
            "type = 'conv_transpose1d', outputs = 3, kernel = 2, stride = 0",
            "must each be at least 1",
        ),
        ("[4, 6]", "type = 'conv3d', outputs = 3, kernel = 2", "[channels, depth, height, width]"),
        ("[4, 6]", "type = 'group_norm', groups = 3", "4 channels do not split into 3 groups"),
        ("[1, 4, 6]", "type = 'upsample2d', mode = 'cubic'", "unknown variant `cubic`"),
        ("[4]", "type = 'lstm', hidden = 3", "[length, width]"),
        ("[4, 6]", "type = 'gru', hidden = 3, layers = 2001", "the limit is 2000"),
    ];
    for (input, layer, problem) in cases {
        assert_contains(
            &error_message(build(&format!("input = {input}\nlayers = [{{ {layer} }}]"))),
            &[problem],
        );
    }
}

#[test]
fn a_registry_is_a_value_whose_names_are_checked() -> Result<()> {
    let (mut registry, untouched) = (Registry::standard(), Registry::standard());
    let double = OpPlugin::new(|x: &DynTensor| x * 2.);
    let relu = |registry: &Registry| registry.ops.get("relu")?.forward(&[&vector(&[-1.])])?.item();
    // It shadows the standard one, but not one of the program's own.
    registry.ops.add("relu", double)?;
    let triple = OpPlugin::new(|x: &DynTensor| x * 3.);
    assert_contains(
        &error_message(registry.ops.add("relu", triple.clone())),
        &["the op `relu` is registered already", "`replace`"],
    );
    assert_eq!(relu(&registry)?, -2.);
    assert!(registry.ops.replace("relu", triple).is_some());
    assert_eq!((relu(&registry)?, relu(&untouched)?), (-3., 0.));
    assert_eq!(registry.optimizers.names().collect::<Vec<_>>(), ["adam", "adamw", "muon", "rmsprop", "sgd"]);
    for (name, closest) in [("MSE", "`mse`, "), ("crossentropy", "`cross_entropy`, "), ("kl", "`kl_div`, ")] {
        assert_contains(
            &error_message(registry.losses.get(name)),
            &[&format!("no loss is registered as `{name}`; the closest are {closest}")],
        );
    }
    assert_contains(&error_message(Registry::empty().layers.get("linear")), &["there are none"]);
    Ok(())
}

#[test]
fn a_mistake_in_a_network_is_named_with_its_place() {
    let cases: [(&str, &str, &[&str]); 14] = [
        (
            "inputs = 48",
            "inputs = 40",
            &[
                "line 6, column 51, at `layers[6]`: layer 6 (`linear`)",
                "takes 40 features, but its input has 48",
            ],
        ),
        ("kernel = 2", "kernel = 9", &["layer 3 (`max_pool2d`)", "a kernel of 9 does not fit an axis of 8"]),
        ("[2, 8, 8]", "[8, 8]", &["layer 0 (`conv2d`)", "[channels, height, width], but is given [8, 8]"]),
        ("\"relu\"", "\"rleu\"", &["line 5, column 46, at `layers[2]`", "`rleu`; the closest are `relu`"]),
        ("\"relu\"", "{ type = 'relu', slope = 1 }", &["at `layers[2].slope`", "unknown field `slope`"]),
        ("\"relu\"", "{ type = 'op', name = 'sqr' }", &["layer 2 (`op`)", "the closest are `sqrt`"]),
        ("\"relu\"", "{ type = 'op', name = 'add' }", &["layer 2 (`op`)", "takes 2 inputs"]),
        ("\"relu\"", "{ typ = 'relu' }", &["at `layers[2]`", "under `type`"]),
        (
            "outputs = 3",
            "outptus = 3",
            &[
                "line 4, column 24, at `layers[0].outptus`",
                "unknown field `outptus`, expected one of `inputs`, `outputs`",
            ],
        ),
        ("outputs = 3", "outputs = -3", &["at `layers[0].outputs`", "-3"]),
        ("outputs = 3,", "", &["layer 0 (`conv2d`): missing field `outputs`"]),
        ("0.25", "25", &["layer 4 (`dropout`)", "between 0 and 1, but is 25"]),
        ("input =", "inputs =", &["line 2, column 1", "unknown field `inputs`"]),
        ("0.25", "0,25", &["line 6", "not valid TOML"]),
    ];
    for (right, wrong, parts) in cases {
        assert_contains(&error_message(build(&CNN.replace(right, wrong))), parts);
    }
    assert_contains(&error_message(build("input = [2]\nlayers = []")), &["at least one layer"]);
    assert_contains(
        &error_message(build("input = [7]\nlayers = [{ type = 'op', name = 'transpose' }]")),
        &["does not keep the batch"],
    );
    assert_contains(
        &error_message(build(CNN).unwrap().try_forward(&Tensor::<shape![1, 3, 8, 8]>::zeros())),
        &["layer 0 (`conv2d`)", "has 3"],
    );
}

#[test]
fn files_read_alike_with_a_bom_and_crlf() {
    let json = "{\n  \"input\": [2],\n  \"layers\": [\n    {\"type\": \"linear\", \"outputs\": 3}\n  ]\n}\n";
    let toml = "# é\ninput = [2]\n[[layers]]\n                       outputs = 3\ntype = \"linear\"\n";
    let (folder, expected) =
        (folder("configs"), Config::network([2], [Config::of("linear").set("outputs", 3)]));
    for (name, text) in [("a.json", json), ("a.toml", toml), ("json.cfg", json), ("toml", toml)] {
        for text in [text.to_owned(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
            let read = |text: &str| {
                std::fs::write(folder.join(name), text).map(|()| Config::open(folder.join(name))).unwrap()
            };
            assert_eq!(read(&text).unwrap(), expected);
            let misspelt = Network::new(
                &read(&text.replace("outputs", "outpts")).unwrap(),
                &Registry::standard(),
                &mut Rng::new(0),
            );
            assert_contains(
                &error_message(misspelt),
                &[&format!("{name}, line 4, column 24, at `layers[0].outpts`")],
            );
        }
    }
    assert_contains(
        &error_message(Config::from_json("{\n\"input\": [2,]}")),
        &["config, line 2, column 13: it is not valid JSON"],
    );
    assert_contains(
        &error_message(Config::from_json("{\"a\": [{\"b\": 1,\n\"b\": 2}]}")),
        &["line 2", "`b` is given twice"],
    );
    assert_contains(
        &error_message(Config::from_toml("[a]\nclip_norm = inf")),
        &["line 2, column 1, at `a.clip_norm`", "finite"],
    );
    std::fs::write(folder.join("wide.json"), b"\xff\xfe{\0}\0").unwrap();
    assert_contains(&error_message(Config::open(folder.join("wide.json"))), &["wide.json", "UTF-8"]);
}

#[test]
fn a_mistake_in_training_is_named_before_any_step() {
    const TRAINING: &str =
        "loss = 'mse'\nepochs = 2\n[optimizer]\ntype = 'sgd'\nlearning_rate = 0.1\nmomentum = 0.5\n";
    let mut network = build("input = [2]\nlayers = [{ type = 'linear', outputs = 1 }]").unwrap();
    let before = weights(&network);
    let mut refusal = |text: &str, inputs: &[usize], targets: &[usize]| {
        let [x, y] = [inputs, targets].map(|sizes| DynTensor::<f32>::ones_sized(Sizes::any(sizes)));
        let training = Training::from_config(&Config::from_toml(text).unwrap());
        error_message(training.and_then(|training| network.fit(&Registry::standard(), &training, &x, &y)))
    };
    let cases: [(&str, &str, &[&str]); 9] = [
        ("mse", "msee", &["line 1, column 1", "the closest are `mse`"]),
        ("sgd", "adan", &["line 3", "the closest are `adam`"]),
        ("epochs", "epocs", &["line 2", "unknown field `epocs`"]),
        ("learning_rate", "lr", &["line 5, column 1, at `optimizer.lr`", "`learning_rate`"]),
        ("0.5", "1.5", &["the optimizer `sgd`: the momentum must be"]),
        ("0.1", "-0.1", &["the learning rate must be"]),
        ("momentum = 0.5", "[optimizer.schedule]\ntype = 'constant'\nwarmup = 5", &["line 8", "`warmup`"]),
        ("momentum = 0.5", "groups = [{ paths = ['head'] }]", &["`head` matches no parameter"]),
        ("epochs = 2", "batch_size = 0", &["the batch size must be at least 1"]),
    ];
    cases.iter().for_each(|(right, wrong, parts)| {
        assert_contains(&refusal(&TRAINING.replace(right, wrong), &[4, 2], &[4, 1]), parts)
    });
    assert_contains(
        &refusal(TRAINING, &[4, 3], &[4, 1]),
        &["layer 0 (`linear`)", "takes 2 features, but its input has 3"],
    );
    assert_contains(
        &refusal(TRAINING, &[4, 3, 2], &[4, 3, 1]),
        &["examples like [2], but is given [4, 3, 2]"],
    );
    assert_contains(&refusal(TRAINING, &[4, 2], &[4]), &["the loss `mse`", "[4, 1] and [4]"]);
    assert_contains(&refusal(TRAINING, &[4, 2], &[5, 1]), &["different numbers of examples"]);
    assert_contains(&refusal(TRAINING, &[0, 2], &[0, 1]), &["training batches must be at least 1"]);
    assert_eq!(weights(&network), before);
}

/// A typed model with a network in it.
#[derive(Module)]
struct Residual {
    inner: Network,
    gain: Param<shape![3]>,
}

#[derive(Deserialize)]
struct ResidualSettings {
    gain: f32,
}

/// Keeps more state than a parameter has elements, and some of it in another shape.
#[derive(Deserialize)]
struct Lookback {}

impl UpdateRule for Lookback {
    fn name(&self) -> &str {
        "lookback"
    }

    fn initial_state(&self, sizes: &[usize]) -> Vec<(&'static str, DynTensor)> {
        vec![
            ("last_weights", Tensor::zeros_sized(Sizes::any(sizes))),
            ("energy", Tensor::ones_sized(Sizes::any([]))),
        ]
    }

    fn update(
        &self,
        step: &Step,
        weights: &DynTensor,
        gradient: &DynTensor,
        state: &mut [DynTensor],
    ) -> DynTensor {
        let last = std::mem::replace(&mut state[0], weights.clone());
        state[1] = &state[1] + gradient.square().sum_all();
        weights - gradient * step.learning_rate as f32 / state[1].sqrt()
            + (weights - last) * (0.1 / step.count as f32)
    }
}

fn extended() -> Registry {
    let build = |settings: ResidualSettings, context: &mut LayerContext| {
        let config = Config::network(
            [3],
            [Config::of("linear").set("outputs", 3), Config::of("dropout").set("rate", 0.2)],
        );
        let inner = Network::new(&config, context.registry, context.rng)?;
        Ok(Residual { inner, gain: Param::new(Tensor::full(settings.gain)) })
    };
    let forward = |layer: &Residual, x: &Tensor<shape![Batch, 3]>| {
        x + layer.inner.forward(x).fit::<shape![Batch, 3]>() * layer.gain.tensor()
    };
    let mut registry = Registry::standard();
    registry.layers.add("residual", LayerPlugin::new(build, forward)).unwrap();
    registry.optimizers.add("lookback", OptimizerPlugin::new(Ok::<Lookback, _>)).unwrap();
    registry
}

fn residual_network(width: usize, residual: Config) -> Result<Network> {
    let layers = [Config::of("linear").set("outputs", width), Config::of("batch_norm"), residual];
    Network::new(&Config::network([2], layers), &extended(), &mut Rng::new(0))
}

fn trained_from(seed: u64, epochs: usize, checkpoint: &std::path::Path) -> Result<Network> {
    let (rng, mut network) = (&mut Rng::new(1), residual_network(3, Config::of("residual").set("gain", 1))?);
    if seed != 1 {
        network.parameters()[0].1.set(&normal(&[3, 2], &mut Rng::new(seed)))?;
    }
    let training =
        Training::new(Config::of("lookback").set("learning_rate", 0.3), "mse").verbosity(Verbosity::Silent);
    let training = training.epochs(epochs).batch_size(4).only_full().checkpoint(checkpoint, 100);
    network.fit(&extended(), &training, &normal(&[9, 2], rng), &normal(&[9, 3], rng))?;
    Ok(network)
}

#[test]
fn a_typed_layer_is_checked_like_any_other() {
    let residual = || Config::of("residual").set("gain", 1);
    assert_contains(
        &error_message(residual_network(5, residual())),
        &["layer 2 (`residual`)", "must be 3", "is 5"],
    );
    // Its settings do not ask serde to refuse unknown fields.
    assert_contains(
        &error_message(residual_network(3, residual().set("gian", 2))),
        &["`layers[2].gian`", "unknown field `gian`"],
    );
    let paths: Vec<String> =
        residual_network(3, residual()).unwrap().parameters().into_iter().map(|(path, _)| path).collect();
    assert_eq!(paths[4..], ["2.inner.0.weight", "2.inner.0.bias", "2.gain"]);
}

#[test]
fn a_custom_optimizer_resumes_bit_for_bit_in_a_new_process() -> Result<()> {
    if let Some(path) = child_path() {
        // From other weights, so that only the checkpoint can lead to the same end.
        return trained_from(9, 4, &path).map(drop);
    }
    let folder = folder("custom_resumed");
    trained_from(1, 4, &folder.join("whole"))?;
    trained_from(1, 2, &folder.join("halves"))?;
    let read = |name: &str| std::fs::read(folder.join(name)).unwrap();
    assert!(child("", &folder.join("halves")).output().unwrap().status.success());
    assert!(read("halves") == read("whole"));

    // Its tensors would fit.
    let mut other = residual_network(3, Config::of("residual").set("gain", 2))?;
    let training = Training::new(Config::of("lookback").set("learning_rate", 0.3), "mse")
        .checkpoint(folder.join("whole"), 1);
    let refused =
        other.fit(&extended(), &training, &Tensor::<shape![2, 2]>::ones(), &Tensor::<shape![2, 3]>::ones());
    assert_contains(&error_message(refused), &["whole: it is of another run", "\"gain\":1"]);
    Ok(())
}

#[test]
fn a_saved_network_is_rebuilt_through_the_registry() -> Result<()> {
    let (folder, x) = (folder("saved_network"), normal(&[5, 2], &mut Rng::new(2)));
    let (network, path) = (trained_from(1, 2, &folder.join("run"))?, folder.join("network"));
    network.save(&path)?;
    let loaded = Network::load(&path, &extended())?;
    assert_eq!((bits(&loaded.forward(&x)), loaded.config()), (bits(&network.forward(&x)), network.config()));
    assert_contains(
        &error_message(Network::load(&path, &Registry::standard())),
        &["saved_network/network", "no layer is registered as `residual`"],
    );

    // This file was written once, by the lines above. It must never be written again.
    let version_1 = Network::load(fixture_file("network_v1.safetensors"), &extended())?;
    assert_near("version 1", &values(&version_1.forward(&x)), &values(&network.forward(&x)), 1e-5, 0.);

    let mut bytes = std::fs::read(&path).unwrap();
    *bytes.iter_mut().nth_back(9).unwrap() ^= 1;
    std::fs::write(&path, bytes).unwrap();
    assert_contains(&error_message(Network::load(&path, &extended())), &["checksum"]);
    assert_contains(
        &error_message(Network::load(folder.join("run"), &extended())),
        &["holds no architecture"],
    );
    NamedTensors::new().with_metadata("shapewise.network", "3").save_safetensors(&path)?;
    assert!(matches!(Network::load(&path, &extended()), Err(Error::NewerFormat { found: 3, .. })));
    Ok(())
}

#[test]
fn ids_and_labels_that_f32_would_round_are_errors() -> Result<()> {
    let mut registry = Registry::standard();
    let last_bit = |(): &(), ids: &DynTensor<i64>| (ids % 2).cast::<f32>();
    registry.layers.add("last_bit", LayerPlugin::new(|(), _| Ok(()), last_bit))?;
    let network = Network::new(&Config::network([1], [Config::of("last_bit")]), &registry, &mut Rng::new(0))?;
    let run = |id: i64| network.forward(&Tensor::new([[id]])).to_vec();
    assert_eq!(run((1 << 24) - 1)?, [1.]);
    for id in [(1 << 24) + 1, -(1 << 24) - 1, (1 << 40) + 1] {
        assert_contains(&error_message(run(id)), &["exact only below 2^24"]);
    }
    Ok(())
}
