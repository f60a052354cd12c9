//! The kernel of the LSTM and the GRU against its definition. `pytorch` has their meaning.

use shapewise::nn::{Bidirectional, Gru, Lstm, RecurrentState};
use shapewise::prelude::*;
use shapewise::shape::Dyn;
use shapewise::{hvp, jvp};

use crate::common::*;

type Both = (Lstm<Dyn, Dyn, Bidirectional>, Gru<Dyn, Dyn>);

/// The outputs, and the gradients of all parameters.
fn results(device: Device, [batch, steps, hidden]: [usize; 3]) -> Vec<DynTensor> {
    let rng = &mut Rng::new(hidden as u64);
    let [inputs, hidden] = [3, hidden].map(Dyn::size);
    let mut model: Both = (Lstm::new_sized(inputs, hidden, 1, rng), Gru::new_sized(inputs, hidden, 1, rng));
    model.to_device(device).unwrap();
    let x = on(device, &normal(&[batch, steps, 3], rng));
    let lengths =
        on(device, &vector(&(0..batch).map(|row| (steps - row % (steps + 1)) as u32).collect::<Vec<_>>()));
    let outputs = |model: &Both| {
        let (from_lstm, state) = model.0.run(&x, None, Some(&lengths));
        let (from_gru, last) = model.1.run(&x, None, Some(&lengths));
        [vec![from_lstm, from_gru], state.hidden, state.cell, last.hidden].concat()
    };
    let loss = |model: &Both| {
        outputs(model).iter().map(|y| y.sin().sum_all()).reduce(|sum, term| sum + term).unwrap()
    };
    let (_, mut grads) = value_and_grad(&model, loss);
    grads.eval().unwrap();
    // By themselves, so that no gates are kept.
    let mut all = outputs(&model);
    eval(&all).unwrap();
    all.extend(model.parameters().iter().filter_map(|(_, param)| grads.get(param)));
    all
}

fn assert_like_the_definition(sizes: [usize; 3]) {
    let expected = results(Device::cpu().without_fusion(), sizes);
    for device in cpus() {
        for (got, expected) in results(device, sizes).iter().zip(&expected) {
            let error = relative_error(&values(got), &values(expected));
            assert!(error < 1e-5, "{sizes:?} on {device}: {error}");
        }
    }
}

#[test]
fn the_kernel_matches_the_definition() {
    for sizes in [[1, 2, 1], [7, 3, 17], [2, 1, 5], [0, 3, 4], [3, 0, 4]] {
        assert_like_the_definition(sizes);
    }
}

#[test]
fn large_layers_match_the_definition_and_give_the_same_bits_on_any_threads() {
    // Many rows are shared out by rows, and few by units.
    for sizes in [[50, 3, 70], [3, 4, 150]] {
        assert_like_the_definition(sizes);
        let on_threads = |threads| {
            with_threads(threads, || results(Device::cpu(), sizes).iter().map(bits).collect::<Vec<_>>())
        };
        assert_eq!(on_threads(1), on_threads(3));
    }
}

#[test]
fn a_sequence_can_be_taken_in_pieces() {
    let rng = &mut Rng::new(0);
    let lstm = Lstm::<Const<3>, Const<4>>::new(2, rng);
    let x = Tensor::<shape![2, 5, 3]>::normal(rng);
    let (start, state) = lstm.run(&x.narrow::<1, Const<4>>(0), None, None);
    let (end, _) = lstm.run(&x.narrow::<1, One>(4), Some(&state.detach()), None);
    assert_values(&start.cat::<1, _>(&end), &values(&lstm.forward(&x)));
}

#[test]
fn forward_and_second_derivatives_match_finite_differences() {
    const STEP: f32 = 0.01;
    let rng = &mut Rng::new(0);
    let model = (Lstm::<Const<3>, Const<4>>::new(1, rng), Gru::<Const<4>, Const<2>>::new(1, rng));
    let [x, v] = [(); 2].map(|()| Tensor::<shape![2, 4, 3]>::normal(rng));
    let loss = |x: &Tensor<_>| model.forward(x).square().sum_all();
    let slope = (model.forward(&(&x + &v * STEP)) - model.forward(&(&x - &v * STEP))) / (2. * STEP);
    assert!(relative_error(&values(&jvp(&x, &v, |x| model.forward(x)).1), &values(&slope)) < 2e-3);
    let bend = (grad(&x + &v * STEP, loss) - grad(&x - &v * STEP, loss)) / (2. * STEP);
    assert!(relative_error(&values(&hvp(&x, &v, loss)), &values(&bend)) < 2e-3);
}

#[test]
fn dropout_acts_between_layers_and_only_in_training() {
    let x = Tensor::<shape![5, 3]>::ones();
    let outputs = |layers: usize| {
        let plain = Gru::<Const<3>, Const<8>>::new(layers, &mut Rng::new(0));
        let mut dropping = plain.clone().dropout(0.5, &mut Rng::new(1));
        let in_training = bits(&dropping.forward(&x));
        dropping.set_training(false);
        [in_training, bits(&dropping.forward(&x))].map(|y| y == bits(&plain.forward(&x)))
    };
    assert_eq!([outputs(1), outputs(2)], [[true, true], [false, true]]);
}

#[test]
fn shape_errors_are_named() {
    let lstm = Lstm::<Const<3>, Const<4>>::new(2, &mut Rng::new(0));
    let x = normal(&[2, 5, 3], &mut Rng::new(0));
    assert_contains(
        &error_message(lstm.run(&x, None, Some(&vector(&[5, 6]))).0.eval()),
        &["index 5", "size 5", "recurrent.rs"],
    );
    assert_contains(
        &panic_message(|| lstm.run(&x, None, Some(&vector(&[5])))),
        &["one length for each sequence"],
    );
    let state = |count: usize, rows: usize| {
        let tensors = vec![DynTensor::zeros_sized(Sizes::any([rows, 4])); count];
        RecurrentState { hidden: tensors.clone(), cell: tensors }
    };
    assert_contains(
        &panic_message(|| lstm.run(&x, Some(&state(1, 2)), None)),
        &["needs 2 hidden and 2 cell"],
    );
    assert_contains(&panic_message(|| lstm.run(&x, Some(&state(2, 1)), None)), &["[2, 4]", "[1, 4]"]);
    assert_contains(&panic_message(|| Gru::<One, One>::new(0, &mut Rng::new(0))), &["1 to 65535 layers"]);
}
