use shapewise::prelude::*;

use crate::common::*;

fn loss_and_gradients(model: &Gpt, batch: &(Ids, Ids)) -> Vec<Vec<f64>> {
    let (loss, grads) = value_and_grad(model, |model| model.loss(batch));
    let mut all: Vec<DynTensor> =
        model.parameters().iter().map(|(_, param)| grads.get(param).unwrap()).collect();
    all.push(loss.into_dyn());
    eval(&all).unwrap();
    all.iter().map(values).collect()
}

fn placed(device: Device, dropout: f64, length: usize) -> (Gpt, (Ids, Ids)) {
    let (mut model, (ids, next)) = (Gpt::new(dropout, 2), text(2, length));
    model.to_device(device).unwrap();
    (model, (on(device, &ids), on(device, &next)))
}

#[test]
fn a_whole_decoder_matches_the_reference() {
    let run = |device| {
        let (model, batch) = placed(device, 0.2, 70);
        loss_and_gradients(&model, &batch).concat()
    };
    let expected = run(Device::reference());
    for device in [cpus(), vec![Device::cpu().without_fusion()]].concat() {
        assert_near(&device.to_string(), &run(device), &expected, 1e-6, 1e-5);
    }
}

#[test]
fn every_parameter_of_a_decoder_matches_finite_differences() -> Result<()> {
    const STEP: f32 = 0.01;
    let (model, batch) = placed(Device::reference(), 0.0, 5);
    for ((path, mut param), gradient) in
        model.parameters().into_iter().zip(loss_and_gradients(&model, &batch))
    {
        // Along the gradient, where the slope is its length.
        let (start, length) = (param.tensor(), gradient.iter().map(|x| x * x).sum::<f64>().sqrt());
        let direction = on(Device::reference(), &(tensor(&gradient, &start.sizes()) / length).cast::<f32>());
        let mut loss_at =
            |step: f32| param.set(&(&start + &direction * step)).and_then(|()| model.loss(&batch).item());
        assert_near(
            &path,
            &[f64::from((loss_at(STEP)? - loss_at(-STEP)?) / (2.0 * STEP))],
            &[length],
            3e-5,
            1e-3,
        );
        param.set(&start)?;
    }
    Ok(())
}

#[test]
fn no_position_sees_a_later_one() {
    let (model, (ids, _)) = (Gpt::new(0.0, 0), text(1, 12));
    let start = ids.narrow_sized::<1, _>(0, Seq::size(7));
    assert_near(
        "logits",
        &values(&model.forward(&start)),
        &values(&model.forward(&ids))[..7 * 11],
        1e-5,
        0.0,
    );
}

#[test]
fn the_same_layers_take_run_time_sizes_and_dyn_tensors() -> Result<()> {
    dim!(Width, Heads, Hidden);
    let fixed = Decoder::<Const<12>, Const<3>, Const<20>>::new(2, 0.0, &mut Rng::new(4));
    let sized =
        Decoder::new_sized(Width::size(12), Heads::size(3), Hidden::size(20), 2, 0.0, &mut Rng::new(4));
    let x = normal(&[2, 5, 12], &mut Rng::new(5));
    let expected = bits(&fixed.forward(&x.typed::<shape![2, 5, 12]>()?));
    assert_eq!(bits(&sized.forward(&x.typed::<shape![Batch, Seq, Width]>()?)), expected);
    assert_eq!(bits::<Any>(&sized.forward(&x)), expected);

    let narrow = x.narrow_sized::<2, _>(0, Width::size(8));
    assert_eq!(
        panic_message(|| fixed.forward(&narrow)),
        "LayerNorm: the layer takes 12 features, but its input has 8; the shape is [2, 5, 8]"
    );
    let uneven =
        panic_message(|| CausalSelfAttention::new_sized(Width::size(10), Heads::size(4), &mut Rng::new(0)));
    assert_eq!(uneven, "CausalSelfAttention: a width of 10 does not split into 4 heads");
    assert!(
        panic_message(|| Gpt::new(0.0, 0).forward(&text(1, 81).0))
            .contains("a sequence of 81 is longer than the context of 80")
    );
    Ok(())
}

#[test]
fn a_dense_layer_is_an_affine_map() {
    let layer = Dense::from_params(
        Param::new(Tensor::new([[1., 2., 3.], [4., 5., 6.]])),
        Some(Param::new(Tensor::new([10., 20.]))),
    );
    assert_values(&layer.forward(&Tensor::new([1., 0., -1.])), &[8., 18.]);
    assert_values(
        &layer.without_bias().forward(&Tensor::new([[[1., 0., -1.]], [[0., 1., 0.]]])),
        &[-2., -2., 2., 5.],
    );
}

#[test]
fn four_threads_share_one_model() {
    let (model, batch) = (Gpt::new(0.0, 0), text(8, 80));
    let expected = loss_and_gradients(&Gpt::new(0.0, 0), &batch);
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                (0..5).for_each(|_| {
                    assert_near(
                        "gradients",
                        &loss_and_gradients(&model, &batch).concat(),
                        &expected.concat(),
                        1e-7,
                        0.0,
                    )
                })
            });
        }
    });
}

#[test]
fn cached_keys_and_values_are_computed_once() -> Result<()> {
    let rng = &mut Rng::new(0);
    let layer = CrossAttention::<Const<6>, Const<2>, Const<4>>::new(rng);
    let (x, memory) = (Tensor::<shape![2, 3, 6]>::normal(rng), Tensor::<shape![2, 5, 4]>::normal(rng));
    let is_real = Tensor::<shape![2, 5]>::uniform(rng).lt(0.7);
    let whole = layer.forward_masked(&x, &memory, &is_real);
    let cached = layer.keys_and_values_masked(&memory, &is_real);
    for step in 0..3 {
        let y = layer.forward_cached(&x.narrow::<1, One>(step), &cached);
        let (result, profile) = shapewise::Profile::record(|| y.eval());
        result?;
        assert_eq!(profile.to_string().contains("matmul 10x4x6"), step == 0, "{profile}");
        assert_values(&y, &values(&whole.at::<1>(step)));
    }
    Ok(())
}

#[test]
fn cross_attention_joins_its_options_with_the_padding() {
    let rng = &mut Rng::new(0);
    let mut layer = CrossAttention::<Const<6>, Const<2>>::new(rng).dropout(0.5, rng);
    let (x, memory) = (Tensor::<shape![3, 6]>::normal(rng), Tensor::<shape![4, 6]>::normal(rng));
    let cached = layer.keys_and_values_masked(&memory, &Tensor::new([true, true, true, false]));
    let options = shapewise::AttentionOptions::new().mask(&Tensor::new([false, true, true, true]));
    let dropped = layer.forward_with(&x, &cached, &options);
    layer.set_training(false);
    let expected = values(&layer.forward(&x, &memory.narrow::<0, Const<2>>(1)));
    assert_values(&layer.forward_with(&x, &cached, &options), &expected);
    assert!(relative_error(&values(&dropped), &expected) > 0.1);
}
