//! Factorizations, solves and determinants.

use shapewise::prelude::*;

use crate::common::*;
use crate::science_cases::{Case, calls, case};

/// The cases whose matrices may be changed in any way.
fn general_cases() -> Vec<Case> {
    let mut cases = vec![
        case!("solve_lower", |x| vec![x[0].solve_lower(&x[1])]),
        case!("solve_upper", |x| vec![x[0].solve_upper(&x[1])]),
        case!("cholesky_solve", |x| vec![x[0].cholesky_solve(&x[1])]),
        case!("inverse", |x| vec![x[0].inverse()]),
        case!("logdet", |x| vec![x[0].logdet()]),
        case!("determinants", |x| {
            let (sign, log) = x[0].slogdet();
            vec![x[0].det(), sign, log]
        }),
    ];
    for name in ["solve", "solve_vector", "solve_shared", "solve_broadcast"] {
        cases.push(case!(name, |x| vec![x[0].solve(&x[1])]));
    }
    for form in ["tall", "square", "wide"] {
        cases.push(case!(format!("qr_{form}"), |x| <[_; 2]>::from(x[0].qr()).into()));
        cases.push(case!(format!("svd_{form}"), |x| <[_; 3]>::from(x[0].svd()).into()));
    }
    cases
}

/// All cases, where those that need a symmetric matrix make it one.
fn perturbable_cases() -> Vec<Case> {
    let mut cases = general_cases();
    cases.push(case!("cholesky", |x| vec![(&x[0] + x[0].t()).cholesky()]));
    cases.push(case!("eigh", |x| <[_; 2]>::from((&x[0] + x[0].t()).eigh()).into()));
    cases
}

#[test]
fn values_and_gradients_match_pytorch() {
    general_cases().iter().for_each(Case::matches_pytorch);
    case!("cholesky", |x| vec![x[0].cholesky()]).matches_pytorch();
    case!("eigh", |x| <[_; 2]>::from(x[0].eigh()).into()).matches_pytorch();
}

#[test]
fn further_derivatives_match_finite_differences() {
    perturbable_cases().iter().for_each(Case::has_further_derivatives);
}

#[test]
fn vmap_matches_a_loop() {
    perturbable_cases().iter().for_each(Case::maps_like_a_loop);
}

fn identity(n: usize) -> DynTensor {
    Tensor::eye_sized(Sizes::any([n, n]))
}

fn definite(batch: usize, n: usize) -> DynTensor {
    let x = normal(&[batch, n, n], &mut Rng::new(0));
    let a = x.matmul(&x.t()) / n as f32 + identity(n);
    a.eval().unwrap();
    a
}

#[track_caller]
fn assert_same(name: &str, got: &DynTensor, expected: &DynTensor) {
    let error = relative_error(&values(got), &values(&expected.expand_sized(got.sizes())));
    assert!(error < 1e-5, "{name} of {:?}: {error}", got.sizes());
}

#[test]
fn large_solves_undo_their_products_in_the_same_bits_on_any_number_of_threads() {
    // Large enough for faer's blocks, and for the right-hand sides to be shared out.
    let (a, b) = (definite(2, 131), normal(&[2, 131, 140], &mut Rng::new(1)));
    let general = a.roll::<1>(3);
    let run = |threads| {
        with_threads(threads, || {
            let results = [a.cholesky(), a.cholesky().cholesky_solve(&b), general.solve(&b)];
            eval(&results).unwrap();
            results
        })
    };
    let [factor, by_factor, by_lu] = run(3);
    assert_same("cholesky", &factor.matmul(&factor.t()), &a);
    assert_same("cholesky_solve", &a.matmul(&by_factor), &b);
    assert_same("solve", &general.matmul(&by_lu), &b);
    assert_eq!(run(1).each_ref().map(bits), [&factor, &by_factor, &by_lu].map(bits));
}

#[test]
fn where_an_input_lies_changes_no_bit() {
    let (a, b) = (definite(1, 37).at::<0>(0), normal(&[37], &mut Rng::new(1)));
    let run = |offset: usize| {
        let padded = vector(&[vec![0.0; offset], a.to_vec().unwrap()].concat());
        let a = padded.narrow_sized::<0, _>(offset, Dyn::size(37 * 37)).reshape_sized(a.sizes());
        [a.solve_lower(&b), a.solve_upper(&b), a.cholesky_solve(&b), a.solve(&b)].map(|x| bits(&x))
    };
    for offset in [1, 2, 5] {
        assert_eq!(run(offset), run(0));
    }
}

#[test]
fn decompositions_give_back_matrices_of_any_rank() {
    let rng = &mut Rng::new(0);
    // Small integers, so that a low rank is exact.
    let mut of_rank = |m, n, rank| normal(&[m, rank], rng).round().matmul(&normal(&[rank, n], rng).round());
    let sizes =
        [(1, 1, 1), (5, 5, 0), (6, 6, 2), (7, 3, 1), (3, 7, 2), (60, 50, 50), (60, 50, 9), (50, 60, 9)];
    let mut matrices = sizes.map(|(m, n, rank)| of_rank(m, n, rank)).to_vec();
    // From 128 on, faer divides and conquers.
    matrices.extend([(200, 150, 9), (150, 200, 3), (150, 150, 150)].map(|(m, n, rank)| of_rank(m, n, rank)));
    matrices.extend([identity(4), identity(4).triu(1), identity(5).roll::<1>(1).triu(0)]);
    for a in matrices {
        let k = a.sizes()[0].min(a.sizes()[1]);
        let (q, r) = a.qr();
        assert_same("Q R", &q.matmul(&r), &a);
        assert_same("Q", &q.t().matmul(&q), &identity(k));
        assert_eq!(values(&r), values(&r.triu(0)));
        let (u, s, vt) = a.svd();
        assert_same("U S V", &(&u * &s).matmul(&vt), &a);
        assert_same("U", &u.t().matmul(&u), &identity(k));
        assert_same("V", &vt.matmul(&vt.t()), &identity(k));
        assert!(values(&s).is_sorted_by(|a, b| a >= b));
        let symmetric = a.matmul(&a.t());
        let (w, v) = symmetric.eigh();
        assert_same("V W V", &(&v * &w).matmul(&v.t()), &symmetric);
        assert!(values(&w).is_sorted());
    }
}

#[test]
fn a_decomposition_scales_with_its_matrix() {
    let x = normal(&[140, 140], &mut Rng::new(0)).cast::<f64>();
    let a = &x + x.t();
    let parts = |scale: f64| {
        let a = &a * scale;
        let ((q, r), (w, v), (u, s, vt)) = (a.qr(), a.eigh(), a.svd());
        [q, r / scale, w / scale, v, u, s / scale, vt].map(|part| values(&part))
    };
    let expected = parts(1.0);
    for scale in [1e-150, 1e-20, 1e150] {
        for (got, expected) in parts(scale).iter().zip(&expected) {
            assert_near(&format!("at {scale:e}"), got, expected, 1e-9, 0.0);
        }
    }
}

#[test]
fn a_very_tall_matrix_keeps_a_column_that_is_nearly_another() {
    let rng = &mut Rng::new(0);
    let first = normal(&[4000, 1], rng);
    let a = first.cat::<1, _>(&(&first + normal(&[4000, 1], rng) * 1e-3));
    let (q, r) = a.qr();
    assert_same("Q R", &q.matmul(&r), &a);
}

#[test]
fn repeated_values_have_gradients_while_the_vectors_are_unused() {
    let a = Tensor::<shape![2, 2]>::eye();
    assert_values(&grad(&a, |a| a.eigh().0.sum_all()), &[1.0, 0.0, 0.0, 1.0]);
    assert_values(&grad(&a, |a| a.svd().1.sum_all()), &[1.0, 0.0, 0.0, 1.0]);
    let flat = Tensor::new([[3.0f32, 0.0], [0.0, 0.0], [0.0, 0.0]]);
    assert_values(&grad(&flat, |a| a.svd().1.square().sum_all()), &[6.0, 0.0, 0.0, 0.0, 0.0, 0.0]);
}

#[test]
fn only_the_named_triangle_is_read() {
    let lower = Tensor::new([[4.0f32, f32::NAN], [2.0, 2.0]]);
    assert_values(&lower.cholesky(), &[2.0, 0.0, 1.0, 1.0]);
    assert_values(&lower.solve_lower(&Tensor::new([4.0f32, 6.0])), &[1.0, 2.0]);
    assert_values(&lower.eigh().0, &[3.0 - 5f64.sqrt(), 3.0 + 5f64.sqrt()]);
}

#[test]
fn a_bad_matrix_is_an_error_that_names_its_cause_and_place() {
    for device in devices() {
        let pair = |bad: [[f32; 2]; 2]| on(device, &Tensor::new([[[2.0, 0.0], [0.0, 2.0]], bad]));
        let indefinite = pair([[1.0, 2.0], [2.0, 1.0]]);
        let singular = pair([[1.0, 2.0], [2.0, 4.0]]);
        let infinite = pair([[1.0, 0.0], [f32::INFINITY, 1.0]]);
        let b = Tensor::<shape![2]>::ones();
        let cases = [
            (
                indefinite.cholesky().eval(),
                "cholesky: the matrix at [1] is not positive definite: its leading minor of order 2",
            ),
            (indefinite.logdet().eval(), "logdet: the matrix at [1] has a negative determinant"),
            (grad(&indefinite, |a| a.logdet().sum_all()).eval(), "has a negative determinant"),
            (singular.logdet().eval(), "logdet: the matrix at [1] is singular"),
            (singular.inverse().eval(), "the matrix at [1] is singular"),
            (singular.at::<0>(1).solve(&b).eval(), "solve: the matrix is singular"),
            (pair([[1.0, 0.0], [1.0, 0.0]]).solve_lower(&b).eval(), "its diagonal is 0 in row 1"),
            (grad(&singular, |a| a.slogdet().1.sum_all()).eval(), "is singular"),
            (infinite.cholesky().eval(), "is not finite: it has inf in row 1, column 0"),
            (infinite.solve(&b).eval(), "is not finite"),
            (infinite.qr().0.eval(), "is not finite"),
            (infinite.eigh().0.eval(), "is not finite"),
            (infinite.svd().1.eval(), "is not finite"),
        ];
        for (result, expected) in cases {
            assert!(matches!(result, Err(Error::Matrix { .. })), "{expected}: {result:?}");
            assert_contains(&error_message(result), &[expected]);
        }
        let (sign, log) = singular.slogdet();
        assert_values(&sign, &[1.0, 0.0]);
        assert_values(&log, &[4f64.ln(), f64::NEG_INFINITY]);
        assert_values(&singular.det(), &[4.0, 0.0]);
    }
}

#[test]
fn run_time_sizes_are_checked() {
    let zeros = |sizes: &[usize]| DynTensor::<f32>::zeros_sized(Sizes::any(sizes));
    assert_contains(&panic_message(|| zeros(&[2, 3]).cholesky()), &["cholesky", "2 rows and 3 columns"]);
    assert_contains(&panic_message(|| zeros(&[3]).inverse()), &["inverse", "out of range"]);
    assert_contains(
        &panic_message(|| identity(3).solve(&zeros(&[2]))),
        &["3 rows, the right-hand side has 2"],
    );
    assert_contains(&panic_message(|| zeros(&[2, 3, 3]).solve(&zeros(&[4, 3, 1]))), &["does not broadcast"]);
    let wide = Tensor::<_>::ones_sized(sizes![Batch::size(2), Seq::size(3)]);
    assert_contains(&panic_message(|| wide.qr()), &["3 columns but only 2 rows", "qr_wide"]);
    let (_, s, _): (Tensor<shape![Batch, Batch]>, Tensor<shape![Batch]>, Tensor<shape![Batch, Seq]>) =
        wide.svd_wide();
    assert_values(&s, &[6f64.sqrt(), 0.0]);
    assert_values(&wide.qr_wide().1.at::<0>(0), &[2f64.sqrt(); 3]);
    for device in devices() {
        let empty = on(device, &zeros(&[2, 0, 0]));
        assert_values(&empty.det(), &[1.0, 1.0]);
        assert!(values(&empty.cholesky()).is_empty() && values(&empty.inverse()).is_empty());
        assert!(values(&on(device, &zeros(&[0, 3, 3])).svd().0).is_empty());
    }
}

#[test]
fn a_mapped_solve_is_one_call_and_its_gradient_factors_nothing_again() {
    let (a, b) = (definite(5, 4), normal(&[5, 4], &mut Rng::new(1)));
    let gradients =
        vmap((&a, &b), |x| grad(&x, |(a, b)| a.solve(b).square().sum_all() + a.logdet().sum_all()));
    let (result, profile) = Profile::record(|| eval(&gradients));
    result.unwrap();
    // The solve, its gradient, and the inverse for that of `logdet`.
    assert_eq!([calls(&profile, "lu"), calls(&profile, "solve")], [1, 3], "{profile}");
}

#[test]
fn a_dry_run_needs_no_values() -> Result<()> {
    let a = definite(1, 8).to_device("dry:h100".parse()?)?;
    (a * 2.0).cholesky().inverse().sum_all().eval()
}

#[derive(Module)]
struct Gp {
    log_length: Param<shape![]>,
}

impl Gp {
    /// Twice the negative log likelihood, up to a constant.
    fn loss<N: Dim>(&self, x: &Tensor<shape![N]>, noise: &Tensor<shape![]>) -> Tensor<shape![]> {
        let z = x / self.log_length.tensor().exp();
        let distances = (z.unsqueeze::<1>() - z.unsqueeze::<0>()).square();
        let k = (distances * -0.5).exp() + Tensor::eye_sized(sizes![x.size::<0>(), x.size::<0>()]) * noise;
        k.cholesky().solve_lower(&x.sin()).square().sum_all() + k.logdet()
    }
}

#[test]
fn a_compiled_step_is_reused_and_a_bad_matrix_changes_nothing() -> Result<()> {
    type Data = (Tensor<shape![12]>, Tensor<shape![]>);
    let x = Tensor::<shape![12]>::normal(&mut Rng::new(0));
    let (good, bad) = ((&x, Tensor::new(0.1f32)), (&x, Tensor::new(-2f32)));
    eval((&good, &bad))?;
    let new = || (Gp { log_length: Param::new(Tensor::new(-1f32)) }, Adam::new(0.1));
    let ((mut plain, mut first), (mut compiled, mut second)) = (new(), new());
    let mut step = TrainStep::new(&mut compiled, &mut second, |gp, (x, noise): &Data| gp.loss(x, noise));
    let mut losses = Vec::new();
    for number in 0..8 {
        let (loss, grads) = value_and_grad(&plain, |gp| gp.loss(&x, &good.1));
        first.step(&mut plain, grads)?;
        losses.push(loss.item()?);
        if number == 4 {
            assert_contains(&error_message(step.call(&bad)), &["not positive definite"]);
        }
        let (result, profile) = Profile::record(|| step.call(&good));
        assert_eq!(result?.item()?, losses[number]);
        assert!(number < 2 || profile.plans_compiled == 0);
    }
    assert!(losses.is_sorted_by(|a, b| a > b), "{losses:?}");
    let (_, grads) = value_and_grad(&plain, |gp| gp.loss(&x, &bad.1));
    assert_contains(&error_message(first.step(&mut plain, grads)), &["not positive definite"]);
    assert_eq!(weights(step.model()), weights(&plain));
    Ok(())
}
