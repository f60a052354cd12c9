//! Imported models against ONNX Runtime (`tests/fixtures/make_onnx.py`). `tests/onnx/conformance.py` has each operator's tests.

use std::path::PathBuf;

use shapewise::Profile;
use shapewise::io::{NamedTensors, TensorFile};
use shapewise::onnx::{Model, Operators, Value};
use shapewise::prelude::*;

use crate::common::*;
use crate::decoders::assert_stored;
use crate::examples::{run, stdout};

shapewise::onnx!("tests/fixtures/onnx/classifier.onnx");
shapewise::onnx!(mod bert = "tests/fixtures/onnx/encoder.onnx");

fn fixture(name: &str) -> PathBuf {
    fixture_file("../onnx").join(name)
}

fn open(name: &str) -> Model {
    Model::open(fixture(&format!("{name}.onnx"))).unwrap()
}

fn arrays(name: &str) -> TensorFile {
    TensorFile::open(fixture(&format!("{name}.npz"))).unwrap()
}

fn output(model: &Model, file: &TensorFile, case: usize, device: Device) -> Result<DynTensor> {
    let input = |port: &shapewise::onnx::Port| -> Result<Value> {
        let x = on(device, &file.get::<Any, f32>(&format!("{case}.{}", port.name()))?);
        Ok(if port.dtype().is_float() { x.into() } else { x.cast::<i64>().into() })
    };
    model.forward(&model.inputs().iter().map(input).collect::<Result<Vec<_>>>()?)?[0].typed()
}

#[test]
fn exported_models_match_onnx_runtime_at_several_sizes_on_each_device() -> Result<()> {
    for name in ["encoder", "encoder_sdpa", "classifier", "external", "recurrent", "branch"] {
        let (mut model, file) = (open(name), arrays(if name == "external" { "classifier" } else { name }));
        for device in devices() {
            model.to_device(device)?;
            for case in (0..).take_while(|case| *case < 2 || file.entry(&format!("{case}.y")).is_some()) {
                assert_stored(&output(&model, &file, case, device)?, &file, &format!("{case}.y"));
            }
        }
    }
    Ok(())
}

#[test]
fn attention_and_recurrent_layers_get_their_kernels_and_shapes_get_none() -> Result<()> {
    for (name, kernel) in [("encoder", "attention"), ("encoder_sdpa", "attention"), ("recurrent", "lstm")] {
        let (y, while_building) = Profile::record(|| output(&open(name), &arrays(name), 0, Device::cpu()));
        let (outcome, profile) = Profile::record(|| y?.eval());
        outcome?;
        assert_contains(&profile.to_string(), &[kernel]);
        assert!(!while_building.to_string().contains("matmul"), "{while_building}");
    }
    Ok(())
}

#[test]
fn a_typed_model_takes_and_gives_tensors_with_the_files_dims() -> Result<()> {
    let (model, file) = (bert::Model::open(fixture("encoder.onnx"))?, arrays("encoder"));
    let ids: Tensor<shape![bert::BatchSize, bert::SequenceLength], i64> = file.get("1.input_ids")?;
    let y: Tensor<shape![bert::BatchSize, bert::SequenceLength, 8]> =
        model.forward(&ids, &file.get("1.attention_mask")?)?.y;
    assert_stored(&y, &file, "1.y");
    assert_contains(
        &error_message(model.forward(&ids, &file.get("0.attention_mask")?)),
        &["`batch_size` has been 3"],
    );
    assert_contains(
        &error_message(bert::Model::open(fixture("classifier.onnx"))),
        &["built for [\"input_ids\""],
    );
    Ok(())
}

#[test]
fn an_imported_classifier_is_fine_tuned_and_saved() -> Result<()> {
    let mut model = classifier::Model::open(fixture("classifier.onnx"))?;
    assert_eq!(model.parameters().len(), 6, "the running statistics are no parameters: {}", model.summary());
    let (images, mut optimizer) = (arrays("classifier").get("1.x")?, AdamW::new(0.05));
    let labels = Tensor::<shape![classifier::Batch], u32>::from_vec(vec![0, 1, 2, 1, 0], [5])?;
    let loss = |model: &classifier::Model| cross_entropy(&model.forward(&images).unwrap().y, &labels);
    assert!(loss(&model).item()? > 1.);
    for _ in 0..100 {
        let (_, grads) = value_and_grad(&model, loss);
        optimizer.step(&mut model, grads)?;
    }
    assert!(loss(&model).item()? < 0.1);
    let path = folder("onnx_weights").join("weights.safetensors");
    model.save_weights(&path)?;
    let mut again = classifier::Model::open(fixture("classifier.onnx"))?;
    again.load_weights(&path)?;
    assert_eq!(bits(&loss(&again)), bits(&loss(&model)));
    Ok(())
}

#[test]
fn only_the_weights_of_layers_train_by_default() -> Result<()> {
    let mut model = open("constants");
    let loss = |model: &Model| {
        let outputs = model.forward(&[vector(&[2i64, 1, 0]).into()]).unwrap();
        outputs[0].typed::<Any, f32>().unwrap().square().sum_all()
    };
    let before = weights(&model);
    let (_, grads) = value_and_grad(&model, loss);
    AdamW::new(0.1).step(&mut model, grads)?;
    assert_eq!(before.len(), 20);
    for ((name, param), before) in model.parameters().into_iter().zip(before) {
        let is_fixed = name.starts_with("fixed");
        assert_eq!((param.is_frozen(), bits(&param.tensor()) == before), (is_fixed, is_fixed), "{name}");
    }
    // PyTorch's exporter writes these layers as many small operators.
    for name in ["encoder", "encoder_sdpa", "classifier", "recurrent"] {
        for (path, param) in open(name).parameters() {
            assert!(!param.is_frozen(), "{path} of {name}");
        }
    }
    Ok(())
}

#[test]
fn an_average_whose_divisor_is_in_dispute_is_refused() -> Result<()> {
    let pool = |x: &[f32]| open("overhang").forward(&[tensor(x, &[1, 1, x.len()]).into()]);
    assert_values(&pool(&[3., 6., 9.])?[0].typed::<Any, f32>()?, &[3., 5.]);
    assert_contains(&error_message(pool(&[3., 6., 9., 12.])), &["ceil_mode", "count_include_pad"]);
    Ok(())
}

#[test]
fn a_product_of_integers_is_exact_or_an_error() -> Result<()> {
    let squares = |x: i64| open("integers").forward(&[vector(&[x, 1]).into()]);
    for output in squares(1 << 26)? {
        assert_eq!(output.typed::<Any, i64>()?.to_vec()?, [(1 << 52) + 1]);
    }
    assert_contains(&error_message(squares(1 << 27)), &["2^53"]);
    Ok(())
}

#[test]
fn all_that_is_missing_is_named_and_can_be_supplied() -> Result<()> {
    let refusal = error_message(Model::open(fixture("refused.onnx")));
    assert_contains(&refusal, &["refused.onnx", "`com.example.Blur`", "`Softmax with temperature`"]);
    let operators = Operators::new().with("com.example.Scale", |call| {
        Ok(vec![(call.input(0).unwrap().typed::<Any, f32>()? * call.float("factor")?.unwrap()).into()])
    });
    let outputs =
        Model::open_with(fixture("custom.onnx"), &operators)?.forward(&[vector(&[-1f32, 2.]).into()])?;
    assert_values(&outputs[0].typed::<Any, f32>()?, &[0., 6.]);
    Ok(())
}

#[test]
fn a_mask_of_one_column_is_for_all_keys_in_opset_23() -> Result<()> {
    let outputs = open("masked").forward(&[Tensor::new([[[[1f32], [3.]]]]).into()])?;
    assert_values(&outputs[0].typed::<Any, f32>()?, &[2., 2.]);
    Ok(())
}

#[test]
fn inputs_that_do_not_fit_are_errors() {
    let (model, two, three) = (open("misfit"), vector(&[1f32; 2]), vector(&[1f32; 3]));
    let cases: [(Vec<Value>, &str); 3] = [
        (vec![two.clone().into()], "takes 2 inputs"),
        (vec![two.clone().into(), two.cast::<i64>().into()], "`z f32 [m]`, but is given i64 [2]"),
        (vec![two.into(), three.into()], "at the Add `y`: broadcast: the shapes [2] and [3] do not fit"),
    ];
    for (inputs, cause) in cases {
        assert_contains(&error_message(model.forward(&inputs)), &["misfit.onnx", cause]);
    }
}

#[test]
fn external_data_stays_within_the_models_folder() {
    let (outer, whole) = (folder("external_data"), std::fs::read(fixture("external.onnx")).unwrap());
    let inner = outer.join("inner");
    std::fs::create_dir(&inner).unwrap();
    let data = std::fs::read(fixture("external.data")).unwrap();
    std::fs::write(outer.join("outer.data"), &data).unwrap();
    std::fs::write(inner.join("shortest.data"), &data[..100]).unwrap();
    let mut cases = vec![
        ("../outer.data", "within the model's folder"),
        ("shortest.data", "too short"),
        ("nothing_there", "cannot read"),
    ];
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(outer.join("outer.data"), inner.join("links_outside")).unwrap();
        cases.push(("links_outside", "within the model's folder"));
    }
    for (location, cause) in cases {
        let mut bytes = whole.clone();
        while let Some(at) = bytes.windows(13).position(|window| window == b"external.data") {
            bytes[at..at + 13].copy_from_slice(location.as_bytes());
        }
        std::fs::write(inner.join("model.onnx"), bytes).unwrap();
        assert_contains(&error_message(Model::open(inner.join("model.onnx"))), &[cause]);
    }
}

#[test]
fn no_damage_to_a_file_panics() {
    let (path, rng) = (folder("damaged_onnx").join("model.onnx"), &mut Rng::new(0));
    let mut refused = 0;
    for name in ["encoder", "classifier", "recurrent"].repeat(100) {
        let mut bytes = std::fs::read(fixture(&format!("{name}.onnx"))).unwrap();
        // Small numbers are mostly sizes, axes and types, and changing one leaves the file readable.
        let at = std::iter::repeat_with(|| rng.below(bytes.len())).find(|&at| bytes[at] < 8).unwrap();
        bytes[at] = pick(&[0, 1, 2, 3, 7, 100], rng);
        std::fs::write(&path, bytes).unwrap();
        let outcome =
            Model::open(&path).and_then(|model| output(&model, &arrays(name), 0, Device::cpu())?.eval());
        refused += usize::from(outcome.is_err());
    }
    assert!(refused > 100, "{refused}");
}

#[test]
fn the_example_prints_the_signature_and_runs_a_model() -> Result<()> {
    let (folder, file) = (folder("onnx_example"), arrays("classifier"));
    let paths = [fixture("classifier.onnx"), folder.join("in.npz"), folder.join("out.npz")];
    NamedTensors::new().with("x", &file.get::<Any, f64>("0.x")?).save_npz(&paths[1])?;
    let printed = stdout(run("onnx", &paths.each_ref().map(|path| path.to_str().unwrap()), &[]));
    assert_eq!(printed, "input x f32 [batch, 3, 8, 8]\noutput y f32 [batch, 3]\n");
    assert_stored(&TensorFile::open(&paths[2])?.get::<Any, f32>("y")?, &file, "0.y");
    Ok(())
}
