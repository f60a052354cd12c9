//! Attention over packed documents, and norms without weights (`tests/fixtures/make_packed.py`).

use std::path::{Path, PathBuf};

use shapewise::nn::Norm;
use shapewise::prelude::*;
use shapewise::{AttentionOptions, Profile};

use crate::common::*;

type Hidden = Const<12>;
type States = Tensor<shape![Batch, Seq, Hidden]>;

const EPS: f64 = 1e-3;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/packed/{name}.safetensors"))
}

fn from_pytorch(name: &str) -> DynTensor {
    TensorFile::open(fixture("expected")).unwrap().get(name).unwrap()
}

#[track_caller]
fn assert_as_in_pytorch<S: Shape>(name: &str, got: &Tensor<S>) {
    assert_near(
        &format!("{name} on {}", got.device()),
        &values(got),
        &values(&from_pytorch(name)),
        3e-5,
        1e-4,
    );
}

/// For each row, documents of these lengths. Their ids neither rise nor fall, and the first is 0.
fn ids_of(rows: &[&[usize]]) -> Ids {
    let mut ids = Vec::new();
    for lengths in rows {
        for (document, &len) in lengths.iter().enumerate() {
            ids.extend(std::iter::repeat_n((document as u32).wrapping_mul(0x9e37_79b9), len));
        }
    }
    let len = ids.len() / rows.len();
    Ids::from_vec(ids, [rows.len(), len]).unwrap()
}

fn block() -> TransformerBlock<Hidden, Const<4>> {
    let rng = &mut Rng::new(0);
    let attention = AttentionConfig::new(4, Size::fixed()).kv_heads(2).causal().without_bias();
    let attention = attention.build(Size::fixed(), rng).head_norms(RmsNorm::new().eps(EPS).without_weights());
    let mlp = MlpConfig::new(16, Activation::ReluSquared).without_bias().build(Size::fixed(), rng);
    let mut block = TransformerBlock::new(RmsNorm::new().eps(EPS).without_weights(), attention, mlp);
    block.load_weights(fixture("block")).unwrap();
    block
}

fn forward(block: &TransformerBlock<Hidden, Const<4>>, x: &States, ids: &Ids) -> States {
    let rotation = Rotary::new(100.0, Pairing::HalfSplit).at_positions(&Positions::in_documents(ids));
    block.forward_with(x, Some(&rotation), &AttentionOptions::new().documents(ids), None)
}

#[test]
fn norms_without_weights_match_pytorch_as_methods_and_as_layers() -> Result<()> {
    type Method = fn(&States) -> States;
    let cases: [(&str, Norm<Hidden>, Method); 2] = [
        ("rms_norm", RmsNorm::new().eps(EPS).without_weights().into(), |x| x.rms_norm::<-1>(EPS)),
        ("layer_norm", LayerNorm::new().eps(EPS).without_weights().into(), |x| x.layer_norm::<-1>(EPS)),
    ];
    for (name, layer, method) in cases {
        assert!(layer.parameters().is_empty());
        for device in devices() {
            let x: States = on(device, &from_pytorch("x")).typed()?;
            for norm in [&method as &dyn Fn(&States) -> States, &|x| layer.forward(x)] {
                assert_as_in_pytorch(name, &norm(&x));
                assert_as_in_pytorch(&format!("{name}.gradient"), &grad(&x, |x| norm(x).sin().sum_all()));
            }
        }
    }
    let x: States = from_pytorch("x").typed()?;
    assert_as_in_pytorch("rms_norm", &x.t().rms_norm::<1>(EPS).t());
    assert_as_in_pytorch("layer_norm", &vmap(&x, |row| row.t().layer_norm::<0>(EPS).t()));
    // The squares of these overflow f16.
    assert_values(&Tensor::new([3e3f32, -3e3]).cast::<f16>().rms_norm::<0>(EPS), &[1.0, -1.0]);
    Ok(())
}

#[test]
fn a_block_on_packed_documents_matches_pytorch_on_separate_ones() -> Result<()> {
    for device in devices() {
        let mut block = block();
        block.to_device(device)?;
        let x: States = on(device, &from_pytorch("x")).typed()?;
        let ids = on(device, &ids_of(&[&[3, 1, 5], &[7, 2]]));
        assert_as_in_pytorch("block", &forward(&block, &x, &ids));
        let (_, grads) = value_and_grad(&block, |block| forward(block, &x, &ids).sin().sum_all());
        assert_eq!(block.parameters().len(), 6);
        for (path, param) in block.parameters() {
            assert_as_in_pytorch(&path, &grads.get(&param).unwrap());
        }
    }
    Ok(())
}

#[test]
fn positions_start_again_in_each_document() {
    let ids = ids_of(&[&[3, 1, 2], &[6]]);
    let positions = Positions::in_documents(&ids).to_tensor(ids.size::<0>(), ids.size::<1>());
    assert_values(&positions, &[0., 1., 2., 0., 0., 1., 0., 1., 2., 3., 4., 5.]);
}

type Options = AttentionOptions<Any, Any, Any>;

/// The gradients of the three inputs, and the result.
fn both_passes(inputs: &[DynTensor; 3], options: &Options) -> Vec<DynTensor> {
    let attend = |[q, k, v]: &[DynTensor; 3]| q.attention_with(k, v, options);
    let mut results = grad(inputs, |inputs| attend(inputs).sin().sum_all()).to_vec();
    results.push(attend(inputs));
    eval(&results).unwrap();
    results
}

#[test]
fn documents_hide_what_a_mask_of_equal_ids_hides_under_every_other_option() {
    type With = fn(Options, Device) -> Options;
    fn lengths(device: Device) -> DynTensor<u32> {
        on(device, &tensor(&[11, 530], &[2, 1]))
    }
    let others: [(&str, With); 7] = [
        ("nothing", |options, _| options),
        ("causal", |options, _| options.causal()),
        ("window", |options, _| options.window(5)),
        ("dropout", |options, _| options.causal().window(70).dropout(0.3, &mut Rng::new(1))),
        ("soft cap", |options, _| options.soft_cap(1.5).scale(-0.5)),
        ("lengths", |options, device| options.causal().lengths(&lengths(device))),
        ("padded", |options, device| options.padded(&lengths(device))),
    ];
    let fastest = || vec![*cpus().last().unwrap()];
    let cases: [(&[&[usize]], _); 4] = [
        (&[&[1], &[1]], fastest()),
        (&[&[1, 1], &[2]], fastest()),
        (&[&[4, 1, 1, 14], &[17, 3]], devices()),
        (&[&[97, 1, 420, 64, 18], &[5, 560, 35]], fastest()),
    ];
    let rng = &mut Rng::new(0);
    for (rows, devices) in cases {
        let ids = ids_of(rows).into_dyn();
        let inputs = [4, 2, 2].map(|heads| normal(&[2, heads, ids.sizes()[1], 8], rng));
        let mask = ids.unsqueeze::<2>().eq(&ids.unsqueeze::<1>()).unsqueeze::<1>();
        for (name, with) in others {
            let expected =
                both_passes(&inputs, &with(AttentionOptions::new().mask(&mask).into_dyn(), Device::cpu()));
            for &device in &devices {
                let options = with(AttentionOptions::new().documents(&on(device, &ids)).into_dyn(), device);
                let got = both_passes(&inputs.each_ref().map(|input| on(device, input)), &options);
                for (got, expected) in got.iter().zip(&expected) {
                    assert_near(
                        &format!("{name} for {rows:?} on {device}"),
                        &values(got),
                        &values(expected),
                        2e-5,
                        2e-5,
                    );
                }
            }
        }
    }
}

#[test]
fn the_keys_of_a_distant_document_are_never_read() {
    const LEN: usize = 256;
    let rng = &mut Rng::new(1);
    let clean = [0; 3].map(|_| normal(&[1, 1, 3 * LEN, 8], rng));
    let ids = ids_of(&[&[LEN; 3]]).into_dyn();
    for device in cpus() {
        let ids = on(device, &ids);
        let options = AttentionOptions::new().documents(&ids).into_dyn();
        let clean = clean.each_ref().map(|input| on(device, input));
        // A weight of 0 would not hide a NaN.
        let is_last = ids.eq(&ids.at::<1>(3 * LEN - 1)).unsqueeze::<2>();
        let spoilt = clean.each_ref().map(|input| input.masked_fill(&is_last, f32::NAN));
        for (got, expected) in both_passes(&spoilt, &options).iter().zip(both_passes(&clean, &options)) {
            assert_eq!(bits(got)[..8 * LEN], bits(&expected)[..8 * LEN], "on {device}");
        }
    }
}

#[test]
fn documents_have_second_gradients_and_work_under_vmap() -> Result<()> {
    let rng = &mut Rng::new(2);
    let ids = ids_of(&[&[2, 3], &[1, 3, 1]]);
    let x: Tensor<shape![Batch, 2, Seq, 3], f64> = normal(&[2, 2, 5, 3], rng).cast().typed()?;
    let options = AttentionOptions::new().causal().documents(&ids);
    let mapped =
        vmap((&x, &ids), |(x, ids)| x.attention_with(x, x, &AttentionOptions::new().causal().documents(ids)));
    assert_near("vmap", &values(&mapped), &values(&x.attention_with(&x, &x, &options)), 1e-12, 0.0);
    gradcheck(&x, |x| grad(x, |x| x.attention_with(x, x, &options).sin().sum_all()).square().sum_all())
}

#[test]
fn a_compiled_step_follows_new_ids_with_no_new_plan() -> Result<()> {
    let x: States = from_pytorch("x").typed()?;
    let loss = |block: &_, (x, ids): &(States, Ids)| forward(block, x, ids).square().mean_all();
    let batches = [[&[9][..], &[4, 5]], [&[3, 1, 5], &[7, 2]], [&[1; 9], &[8, 1]], [&[2, 7], &[9]]]
        .map(|rows| ids_of(&rows));
    let (mut plain, mut optimizer) = (block(), Sgd::new(0.1));
    for ids in &batches {
        let (_, grads) = value_and_grad(&plain, |block| loss(block, &(x.clone(), ids.clone())));
        optimizer.step(&mut plain, grads)?;
    }
    let (mut compiled, mut optimizer) = (block(), Sgd::new(0.1));
    let mut step = TrainStep::new(&mut compiled, &mut optimizer, loss);
    for (at, ids) in batches.iter().enumerate() {
        let (result, profile) = Profile::record(|| step.call((&x, ids)));
        result?;
        assert!(at < 2 || profile.plans_compiled == 0, "{profile}");
    }
    let split = Ids::from_vec((0..18).map(|at| at % 2).collect(), [2, 9])?;
    assert!(matches!(step.call((&x, &split)), Err(Error::SplitDocument { .. })));
    drop(step);
    assert_near(
        "weights",
        &values(&forward(&compiled, &x, &batches[0])),
        &values(&forward(&plain, &x, &batches[0])),
        1e-5,
        1e-5,
    );
    Ok(())
}

#[test]
fn an_id_that_comes_back_is_an_error_on_every_device() {
    for device in devices() {
        let x = on(device, &Tensor::<shape![2, 1, 4, 2]>::ones());
        let attend = |ids: [[u32; 4]; 2]| {
            x.attention_with(&x, &x, &AttentionOptions::new().documents(&on(device, &Tensor::new(ids))))
                .eval()
        };
        // Another row may use the same ids.
        attend([[1, 1, 2, 0], [0, 2, 2, 1]]).unwrap();
        assert_contains(&error_message(attend([[1, 1, 2, 0], [0, 2, 2, 0]])), &["comes back", "packed.rs"]);
    }
}

#[test]
fn documents_that_do_not_fit_say_why() {
    let x = DynTensor::<f32>::ones_sized(Sizes::any([2, 2, 3, 4]));
    let documents =
        |sizes: &[usize]| AttentionOptions::new().documents(&DynTensor::zeros_sized(Sizes::any(sizes)));
    let cases: [(&[usize], &str); 4] = [
        (&[2, 4], "for 4 positions, but there are 3 queries"),
        (&[2, 1], "for 1 positions"),
        (&[3, 3], "[3, 3] to [2, 3]"),
        (&[], "documents"),
    ];
    for (sizes, part) in cases {
        assert_contains(&panic_message(|| x.attention_with(&x, &x, &documents(sizes))), &["documents", part]);
    }
    let through_a_cache = || KvCache::new(8).attend_with(&x, &x, &x, &documents(&[2, 3]));
    assert_contains(&panic_message(through_a_cache), &["no documents"]);
    let padded = AttentionOptions::new().causal().padded(&Tensor::new(2u32));
    assert_contains(&panic_message(|| x.attention_with(&x, &x, &padded)), &["padded", "causal"]);
    let empty = DynTensor::<f32>::ones_sized(Sizes::any([2, 2, 0, 4]));
    assert!(empty.attention_with(&empty, &empty, &documents(&[2, 0])).to_vec().unwrap().is_empty());
}

#[test]
fn a_gpu_holds_no_mask_for_documents() -> Result<()> {
    // The peak is that of the whole process, so a mask must be far larger than all that other tests hold.
    const LEN: usize = 1 << 18;
    let device: Device = "dry:h100+mixed".parse()?;
    let ids = on(device, &ids_of(&[&[LEN / 4; 4]])).into_dyn();
    let inputs = [0; 3].map(|_| on(device, &DynTensor::ones_sized(Sizes::any([1, 1, LEN, 16]))));
    let (_, profile) = Profile::record(|| {
        both_passes(&inputs, &AttentionOptions::new().causal().documents(&ids).into_dyn())
    });
    assert!((LEN..LEN * LEN / 16).contains(&profile.peak_bytes), "{profile}");
    Ok(())
}

#[derive(Module)]
struct Gpt2Sized {
    blocks: Vec<TransformerBlock<Const<768>, Const<64>>>,
    head: Dense<Const<768>, Const<50304>>,
}

#[test]
fn a_gpu_is_estimated_to_take_little_longer_on_packed_documents_than_on_separate_rows() -> Result<()> {
    let (device, rng): (Device, _) = ("dry:h100+mixed".parse()?, &mut Rng::new(0));
    let block = |_| {
        let attention = AttentionConfig::new(12, Size::fixed()).causal().build(Size::fixed(), rng);
        let mlp = MlpConfig::new(3072, Activation::GeluTanh).build(Size::fixed(), rng);
        TransformerBlock::new(RmsNorm::new(), attention, mlp)
    };
    let mut model = Gpt2Sized { blocks: (0..12).map(block).collect(), head: Dense::new(rng) };
    model.to_device(device)?;
    let seconds = |ids: Ids, options: fn(&Ids) -> Options| {
        let ids = on(device, &ids);
        let sizes = Sizes::new([ids.size::<0>().get(), ids.size::<1>().get(), 768])?;
        let (x, options) = (on(device, &Tensor::<shape![Batch, Seq, 768]>::ones_sized(sizes)), options(&ids));
        let (_, mut grads) = value_and_grad(&model, |model| {
            let last = model.blocks.iter().fold(x, |x, block| block.forward_with(&x, None, &options, None));
            cross_entropy(&model.head.forward(&last), &ids.eq(0).cast::<u32>())
        });
        let (outcome, profile) = Profile::record(|| grads.eval());
        outcome
            .map(|_| profile.estimated_launches().iter().map(|launch| launch.time.as_secs_f64()).sum::<f64>())
    };
    // A dry run cannot see the ids. A window bounds the keys that they leave, at about twice their number.
    let packed =
        seconds(ids_of(&[&[1024; 8]]), |ids| AttentionOptions::new().documents(ids).window(1024).into_dyn())?;
    let separate = seconds(ids_of(&[&[1024][..]; 8]), |_| AttentionOptions::new().into_dyn())?;
    assert!(packed < 1.2 * separate, "{packed} against {separate}");
    Ok(())
}
