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
