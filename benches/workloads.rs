//! Times whole workloads: `cargo bench --bench workloads -- [--device D] [--profile] [NAME...]`
//! prints `NAME MEDIAN_MS` for each.
//!
//! Every timed run computes its result from inputs in memory. A training step is compiled, unless `_eager` follows its name.
//! `RAYON_NUM_THREADS` sets the threads. `--profile` prints to stderr where the time of further runs went.
//! On `--device dry:h200` the time is the host's alone, and stderr gets the estimate for the card.

#[path = "workloads/encoder.rs"]
mod encoder;
#[path = "workloads/experts.rs"]
mod experts;
#[path = "../examples/tiny_lm/model.rs"]
mod gpt;
#[path = "workloads/mobilenet.rs"]
mod mobilenet;
#[path = "workloads/pretrained.rs"]
mod pretrained;
#[path = "workloads/research.rs"]
mod research;
#[path = "workloads/science.rs"]
mod science;
#[path = "workloads/sequences.rs"]
mod sequences;
#[path = "../examples/diffusion/unet.rs"]
mod unet;
#[path = "workloads/vision.rs"]
mod vision;

use std::process::ExitCode;
use std::rc::Rc;
use std::time::{Duration, Instant};

use clap::Parser;
use gpt::{Batch, Bytes, CONTEXT, Gpt};
use shapewise::network::{Config, Network, Registry};
use shapewise::prelude::*;
use shapewise::train::TrainStep;
use shapewise::{Profile, Tensors};

const STANDARD: [&str; 13] = [
    "tiny_lm_b1",
    "tiny_lm_b16",
    "tiny_lm_b16_nodrop",
    "mlp_b64",
    "mlp_config_b64",
    "chain_2048",
    "gemm_64x64x64",
    "gemm_256x256x256",
    "gemm_1024x1024x1024",
    "gemm_2048x2048x2048",
    "gemm_2048x192x768",
    "gemm_192x2048x768",
    "gemm_1x768x50257",
];
const WARM_UP: Duration = Duration::from_millis(500);
const MEASURED: Duration = Duration::from_secs(3);

type Run = Box<dyn FnMut() -> Result<()>>;

#[derive(Clone, Copy)]
struct Setup {
    device: Device,
    /// Whether a training step builds its graph each time.
    is_eager: bool,
}

/// Prints the median time of each workload, in milliseconds.
#[derive(Parser)]
#[command(name = "workloads")]
struct Options {
    /// Such as tiny_lm_b16 or gemm_64x64x64 [default: the standard ones]
    names: Vec<String>,
    /// cpu, cuda:N, hip:N, best or dry:h200; with +mixed after it for mixed precision, or +tf32
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// Prints to stderr where the time of further runs went
    #[arg(long)]
    profile: bool,
    /// From `cargo bench`. Under `cargo test --benches` there is nothing to time.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> ExitCode {
    let Options { mut names, device, profile, bench } = Options::parse();
    if names.is_empty() && bench {
        names = STANDARD.map(String::from).to_vec();
    }
    let cluster = match Cluster::join() {
        Ok(cluster) => Rc::new(cluster),
        Err(error) => {
            eprintln!("error: {error}");
            return ExitCode::FAILURE;
        }
    };
    for name in names {
        let setup = Setup { device, is_eager: name.ends_with("_eager") };
        let kind = name.trim_end_matches("_eager");
        let Some(run) = workload(kind, setup, &cluster)
            .or_else(|| pretrained::workload(kind, setup))
            .or_else(|| encoder::workload(kind, setup))
            .or_else(|| experts::workload(kind, setup))
            .or_else(|| research::workload(kind, setup))
            .or_else(|| sequences::workload(kind, setup))
            .or_else(|| science::workload(kind, setup))
            .or_else(|| vision::workload(kind, setup))
        else {
            eprintln!("error: unknown workload `{name}`; the standard ones are {}", STANDARD.join(", "));
            return ExitCode::FAILURE;
        };
        // A GPU has only queued its work when a run returns.
        let finished = |mut run: Run| -> Run { Box::new(move || run().and_then(|()| device.synchronize())) };
        if let Err(error) = run.and_then(|run| measure(&name, finished(run), device, profile, &cluster)) {
            eprintln!("error: {name}: {error}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

fn measure(name: &str, mut run: Run, device: Device, profile: bool, cluster: &Cluster) -> Result<()> {
    times(&mut run, WARM_UP, cluster)?;
    let mut measured = times(&mut run, MEASURED, cluster)?;
    measured.sort_unstable();
    let units = pretrained::units(name) * research::units(name);
    if cluster.rank() == 0 {
        println!("{name} {:.5}", measured[measured.len() / 2].as_secs_f64() * 1e3 / units);
    }
    if device.to_string().starts_with("dry") {
        let (result, planned) = Profile::record(run);
        result?;
        if profile {
            eprintln!("{planned:#}");
        }
        let launches = planned.estimated_launches();
        let ms = launches.iter().map(|launch| launch.time).sum::<Duration>().as_secs_f64() * 1e3 / units;
        let (launches, gb) = (launches.len() as f64 / units, planned.peak_bytes as f64 / 1e9);
        eprintln!(
            "{name} on {device}: {launches:.0} launches, an estimated {ms:.3} ms, peak memory {gb:.2} GB"
        );
    } else if profile {
        let (runs, profile) = Profile::record(|| times(&mut run, MEASURED, cluster));
        eprintln!("{profile:#}\nover {} runs", runs?.len());
    }
    Ok(())
}

fn times(run: &mut Run, at_least: Duration, cluster: &Cluster) -> Result<Vec<Duration>> {
    let (started, mut times) = (Instant::now(), Vec::new());
    while cluster.any(times.len() < 3 || started.elapsed() < at_least)? {
        let before = Instant::now();
        run()?;
        times.push(before.elapsed());
    }
    Ok(times)
}

fn workload(name: &str, setup: Setup, cluster: &Rc<Cluster>) -> Option<Result<Run>> {
    let (kind, sizes) = name.trim_end_matches("_nodrop").rsplit_once('_')?;
    let sizes = sizes
        .trim_start_matches('b')
        .split('x')
        .map(|size| size.parse().ok())
        .collect::<Option<Vec<usize>>>()?;
    let rng = &mut Rng::new(0);
    match (kind, &sizes[..]) {
        ("tiny_lm", &[batch]) => Some(tiny_lm(
            batch,
            if name.ends_with("_nodrop") { 0.0 } else { 0.1 },
            setup,
            cluster.clone(),
            rng,
        )),
        ("mlp", &[batch]) => Some(mlp(batch, setup, rng)),
        ("mlp_config", &[batch]) => Some(mlp_from_config(batch, setup, rng)),
        ("chain", &[side]) => Some(chain(side, setup.device, rng)),
        ("gemm", &[m, k, n]) => Some(gemm(m, k, n, setup.device, rng)),
        _ => None,
    }
}

/// Under `mpirun`, the ranks share the batch.
fn tiny_lm(batch: usize, dropout: f64, setup: Setup, cluster: Rc<Cluster>, rng: &mut Rng) -> Result<Run> {
    let device = setup.device;
    let (mut model, mut optimizer) = (Gpt::new(dropout, rng)?, AdamW::new(3e-4).clip_norm(1.0));
    model.to_device(device)?;
    cluster.broadcast(&mut model)?;
    let share = cluster.share(batch).len();
    let mut bytes =
        || Tensor::from_vec((0..share * CONTEXT).map(|_| rng.next_u64() as u8).collect(), [share, CONTEXT]);
    let (text, next) = (bytes()?.to_device(device)?, bytes()?.to_device(device)?);
    if !setup.is_eager {
        let mut step =
            compiled(model, optimizer, |model, (text, next): &(Bytes, Bytes)| model.loss(text, next));
        return Ok(Box::new(move || {
            let loss = step.call_on(&cluster, (&text, &next), share)?;
            cluster.mean(loss.item()?.into(), share).map(drop)
        }));
    }
    Ok(Box::new(move || {
        let (loss, grads) = value_and_grad(&model, |model| model.loss(&text, &next));
        let grads = cluster.average(&model, grads, share)?;
        optimizer.step(&mut model, grads)?;
        cluster.mean(loss.item()?.into(), share).map(drop)
    }))
}

type Labels = Tensor<shape![Batch], u32>;

fn images_and_labels(
    batch: usize,
    device: Device,
    rng: &mut Rng,
) -> Result<(Tensor<shape![Batch, 784]>, Labels)> {
    let images = Tensor::uniform_sized(sizes![Batch::size(batch), 784], rng).to_device(device)?;
    Ok((
        images,
        Tensor::from_vec((0..batch).map(|_| rng.below(10) as u32).collect(), [batch])?.to_device(device)?,
    ))
}

/// A step that owns its model and its optimizer, since a `Run` can borrow nothing.
fn compiled<M: Module, R: UpdateRule, X: Tensors<Owned = X>>(
    model: M,
    optimizer: Optimizer<R>,
    loss: impl Fn(&M, &X) -> Tensor<shape![]> + Sync + 'static,
) -> TrainStep<'static, 'static, M, R, X> {
    TrainStep::new(Box::leak(Box::new(model)), Box::leak(Box::new(optimizer)), loss)
}

fn steps<M: Module + 'static, X: Tensors<Owned = X> + 'static>(
    mut model: M,
    setup: Setup,
    mut optimizer: Optimizer<impl UpdateRule + 'static>,
    batch: X,
    loss: impl Fn(&M, &X) -> Tensor<shape![]> + Sync + 'static,
) -> Result<Run> {
    model.to_device(setup.device)?;
    if !setup.is_eager {
        let mut step = compiled(model, optimizer, loss);
        return Ok(Box::new(move || step.call(&batch)?.item().map(drop)));
    }
    Ok(Box::new(move || {
        let (loss, grads) = value_and_grad(&model, |model| loss(model, &batch));
        optimizer.step(&mut model, grads)?;
        loss.item().map(drop)
    }))
}

fn mlp(batch: usize, setup: Setup, rng: &mut Rng) -> Result<Run> {
    let model = (Linear::<784, 128>::new(rng), Relu, Linear::<128, 10>::new(rng));
    let (images, labels) = images_and_labels(batch, setup.device, rng)?;
    steps(model, setup, Sgd::new(0.05), (images, labels), |model, (images, labels)| {
        cross_entropy(&model.forward(images), labels)
    })
}

/// The same step with the network, the loss and the optimizer all taken by name.
fn mlp_from_config(batch: usize, setup: Setup, rng: &mut Rng) -> Result<Run> {
    let (registry, linear) =
        (Registry::standard(), |outputs: usize| Config::of("linear").set("outputs", outputs));
    let model =
        Network::new(&Config::network([784], [linear(128), Config::of("relu"), linear(10)]), &registry, rng)?;
    let optimizer = registry.optimizer(&Config::of("sgd").set("learning_rate", 0.05))?;
    let (images, labels) = images_and_labels(batch, setup.device, rng)?;
    let (loss, labels) = (registry.losses.get("cross_entropy")?.clone(), labels.cast().into_dyn());
    labels.eval()?;
    steps(model, setup, optimizer, (images, labels), move |model, (images, labels)| {
        loss.forward(&model.forward(images), labels).expect("the shapes fit")
    })
}

dim!(M, K, N);

fn chain(side: usize, device: Device, rng: &mut Rng) -> Result<Run> {
    let [a, b] = [(); 2].map(|()| Tensor::<_>::normal_sized(sizes![M::size(side), N::size(side)], rng));
    let c = Tensor::normal_sized(sizes![N::size(side)], rng);
    let (a, b, c) = (a.to_device(device)?, b.to_device(device)?, c.to_device(device)?);
    Ok(Box::new(move || ((&a * &b + &c).tanh() * a.sigmoid() + &b * 0.5).sum::<-1>().eval()))
}

fn gemm(m: usize, k: usize, n: usize, device: Device, rng: &mut Rng) -> Result<Run> {
    let a = Tensor::<_>::normal_sized(sizes![M::size(m), K::size(k)], rng);
    let b = Tensor::normal_sized(sizes![K::size(k), N::size(n)], rng);
    let (a, b) = (a.to_device(device)?, b.to_device(device)?);
    Ok(Box::new(move || a.matmul(&b).eval()))
}
