//! What is tracked and when, and graphs that are deep or much shared.

use shapewise::prelude::*;

use crate::common::*;

#[test]
fn reading_values_on_the_way_changes_no_gradient() {
    let dx = grad(Tensor::new([1f32, 2., 3.]), |x| {
        let h = x * x;
        let loss = (&h * x).sum_all();
        assert_values(&h, &[1., 4., 9.]);
        assert_values(&h.gt(2.), &[0., 1., 1.]);
        assert_values(&loss, &[36.]);
        loss
    });
    assert_values(&dx, &[3., 12., 27.]);
}

#[test]
fn a_deep_chain_needs_no_deep_stack() {
    let chain = |x: &Tensor<shape![]>| (0..100_000).fold(x.clone(), |y, _| y + 1.);
    let work = move || {
        let x = Tensor::new(0f32);
        drop(grad(&x, chain));
        let mut y = x.clone();
        let dx = grad(&x, |x| {
            y = chain(x);
            y.clone()
        });
        (y.item().unwrap(), dx.item().unwrap())
    };
    assert_eq!(
        std::thread::Builder::new().stack_size(2 << 20).spawn(work).unwrap().join().unwrap(),
        (100_000., 1.)
    );
}

#[test]
fn shared_nodes_are_visited_once() {
    let diamonds = |x: &Tensor<shape![]>| (0..64).fold(x.clone(), |y, _| 0.25 * &y + 0.75 * &y);
    assert_values(&diamonds(&Tensor::new(3f32)), &[3.]);
    assert_values(&grad(Tensor::new(3f32), diamonds), &[1.]);
}

#[test]
fn tensors_built_earlier_are_constants() {
    let w = Param::new(Tensor::new([2f32, 5.]));
    let earlier = w.tensor() * 3.;
    let (_, grads) = value_and_grad(&w, |w| (w.tensor() * &earlier + w.tensor().detach().square()).sum_all());
    assert_values(&grads.get(&w).unwrap(), &[6., 15.]);
    let snapshot = w.tensor();
    assert_values(&value_and_grad(&w, |w| (w.tensor() * &snapshot).sum_all()).1.get(&w).unwrap(), &[2., 5.]);
}

#[test]
fn an_unused_input_has_a_zero_gradient() {
    let (x, ids) = (Tensor::new([1f32, 2.]), Tensor::new([1u32]));
    let (used, unused, _) = grad((&x, &x, &ids), |(x, _, ids)| x.gather_rows(ids).sum_all());
    assert_values(&used, &[0., 1.]);
    assert_values(&unused, &[0., 0.]);
    let (_, of_mask, of_ids) =
        grad((&x, x.gt(1.), &ids), |(x, mask, ids)| (mask.select(x, 0.) * ids.cast::<f32>()).sum_all());
    assert_eq!((of_mask.to_vec().unwrap(), of_ids.to_vec().unwrap()), (vec![false; 2], vec![0]));
}

#[test]
fn nested_gradients_keep_their_variables_apart() {
    // d/dx (x * d/dy (x + y)) is 1. Confusing the two gives 2.
    let one = Tensor::new(1f32);
    assert_values(&grad(&one, |x| x * grad(x, |y| x + y)), &[1.]);
    let third = grad(Tensor::new(0.5f32), |x| grad(x, |x| grad(x, Tensor::sin)));
    assert_values(&third, &[-0.5f64.cos()]);
}

#[test]
fn a_gradient_penalty_reaches_the_weights() {
    // The slope of w x^2 in x is 2 w x, whose square has the slope 8 w x^2 in w.
    let (w, x) = (Param::new(Tensor::new(3f32)), Tensor::new(2f32));
    let (_, grads) = value_and_grad(&w, |w| grad(&x, |x| w.tensor() * x * x).square());
    assert_values(&grads.get(&w).unwrap(), &[96.]);
}

#[test]
fn other_threads_may_build_the_loss() {
    let w = Param::new(Tensor::new([2f32, 5.]));
    let part = |w: &Param<shape![2]>| {
        let squares = w.tensor().square().sum_all();
        squares.eval().map(|()| squares).unwrap()
    };
    let (_, grads) =
        value_and_grad(&w, |w| std::thread::scope(|scope| scope.spawn(|| part(w)).join().unwrap()));
    assert_values(&grads.get(&w).unwrap(), &[4., 10.]);
}

#[test]
fn recomputation_keeps_gradients_and_dropout_masks() {
    let gradients = |again: bool| {
        let (model, (ids, next)) = (Gpt::new(0.3, 1), text(2, 9));
        let (_, grads) = value_and_grad(&model, |model| {
            let blocks = |x| {
                model.decoder.blocks.iter().fold(x, |x, block| {
                    if again { recompute(|| block.forward(&x)) } else { block.forward(&x) }
                })
            };
            let x = model.positions.forward(&model.tokens.forward(&ids));
            let x = if again { recompute(|| blocks(x)) } else { blocks(x) };
            cross_entropy(&model.head.forward(&model.decoder.norm.forward(&x)), &next)
        });
        let all: Vec<_> = model.parameters().iter().map(|(_, param)| grads.get(param).unwrap()).collect();
        eval(&all).unwrap();
        all.iter().flat_map(values).collect::<Vec<_>>()
    };
    assert_near("gradients", &gradients(true), &gradients(false), 1e-6, 1e-5);
}

#[test]
fn a_gradient_is_never_cut_in_silence() {
    let x = Tensor::new(1f32);
    let mut traced = trace(&x, |x| x * 2.).unwrap();
    grad(&x, |x| {
        assert!(error_message(x.to_device(Device::reference())).starts_with("`to_device` has no gradient"));
        assert!(error_message(traced.call(x)).starts_with("a traced function has no gradient"));
        assert_values(&traced.call(x.detach()).unwrap(), &[2.]);
        x.clone()
    });
}

#[test]
fn a_loss_that_was_built_before_its_closure_is_an_error_that_names_its_line() {
    #[track_caller]
    fn assert_refused<R>(result: Result<R>, line: u32) {
        assert_contains(
            &error_message(result),
            &[&format!("{}:{line}:", file!()), "built before the closure"],
        );
    }
    let rng = &mut Rng::new(0);
    let z = Tensor::new([[1f32, 2.]]);
    let mut generator = Linear::<2, 2>::new(rng);
    let mut critic = Linear::<2, 1>::new(rng);
    let (before, mut sgd) = (weights(&generator), Sgd::new(0.1));
    for _ in 0..3 {
        let fake = generator.forward(&z);
        let ((_, pending), line) =
            (value_and_grad(&generator, |_| critic.forward(&fake).mean_all()), line!());
        assert_refused(sgd.step(&mut generator, pending), line);
        // The critic's step has a gradient, and computes `fake`, which then lets go of its inputs.
        let (_, grads) = value_and_grad(&critic, |critic| critic.forward(&fake).mean_all());
        Sgd::new(0.1).step(&mut critic, grads).unwrap();
        let ((_, late), line) = (value_and_grad(&generator, |_| critic.forward(&fake).mean_all()), line!());
        // Another batch's gradients do not hide it.
        let (_, mut sum) = value_and_grad(&generator, |generator| generator.forward(&z).mean_all());
        assert_refused(sum.accumulate(late).and_then(|()| sgd.step(&mut generator, sum)), line);
    }
    let early = generator.forward(&z).mean_all();
    let searched = shapewise::optim::Lbfgs::new().step(&mut generator, |_| early.clone());
    assert_contains(&error_message(searched), &["build it inside the closure"]);
    let compiled =
        shapewise::train::TrainStep::new(&mut generator, &mut sgd, |_, _: &Tensor<()>| early.clone())
            .call(Tensor::new(0f32));
    assert_contains(&error_message(compiled), &["built before the closure"]);

    // The closure uses another model than its argument.
    let (_, grads) = value_and_grad(&generator, |_| critic.forward(&z).mean_all());
    assert!(matches!(sgd.step(&mut generator, grads), Err(Error::NothingToTrain { .. })));
    assert_eq!((weights(&generator), sgd.steps()), (before, 0));

    let u = &z * 2.;
    assert_refused(grad(&z, |_| u.sum_all()).eval(), line!());
    u.eval().unwrap();
    assert_refused(grad(&z, |_| u.sum_all()).eval(), line!());
    assert_refused(shapewise::jacobian(&z, |_| u.clone()).eval(), line!());
    assert_refused(shapewise::jvp(&z, &z, |_| u.clone()).1.eval(), line!());

    // These derivatives are truly zero.
    for constant in [u.detach(), z.floor(), z.gt(1.).cast(), Tensor::new([[5., 6.]]).exp()] {
        for _ in 0..2 {
            assert_values(&grad(&z, |_| constant.sum_all()), &[0., 0.]);
            constant.eval().unwrap();
        }
    }
    assert_values(&grad(&z, |z| z.round().sum_all()), &[0., 0.]);
    assert_values(&grad(&z, |z| (z.round() * &u).sum_all()), &[0., 0.]);
    assert_values(&grad(&z, |z| grad(z, |z| (z * 2.).sum_all()).sum_all()), &[0., 0.]);
}

#[test]
fn the_gradients_of_any_slices_add_up() {
    let slices = [(0, 3, 1), (2, 2, 1), (2, 2, 1), (1, 3, 2), (6, 1, 1)];
    let mut expected = [[0.; 8]; 2];
    for (weight, (start, len, step)) in (1..).zip(slices) {
        (0..len).for_each(|i| expected.iter_mut().for_each(|row| row[start + i * step] += f64::from(weight)));
    }
    expected[1].iter_mut().for_each(|slope| *slope += 10.);
    let loss = |x: &DynTensor| {
        let terms = (1..).zip(slices).map(|(weight, (start, len, step))| {
            x.slice_sized::<1, Seq>(start, Seq::size(len), step).sum_all() * weight as f32
        });
        terms.fold(x.at::<0>(1).sum_all() * 10., |sum, term| sum + term)
    };
    for device in devices() {
        let ones = on(device, &tensor(&[1f32; 16], &[2, 8]));
        assert_values(&grad(&ones, |x| loss(&(x * &ones))), expected.as_flattened());
        // The second derivative of the same weighted sum of squares.
        let curvature = grad(&ones, |x| grad(x, |x| loss(&x.square())).sum_all());
        assert_values(&(curvature / 2.), expected.as_flattened());
    }
}
