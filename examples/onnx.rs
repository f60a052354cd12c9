//! Shows or runs an ONNX file: `cargo run --release --features onnx --example onnx -- MODEL.onnx [INPUTS.npz OUTPUTS.npz]`.

mod common;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use shapewise::io::TensorFile;
use shapewise::onnx::{Model, Port, save_npz};
use shapewise::prelude::*;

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

fn main() -> ExitCode {
    common::run(|options: Options, _| {
        let mut model = Model::open(&options.model)?;
        for (side, ports) in [("input", model.inputs()), ("output", model.outputs())] {
            ports.iter().try_for_each(|port| writeln!(io::stdout(), "{side} {port}"))?;
        }
        if let (Some(from), Some(to)) = (&options.inputs, &options.outputs) {
            let (file, device) = (TensorFile::open(from)?, options.on.device);
            model.to_device(device)?;
            let inputs = model.inputs().iter().map(|port| port.read(&file)?.to_device(device));
            let outputs = model.forward(&inputs.collect::<Result<Vec<_>>>()?)?;
            save_npz(to, model.outputs().iter().map(Port::name).zip(&outputs))?;
        }
        Ok(ExitCode::SUCCESS)
    })
}
