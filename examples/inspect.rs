//! Lists the tensors in a file: `cargo run --example inspect -- FILE [--values]`.

mod common;

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use common::Failure;
use shapewise::io::{Entry, TensorFile};
use shapewise::prelude::*;
use shapewise::{DType, Element};

/// Prints the name, element type and shape of each tensor in a safetensors, npy, npz or IDX file.
#[derive(Parser)]
#[command(name = "inspect")]
struct Options {
    /// The file, an index of shards, or a model's folder
    file: PathBuf,
    /// Prints each tensor's elements on the next line, in row-major order
    #[arg(long)]
    values: bool,
    #[command(flatten)]
    on: common::On,
}

fn main() -> ExitCode {
    common::run(|options: Options, _| {
        let (file, mut out) = (TensorFile::open(&options.file)?, BufWriter::new(io::stdout().lock()));
        let device = options.on.device;
        file.verify()?;
        for entry in file.entries() {
            writeln!(out, "{entry}")?;
            match entry.dtype() {
                _ if !options.values => {}
                Some(DType::F32 | DType::F16 | DType::BF16) => print::<f32>(&file, entry, device, &mut out)?,
                Some(DType::I64 | DType::I32 | DType::U32 | DType::U8) => {
                    print::<i64>(&file, entry, device, &mut out)?
                }
                Some(DType::U64) => print::<u64>(&file, entry, device, &mut out)?,
                Some(DType::Bool) => print::<bool>(&file, entry, device, &mut out)?,
                Some(_) => print::<f64>(&file, entry, device, &mut out)?,
                None => {
                    eprintln!(
                        "warning: `{}` has an element type that cannot be read",
                        entry.name().escape_debug()
                    );
                    writeln!(out)?;
                }
            }
        }
        out.flush()?;
        Ok(ExitCode::SUCCESS)
    })
}

/// Each value in the fewest digits that read back as the same one.
fn print<T: Element>(
    file: &TensorFile,
    entry: &Entry,
    device: Device,
    out: &mut impl Write,
) -> Result<(), Failure> {
    for (at, value) in file.get::<Any, T>(entry.name())?.to_device(device)?.to_vec()?.into_iter().enumerate()
    {
        let text = format!("{value:?}");
        write!(out, "{}{}", if at == 0 { "" } else { " " }, text.strip_suffix(".0").unwrap_or(&text))?;
    }
    Ok(writeln!(out)?)
}
