//! The workloads of the CTC loss, and of recurrences that are written with `scan` or unrolled.

use shapewise::prelude::*;

use crate::{Run, Setup, steps};

dim!(Batch);

const FRAMES: usize = 250;
const CLASSES: usize = 32;
const LABELS: usize = 50;
const RNN_STEPS: usize = 200;
const ODE_STEPS: usize = 100;

/// `ctc_bN`, `scan_rnn_bN`, `scan_ode_bN`, `unrolled_rnn_bN` or `unrolled_ode_bN`.
pub fn workload(name: &str, setup: Setup) -> Option<Result<Run>> {
    let (kind, batch) = name.rsplit_once("_b")?;
    let batch = Batch::size(batch.parse().ok()?);
    let is_unrolled = kind.starts_with("unrolled");
    Some(match kind {
        "ctc" => ctc(batch, setup.device),
        "scan_rnn" | "unrolled_rnn" => rnn(batch, is_unrolled, setup),
        "scan_ode" | "unrolled_ode" => ode(batch, is_unrolled, setup),
        _ => return None,
    })
}

fn ctc(batch: Size<Batch>, device: Device) -> Result<Run> {
    let rng = &mut Rng::new(0);
    let logits = Tensor::<_>::normal_sized(sizes![batch, { FRAMES }, { CLASSES }], rng);
    let log_probabilities = logits.log_softmax::<-1>().to_device(device)?;
    let targets =
        Tensor::randint_sized(sizes![batch, { LABELS }], 1, CLASSES as u32, rng).to_device(device)?;
    let input_lengths = Tensor::full_sized(sizes![batch], FRAMES as u32).to_device(device)?;
    let target_lengths = Tensor::full_sized(sizes![batch], LABELS as u32).to_device(device)?;
    Ok(Box::new(move || {
        let mut loss = None;
        let gradient = grad(&log_probabilities, |log_probabilities| {
            loss.insert(ctc_loss(log_probabilities, &targets, &input_lengths, &target_lengths)).clone()
        });
        eval((&gradient, loss.as_slice()))
    }))
}

type Cell = (Linear<64, 128>, Linear<128, 128>);
type State = Tensor<shape![Batch, 128]>;

fn rnn(batch: Size<Batch>, is_unrolled: bool, setup: Setup) -> Result<Run> {
    let rng = &mut Rng::new(0);
    let cell: Cell = (Linear::new(rng), Linear::new(rng));
    let inputs = Tensor::<_>::normal_sized(sizes![{ RNN_STEPS }, batch, 64], rng).to_device(setup.device)?;
    steps(cell, setup, Adam::new(1e-3), inputs, move |(input, recurrent), inputs| {
        let step = |state: &State, x: &State| (recurrent.forward(state) + x).tanh();
        let (mut state, inputs) = (State::zeros_sized(sizes![batch, 128]), input.forward(inputs));
        if is_unrolled {
            let mut states = Vec::new();
            for at in 0..RNN_STEPS {
                state = step(&state, &inputs.at::<0>(at));
                states.push(state.clone());
            }
            return Tensor::stack_all::<0, Const<RNN_STEPS>>(&states).square().mean_all();
        }
        let (_, states) = scan(state, &inputs, |state, x| {
            let next = step(state, x);
            (next.clone(), next)
        });
        states.square().mean_all()
    })
}

type Field = (Linear<2, 64>, Tanh, Linear<64, 2>);
type Points = Tensor<shape![Batch, 2]>;

fn runge_kutta(field: &Field, z: &Points) -> Points {
    let h = 1.0 / ODE_STEPS as f32;
    let k1 = field.forward(z);
    let k2 = field.forward(&(z + &k1 * (h / 2.0)));
    let k3 = field.forward(&(z + &k2 * (h / 2.0)));
    let k4 = field.forward(&(z + &k3 * h));
    z + (k1 + k4 + (k2 + k3) * 2.0) * (h / 6.0)
}

fn ode(batch: Size<Batch>, is_unrolled: bool, setup: Setup) -> Result<Run> {
    let rng = &mut Rng::new(0);
    let field: Field = (Linear::new(rng), Tanh, Linear::new(rng));
    let first = Points::normal_sized(sizes![batch, 2], rng).to_device(setup.device)?;
    steps(field, setup, Adam::new(1e-3), first, move |field, first| {
        let last = if is_unrolled {
            (0..ODE_STEPS).fold(first.clone(), |z, _| runge_kutta(field, &z))
        } else {
            scan(first, ODE_STEPS, |z, _| (runge_kutta(field, z), ())).0
        };
        mse_loss(&last, &first.flip::<1>())
    })
}
