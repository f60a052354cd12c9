//! The corners of the losses. `pytorch.rs` has their ordinary values.

use shapewise::prelude::*;

use crate::common::*;

#[test]
fn a_loss_never_broadcasts() {
    type Loss = fn(&DynTensor, &DynTensor) -> Tensor<shape![]>;
    let losses: [Loss; 6] = [
        mse_loss,
        l1_loss,
        |a, b| huber_loss(a, b, 1.),
        binary_cross_entropy,
        binary_cross_entropy_with_logits,
        kl_div_loss,
    ];
    let (column, row) = (tensor(&[0.5f32; 3], &[3, 1]), vector(&[0.5f32; 3]));
    for loss in losses {
        assert_contains(&panic_message(|| loss(&column, &row)), &["[3, 1] and [3]", "never broadcasts"]);
    }
    assert_contains(
        &panic_message(|| nll_loss(&column, &vector(&[0u32]))),
        &["nll_loss", "one label for each row"],
    );
}

#[test]
fn binary_cross_entropy_stays_finite_at_certainty() {
    // As in PyTorch, a logarithm stops at -100 and its slope at 1e12.
    for (p, target, loss, slope) in
        [(0f32, 1f32, 100., -1e12), (1., 0., 100., 1e12), (1., 1., 0., -1.), (0., 0., 0., 1.)]
    {
        let of = |p: &Tensor<shape![]>| binary_cross_entropy(p, &Tensor::new(target));
        let got = [values(&of(&Tensor::new(p))), values(&grad(Tensor::new(p), of))].concat();
        assert_near(&format!("{p} for {target}"), &got, &[loss, slope], 0., 1e-6);
    }
    assert_values(&binary_cross_entropy(&Tensor::new(1.5f32), &Tensor::new(1.)), &[f64::NAN]);
    let (logits, targets) = (Tensor::new([1000f32, -1000., 1000.]), Tensor::new([1f32, 0., 0.]));
    assert_near(
        "logits",
        &values(&binary_cross_entropy_with_logits(&logits, &targets)),
        &[1000. / 3.],
        1e-4,
        0.,
    );
    assert_values(&grad(&logits, |x| binary_cross_entropy_with_logits(x, &targets)), &[0., 0., 1. / 3.]);
}

#[test]
fn an_impossible_class_adds_nothing() {
    let (log_p, target) = (Tensor::new([0.5f32, 0.5, 0.]).log(), Tensor::new([1f32, 0., 0.]));
    assert_values(&kl_div_loss(&log_p, &target), &[2f64.ln()]);
    assert_values(&grad(&log_p, |log_p| kl_div_loss(log_p, &target)), &[-1., 0., 0.]);
    assert_values(&nll_loss(&log_p, &Tensor::new(1u8)), &[2f64.ln()]);
}

#[test]
fn only_the_ignored_label_may_be_out_of_range() {
    let (logits, ignoring) = (Tensor::<shape![2, 3]>::zeros(), CrossEntropy::new().ignore_index(-100));
    assert!(matches!(
        ignoring.loss(&logits, &Tensor::new([-100i32, -1])).item(),
        Err(Error::Index { index: -1, .. })
    ));
    // -100 is not 156, though a cast to u8 would make it so.
    assert!(matches!(ignoring.loss(&logits, &Tensor::new([0u8, 156])).item(), Err(Error::Index { .. })));
    assert!(matches!(nll_loss(&logits, &Tensor::new([0u8, 3])).item(), Err(Error::Index { size: 3, .. })));
    let none = Tensor::new([-100i64; 2]);
    assert_values(&ignoring.loss(&logits, &none), &[f64::NAN]);
    assert_values(&grad(&logits, |logits| ignoring.loss(logits, &none)), &[0.; 6]);
}

#[test]
fn half_precision_losses_are_totalled_in_f32() {
    let errors = Tensor::<shape![4096], f16>::full(f16::from_f32(8.));
    assert_values(&mse_loss(&errors, &Tensor::<shape![4096], f16>::zeros()), &[64.]);
}

#[test]
fn losses_and_their_gradients_take_their_limits_at_infinity() {
    const INF: f32 = f32::INFINITY;
    const BIG: f64 = f64::INFINITY;
    const LN_2: f64 = std::f64::consts::LN_2;
    type Loss = fn(&DynTensor) -> Tensor<shape![]>;
    fn to(x: &DynTensor, target: &[f32]) -> DynTensor {
        on(x.device(), &vector(target))
    }
    /// For rows of two classes.
    fn classify(options: CrossEntropy, x: &DynTensor, labels: &[i64]) -> Tensor<shape![]> {
        options.loss(&x.reshape_sized(Sizes::any([labels.len(), 2])), &on(x.device(), &vector(labels)))
    }
    let first: Loss = |x| classify(CrossEntropy::new(), x, &[0]);
    let smoothed: Loss = |x| classify(CrossEntropy::new().label_smoothing(0.5), x, &[0]);
    let only_smoothed: Loss = |x| classify(CrossEntropy::new().label_smoothing(1.), x, &[0]);
    let padded: Loss = |x| classify(CrossEntropy::new().ignore_index(-1), x, &[0, -1]);
    let binary: Loss = |x| binary_cross_entropy_with_logits(x, &to(x, &[0., 1., 1.]));
    let soft: Loss = |x| binary_cross_entropy_with_logits(x, &to(x, &[0.25]));
    let cases: &[(&str, Loss, &[f32], f64, &[f64])] = &[
        ("binary, right", binary, &[-INF, INF, 0.], LN_2 / 3., &[0., 0., -0.5 / 3.]),
        ("binary, wrong", binary, &[INF, -INF, INF], BIG, &[1. / 3., -1. / 3., 0.]),
        ("binary, NaN", binary, &[f32::NAN, INF, INF], f64::NAN, &[f64::NAN, 0., 0.]),
        ("binary, soft target", soft, &[INF], BIG, &[0.75]),
        ("another class masked", first, &[0., -INF], 0., &[0., 0.]),
        ("the label masked", first, &[-INF, 0.], BIG, &[-1., 1.]),
        ("the label certain", first, &[INF, 0.], 0., &[0., 0.]),
        ("another class certain", first, &[0., INF], BIG, &[-1., 1.]),
        ("certain beside NaN", first, &[INF, f32::NAN], f64::NAN, &[f64::NAN; 2]),
        ("every class masked", first, &[-INF, -INF], f64::NAN, &[f64::NAN; 2]),
        ("smoothed, masked", smoothed, &[0., -INF], BIG, &[0.25, -0.25]),
        ("smoothed, certain", smoothed, &[INF, 0.], BIG, &[0.25, -0.25]),
        ("only smoothed", only_smoothed, &[-INF, 0.], BIG, &[-0.5, 0.5]),
        ("an ignored row masked", padded, &[0., 0., -INF, -INF], LN_2, &[-0.5, 0.5, 0., 0.]),
        ("nll", |x| nll_loss(x, &on(x.device(), &tensor(&[0u8], &[]))), &[-INF, 0.], BIG, &[-1., 0.]),
        ("kl", |x| kl_div_loss(x, &to(x, &[0.5, 0.5])), &[-INF, 0.], BIG, &[-0.5, -0.5]),
        ("mse", |x| mse_loss(x, &to(x, &[0., 0.])), &[-INF, 1.], BIG, &[-BIG, 1.]),
        ("l1", |x| l1_loss(x, &to(x, &[0., 0.])), &[-INF, 1.], BIG, &[-0.5, 0.5]),
        ("huber", |x| huber_loss(x, &to(x, &[0., 0.]), 2.), &[-INF, 1.], BIG, &[-1., 0.5]),
    ];
    for device in devices() {
        for &(name, loss, x, value, gradient) in cases {
            let x = on(device, &vector(x));
            assert_near(&format!("{name} on {device}"), &values(&loss(&x)), &[value], 1e-6, 0.);
            assert_near(
                &format!("{name} on {device}: gradient"),
                &values(&grad(&x, loss)),
                gradient,
                1e-6,
                0.,
            );
        }
    }
}
