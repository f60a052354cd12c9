//! `scan`, against PyTorch's recurrent layer and against the same steps written out in a Rust loop.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use shapewise::prelude::*;

use crate::common::*;

/// `(carry, slice, what the step captures) -> (next carry, output)`
type StepFunction = fn(&DynTensor, &DynTensor, &DynTensor) -> (DynTensor, DynTensor);
/// The first carry `[2, 3]`, the inputs `[steps, 2, 3]` and weights `[3, 3]`.
type Inputs = [DynTensor; 3];
type Results = (DynTensor, DynTensor);

fn scanned(step: StepFunction, [first, xs, weights]: &Inputs) -> Results {
    scan(first, xs, |carry, x| step(carry, x, weights))
}

fn unrolled(step: StepFunction, [first, xs, weights]: &Inputs) -> Results {
    let (mut carry, mut outputs) = (first.clone(), Vec::new());
    for at in 0..xs.sizes()[0] {
        let (next, output) = step(&carry, &xs.at::<0>(at), weights);
        carry = next;
        outputs.push(output);
    }
    (carry, Tensor::stack_all::<0, Dyn>(&outputs))
}

fn cell(carry: &DynTensor, x: &DynTensor, weights: &DynTensor) -> Results {
    let next = (carry.matmul(weights) + x).tanh();
    (next.clone(), next)
}

const STEPS: &[(&str, StepFunction)] = &[
    ("a cell", cell),
    ("inputs passed on", |carry, x, _| (x.clone(), carry.clone())),
    ("the carry passed on", |carry, x, _| (carry.clone(), (carry * x).sum::<0>())),
    ("values of no step", |_, _, weights| (weights.narrow::<0, Const<2>>(1).exp(), weights.t())),
    ("views", |carry, x, weights| (carry.flip::<1>() * 0.5 + x.roll::<0>(1) * weights.at::<1>(2), carry.t())),
    ("a detached part", |carry, x, weights| {
        ((carry.detach() * x).sin() + carry, weights.detach().sum::<0>() * x)
    }),
    ("indices", |carry, x, weights| ((carry + weights.gather_rows(&x.argmax::<1>())).cos(), x.cumsum::<1>())),
    ("attention", |carry, x, weights| (carry.attention(&x.matmul(weights), x), carry.softmax::<-1>())),
    ("a recomputed part", |carry, x, weights| {
        let next = recompute(|| cell(&cell(carry, x, weights).0, x, weights).0);
        (next.clone(), next.square())
    }),
    ("a gradient", |carry, x, weights| {
        (carry - grad(carry, |carry| cell(carry, x, weights).0.square().sum_all()) * 0.1, carry * x)
    }),
    ("an FFT", |carry, x, _| {
        let spectrum = carry.rfft::<1>() * x.rfft::<1>();
        (spectrum.irfft_sized::<1, _>(Dyn::size(3)).tanh(), spectrum.im)
    }),
    #[cfg(feature = "linalg")]
    ("a solve", |carry, x, weights| {
        let matrix = (x.t().matmul(carry) + weights).tanh() + DynTensor::eye_sized(weights.sizes()) * 4.0;
        (matrix.solve(&(carry + x).t()).t(), matrix.logdet() * x)
    }),
    ("packed documents", |carry, x, _| {
        let options = AttentionOptions::new().documents(&x.argmax::<1>()).into_dyn();
        (carry.attention_with(x, x, &options), carry * x)
    }),
];

fn inputs(steps: usize, device: Device, seed: u64) -> Inputs {
    let rng = &mut Rng::new(seed);
    [&[2, 3][..], &[steps, 2, 3], &[3, 3]].map(|sizes| on(device, &(normal(sizes, rng) * 0.6)))
}

fn loss((last, outputs): Results) -> Tensor<shape![]> {
    last.square().sum_all()
        + (&outputs * DynTensor::<f32>::arange_sized(outputs.sizes()).cos()).sin().sum_all()
}

/// The results and their gradients.
fn first_order(run: &dyn Fn(&Inputs) -> Results, inputs: &Inputs) -> Vec<DynTensor> {
    let (last, outputs) = run(inputs);
    [last, outputs].into_iter().chain(grad(inputs, |inputs| loss(run(inputs)))).collect()
}

#[track_caller]
fn assert_same(name: &str, got: Vec<DynTensor>, expected: &[DynTensor]) {
    eval((&got, expected)).unwrap();
    assert_eq!(got.len(), expected.len());
    for (at, (got, expected)) in got.iter().zip(expected).enumerate() {
        assert_eq!(got.sizes()[..], expected.sizes()[..], "{name}: tensor {at}");
        assert_near(&format!("{name}: tensor {at}"), &values(got), &values(expected), 2e-5, 2e-5);
    }
}

#[test]
fn a_recurrent_layer_and_its_gradients_match_pytorch() -> Result<()> {
    let file =
        TensorFile::open(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/sequences.safetensors"))?;
    let get = |name: &str| file.get::<Any, f64>(&format!("rnn.{name}")).unwrap();
    let names = ["inputs", "first", "input_weight", "weight"];
    let run = |[inputs, first, input_weight, weight]: &[DynTensor<f64>; 4]| {
        scan(first, inputs, |state, x| {
            let next = (x.matmul(&input_weight.transpose::<0, 1>())
                + state.matmul(&weight.transpose::<0, 1>()))
            .tanh();
            (next.clone(), next)
        })
    };
    for device in devices() {
        let variables = names.map(|name| on(device, &get(name)));
        let (last, states) = run(&variables);
        let gradients = grad(&variables, |variables| {
            let (last, states) = run(variables);
            states.sin().sum_all() + last.square().sum_all()
        });
        let of_gradients = names.map(|name| format!("{name}_gradient")).into_iter().zip(gradients);
        for (name, got) in of_gradients.chain([("last".into(), last), ("states".into(), states)]) {
            assert_near(&format!("{name} on {device}"), &values(&got), &values(&get(&name)), 1e-12, 0.);
        }
    }
    Ok(())
}

#[test]
fn values_and_gradients_are_those_of_the_unrolled_loop() {
    // A carry ends in either of its two buffers.
    for ((name, step), steps) in STEPS.iter().flat_map(|&step| [1, 2, 5].map(|steps| (step, steps))) {
        let expected = first_order(&|inputs| unrolled(step, inputs), &inputs(steps, Device::reference(), 0));
        for device in devices() {
            let got = first_order(&|inputs| scanned(step, inputs), &inputs(steps, device, 0));
            assert_same(&format!("{name}, {steps} steps on {device}"), got, &expected);
        }
    }
}

#[test]
fn higher_derivatives_and_batches_are_those_of_the_unrolled_loop() {
    let transformed = |run: &dyn Fn(&Inputs) -> Results, device: Device| {
        let (point, direction) = (inputs(3, device, 0), inputs(3, device, 1));
        let (last, outputs) = jvp(&point, &direction, run).1;
        let mut all = vec![last, outputs];
        all.extend(hvp(&point, &direction, |inputs| loss(run(inputs))));
        all.extend(grad(&point, |inputs| {
            let [a, b, c] =
                grad(inputs, |inputs| loss(run(inputs))).map(|gradient| gradient.square().sum_all());
            a + b + c
        }));
        all.extend(jacobian(&point, |inputs| run(inputs).0));
        for mapped in 0..3 {
            let batch = Tensor::stack::<0, 2>([&point[mapped], &direction[mapped]]);
            let with = |example: &DynTensor| {
                let mut inputs = point.clone();
                inputs[mapped] = example.clone();
                inputs
            };
            all.extend(vmap(&batch, |example| first_order(run, &with(example))));
            all.push(grad(&batch, |batch| loss(vmap(batch, |example| run(&with(example))))));
        }
        all
    };
    let device = cpus()[0];
    for &(name, step) in STEPS {
        let expected = transformed(&|inputs| unrolled(step, inputs), Device::reference());
        assert_same(name, transformed(&|inputs| scanned(step, inputs), device), &expected);
    }
}

#[test]
fn scans_nest() {
    let nested = |[first, xs, weights]: &Inputs| {
        let (last, outputs) = scan(first, xs.reshape_sized(Sizes::any([2, 3, 2, 3])), |carry, xs| {
            scanned(cell, &[carry.clone(), xs.clone(), weights.clone()])
        });
        (last, outputs.reshape_sized(xs.sizes()))
    };
    let expected = first_order(&|inputs| unrolled(cell, inputs), &inputs(6, Device::reference(), 0));
    for device in devices() {
        assert_same(&device.to_string(), first_order(&nested, &inputs(6, device, 0)), &expected);
    }
}

#[test]
fn a_number_of_steps_counts_them_and_carries_may_be_of_any_type() -> Result<()> {
    for device in devices() {
        let first = (Tensor::new([0u32, 1]).to_device(device)?, [Tensor::<shape![], bool>::zeros()]);
        let ((pair, [is_odd]), (numbers, counts)) =
            scan(&first, Const::<7>::size(7), |(pair, [is_odd]), step| {
                let next = Tensor::stack::<0, 2>([&pair.at::<0>(1), &pair.sum::<0>()]);
                ((next, [!is_odd]), (pair.at::<0>(0), step.cast::<u8>()))
            });
        let numbers: Tensor<shape![7], u32> = numbers;
        assert_eq!((pair.to_vec()?, is_odd.item()?), (vec![13, 21], true));
        assert_eq!((numbers.to_vec()?, counts.to_vec()?), (vec![0, 1, 1, 2, 3, 5, 8], (0..7).collect()));
    }
    Ok(())
}

#[test]
fn no_steps_and_empty_tensors_pass_through() {
    for device in devices() {
        let none = inputs(0, device, 0);
        let [last, outputs, d_first, d_xs, d_weights] =
            &first_order(&|inputs| scanned(cell, inputs), &none)[..]
        else {
            panic!("there are five")
        };
        assert_eq!((bits(last), &outputs.sizes()[..], d_xs.len()), (bits(&none[0]), &[0, 2, 3][..], 0));
        assert_values(d_first, &values(&(&none[0] * 2.0)));
        assert_values(d_weights, &[0.; 9]);

        let rng = &mut Rng::new(0);
        let no_rows = [&[0, 3][..], &[4, 0, 3], &[3, 3]].map(|sizes| on(device, &normal(sizes, rng)));
        let [got, expected] =
            [scanned, unrolled].map(|run| first_order(&|inputs| run(cell, inputs), &no_rows));
        assert_same("no rows", got, &expected);
    }
}

#[test]
fn a_carry_that_the_loss_does_not_use_gives_no_nan() {
    let gradient = grad(Tensor::new(0f32), |x| {
        let ((total, _), ()) = scan((x, x), 3, |(total, root), _| ((total + x, root.sqrt()), ()));
        total
    });
    assert_values(&gradient, &[4.]);
}

#[test]
fn half_precision_gradients_are_totalled_in_f32() {
    let gradient = grad(Tensor::new(bf16::ONE), |x| scan((), 1024, |(), _| ((), x.clone())).1.sum_all());
    assert_values(&gradient, &[1024.]);
}

/// With a few rows, a CPU keeps a layer's weights packed, which must not outlast a change of them.
#[test]
fn weights_may_change_between_steps_and_between_runs() {
    let rng = &mut Rng::new(0);
    let (images, filters) = (normal(&[1, 4, 5, 5], rng), normal(&[4, 4, 3, 3], rng));
    let convolve = |images: &DynTensor, filters: &DynTensor| {
        let filters = filters.typed::<shape![4, 4, 3, 3]>().unwrap();
        images.typed::<shape![1, 4, 5, 5]>().unwrap().conv2d(&filters, Window::<1, 1>).into_dyn().tanh()
    };
    for scale in [0.1, 0.2] {
        let filters = &filters * scale;
        let (shared, ()) = scan(&images, 6, |images, _| (convolve(images, &filters), ()));
        let (_, carried) = scan(&filters, 6, |filters, _| (filters * 0.5, convolve(&images, filters)));
        let expected = [
            (0..6).fold(images.clone(), |images, _| convolve(&images, &filters)),
            convolve(&images, &(&filters / 32.0)),
        ];
        assert_same("convolutions", vec![shared, carried.at::<0>(5)], &expected);
    }
}

/// The different rows of a tensor whose rows have 64 elements.
fn distinct_rows<S: Shape>(x: &Tensor<S>) -> usize {
    bits(x).chunks(64).collect::<BTreeSet<_>>().len()
}

#[test]
fn each_step_draws_anew_and_the_gradient_has_the_same_masks() {
    let rng = &mut Rng::new(0);
    let mut dropout = Dropout::new(0.5, rng);
    dropout.set_training(true);
    let shared = Tensor::<shape![64]>::uniform(rng);
    let xs = Tensor::<shape![3, 5, 64]>::ones();
    let rows = |xs: &Tensor<shape![5, 64]>| scan((), xs, |(), x| ((), dropout.forward(x))).1;

    let mut kept = None;
    let gradient = grad(&xs, |xs| kept.insert(scan((), xs, |(), xs| ((), rows(xs))).1).sum_all());
    let kept = kept.unwrap();
    assert_eq!((distinct_rows(&kept), bits(&gradient)), (15, bits(&kept)));
    assert_near("the mean", &values(&kept.mean_all()), &[1.], 0.1, 0.);
    assert_eq!(distinct_rows(&vmap(&xs, rows)), 15);
    assert_eq!(distinct_rows(&scan((), &xs, |(), xs| ((), vmap(xs, |x| dropout.forward(x)))).1), 15);

    let (noise, same) = scan((), 5, |(), _| ((), (Tensor::<shape![64]>::normal(rng), shared.clone()))).1;
    assert_eq!((distinct_rows(&noise), distinct_rows(&same)), (5, 1));
    let keys = Tensor::<shape![8, 8]>::normal(rng);
    let attended = scan((), 5, |(), _| {
        ((), keys.attention_with(&keys, &keys, &AttentionOptions::new().dropout(0.5, rng)))
    });
    assert_eq!(distinct_rows(&attended.1), 5);
}

type Field = (Linear<2, 16>, Tanh, Dropout, Linear<16, 2>);
type Points = Tensor<shape![Batch, 2]>;

fn field_and_points(dropout: f64, device: Device) -> (Field, Points) {
    let rng = &mut Rng::new(0);
    let mut field = (Linear::new(rng), Tanh, Dropout::new(dropout, rng), Linear::new(rng));
    field.set_training(true);
    field.to_device(device).unwrap();
    (field, on(device, &Points::normal_sized(sizes![Batch::size(8), 2], rng)))
}

fn runge_kutta(field: &Field, z: &Points, h: f32) -> Points {
    let k1 = field.forward(z);
    let k2 = field.forward(&(z + &k1 * (h / 2.0)));
    let k3 = field.forward(&(z + &k2 * (h / 2.0)));
    let k4 = field.forward(&(z + &k3 * h));
    z + (k1 + k2 * 2.0 + k3 * 2.0 + k4) * (h / 6.0)
}

fn ode_loss(field: &Field, first: &Points, steps: usize) -> Tensor<shape![]> {
    let (last, ()) = scan(first, steps, |z, _| (runge_kutta(field, z, 1.0 / steps as f32), ()));
    mse_loss(&last, &first.flip::<1>())
}

#[test]
fn a_neural_ode_trains_as_its_unrolled_form_does() -> Result<()> {
    let losses = |loss: fn(&Field, &Points) -> Tensor<shape![]>| -> Result<Vec<f64>> {
        let (mut field, points) = field_and_points(0.0, cpus()[0]);
        let mut optimizer = Sgd::new(0.1);
        let mut step = TrainStep::new(&mut field, &mut optimizer, loss);
        (0..5).map(|_| Ok(step.call(&points)?.item()?.into())).collect()
    };
    let expected = losses(|field, first| {
        mse_loss(&(0..4).fold(first.clone(), |z, _| runge_kutta(field, &z, 0.25)), &first.flip::<1>())
    })?;
    assert!(expected[4] < 0.9 * expected[0]);
    assert_near("losses", &losses(|field, first| ode_loss(field, first, 4))?, &expected, 0., 1e-5);
    Ok(())
}

#[test]
fn a_compiled_step_with_dropout_has_the_bits_of_the_ordinary_loop() -> Result<()> {
    let [(mut compiled, points), (mut ordinary, _)] = [(); 2].map(|()| field_and_points(0.3, cpus()[0]));
    let [mut first, mut second] = [(); 2].map(|()| Adam::new(0.01));
    let mut step =
        TrainStep::new(&mut compiled, &mut first, |field, points: &Points| ode_loss(field, points, 3));
    for _ in 0..5 {
        let (loss, grads) = value_and_grad(&ordinary, |field| ode_loss(field, &points, 3));
        second.step(&mut ordinary, grads)?;
        assert_eq!(bits(&step.call(&points)?), bits(&loss));
    }
    assert_eq!(weights(step.model()), weights(&ordinary));
    Ok(())
}

#[test]
fn a_compiled_step_draws_from_its_rng_and_notices_a_changed_body() -> Result<()> {
    let (mut field, points) = field_and_points(0.0, Device::cpu());
    let mut optimizer = Sgd::new(0.1);
    let noise = |rng: &mut Rng| scan((), 3, |(), _| ((), Tensor::<shape![64]>::normal(rng))).1;
    let mut step =
        TrainStep::with_rng(&mut field, &mut optimizer, Rng::new(7), |field, points: &Points, rng| {
            (ode_loss(field, points, 1), noise(rng))
        });
    let rng = &mut Rng::new(7);
    for _ in 0..2 {
        assert_eq!(bits(&step.call(&points)?), bits(&noise(rng)));
    }
    drop(step);

    let calls = AtomicUsize::new(0);
    let mut step = TrainStep::new(&mut field, &mut optimizer, |field, points: &Points| {
        let column = calls.fetch_add(1, Relaxed) % 2;
        scan(points, 2, |z, _| (field.forward(z), z.at::<1>(column))).1.sum_all()
    });
    assert_contains(&error_message(step.call(&points)), &["builds another graph"]);
    Ok(())
}

#[test]
fn a_traced_scan_follows_its_arguments() -> Result<()> {
    let device = cpus()[0];
    let mut point = inputs(4, device, 0);
    let mut traced = trace(&point, |inputs| scanned(cell, inputs))?;
    for changed in 0..3 {
        point[changed] = inputs(4, device, 1)[changed].clone();
        let (last, outputs) = traced.call(&point)?;
        assert_same("traced", vec![last, outputs], &<[DynTensor; 2]>::from(unrolled(cell, &point)));
    }
    Ok(())
}

#[test]
fn numbers_and_starts_of_slices_are_no_part_of_the_plan() -> Result<()> {
    let xs = Tensor::new([[1f32, 2., 3.], [10., 20., 30.], [100., 200., 300.]]);
    let total = |column: usize, scale: f32| {
        scan(Tensor::new(0f32), &xs, |total, x| (total + x.at::<0>(column) * scale, ())).0.item()
    };
    assert_eq!(total(0, 2.)?, 222.);
    let (again, profile) = Profile::record(|| total(2, 3.));
    assert_eq!((again?, profile.plans_compiled), (999., 0));
    Ok(())
}

#[test]
fn a_host_kernel_runs_once_a_step_and_keeps_its_rule() -> Result<()> {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let square = CustomOp::host(
        "square",
        |x: &Tensor<shape![]>| x.sizes(),
        |x| {
            CALLS.fetch_add(1, Relaxed);
            Ok(vec![x.item()?.powi(2)])
        },
    );
    let square = square.gradient(|x, _, dy| x * dy * 2.0);
    for device in devices() {
        let x = Tensor::new(2f32).to_device(device)?;
        let before = CALLS.load(Relaxed);
        assert_eq!(grad(&x, |x| scan(x, 3, |x, _| (square.call(x), ())).0).item()?, 8. * 128.);
        assert_eq!(CALLS.load(Relaxed) - before, 3);
    }
    Ok(())
}

#[test]
fn the_plan_is_as_small_for_any_number_of_steps() -> Result<()> {
    // A profile counts the plans of the whole process.
    if child_path().is_none() {
        let output = child("", "".as_ref()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        return Ok(());
    }
    let plan_bytes = |steps: usize| {
        let last = |x: &Tensor<shape![]>| scan(x, steps, |carry, _| ((carry * x).sin(), ())).0;
        let (outcome, profile) = Profile::record(|| grad(Tensor::new(1f32), last).eval());
        outcome.map(|()| profile.plan_bytes)
    };
    let (of_one, of_both) = (plan_bytes(10)?, plan_bytes(16_000)?);
    assert!(of_one < 100_000, "{of_one}");
    assert_eq!(of_both, 2 * of_one);
    Ok(())
}

#[test]
fn a_gradient_repeats_no_forward_pass() -> Result<()> {
    let (field, points) = field_and_points(0.0, Device::cpu());
    let (loss, grads) = value_and_grad(&field, |field| ode_loss(field, &points, 50));
    let (outcome, profile) = Profile::record(|| eval((&loss, grads.get(&field.0.weight).as_slice())));
    let activations = profile.kernels().into_iter().filter(|kernel| kernel.name.contains("tanh"));
    assert_eq!((activations.map(|kernel| kernel.calls).sum::<usize>(), profile.plans_compiled), (4 * 50, 1));
    outcome
}

#[test]
fn a_large_body_has_the_same_bits_on_any_number_of_threads() {
    let inputs = || {
        let rng = &mut Rng::new(0);
        [&[300, 130][..], &[3, 300, 130], &[130, 130]].map(|sizes| normal(sizes, rng) * 0.1)
    };
    let step: StepFunction = |carry, x, weights| (cell(carry, x, weights).0, carry.softmax::<-1>());
    let [alone, shared] = [1, 3].map(|threads| {
        with_threads(threads, || {
            let results = first_order(&|inputs| scanned(step, inputs), &inputs());
            eval(&results).map(|()| results).unwrap()
        })
    });
    assert!(alone.iter().map(bits).eq(shared.iter().map(bits)));
    assert_same("threads", shared, &first_order(&|inputs| unrolled(step, inputs), &inputs()));
}

#[test]
fn layers_with_kernels_of_their_own_give_each_example_its_gradient() {
    type Layers = (Gru<Const<3>, Const<3>>, Linear<3, 3>);
    type Chunk = Tensor<shape![1, 2, 3]>;
    let rng = &mut Rng::new(0);
    let layers: Layers = (Gru::new(1, rng), Linear::new(rng));
    let examples = Tensor::<shape![2, 4, 1, 2, 3]>::normal(rng);
    let step = |(gru, linear): &Layers, carry: &Chunk, x: &Chunk| -> Chunk {
        linear.forward(&gru.forward(&(carry + x))).respell()
    };
    let (_, grads) = per_example_grads(&layers, &examples, |layers, xs| {
        scan(Chunk::zeros(), xs, |carry, x| (step(layers, carry, x), ())).0.sum_all()
    });
    for example in 0..2 {
        let (_, expected) = value_and_grad(&layers, |layers| {
            let xs = examples.at::<0>(example);
            (0..4).fold(Chunk::zeros(), |carry, at| step(layers, &carry, &xs.at::<0>(at))).sum_all()
        });
        for (path, param) in layers.parameters() {
            let got = grads.get(&param).unwrap().at::<0>(example);
            assert_near(&path, &values(&got), &values(&expected.get(&param).unwrap()), 1e-5, 0.);
        }
    }
}

#[test]
fn a_long_scan_gives_its_closed_form() -> Result<()> {
    const STEPS: usize = 16_000;
    let compounded = |rate: &Tensor<shape![], f64>| {
        scan(Tensor::new(1f64), STEPS, |total, _| (total + total * rate / STEPS as f64, ())).0
    };
    let (rate, factor) = (Tensor::new(1f64), 1. + 1. / STEPS as f64);
    let got = [compounded(&rate).item()?, grad(&rate, compounded).item()?];
    assert_near("e", &got, &[factor.powi(STEPS as i32), factor.powi(STEPS as i32 - 1)], 1e-10, 0.);
    Ok(())
}

#[test]
fn a_dry_run_has_the_launches_of_each_step() -> Result<()> {
    let (field, points) = field_and_points(0.0, "dry:h100+mixed".parse()?);
    let launches = |steps| {
        let (outcome, profile) = Profile::record(|| ode_loss(&field, &points, steps).eval());
        outcome.map(|()| profile.estimated_launches().len())
    };
    let [one, two, many] = [launches(1)?, launches(2)?, launches(101)?];
    assert!(two > one);
    assert_eq!(many - one, 100 * (two - one));
    Ok(())
}

#[test]
fn mixed_precision_casts_the_weights_once_for_all_steps() -> Result<()> {
    const WIDTH: usize = 1024;
    let device: Device = "dry:h100+mixed".parse()?;
    let mut layer = Linear::<WIDTH, WIDTH>::new(&mut Rng::new(0));
    layer.to_device(device)?;
    let first = Tensor::<shape![16, { WIDTH }]>::ones().to_device(device)?;
    let bytes = |steps: usize| {
        let inner = |x: &Tensor<shape![16, { WIDTH }]>| scan(x, 1, |x, _| (layer.forward(x).tanh(), ()));
        let (outcome, profile) = Profile::record(|| scan(&first, steps, |x, _| inner(x)).0.eval());
        outcome.map(|()| profile.estimated_launches().iter().map(|launch| launch.bytes).sum::<f64>())
    };
    let for_each_weight = (bytes(2)? - bytes(1)?) / (WIDTH * WIDTH) as f64;
    assert!((2.0..3.0).contains(&for_each_weight), "a step moves {for_each_weight} bytes for each weight");
    Ok(())
}

#[test]
fn mistakes_are_named() -> Result<()> {
    let x = vector(&[1f32, 2.]);
    scan(&x, 2, |carry, _| {
        assert_contains(&error_message(carry.to_vec()), &["inside `scan`", "as an output"]);
        (carry.clone(), ())
    });
    let grows = panic_message(|| scan(&x, 2, |carry, _| (carry.cat::<0, _>(carry), ())));
    assert_contains(&grows, &["scan", "[[2]]", "[[4]]"]);
    let uneven = panic_message(|| scan((), (&x, vector(&[1f32])), |(), _| ((), ())));
    assert_contains(&uneven, &["scan", "one first axis", "[[2], [1]]"]);
    for device in devices() {
        // It is not the last step that fails.
        let (table, ids) = (on(device, &x), on(device, &vector(&[0u32, 7, 1])));
        let picked = scan((), &ids, |(), id| ((), table.gather_rows(id))).1;
        assert!(matches!(picked.to_vec(), Err(Error::Index { index: 7, size: 2, .. })), "{device}");
    }
    Ok(())
}

#[test]
fn noise_that_would_differ_between_steps_cannot_be_read_in_one() -> Result<()> {
    let rng = &mut Rng::new(0);
    let shared = Tensor::<shape![3]>::normal(rng);
    let (_, drawn) = scan((), 2, |(), _| {
        let noise = Tensor::<shape![3]>::normal(rng);
        assert_contains(&error_message(noise.to_vec()), &["inside `scan`"]);
        assert!((&shared * 2.0).to_vec().is_ok());
        ((), noise)
    });
    let drawn = drawn.to_vec()?;
    assert_ne!(drawn[..3], drawn[3..]);
    Tensor::<shape![3]>::normal(rng).eval()
}
