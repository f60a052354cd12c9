//! `vmap`, `jvp` and what is made of them. `properties` takes every op through both.

use shapewise::nn::{Bidirectional, GroupNorm, Gru, Lstm, SelfAttention};
use shapewise::prelude::*;
use shapewise::shape::Dyn;
use shapewise::{
    AttentionOptions, Profile, hvp, jacobian, jvp, per_example_grads, value_and_grad_with, vmap,
};

use crate::common::*;

#[test]
fn vmap_nests_and_is_one_product_and_no_loop() -> Result<()> {
    let rng = &mut Rng::new(0);
    let x = normal(&[50, 7, 16], rng).typed::<shape![Batch, Seq, 16]>()?;
    let w = normal(&[24, 16], rng).typed::<shape![24, 16]>()?;
    let y: Tensor<shape![Batch, Seq, 24]> =
        vmap(&x, |rows| vmap(rows, |row: &Tensor<shape![16]>| w.matmul(row)));
    let (result, profile) = Profile::record(|| y.eval());
    result?;
    assert_values(&y, &values(&x.matmul(&w.t())));
    assert!(profile.to_string().contains("matmul 350x16x24"), "{profile}");
    Ok(())
}

#[test]
fn a_gradient_passes_through_vmap_to_inputs_captured_tensors_and_parameters() {
    let x = Tensor::new([[1f32, 2.], [3., 4.], [5., 6.]]);
    let w = Tensor::new([10f32, 100.]);
    let (dx, dw) = grad((&x, &w), |(x, w)| vmap(x, |row| recompute(|| (row * row * w).sum_all())).sum_all());
    assert_values(&dx, &[20., 400., 60., 800., 100., 1200.]);
    assert_values(&dw, &[35., 56.]);
    let w = Param::new(w);
    let (_, grads) = value_and_grad(&w, |w| vmap(&x, |row| row.matmul(&w.tensor())).sum_all());
    assert_values(&grads.get(&w).unwrap(), &[9., 12.]);
}

#[test]
fn what_no_example_changes_is_repeated_and_an_empty_batch_is_empty() {
    let [same, own] = vmap(Tensor::new([1f32, 2.]), |x| [Tensor::new(7f32), x + 1.]);
    assert_values(&same, &[7., 7.]);
    assert_values(&own, &[2., 3.]);
    assert_eq!(*vmap(tensor::<f32>(&[], &[0, 3]), |x| x.softmax::<0>()).sizes(), [0, 3]);
}

#[test]
fn vmap_names_its_misuses() {
    let (two, three) = (vector(&[1f32; 2]), vector(&[1f32; 3]));
    assert_contains(&panic_message(|| vmap((&two, &three), |(a, b)| a + b)), &["vmap", "[[2], [3]]"]);
    vmap(&two, |x| {
        assert_contains(&error_message(x.item()), &["`vmap`"]);
        x.clone()
    });
    assert_contains(&panic_message(|| jvp(&two, &three, |x| x.exp())), &["jvp", "[[2]]", "[[3]]"]);
    let norm = BatchNorm::<Const<2>>::new();
    let batch = normal(&[3, 4, 2], &mut Rng::new(0));
    assert_contains(
        &panic_message(|| per_example_grads(&norm, &batch, |norm, x| norm.forward(x).sum_all())),
        &["GroupNorm"],
    );
}

#[test]
fn what_is_drawn_inside_differs_between_examples_as_in_a_batch() {
    let x = normal(&[4, 2, 5, 6], &mut Rng::new(0));
    // Layers from one seed draw the same keys.
    let layers = [1, 1].map(|seed| {
        let rng = &mut Rng::new(seed);
        (SelfAttention::<Const<6>, Const<2>>::new(rng).dropout(0.5, rng), Dropout::new(0.5, rng))
    });
    let slope =
        |at: usize, x: &DynTensor| grad(x, |x| recompute(|| layers[at].forward(x)).square().sum_all());
    assert_values(&vmap(&x, |x| layers[0].forward(x)), &values(&layers[1].forward(&x)));
    assert_values(&vmap(&x, |x| slope(0, x)), &values(&slope(1, &x)));

    let noise = vmap(Tensor::<shape![3]>::zeros(), |_| Tensor::<shape![4]>::normal(&mut Rng::new(4)));
    assert_eq!(bits(&noise), bits(&Tensor::<shape![3, 4]>::normal(&mut Rng::new(4))));
}

#[test]
fn every_row_of_a_jacobian_has_the_masks_of_the_forward_pass() {
    let x = normal(&[4, 3], &mut Rng::new(0));
    let function = |x: &DynTensor| {
        let options = AttentionOptions::new().dropout(0.4, &mut Rng::new(1));
        recompute(|| Dropout::new(0.3, &mut Rng::new(2)).forward(&x.attention_with(x, x, &options)))
    };
    let row = |at: usize| values(&grad(&x, |x| function(x).reshape_sized(sizes![12]).at::<0>(at)));
    assert_values(&jacobian(&x, function), &(0..12).flat_map(row).collect::<Vec<_>>());
}

#[test]
fn custom_ops_are_mapped_with_their_own_gradients() {
    let reversed = |x: &Tensor<shape![2]>| Ok(x.to_vec()?.into_iter().rev().collect());
    let op = CustomOp::host("reversed", Tensor::sizes, reversed).gradient(|x, _, dy| dy * x.sum_all());
    let x = Tensor::new([[1f32, 2.], [3., 5.]]);
    assert_values(&vmap(&x, |row| op.call(row)), &[2., 1., 5., 3.]);
    assert_values(&grad(&x, |x| vmap(x, |row| op.call(row)).sum_all()), &[3., 3., 8., 8.]);
    assert_values(&vmap(&x, |row| grad(row, |row| op.call(row).sum_all())), &[3., 3., 8., 8.]);
}

#[test]
fn jacobians_and_hessians_are_those_of_the_calculus() {
    let x = Tensor::new([1f64, 2., 3.]);
    let scale = Tensor::new(10f64);
    let products = |(x, scale): &(Tensor<shape![3], f64>, Tensor<shape![], f64>)| x.cumprod::<0>() * scale;
    let (by_x, by_scale): (Tensor<shape![3, 3], f64>, Tensor<shape![3], f64>) =
        jacobian((&x, &scale), products);
    assert_values(&by_x, &[10., 0., 0., 20., 10., 0., 60., 30., 20.]);
    assert_values(&by_scale, &[1., 2., 6.]);
    let columns =
        vmap(Tensor::<shape![3, 3], f64>::eye(), |v| jvp((&x, &scale), (v, Tensor::new(0f64)), products).1);
    assert_values(&columns.t(), &values(&by_x));
    // The Hessian of x y z is [[0, z, y], [z, 0, x], [y, x, 0]].
    assert_values(&hvp(&x, Tensor::new([1., 10., 100.]), |x| x.prod_all()), &[230., 103., 12.]);
    assert_values(
        &grad(&x, |x| jvp(x, Tensor::new([1., 10., 100.]), |x| x.prod_all()).1),
        &[230., 103., 12.],
    );
}

/// Against one `value_and_grad` for each example.
fn assert_per_example<M: Module, T: shapewise::Element>(
    model: &M,
    batch: &DynTensor<T>,
    loss: impl Fn(&M, &DynTensor<T>) -> Tensor<shape![]>,
) {
    let (losses, grads) = per_example_grads(model, batch, &loss);
    grads.eval().unwrap();
    for at in 0..batch.sizes()[0] {
        let (own_loss, mut own) = value_and_grad(model, |model| loss(model, &batch.at::<0>(at)));
        own.eval().unwrap();
        assert_near("loss", &values(&losses.at::<0>(at)), &values(&own_loss), 1e-5, 1e-5);
        let mut squares = 0.0;
        for (path, param) in model.parameters() {
            let expected = values(&own.get(&param).unwrap());
            assert_near(&path, &values(&grads.get(&param).unwrap().at::<0>(at)), &expected, 1e-5, 1e-4);
            squares += expected.iter().map(|x| x * x).sum::<f64>();
        }
        assert_near("norm", &values(&grads.norms().at::<0>(at)), &[squares.sqrt()], 1e-5, 1e-5);
    }
}

#[test]
fn per_example_gradients_are_those_of_each_example_alone() {
    let rng = &mut Rng::new(0);
    let mut cnn = (
        Conv2d::<2, 4, 3, 1, 1>::new(rng),
        GroupNorm::<Const<2>, Const<4>>::new(),
        MaxPool2d::<2>,
        Conv2d::<4, 3, 2>::new(rng),
        BatchNorm::<Const<3>>::new(),
    );
    cnn.set_training(false);
    assert_per_example(&cnn, &normal(&[3, 1, 2, 6, 6], rng), |cnn, x| cnn.forward(x).sin().mean_all());

    let ids = text(3, 5).0.into_dyn();
    assert_per_example(&Gpt::new(0.0, 0), &ids.unsqueeze::<1>(), |gpt, ids| {
        gpt.loss(&(ids.fit(), ids.fit()))
    });
    let recurrent = (
        Embedding::<Const<11>, Const<4>>::new(rng),
        Lstm::<Const<4>, Const<3>, Bidirectional>::new(1, rng),
        Gru::<Const<6>, Const<11>>::new(1, rng),
    );
    assert_per_example(&recurrent, &ids, |model, ids| cross_entropy(&model.forward(ids), ids));
}

#[test]
fn a_step_takes_weighted_or_replaced_gradients() -> Result<()> {
    let mut w = Param::new(Tensor::new([0f32, 0.]));
    let x = Tensor::new([[3f32, 4.], [0., 0.5]]);
    let (_, grads) = per_example_grads(&w, &x, |w, x| w.tensor().matmul(x));
    let mut clipped = grads.weighted_sum(&(1.0 / grads.norms()).minimum(1.0));
    clipped.set(&w, &(clipped.get(&w).unwrap() + 10.))?;
    assert_contains(&error_message(clipped.set(&w.clone(), &w.tensor())), &["not of the model"]);
    Sgd::new(1.0).step(&mut w, clipped)?;
    assert_values(&w.tensor(), &[-10.6, -11.3]);
    Ok(())
}

#[test]
fn further_outputs_come_from_the_steps_own_plan() -> Result<()> {
    let mut w = Param::new(vector(&[1f32, 2.]).fit::<shape![Dyn]>());
    let (loss, (largest, doubled), grads) =
        value_and_grad_with(&w, |w| (w.tensor().sum_all(), (w.tensor().argmax_all(), w.tensor() * 2.)));
    Sgd::new(1.0).step(&mut w, grads)?;
    let (read, profile) =
        Profile::record(|| Ok::<_, Error>((loss.item()?, largest.item()?, doubled.to_vec()?)));
    assert_eq!(read?, (3., 1, vec![2., 4.]));
    assert!(profile.kernels().is_empty(), "{profile}");
    Ok(())
}
