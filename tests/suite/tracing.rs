use shapewise::prelude::*;

use crate::common::*;
use crate::plans::kernels;

#[test]
fn only_what_follows_a_changed_input_runs() -> Result<()> {
    let rng = &mut Rng::new(0);
    let (mut a, mut b, mut built) = (normal(&[4, 9], rng), normal(&[4, 7], rng), 0);
    let function = |(a, b): &(DynTensor, DynTensor)| {
        (a.matmul(&a.t()).cat::<0, _>(&b.matmul(&b.t())).cumsum::<0>(), a.cumsum::<1>())
    };
    let mut traced = trace((&a, &b), |inputs| {
        built += 1;
        function(inputs)
    })?;
    let (of_a, of_b, joint) =
        (["cumsum 4x9", "matmul 4x9x4"], ["matmul 4x7x4"], ["cumsum 8x4", "loop 1x16", "loop 1x16"]);
    for (new_a, new_b) in
        [(true, true), (false, true), (true, false), (false, false), (false, true), (true, true)]
    {
        a = if new_a { normal(&[4, 9], rng) } else { a };
        b = if new_b { normal(&[4, 7], rng) } else { b };
        let mut expected: Vec<&str> = [(new_a, &of_a[..]), (new_b, &of_b), (new_a || new_b, &joint)]
            .iter()
            .filter(|(runs, _)| *runs)
            .flat_map(|(_, names)| names.to_vec())
            .collect();
        expected.sort_unstable();
        assert_eq!(kernels(|| traced.call((&a, &b)).map(drop)), expected);
        let (got, plain) = (traced.call((&a, &b))?, function(&(a.clone(), b.clone())));
        assert_eq!((bits(&got.0), bits(&got.1)), (bits(&plain.0), bits(&plain.1)));
    }
    assert_eq!(built, 1);
    Ok(())
}

#[test]
fn a_call_sees_new_weights_and_draws_new_masks() -> Result<()> {
    let (mut model, mut twin, batch) = (Gpt::new(0.2, 0), Gpt::new(0.2, 0), text(2, 6));
    let mut traced = trace(&batch.0, |ids| model.forward(ids))?;
    for _ in 0..3 {
        assert_near("logits", &values(&traced.call(&batch.0)?), &values(&twin.forward(&batch.0)), 1e-5, 0.);
        for model in [&mut model, &mut twin] {
            let (_, grads) = value_and_grad(model, |model| model.loss(&batch));
            Sgd::new(0.5).step(model, grads)?;
        }
    }
    Ok(())
}

#[test]
fn dropout_masks_are_not_kept_between_calls() -> Result<()> {
    let (dropout, x) = (Dropout::new(0.5, &mut Rng::new(0)), Tensor::new([1f32; 40]));
    let mut traced = trace(&x, |x| dropout.forward(x).sum_all())?;
    assert_eq!(kernels(|| traced.call(&x).map(drop)).len(), 1);
    Ok(())
}

#[test]
fn a_value_read_from_the_weights_is_not_frozen_in_silence() {
    let w = Param::new(Tensor::new(1f32));
    let traced = trace(Tensor::new(1f32), |x| {
        let scale = w.tensor().exp();
        scale.eval().map(|()| x * scale).unwrap()
    });
    assert!(matches!(traced, Err(Error::NoValue { .. })));
}

#[test]
fn gradients_and_views_can_be_traced() -> Result<()> {
    let x = Tensor::new([[1f32, 2.], [3., 4.]]);
    let mut traced =
        trace(&x, |x| (grad(x, |x| x.square().sum_all()), x.t(), x.clone(), Tensor::<shape![2]>::ones()))?;
    for (input, [a, b, c, d]) in
        [(x.clone(), [1., 2., 3., 4.]), (x.t().flip::<0>(), [2., 4., 1., 3.]), (&x * 2., [2., 4., 6., 8.])]
    {
        let (slope, transposed, same, ones) = traced.call(&input)?;
        assert_values(&slope, &[2. * a, 2. * b, 2. * c, 2. * d]);
        assert_values(&transposed, &[a, c, b, d]);
        assert_values(&same, &[a, b, c, d]);
        assert_values(&ones, &[1., 1.]);
    }
    Ok(())
}

#[test]
fn misuse_is_an_error_and_the_function_still_works() -> Result<()> {
    let table = Tensor::new([10f32, 20.]);
    let mut traced = trace(vector(&[0u32]), |ids| {
        assert!(matches!(ids.to_vec(), Err(Error::NoValue { .. })));
        table.gather_rows(ids)
    })?;
    assert_eq!(
        error_message(traced.call(vector(&[0u32, 1]))),
        "call: input 1 has the shape [2], but was traced with [1]"
    );
    assert!(
        error_message(traced.call(on(Device::reference(), &vector(&[0u32])))).contains("is on reference")
    );
    let bad = vector(&[2u32]);
    assert!((0..2).all(|_| matches!(traced.call(&bad), Err(Error::Index { index: 2, .. }))));
    assert_values(&traced.call(vector(&[1u32]))?, &[20.]);
    Ok(())
}

#[test]
fn a_call_after_any_change_to_the_model_but_its_values_is_an_error() -> Result<()> {
    type Model = (Linear<256, 32>, Dropout, Linear<32, 32>, Linear<32, 32>);
    let new = || -> Model {
        let rng = &mut Rng::new(0);
        (Linear::new(rng), Dropout::new(0.5, rng), Linear::new(rng), Linear::new(rng))
    };
    let x = Tensor::<shape![2, 256]>::normal(&mut Rng::new(1));
    let assert_refused = |mut model: Model, change: &dyn Fn(&mut Model) -> Result<()>, cause: &str| {
        let mut traced = trace(&x, |x| model.forward(x))?;
        traced.call(&x)?;
        change(&mut model)
            .map(|()| assert_contains(&error_message(traced.call(&x)), &[cause, "trace it again"]))
    };
    let precisions =
        [Precision::F32, Precision::BF16, Precision::Q8, Precision::Q8_0, Precision::Q4_0, Precision::Q4K];
    for from in precisions {
        for to in precisions.into_iter().filter(|&to| to != from) {
            let mut model = new();
            model.0.set_precision(from)?;
            assert_refused(model, &|model| model.0.set_precision(to), "precision")?;
        }
    }
    let attach = |model: &mut Model| Lora::new(2).attach(model, &mut Rng::new(0)).map(drop);
    assert_refused(new(), &attach, "adapter")?;
    let mut adapted = new();
    attach(&mut adapted)?;
    assert_refused(adapted, &|model| Lora::merge(model).map(drop), "")?;
    assert_refused(new(), &|model| model.to_device(Device::reference()), "moved")?;
    let changes: [(fn(&mut Model), &str); 4] = [
        (|model| model.set_training(false), "mode"),
        (|model| model.3 = Linear::new(&mut Rng::new(2)), "replaced"),
        (|model| model.3.weight = model.2.weight.tie(), "replaced"),
        (|model| model.1 = Dropout::new(0.1, &mut Rng::new(0)), "replaced"),
    ];
    for (change, cause) in changes {
        let change = |model: &mut Model| {
            change(model);
            Ok(())
        };
        assert_refused(new(), &change, cause)?;
    }
    Ok(())
}

#[test]
fn a_trace_outlives_its_model_and_follows_a_clone_that_is_tied_later() -> Result<()> {
    let (w, x) = (Param::new(Tensor::new(3f32)), Tensor::new(2f32));
    let mut model = (w.tie(), w, Dropout::new(0.5, &mut Rng::new(0))).clone();
    model.2.set_training(false);
    let mut traced = trace(&x, |x| model.2.forward(x) * model.1.tensor())?;
    model.set_training(true);
    let (_, grads) = value_and_grad(&model, |model| model.0.tensor());
    Sgd::new(1.).step(&mut model, grads)?;
    model.set_training(false);
    assert_values(&traced.call(&x)?, &[4.]);
    drop(model);
    assert_values(&traced.call(&x)?, &[4.]);
    Ok(())
}
