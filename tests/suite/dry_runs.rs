//! What a GPU would launch, as a dry run tells it.

use shapewise::models::{LanguageModel, Llama, Tokens};
use shapewise::network::Config;
use shapewise::nn::{Gru, Lstm};
use shapewise::prelude::*;
use shapewise::shape::Dyn;
use shapewise::train::TrainStep;
use shapewise::{KernelProfile, Profile};

use crate::common::*;

fn h200() -> Device {
    "dry:h200".parse().unwrap()
}

fn launches<R>(work: impl FnOnce() -> Result<R>) -> Vec<KernelProfile> {
    let (result, profile) = Profile::record(work);
    result.unwrap();
    profile.estimated_launches().to_vec()
}

/// It takes no memory on the host.
fn filled(sizes: &[usize], device: Device) -> DynTensor {
    let x = on(device, &vector(&[1f32])) + DynTensor::<f32>::arange_sized(Sizes::any(sizes));
    x.eval().map(|()| x).unwrap()
}

#[test]
fn a_launch_has_its_bytes_and_its_operations() {
    let x = filled(&[4096, 4096], h200().with_tf32());
    let [_, product, sum] = &launches(|| (x.matmul(&x).exp() + &x).eval())[..] else {
        panic!("not three launches")
    };
    let (bytes, operations) = (4. * 4096. * 4096., 2. * 4096f64.powi(3));
    assert_eq!((product.library, product.flops, product.bytes), (Some("cuBLASLt"), operations, 2. * bytes));
    assert_eq!((sum.library, sum.bytes), (None, 3. * bytes));
}

#[test]
fn an_h100s_estimates_are_near_its_measured_times() {
    let h100: Device = "dry:h100".parse().unwrap();
    let product = |device: Device, rows: usize, depth: usize, cols: usize| {
        let (x, y) = (filled(&[rows, depth], device), filled(&[depth, cols], device));
        launches(|| x.matmul(&y).eval()).pop().unwrap()
    };
    let x = filled(&[1 << 28], h100);
    let cases = [
        ("a loop at 2.95 TB/s", launches(|| x.exp().eval()).pop().unwrap(), 728.),
        ("a matmul in bf16", product(h100.with_mixed_precision(), 50304, 16384, 768), 1600.),
        ("a matmul in f32", product(h100, 16384, 3072, 768), 1546.),
        ("a thin matmul in f32", product(h100, 2048, 8192, 8), 55.),
    ];
    for (name, launch, measured) in cases {
        let estimated = launch.time.as_secs_f64() * 1e6;
        assert!((estimated / measured - 1.).abs() < 0.15, "{name}: {estimated} µs against {measured}");
    }
}

#[test]
fn a_recurrent_layer_takes_one_launch_each_way_or_else_two_for_each_step() {
    let count = |card: &str, hidden: usize, steps: usize| {
        let (device, rng) = (Device::dry(card).unwrap(), &mut Rng::new(0));
        let [inputs, hidden] = [8, hidden].map(Dyn::size);
        let mut layers: (Lstm<Dyn, Dyn>, Gru<Dyn, Dyn>) =
            (Lstm::new_sized(inputs, hidden, 1, rng), Gru::new_sized(hidden, hidden, 1, rng));
        layers.to_device(device).unwrap();
        let x = filled(&[32, steps, 8], device);
        let all =
            launches(|| value_and_grad(&layers, |layers| layers.forward(&x).square().sum_all()).1.eval());
        all.iter().filter(|launch| launch.name.starts_with("lstm") || launch.name.starts_with("gru")).count()
    };
    for (card, hidden) in [("h100", 128), ("a100", 128), ("t4", 100), ("h100", 5)] {
        // The transposed weights may take a launch too.
        assert!((4..=6).contains(&count(card, hidden, 100)), "{hidden} units on {card}");
    }
    for (card, hidden, passes) in [("h100", 512, 4), ("t4", 128, 3)] {
        // The GRU's gradient needs less shared memory than the other three passes.
        let for_a_step = (count(card, hidden, 100) - count(card, hidden, 50)) / 50;
        assert_eq!(for_a_step, 2 * passes, "{hidden} units on {card}");
    }
}

/// Those of the three passes of a convolution that is followed by a bias and a ReLU, on images with their channels last.
fn convolution_launches(
    device: Device,
    filters: [usize; 4],
    [stride, groups]: [usize; 2],
) -> Vec<KernelProfile> {
    let x = filled(&[16, 32, 32, filters[1] * groups], device).permute::<axes![0, 3, 1, 2]>();
    let (w, bias) = (filled(&filters, device), filled(&[filters[0], 1, 1], device));
    let windows = [DynWindow::new(stride, filters[2] / 2, 1); 2];
    let layer = |x: &DynTensor, w: &DynTensor| (x.try_conv(w, &windows, groups).unwrap() + &bias).relu();
    launches(|| eval(grad([&x, &w], |[x, w]| layer(x, w).square().sum_all())))
}

#[test]
fn only_wide_convolutions_go_to_cudnn() {
    let (exact, mixed) = (h200(), h200().with_mixed_precision());
    let cases: [(&str, Device, [usize; 4], [usize; 2], &[&str]); 8] = [
        ("depthwise", exact, [96, 1, 3, 3], [1, 96], &[]),
        ("depthwise with a multiplier", mixed, [96, 1, 7, 7], [2, 48], &[]),
        ("narrow groups", mixed, [128, 4, 3, 3], [1, 32], &[]),
        ("1 x 1 in f32", exact, [96, 16, 1, 1], [1, 1], &["cuBLASLt"; 3]),
        ("thin 1 x 1", mixed, [96, 16, 1, 1], [1, 1], &["cuBLASLt"]),
        ("strided 1 x 1", mixed, [128, 64, 1, 1], [2, 1], &[]),
        ("a first layer, whose input seldom needs a gradient", mixed, [64, 3, 7, 7], [2, 1], &["cuDNN"]),
        ("wide", mixed, [64, 64, 3, 3], [1, 1], &["cuDNN"; 3]),
    ];
    for (name, device, filters, settings, expected) in cases {
        let launches = convolution_launches(device, filters, settings);
        assert_eq!(Vec::from_iter(launches.iter().filter_map(|launch| launch.library)), expected, "{name}");
    }
}

#[test]
fn a_depthwise_convolution_runs_its_epilogue_without_storing_its_sums() {
    let x = filled(&[16, 32, 32, 96], h200()).permute::<axes![0, 3, 1, 2]>();
    let (w, bias) = (filled(&[96, 1, 3, 3], h200()), filled(&[96, 1, 1], h200()));
    let y = (x.try_conv(&w, &[DynWindow::new(1, 1, 1); 2], 96).unwrap() + bias).relu();
    let [_, fused] = &launches(|| y.eval())[..] else { panic!("not one launch after the parameters") };
    assert_eq!(fused.bytes, 4. * 96. * (2. * 16. * 32. * 32. + 9. + 1.));
}

#[test]
fn a_first_layers_images_are_padded_once_for_both_passes() {
    let device = h200().with_mixed_precision();
    let (x, w) = (filled(&[16, 3, 224, 224], device), filled(&[64, 3, 7, 7], device));
    let launches = launches(|| grad(&w, |w| x.conv2d(w, Window::<2, 3>).square().sum_all()).eval());
    let large = launches.iter().filter(|launch| launch.bytes > 4e6 && !launch.name.starts_with("conv"));
    let names = Vec::from_iter(large.map(|launch| &launch.name));
    assert!(matches!(names[..], [name] if name.starts_with("pad_images 16x3x224x224")), "{names:?}");
}

#[test]
fn it_knows_its_cards_and_their_memory() {
    assert_eq!(h200().to_string(), "dry:h200");
    assert_contains(&error_message("dry:h201".parse::<Device>()), &["`h201`", "h100, h200, a100, t4"]);
    let huge = on(h200(), &vector(&[1f32])) + DynTensor::<f32>::arange_sized(Sizes::any([40_000_000_000]));
    assert_contains(&error_message(huge.eval()), &["cannot allocate"]);
}

#[test]
fn the_casts_the_norm_and_the_update_take_a_few_launches_for_any_number_of_parameters() {
    let others = |layers: usize| {
        let (device, rng) = (h200().with_mixed_precision(), &mut Rng::new(0));
        let mut model: Vec<Linear<256, 256>> = (0..layers).map(|_| Linear::new(rng).without_bias()).collect();
        model.to_device(device).unwrap();
        let (x, mut optimizer) = (filled(&[512, 256], device), AdamW::new(1e-3).clip_norm(1.));
        let mut step = TrainStep::new(&mut model, &mut optimizer, |model, x: &DynTensor| {
            model.iter().fold(x.clone(), |x, layer| layer.forward(&x)).square().mean_all()
        });
        step.call(&x).unwrap();
        let (products, others) =
            launches(|| step.call(&x)).into_iter().partition::<Vec<_>, _>(|launch| launch.library.is_some());
        assert_eq!(products.len(), 3 * layers - 1);
        others.len()
    };
    // One each for the run's parameters, the casts, the loss, its gradient and the update, and up to three for the norm.
    let counts = [4, 48].map(others);
    assert!(counts.iter().all(|&count| count <= 8), "{counts:?}");
}

#[test]
fn a_layer_decodes_a_token_in_five_launches() {
    let count = |layers: usize| {
        let config = format!(
            r#"{{"model_type": "llama", "vocab_size": 64, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": {layers},
                "num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 4096}}"#
        );
        let mut model = Llama::new(&Config::from_json(&config).unwrap(), &mut Rng::new(0)).unwrap();
        model.set_precision(Precision::BF16).and_then(|()| model.to_device(h200())).unwrap();
        let (mut decode, token) =
            (model.decode(4096), on(h200(), &Tokens::from_vec(vec![1], [1, 1]).unwrap()));
        (0..2).for_each(|_| drop(decode.step(&token).unwrap()));
        launches(|| decode.step(&token)).len()
    };
    assert_eq!(count(3) - count(2), 5);
}

#[test]
fn sixteen_sessions_take_one_pass_and_send_the_host_no_logits() -> Result<()> {
    use shapewise::models::Sampling;
    use shapewise::models::session::{Request, SessionBatch};

    let mut model = crate::decoders::load(crate::decoders::decoder_fixture("qwen3"))?;
    model.to_device(h200())?;
    let model = std::sync::Arc::from(model);
    let step = |sessions: u32| {
        let mut batch = SessionBatch::new(std::sync::Arc::clone(&model));
        for token in 0..sessions {
            batch.join(crate::sessions::session(&model, &[token]), Request::new(9, Sampling::greedy()));
        }
        batch.step().unwrap();
        launches(|| batch.step().map(|events| assert_eq!(events.len(), sessions as usize)))
    };
    let count = |launches: &[KernelProfile], name: &str| {
        launches.iter().filter(|launch| launch.name.contains(name)).count()
    };
    let (one, sixteen) = (step(1), step(16));
    // The fixture has two layers. The greedy choice is a loop with a `max` and a `min`.
    assert_eq!(
        [count(&one, "paged_attention 1x1x"), count(&sixteen, "paged_attention 16x1x")],
        [2, 2],
        "{sixteen:#?}"
    );
    assert!(sixteen.len() < 3 * one.len() && count(&sixteen, " min") > 0, "{sixteen:#?}");
    Ok(())
}

#[test]
fn the_time_of_a_scatter_is_linear_in_its_indices() {
    let time = |count: usize| {
        let (table, indices) = (filled(&[30_000, 4], h200()), filled(&[count], h200()).cast::<u32>());
        let all = launches(|| grad(&table, |table| table.gather_rows(&indices).square().sum_all()).eval());
        all.iter().map(|launch| launch.time.as_secs_f64()).sum::<f64>()
    };
    assert!(time(10_000_000) <= 10. * time(1_000_000));
}

#[test]
fn it_overwrites_no_file() {
    let (path, mut model) = (folder("dry_run").join("kept"), Linear::<2, 2>::new(&mut Rng::new(0)));
    std::fs::write(&path, "real").unwrap();
    model.to_device(h200()).unwrap();
    let progress = Progress::new(Rng::new(0));
    for result in [
        Checkpoint::save(&path, &model, &Sgd::new(0.1), &progress),
        model.save_weights(&path),
        shapewise::io::save_npy(&path, &model.weight.tensor()),
    ] {
        assert_contains(&error_message(result), &["not written", "dry run"]);
    }
    assert_eq!(std::fs::read(path).unwrap(), b"real");
}
