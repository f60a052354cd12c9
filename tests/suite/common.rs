use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Once;

use shapewise::prelude::*;
use shapewise::{Element, InstructionSet};

/// The device that `SHAPEWISE_TEST_DEVICE` names, which then stands in for all others.
pub fn chosen_device() -> Option<String> {
    std::env::var("SHAPEWISE_TEST_DEVICE").ok()
}

/// The CPU on every instruction set that it has, with and without the JIT.
pub fn cpus() -> Vec<Device> {
    if let Some(name) = chosen_device() {
        return vec![name.parse().unwrap()];
    }
    static REPORT: Once = Once::new();
    REPORT.call_once(|| {
        for set in InstructionSet::ALL.iter().filter(|set| !set.is_available()) {
            // Written directly, since the test harness hides `eprintln!`.
            std::io::Write::write_all(
                &mut std::io::stderr(),
                format!("skipped {set}: this CPU lacks it\n").as_bytes(),
            )
            .unwrap();
        }
    });
    let mut devices: Vec<Device> =
        InstructionSet::ALL.iter().filter_map(|&set| Device::cpu_with(set).ok()).collect();
    let compiled = [InstructionSet::Avx2, InstructionSet::Avx512]
        .into_iter()
        .filter_map(|set| Device::cpu_with(set).ok());
    devices.extend(compiled.map(Device::without_jit));
    devices
}

/// Every way to compute, the reference too.
pub fn devices() -> Vec<Device> {
    let others = [Device::cpu().without_fusion(), Device::reference()];
    cpus().into_iter().chain(others.into_iter().filter(|_| chosen_device().is_none())).collect()
}

pub fn tensor<T: Element>(values: &[T], sizes: &[usize]) -> DynTensor<T> {
    Tensor::from_slice(values, sizes).unwrap()
}

pub fn vector<T: Element>(values: &[T]) -> DynTensor<T> {
    tensor(values, &[values.len()])
}

pub fn normal(sizes: &[usize], rng: &mut Rng) -> DynTensor {
    tensor(&(0..sizes.iter().product()).map(|_| rng.normal() as f32).collect::<Vec<_>>(), sizes)
}

pub fn on<S: Shape, T: Element>(device: Device, x: &Tensor<S, T>) -> Tensor<S, T> {
    x.to_device(device).unwrap()
}

pub fn values<S: Shape, T: Element>(x: &Tensor<S, T>) -> Vec<f64> {
    x.eval().unwrap();
    x.cast::<f64>().to_vec().unwrap()
}

/// Within `absolute + relative * |expected|`. NaN and infinities must match.
#[track_caller]
pub fn assert_near(name: &str, got: &[f64], expected: &[f64], absolute: f64, relative: f64) {
    assert_eq!(got.len(), expected.len(), "{name}: lengths");
    for (at, (&got, &expected)) in got.iter().zip(expected).enumerate() {
        let near = expected.is_finite() && (got - expected).abs() <= absolute + relative * expected.abs();
        assert!(
            near || got == expected || (got.is_nan() && expected.is_nan()),
            "{name}: element {at} is {got}, not {expected}"
        );
    }
}

#[track_caller]
pub fn assert_values<S: Shape, T: Element>(got: &Tensor<S, T>, expected: &[f64]) {
    assert_near(&got.device().to_string(), &values(got), expected, 1e-5, 0.0);
}

pub fn bits<S: Shape>(x: &Tensor<S>) -> Vec<u32> {
    x.to_vec().unwrap().into_iter().map(f32::to_bits).collect()
}

pub fn weights(model: &impl Module) -> Vec<Vec<u32>> {
    model.parameters().iter().map(|(_, param)| bits(&param.tensor())).collect()
}

#[track_caller]
pub fn panic_message<R>(work: impl FnOnce() -> R) -> String {
    let Err(payload) = catch_unwind(AssertUnwindSafe(work)) else { panic!("it did not panic") };
    payload
        .downcast_ref::<String>()
        .cloned()
        .unwrap_or_else(|| payload.downcast_ref::<&str>().unwrap().to_string())
}

#[track_caller]
pub fn error_message<R>(result: Result<R>) -> String {
    result.err().expect("it did not fail").to_string()
}

pub fn with_threads<R: Send>(threads: usize, work: impl FnOnce() -> R + Send) -> R {
    rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(work)
}

dim!(pub Batch, pub Seq);

/// A GPT small enough for the reference device.
#[derive(Module, Clone)]
pub struct Gpt {
    pub tokens: Embedding<Const<11>, Const<24>>,
    pub positions: LearnedPositions<Const<80>, Const<24>>,
    pub decoder: Decoder<Const<24>, Const<3>, Const<40>>,
    pub head: Linear<24, 11>,
}

pub type Ids = Tensor<shape![Batch, Seq], u32>;

impl Gpt {
    pub fn new(dropout: f64, seed: u64) -> Self {
        let rng = &mut Rng::new(seed);
        Self {
            tokens: Embedding::new(rng),
            positions: LearnedPositions::new(rng),
            decoder: Decoder::new(2, dropout, rng),
            head: Dense::new(rng),
        }
    }

    pub fn forward(&self, ids: &Ids) -> Tensor<shape![Batch, Seq, 11]> {
        self.head.forward(&self.decoder.forward(&self.positions.forward(&self.tokens.forward(ids))))
    }

    pub fn loss(&self, (ids, next): &(Ids, Ids)) -> Tensor<shape![]> {
        cross_entropy(&self.forward(ids), next)
    }
}

pub fn text(batch: usize, length: usize) -> (Ids, Ids) {
    let ids =
        |offset: usize| (0..batch * length).map(|i| ((i + offset) * (i + offset) / 3 % 11) as u32).collect();
    (Tensor::from_vec(ids(0), [batch, length]).unwrap(), Tensor::from_vec(ids(1), [batch, length]).unwrap())
}

/// An empty folder of a test's own.
pub fn folder(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let _ = std::fs::remove_dir_all(&path);
    std::fs::create_dir_all(&path).unwrap();
    path
}

pub fn fixture_file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/files").join(name)
}

const CHILD: &str = "SHAPEWISE_TEST_CHILD";

/// The running test again, in a new process in which `child_path` is `path`. `shell` runs before it.
pub fn child(shell: &str, path: &Path) -> Command {
    let (program, test) =
        (std::env::current_exe().unwrap(), std::thread::current().name().unwrap().to_owned());
    let mut command = Command::new(if shell.is_empty() { &program } else { Path::new("sh") });
    if !shell.is_empty() {
        command.args(["-c", &format!("{shell}; exec \"$0\" \"$@\"")]).arg(program);
    }
    command.args(["--exact", &test, "--nocapture"]).env(CHILD, path).stdout(Stdio::piped());
    command
}

pub fn child_path() -> Option<PathBuf> {
    std::env::var_os(CHILD).map(PathBuf::from)
}

#[track_caller]
pub fn assert_contains(message: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
}

/// The largest difference, as a share of the largest expected value.
pub fn relative_error(got: &[f64], expected: &[f64]) -> f64 {
    assert_eq!(got.len(), expected.len());
    let largest =
        |values: &mut dyn Iterator<Item = f64>| values.map(f64::abs).max_by(f64::total_cmp).unwrap_or(0.0);
    let error = largest(&mut got.iter().zip(expected).map(|(got, expected)| got - expected));
    error / largest(&mut expected.iter().copied()).max(f64::MIN_POSITIVE)
}

pub fn pick<T: Copy>(choices: &[T], rng: &mut Rng) -> T {
    choices[rng.below(choices.len())]
}
