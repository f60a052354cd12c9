//! Quantized, halved and optimized ONNX files against ONNX Runtime (`tests/fixtures/make_onnx_quantized.py`).

use shapewise::io::TensorFile;
use shapewise::onnx::{Model, Value};
use shapewise::prelude::*;
use shapewise::{DType, Profile};

use crate::common::*;

/// Each output's name, its values on `device`, and those of ONNX Runtime.
fn outputs(name: &str, device: Device) -> Result<Vec<(String, Vec<f64>, Vec<f64>)>> {
    let path = fixture_file("../onnx_quantized").join(name);
    let mut model = Model::open(path.with_extension("onnx"))?;
    model.to_device(device)?;
    let file = TensorFile::open(path.with_extension("npz"))?;
    let input = |port: &shapewise::onnx::Port| -> Result<Value> {
        Value::from(file.get::<Any, f64>(port.name())?).cast(port.element_type()).to_device(device)
    };
    let results = model.forward(&model.inputs().iter().map(input).collect::<Result<Vec<_>>>()?)?;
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
    for name in ["integer_products", "few_bits", "encoder_operators", "decoder_operators"] {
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
    // f16 rounds to 5e-4 at each `Cast`, and the two libraries round the inputs of `q4_integer` to 8 bits in their own ways.
    let cases = [
        ("optimized", 1e-5),
        ("int8", 1e-5),
        ("optimized_int8", 1e-5),
        ("static", 1e-5),
        ("q4", 1e-5),
        ("f16", 2e-3),
        ("q4_integer", 2e-2),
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
fn such_models_take_our_kernels_and_decode_no_matrix() -> Result<()> {
    for name in ["optimized", "int8", "optimized_int8", "static", "q4", "f16"] {
        let (outcome, profile) = Profile::record(|| outputs(&format!("bert_{name}"), Device::cpu()));
        outcome?;
        let profile = profile.to_string();
        assert!(name == "static" || profile.contains("attention"), "{name}: {profile}");
        let is_slow = |row: &&str| row.contains("decode") || row.contains("matmul") && row.contains("f64");
        assert_eq!(profile.lines().find(is_slow), None, "{name}: {profile}");
    }
    Ok(())
}
