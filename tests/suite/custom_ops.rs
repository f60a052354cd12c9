//! Ops with gradients and kernels of a user's own, and `gradcheck`.

use shapewise::Profile;
use shapewise::prelude::*;

use crate::common::*;

/// Its gradient is deliberately not autograd's, which would be `3 x^2`.
fn cube<S: Shape>(x: &Tensor<S>) -> Tensor<S> {
    CustomOp::composite("cube", |x: &Tensor<S>| x * x * x).gradient(|x, y, dy| dy * (x + y)).call(x)
}

type Operands = (DynTensor, DynTensor<u8>);

/// `x^n`, on the host.
fn power() -> CustomOp<Operands, Any> {
    let kernel = |(x, n): &Operands| {
        Ok(x.to_vec()?.into_iter().zip(n.to_vec()?).map(|(x, n)| x.powi(n.into())).collect())
    };
    CustomOp::host("power", |(x, _): &Operands| x.sizes(), kernel)
}

fn differentiable_power() -> CustomOp<Operands, Any> {
    power().gradient(|(x, n), _, dy| {
        (dy * n.cast::<f32>() * differentiable_power().call((x, &(n - 1))), n.clone())
    })
}

#[test]
fn a_composite_uses_its_own_gradient_on_every_device_and_still_fuses() -> Result<()> {
    for device in devices() {
        let x = on(device, &Tensor::new([1f32, 2.]));
        let slope = |x: &Tensor<shape![2]>| grad(x, |x| (cube(x) * 10.).sum_all());
        assert_values(&cube(&x), &[1., 8.]);
        assert_values(&slope(&x), &[20., 100.]);
        assert_values(&grad(&x, |x| slope(x).sum_all()), &[30., 110.]);
        assert_values(&grad(&x, |x| recompute(|| cube(&(x * 1.))).sum_all()), &[2., 10.]);
    }
    let x = normal(&[100], &mut Rng::new(0));
    let (result, profile) = Profile::record(|| cube(&(&x + 1.)).tanh().eval());
    assert_eq!(profile.kernels().len(), 1);
    result
}

#[test]
fn a_host_kernel_takes_any_layout_and_is_differentiated_twice() -> Result<()> {
    for device in devices() {
        let (x, n) = (
            on(device, &tensor(&[1f32, 2., 3., 4.], &[2, 2])),
            on(device, &vector(&[2u8, 3])).expand_sized(Sizes::any([2, 2])),
        );
        let f = |x: &DynTensor| differentiable_power().call((&(x * 1.).transpose::<0, 1>(), &n)) + 1.;
        let slope = |x: &DynTensor| grad(x, |x| recompute(|| f(x)).sum_all());
        assert_values(&f(&x), &[2., 28., 5., 65.]);
        assert_values(&slope(&x), &[2., 4., 27., 48.]);
        assert_values(&grad(&x, |x| slope(x).sum_all()), &[2., 2., 18., 24.]);
        assert_values(&trace(&x, f)?.call(&(&x - 1.))?, &[1., 9., 2., 28.]);
    }
    Ok(())
}

#[test]
fn two_kernels_share_a_plan_but_not_their_results() {
    let x = vector(&[1f32, 2., 3.]);
    let filled = |value: f32| CustomOp::host("fill", DynTensor::sizes, move |_| Ok(vec![value; 3])).call(&x);
    assert_values(&(filled(5.) - filled(2.)), &[3.; 3]);
    let ((), profile) = Profile::record(|| assert_eq!((filled(1.) - filled(7.)).to_vec().unwrap(), [-6.; 3]));
    assert_eq!(profile.plans_compiled, 0);
}

#[test]
fn an_op_without_a_gradient_is_named_only_where_one_is_needed() {
    let mut model = (Param::new(vector(&[2f32])), Param::new(vector(&[3f32])));
    let grads = |model: &(Param<Any>, Param<Any>)| {
        value_and_grad(model, |(a, b)| (power().call((a.tensor(), vector(&[2u8]))) * b.tensor()).sum_all()).1
    };
    let refused = grads(&model);
    assert_contains(
        &error_message(Sgd::new(1.).step(&mut model, refused)),
        &["the op `power` has no gradient"],
    );
    model.0.set_frozen(true);
    let taken = grads(&model);
    Sgd::new(1.).step(&mut model, taken).unwrap();
    assert_eq!([&model.0, &model.1].map(|param| values(&param.tensor())), [[2.], [-1.]]);
}

#[test]
fn a_kernel_that_goes_wrong_fails_the_step_and_keeps_the_model() {
    type Kernel = fn(&DynTensor) -> Result<Vec<f32>>;
    let cases: [(Kernel, &str); 3] = [
        (|_| Err(Error::custom("no licence")), "the op `odd` failed: no licence"),
        (|_| Ok(vec![1.]), "the op `odd` gave 1 elements for the shape [2]"),
        (|_| panic!("a bug"), "the op `odd` panicked: a bug"),
    ];
    for (kernel, message) in cases {
        let (mut w, op) = (Param::new(vector(&[1f32, 2.])), CustomOp::host("odd", DynTensor::sizes, kernel));
        w.tensor().eval().unwrap();
        let (_, grads) =
            value_and_grad(&w, |w| op.gradient(|_, _, dy| dy.clone()).call(w.tensor()).sum_all());
        assert_eq!(error_message(Sgd::new(1.).step(&mut w, grads)), message);
        assert_values(&w.tensor(), &[1., 2.]);
    }
}

#[test]
fn a_rule_that_would_lose_or_misshape_a_gradient_is_refused() {
    let x = vector(&[1f32, 2.]);
    let short = CustomOp::composite("short", DynTensor::exp).gradient(|_, _, dy| dy.sum_keep::<0>());
    assert_contains(&panic_message(|| grad(&x, |x| short.call(x).sum_all())), &["short: ", "[[2]]", "[[1]]"]);
    let capturing = |x: &DynTensor| {
        let captured = x.clone();
        CustomOp::composite("sly", move |y: &DynTensor| y * &captured)
            .gradient(|_, _, dy| dy.clone())
            .call(x)
            .sum_all()
    };
    assert_contains(&panic_message(|| grad(&x, capturing)), &["sly: ", "make that one of its inputs"]);
}

#[test]
fn gradcheck_passes_right_gradients_and_finds_a_slightly_wrong_one() -> Result<()> {
    let rng = &mut Rng::new(0);
    let (a, b) = (normal(&[4, 6], rng), normal(&[6, 5], rng) * 3.);
    gradcheck((&a, &b), |(a, b)| a.matmul(b).softmax::<-1>())?;
    gradcheck((&a, &b), |(a, b)| (a.matmul(b) + 1000.).mean_all())?;
    gradcheck((&a, &tensor(&[3u8; 24], &[4, 6])), |operands| differentiable_power().call(operands))?;
    gradcheck(a.cast::<f64>(), |a| a.erf().cumsum::<0>())?;

    let off = Tensor::new([1., 1., 1.02]);
    let sine = CustomOp::composite("sine", |(_, x): &(Tensor<shape![]>, Tensor<shape![3]>)| x.sin())
        .gradient(move |(unused, x), _, dy| (unused * 0., dy * x.cos() * &off));
    let found = gradcheck((Tensor::new(1f32), Tensor::new([0.1f32, 0.2, 0.3])), |inputs| sine.call(inputs));
    assert!(matches!(found, Err(Error::WrongGradient { input: 1, element: 2, .. })), "{found:?}");
    let not_a_number = CustomOp::composite("nan", DynTensor::sin).gradient(|x, _, _| x * f32::NAN);
    assert!(gradcheck(&a, |a| not_a_number.call(a)).is_err());
    let infinite = not_a_number.clone().gradient(|x, _, _| x * f32::INFINITY);
    assert!(gradcheck(&a, |a| infinite.call(a)).is_err());
    let (doubled, masked) = (infinite.gradient(|x, _, dy| dy * x.cos() * 2.), a.gt(1.));
    gradcheck(&a, |a| a.sin().masked_fill(&masked, f32::NEG_INFINITY))?;
    assert!(gradcheck(&a, |a| doubled.call(a).masked_fill(&masked, f32::NEG_INFINITY)).is_err());
    assert_contains(&error_message(gradcheck(a.cast::<f16>(), Tensor::exp)), &["too coarse"]);
    Ok(())
}
