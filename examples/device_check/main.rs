//! Checks a device against the f64 reference: `cargo run --release --features cuda --example device_check -- --device cuda:0`.

mod attention;
mod catalog;
mod check;
#[path = "../common/mod.rs"]
mod common;
mod convolutions;
mod elements;
mod experts;
mod kernels;
mod loops;
mod models;
mod numerical;
mod products;
mod randomness;
mod recurrent;
mod sequences;
mod sessions;
mod streaming;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Instant;

use check::{Check, Difference};
use clap::Parser;
use common::Failure;
use shapewise::Profile;
use shapewise::prelude::*;

/// Runs every op and 20 training steps on a device and on the f64 reference, and prints how far they differ.
#[derive(Parser)]
#[command(name = "device_check")]
struct Options {
    /// cpu, cuda:N, hip:N or best
    #[arg(long, default_value = "best")]
    device: Device,
    /// Runs only the checks of these names
    names: Vec<String>,
}

/// How the profile names the kernels that a library might take, and how they are reported.
const OFFERED: [(&str, &str); 2] = [("matmul", "matrix products"), ("conv", "convolutions")];

/// How many of each kind ran on each library.
type Products = BTreeMap<(&'static str, &'static str), usize>;

fn main() -> ExitCode {
    common::run(|options: Options, _| run(&options))
}

fn run(Options { device, names }: &Options) -> Result<ExitCode, Failure> {
    if [device.with_mixed_precision(), device.with_tf32()].contains(device) {
        return Err("give the device without +mixed or +tf32: both have checks of their own".into());
    }
    let mut checks = kernels::ops();
    // Fused loops and reductions.
    checks.extend(elements::all());
    checks.extend(kernels::large());
    checks.extend(convolutions::all());
    checks.extend(loops::all());
    // Attention.
    checks.extend(attention::all());
    // Recurrent layers.
    checks.extend(recurrent::all());
    checks.extend(randomness::all());
    // Mixtures of experts.
    checks.extend(experts::all());
    checks.extend(sequences::all());
    // FFTs and linear algebra.
    checks.extend(numerical::all());
    // Whole models.
    checks.extend(models::all());
    // Linear layers in mixed precision.
    checks.extend(products::all());
    // Decoding.
    checks.extend(sessions::all());
    checks.extend(streaming::all());
    if let Some(name) = names.iter().find(|&name| checks.iter().all(|check| check.name != *name)) {
        return Err(format!("no check is named `{name}`").into());
    }
    checks.retain(|check| names.is_empty() || names.contains(&check.name));

    let (mut out, mut failures, mut products) = (io::stdout(), 0, Products::new());
    writeln!(out, "{device} against the reference")?;
    writeln!(
        out,
        "{:<24} {:>10} {:>9} {:>9} {:>9}",
        "check", "difference", "allowed", "first ms", "again ms"
    )?;
    for check in &checks {
        let (line, has_passed) = match measure(check, *device, &mut products) {
            Ok((Difference { found, allowed }, [first, .., again])) => {
                let verdict = if found <= allowed { "ok" } else { "MISMATCH" };
                (
                    format!("{found:>10.1e} {allowed:>9.0e} {first:>9.1} {again:>9.2}  {verdict}"),
                    found <= allowed,
                )
            }
            Err(error) => (format!("FAILED: {error}"), false),
        };
        writeln!(out, "{:<24} {line}", check.name)?;
        failures += usize::from(!has_passed);
    }
    // A library that refuses a product costs only speed, so nothing else would show it.
    for ((kind, runner), count) in products {
        writeln!(out, "{count} {kind} ran on {runner}")?;
    }
    writeln!(out, "{} of {} checks passed", checks.len() - failures, checks.len())?;
    Ok(if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The first run compiles, and a GPU records the second as a graph, which the third replays. A fourth is profiled.
fn measure(check: &Check, device: Device, products: &mut Products) -> Result<(Difference, [f64; 3])> {
    let (expected, mut runs, mut times) = ((check.run)(Device::reference())?, Vec::new(), [0.0; 3]);
    for time in &mut times {
        let started = Instant::now();
        runs.push((check.run)(device)?);
        *time = started.elapsed().as_secs_f64() * 1e3;
    }
    let (profiled, profile) = Profile::record(|| (check.run)(device));
    runs.push(profiled?);
    for (start, kind) in OFFERED {
        for kernel in profile.kernels().into_iter().filter(|kernel| kernel.name.starts_with(start)) {
            *products.entry((kind, kernel.library.unwrap_or("our own kernels"))).or_default() += kernel.calls;
        }
    }
    let differences =
        runs.iter().flat_map(|got| got.iter().zip(&expected).map(|(got, expected)| got.against(expected)));
    Ok((differences.reduce(Difference::worse).expect("a check has outputs"), times))
}
