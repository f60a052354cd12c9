//! Shows or runs an ONNX file: `cargo run --release --features onnx --example onnx -- MODEL.onnx [INPUTS.npz OUTPUTS.npz]`.

mod common;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use shapewise::io::{NamedTensors, TensorFile};
use shapewise::onnx::{Model, Value};
use shapewise::prelude::*;
use shapewise::{DType, Element};

/// Prints a model's signature, and with files runs it. Arrays go by the graph's names.
#[derive(Parser)]
#[command(name = "onnx")]
struct Options {
    /// The model
    #[arg(value_name = "MODEL.onnx")]
    model: PathBuf,
    /// Its inputs, which are converted to the types that it takes
    #[arg(value_name = "INPUTS.npz", requires = "outputs")]
    inputs: Option<PathBuf>,
    /// Where to save its outputs
    #[arg(value_name = "OUTPUTS.npz")]
    outputs: Option<PathBuf>,
    #[command(flatten)]
    on: common::On,
}

/// Calls a function that is generic over the element type, for the one that `$dtype` names.
macro_rules! for_dtype {
    ($dtype:expr, $function:ident $arguments:tt) => {
        for_dtype!($dtype, $function $arguments; F64 f64, F16 f16, BF16 bf16, I64 i64, I32 i32, U64 u64, U32 u32, U8 u8, Bool bool)
    };
    ($dtype:expr, $function:ident $arguments:tt; $($name:ident $type:ty),*) => {
        match $dtype {
            $(DType::$name => $function::<$type> $arguments,)*
            _ => $function::<f32> $arguments,
        }
    };
}

fn read<T: Element>(file: &TensorFile, name: &str, device: Device) -> Result<Value> {
    Ok(file.get::<Any, T>(name)?.to_device(device)?.into())
}

fn add<T: Element>(tensors: NamedTensors, name: &str, value: &Value) -> Result<NamedTensors> {
    Ok(tensors.with(name, &value.typed::<Any, T>()?))
}

fn main() -> ExitCode {
    common::run(|options: Options, _| {
        let mut model = Model::open(&options.model)?;
        for (side, ports) in [("input", model.inputs()), ("output", model.outputs())] {
            ports.iter().try_for_each(|port| writeln!(io::stdout(), "{side} {port}"))?;
        }
        if let (Some(from), Some(to)) = (&options.inputs, &options.outputs) {
            let (file, device) = (TensorFile::open(from)?, options.on.device);
            model.to_device(device)?;
            let inputs =
                model.inputs().iter().map(|port| for_dtype!(port.dtype(), read(&file, port.name(), device)));
            let outputs = model.forward(&inputs.collect::<Result<Vec<_>>>()?)?;
            let mut tensors = NamedTensors::new();
            for (port, value) in model.outputs().iter().zip(&outputs) {
                tensors = for_dtype!(value.dtype(), add(tensors, port.name(), value))?;
            }
            tensors.save_npz(to)?;
        }
        Ok(ExitCode::SUCCESS)
    })
}
