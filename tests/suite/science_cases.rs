//! What the tests of FFTs and of linear algebra require of each case of `tests/fixtures/make_science.py`.

use shapewise::Float;
use shapewise::prelude::*;

use crate::common::{assert_near, devices, on, values};

pub type Function<T> = Box<dyn Fn(&[DynTensor<T>]) -> Vec<DynTensor<T>>>;

pub struct Case {
    pub name: String,
    pub single: Function<f32>,
    pub double: Function<f64>,
}

/// A case from one closure, which is compiled for both types.
macro_rules! case {
    ($name:expr, $function:expr) => {
        $crate::science_cases::Case {
            name: $name.to_string(),
            single: $crate::science_cases::boxed($function),
            double: $crate::science_cases::boxed($function),
        }
    };
}
pub(crate) use case;

pub fn boxed<T>(function: impl Fn(&[DynTensor<T>]) -> Vec<DynTensor<T>> + 'static) -> Function<T> {
    Box::new(function)
}

fn waves<T: Float>(like: &DynTensor<T>) -> DynTensor<T> {
    DynTensor::<f64>::arange_sized(like.sizes()).cos().cast()
}

fn gradients<T: Float>(function: &Function<T>, inputs: &[DynTensor<T>]) -> Vec<DynTensor<T>> {
    grad(inputs, |inputs| {
        let terms = function(inputs).into_iter().map(|y| (&y * waves(&y)).sum_all());
        terms.reduce(|a, b| a + b).unwrap()
    })
}

fn results_and_gradients<T: Float>(function: &Function<T>, inputs: &[DynTensor<T>]) -> Vec<DynTensor<T>> {
    let all = [function(inputs), gradients(function, inputs)].concat();
    eval(&all).unwrap();
    all
}

#[track_caller]
fn assert_all_near<T: Float>(name: &str, got: &[DynTensor<T>], expected: &[DynTensor<f64>], tolerance: f64) {
    assert_eq!(got.len(), expected.len(), "{name}");
    for (at, (got, expected)) in got.iter().zip(expected).enumerate() {
        assert_eq!(*got.sizes(), *expected.sizes(), "{name}, tensor {at}");
        assert_near(&format!("{name}, tensor {at}"), &values(got), &values(expected), tolerance, tolerance);
    }
}

impl Case {
    fn fixture(&self, kind: &str) -> Vec<DynTensor<f64>> {
        let file =
            TensorFile::open(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/science.safetensors"))
                .unwrap();
        let tensors: Vec<_> =
            (0..).map_while(|at| file.get(&format!("{}.{kind}{at}", self.name)).ok()).collect();
        assert!(!tensors.is_empty(), "the fixture lacks {}", self.name);
        tensors
    }

    pub fn matches_pytorch(&self) {
        let expected = [self.fixture("y"), self.fixture("dx")].concat();
        for device in devices() {
            let name = format!("{} on {device}", self.name);
            let double: Vec<_> = self.fixture("x").iter().map(|x| on(device, x)).collect();
            let single: Vec<_> = double.iter().map(Tensor::cast).collect();
            assert_all_near(&name, &results_and_gradients(&self.double, &double), &expected, 1e-11);
            assert_all_near(&name, &results_and_gradients(&self.single, &single), &expected, 3e-5);
        }
    }

    /// Second gradients and `jvp`.
    pub fn has_further_derivatives(&self) {
        const STEP: f64 = 1e-6;
        let inputs = self.fixture("x");
        let tangents: Vec<_> = inputs.iter().map(|x| waves(x).sin()).collect();
        let both =
            |inputs: &[DynTensor<f64>]| [(self.double)(inputs), gradients(&self.double, inputs)].concat();
        let moved = |by: f64| both(&Vec::from_iter(inputs.iter().zip(&tangents).map(|(x, dx)| x + dx * by)));
        let estimates: Vec<_> =
            moved(STEP).iter().zip(moved(-STEP)).map(|(high, low)| (high - low) / (2.0 * STEP)).collect();
        let (_, slopes) = jvp(&inputs, &tangents, |inputs| both(inputs));
        eval((&slopes, &estimates)).unwrap();
        assert_all_near(&self.name, &slopes, &estimates, 1e-6);
    }

    /// With all inputs mapped, and with the first or the last alone. The gradients are taken inside.
    pub fn maps_like_a_loop(&self) {
        let inputs = self.fixture("x");
        let all: Vec<usize> = (0..inputs.len()).collect();
        let mut choices = vec![all, vec![0], vec![inputs.len() - 1]];
        choices.dedup();
        for mapped in choices {
            let run = |examples: &[DynTensor<f64>]| {
                let mut inputs = inputs.clone();
                for (&at, example) in mapped.iter().zip(examples) {
                    inputs[at] = example.clone();
                }
                [(self.double)(&inputs), gradients(&self.double, &inputs)].concat()
            };
            let example = |number: f64| {
                Vec::from_iter(mapped.iter().map(|&at| &inputs[at] + waves(&inputs[at]) * (number / 16.0)))
            };
            let stacked = |[a, b, c]: [Vec<DynTensor<f64>>; 3]| {
                Vec::from_iter((0..a.len()).map(|at| Tensor::stack::<0, 3>([&a[at], &b[at], &c[at]])))
            };
            let examples = [0.0, 1.0, 2.0].map(example);
            let expected = stacked(examples.each_ref().map(|example| run(example)));
            let got = vmap(stacked(examples), |example| run(example.as_slice()));
            eval((&got, &expected)).unwrap();
            assert_all_near(&format!("{}, mapping {mapped:?}", self.name), &got, &expected, 1e-11);
        }
    }
}

/// How often the kernels ran whose names start with `name`.
pub fn calls(profile: &Profile, name: &str) -> usize {
    profile.kernels().iter().filter(|kernel| kernel.name.starts_with(name)).map(|kernel| kernel.calls).sum()
}
