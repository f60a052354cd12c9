//! Quantized, halved and optimized ONNX files against ONNX Runtime (`tests/fixtures/make_onnx_quantized.py`).

use shapewise::DType;
use shapewise::io::TensorFile;
use shapewise::onnx::{Model, Value};
use shapewise::prelude::*;

use crate::common::*;

/// A model, its outputs on `device`, and the file with those of ONNX Runtime.
fn run(name: &str, device: Device) -> Result<(Model, Vec<Value>, TensorFile)> {
    let path = fixture_file("../onnx_quantized").join(name);
    let mut model = Model::open(path.with_extension("onnx"))?;
    model.to_device(device)?;
    let file = TensorFile::open(path.with_extension("npz"))?;
    let input = |port: &shapewise::onnx::Port| port.read(&file)?.to_device(device);
    let results = model.forward(&model.inputs().iter().map(input).collect::<Result<Vec<_>>>()?)?;
    Ok((model, results, file))
}

/// Each output's name, its values, and those of ONNX Runtime.
fn outputs(name: &str, device: Device) -> Result<Vec<(String, Vec<f64>, Vec<f64>)>> {
    let (model, results, file) = run(name, device)?;
    let mut outputs = Vec::new();
    for (port, got) in model.outputs().iter().zip(results) {
        let (label, wanted) =
            (format!("{name}'s {} on {device}", port.name()), file.get::<Any, f64>(port.name())?);
        assert_eq!((got.sizes(), got.dtype()), (&wanted.sizes()[..], port.dtype()), "{label}");
        outputs.push((label, got.cast(DType::F64.into()).typed::<Any, f64>()?.to_vec()?, wanted.to_vec()?));
    }
    Ok(outputs)
}

#[test]
fn each_operator_gives_the_values_of_onnx_runtime() -> Result<()> {
    for name in ["integer_products", "few_bits", "static_operators", "encoder_operators", "decoder_operators"]
    {
        for device in devices() {
            for (label, got, wanted) in outputs(name, device)? {
                match label.contains("MatMulInteger") && !label.contains("ToFloat") {
                    true => assert_eq!(got, wanted, "{label}"),
                    false => assert_near(&label, &got, &wanted, 3e-5, 1e-5),
                }
            }
        }
    }
    Ok(())
}

#[test]
fn a_model_gives_the_values_of_onnx_runtime_after_each_of_its_tools() -> Result<()> {
    // f16 rounds to 5e-4 at each `Cast`.
    let cases = [
        ("optimized", 1e-5),
        ("int8", 1e-5),
        ("optimized_int8", 1e-5),
        ("static", 1e-5),
        ("q4", 1e-5),
        ("f16", 2e-3),
    ];
    for (name, allowed) in cases {
        for device in cpus() {
            for (label, got, wanted) in outputs(&format!("bert_{name}"), device)? {
                let error = relative_error(&got, &wanted);
                assert!(error < allowed, "{label} errs by {error}");
            }
        }
    }
    Ok(())
}

#[test]
fn four_bits_with_rounded_inputs_err_about_as_much_as_in_onnx_runtime() -> Result<()> {
    let (_, _, exact) = outputs("bert_q4", Device::cpu())?.remove(0);
    for device in cpus() {
        let (label, ours, theirs) = outputs("bert_q4_integer", device)?.remove(0);
        let [ours, theirs] = [ours, theirs].map(|values| relative_error(&values, &exact));
        // Our 8 bits must also hold the sums of neighbours, which makes a step up to twice as large.
        assert!(ours < 2.0 * theirs, "{label} errs by {ours}, and ONNX Runtime by {theirs}");
    }
    Ok(())
}

#[test]
fn such_models_take_our_kernels() -> Result<()> {
    // The bytes of a block of each of the six matrices, where they are packed.
    let cases =
        [("int8", 32), ("optimized_int8", 32), ("static", 32), ("q4", 24), ("q4_integer", 24), ("f16", 0)];
    for (name, block) in cases {
        let (_, results, _) = run(&format!("bert_{name}"), Device::cpu())?;
        let graph = results[0].cast(DType::F32.into()).typed::<Any, f32>()?.graph_text();
        let is_packed = |row: &&str| row.contains(": u8 [") && row.ends_with(&format!(", {block}] = data"));
        assert_eq!(graph.lines().filter(is_packed).count(), if block > 0 { 6 } else { 0 }, "{name}: {graph}");
        let is_slow =
            |row: &&str| row.contains("= decode") || row.contains("= matmul") && !row.contains(": f32 [");
        assert_eq!(graph.lines().find(is_slow), None, "{name}");
        assert!(name == "static" || graph.contains("= attention"), "{name}: {graph}");
    }
    Ok(())
}
