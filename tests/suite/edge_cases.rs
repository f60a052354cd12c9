//! Small cases that frameworks have got wrong, with answers worked out by hand, on every device.

use std::f32::consts::LN_2;

use shapewise::prelude::*;

use crate::common::*;

const INF: f64 = f64::INFINITY;
const NAN: f64 = f64::NAN;

/// Runs `case` on every device, with a way to make tensors there.
fn everywhere(case: impl Fn(&dyn Fn(&[f32], &[usize]) -> DynTensor, Device)) {
    devices()
        .into_iter()
        .for_each(|device| case(&|values, sizes| on(device, &tensor(values, sizes)), device));
}

fn counting(sizes: &[usize], device: Device) -> DynTensor {
    on(device, &Tensor::arange_sized(Sizes::any(sizes)))
}

fn layer_norm(width: usize, device: Device) -> LayerNorm<Seq> {
    let mut norm = LayerNorm::new_sized(Seq::size(width));
    norm.to_device(device).unwrap();
    norm
}

#[test]
fn norms_have_gradients_on_dense_and_strided_inputs() {
    everywhere(|t, device| {
        for x in [t(&[1., 2., 4.], &[3]), t(&[1., 9., 2., 9., 4., 9.], &[6]).slice::<0, 0, 6, 2>()] {
            let (gain, weights, mut norm) =
                (t(&[1., 2., 3.], &[3]), t(&[2., -1., 1.], &[3]), layer_norm(3, device));
            norm.weight.set(&gain.typed().unwrap()).unwrap();
            assert_values(
                &grad(&x, |x| (norm.forward(x) * &weights).sum_all()),
                &[1.489018, -2.233534, 0.744517],
            );
            let (_, grads) = value_and_grad(&norm, |norm| (norm.forward(&x) * &weights).sum_all());
            assert_values(&grads.get(&norm.weight).unwrap(), &[-2.138083, 0.26726, 1.336302]);
            assert_values(&grads.get(&norm.bias).unwrap(), &[2., -1., 1.]);
            let (dx, dgain) = grad((&x, &gain), |(x, gain)| {
                (x * (x.square().mean_keep::<-1>() + 1e-5).rsqrt() * gain * &weights).sum_all()
            });
            assert_values(&dx, &[0.575946, -1.115894, 0.413962]);
            assert_values(&dgain, &[0.755928, -0.755928, 1.511857]);
        }
    });
}

#[test]
fn softmax_has_gradients() {
    everywhere(|t, _| {
        let x = t(&[0., LN_2, 5f32.ln()], &[3]);
        assert_values(&x.softmax::<0>(), &[0.125, 0.25, 0.625]);
        assert_values(&grad(&x, |x| x.softmax::<0>().at::<0>(0).sum_all()), &[0.109375, -0.03125, -0.078125]);
        assert_values(&grad(&x, |x| x.log_softmax::<0>().at::<0>(0).sum_all()), &[0.875, -0.25, -0.625]);
    });
}

#[test]
fn matmul_takes_transposed_and_broadcast_views() {
    everywhere(|t, device| {
        let (a, b) = (t(&[1., 2., 3., 4., 5., 6.], &[2, 3]), t(&[1., -1., 2., 3.], &[2, 2]));
        assert_values(&a.t().matmul(&b), &[9., 11., 12., 13., 15., 15.]);
        let (da, db) = grad((&a, &b), |(a, b)| a.t().matmul(b).sum_all());
        assert_values(&da, &[0., 0., 0., 5., 5., 5.]);
        assert_values(&db, &[6., 6., 15., 15.]);

        let (a, b) = (t(&[1., 2., 3., 4.], &[2, 2]), counting(&[2, 2, 2], device));
        assert_values(&a.expand_sized(b.sizes()).matmul(&b), &[4., 7., 8., 15., 16., 19., 36., 43.]);
        assert_values(&grad(&a, |a| a.expand_sized(b.sizes()).matmul(&b).sum_all()), &[10., 18., 10., 18.]);
    });
}

#[test]
fn reductions_take_offset_and_broadcast_views() {
    everywhere(|t, device| {
        let v = counting(&[4, 4], device).slice::<0, 1, 3, 1>().slice::<1, 1, 4, 1>().t();
        assert_values(&Tensor::stack::<0, _>([&v.sum_all(), &v.max_all(), &v.min_all()]), &[48., 11., 5.]);
        assert_values(&v.sum::<0>(), &[18., 30.]);
        assert_values(&v.var::<1>(0), &[4., 4., 4.]);
        assert_values(&v.reshape::<shape![6]>(), &[5., 9., 6., 10., 7., 11.]);
        assert_values(&v.matmul(&t(&[1., 2.], &[2, 1])), &[23., 26., 29.]);
        let stretched = t(&[1., 2., 3.], &[3]).expand::<shape![4, 3]>();
        assert_values(&stretched.sum_all(), &[24.]);
        assert_values(&stretched.sum::<0>(), &[4., 8., 12.]);
    });
}

#[test]
fn gather_and_cat_take_views() {
    everywhere(|t, device| {
        let (x, index) =
            (counting(&[2, 3], device), on(device, &vector(&[1u32, 2, 0, 1])).slice::<0, 1, 3, 1>());
        assert_values(&x.t().gather_rows(&index), &[2., 5., 0., 3.]);
        assert_values(&grad(&x, |x| x.t().gather_rows(&index).sum_all()), &[1., 0., 1., 1., 0., 1.]);

        let (c, a) = (t(&[9.], &[]).expand_sized(Sizes::any([2, 1])), t(&[1., 2., 3., 4.], &[2, 2]));
        let join = |a: &DynTensor| Tensor::cat_all::<1, Seq>(&[c.clone(), a.t(), a.slice::<1, 1, 2, 1>()]);
        assert_values(&join(&a), &[9., 1., 3., 2., 9., 2., 4., 4.]);
        assert_values(&grad(&a, |a| (join(a) * counting(&[2, 4], device)).sum_all()), &[1., 8., 2., 13.]);
    });
}

#[test]
fn nan_passes_through_at_every_position() {
    everywhere(|t, _| {
        for (n, p) in [1, 7, 8, 9, 33, 67].into_iter().flat_map(|n| (0..n).map(move |p| (n, p))) {
            let with_nan =
                |others: f64| (0..n).map(|i| if i == p { NAN } else { others }).collect::<Vec<_>>();
            let x = t(&with_nan(-2.).iter().map(|&x| x as f32).collect::<Vec<_>>(), &[n]);
            [x.relu(), x.maximum(0.), t(&[0.], &[]).maximum(&x)]
                .iter()
                .for_each(|y| assert_values(y, &with_nan(0.)));
            assert_values(&x.clamp(-1., 1.), &with_nan(-1.));
            [x.max::<0>(), x.min::<0>()].iter().for_each(|y| assert_values(y, &[NAN]));
            assert_values(&x.argmax::<0>(), &[p as f64]);
        }
        assert_values(&t(&[1., f32::NAN, 5., f32::NAN], &[4]).argmax::<0>(), &[1.]);
        assert_values(&t(&[f32::NEG_INFINITY; 33], &[33]).max_all(), &[-INF]);
        assert_values(&t(&[-2.; 33], &[33]).max_all(), &[-2.]);
    });
}

#[test]
fn no_simplification_hides_nan_or_the_sign_of_zero() {
    everywhere(|t, device| {
        let x = t(&[f32::INFINITY, f32::NAN, 2.], &[3]);
        [&x * 0., &x * Tensor::<shape![3]>::zeros(), &x - &x]
            .iter()
            .for_each(|y| assert_values(y, &[NAN, NAN, 0.]));
        assert_values(&(&x / &x), &[NAN, NAN, 1.]);
        assert_values(&on(device, &vector(&[false, false, true])).select(&x, 0.), &[0., 0., 2.]);
        assert_eq!(bits(&(t(&[-0.], &[1]) + Tensor::<shape![1]>::zeros())), [0]);
    });
}

#[test]
fn kinks_and_ties_have_fixed_gradients() {
    everywhere(|t, _| {
        assert_values(&grad(t(&[1., 1.], &[2]), |x| x.std_all(1)), &[0., 0.]);
        assert_values(&grad(t(&[-1., 0., 2.], &[3]), |x| x.relu().sum_all()), &[0., 0., 1.]);
        assert_values(
            &grad(t(&[3., 1., 3., 0., 2., 1.], &[2, 3]), |x| x.max::<1>().sum_all()),
            &[0.5, 0., 0.5, 0., 1., 0.],
        );
        grad([t(&[1.], &[]), t(&[1.], &[])], |[a, b]| a.maximum(b).sum_all())
            .iter()
            .for_each(|d| assert_values(d, &[0.5]));
        assert_values(
            &grad(t(&[2., 0., 3., 0., 0., 5.], &[2, 3]), |x| x.prod::<1>().sum_all()),
            &[0., 6., 0., 0., 0., 0.],
        );
    });
}

#[test]
fn activations_saturate() {
    type Activation = (fn(&DynTensor) -> DynTensor, [f64; 3], [f64; 3]);
    let activations: [Activation; 6] = [
        (Tensor::sigmoid, [0., 0.5, 1.], [0., 0.25, 0.]),
        (Tensor::tanh, [-1., 0., 1.], [0., 1., 0.]),
        (Tensor::silu, [0., 0., 200.], [0., 0.5, 1.]),
        (Tensor::gelu, [0., 0., 200.], [0., 0.5, 1.]),
        (Tensor::gelu_tanh, [0., 0., 200.], [0., 0.5, 1.]),
        (Tensor::softplus, [0., LN_2.into(), 200.], [0., 0.5, 1.]),
    ];
    everywhere(|t, _| {
        for ((f, value, slope), tiles) in
            activations.into_iter().flat_map(|activation| [(activation, 1), (activation, 22)])
        {
            let x = t(&[-200., 0., 200.].repeat(tiles), &[3 * tiles]);
            assert_values(&f(&x), &value.repeat(tiles));
            assert_values(&grad(&x, |x| f(x).sum_all()), &slope.repeat(tiles));
        }
    });
}

#[test]
fn layer_norm_works_far_from_zero() {
    everywhere(|t, device| {
        for tiles in [1, 16] {
            let x = t(&[30000., 30001., 30002., 30003.].repeat(tiles), &[4 * tiles]);
            let expected = [-1.341635, -0.447212, 0.447212, 1.341635].repeat(tiles);
            assert_near("norm", &values(&layer_norm(4 * tiles, device).forward(&x)), &expected, 5e-3, 0.);
            assert_values(&x.var::<0>(0), &[1.25]);
        }
        let (x, norm) = (t(&[4099.; 4], &[4]), layer_norm(4, device));
        assert_values(&norm.forward(&x), &[0.; 4]);
        assert_near(
            "slope",
            &values(&grad(&x, |x| norm.forward(x).at::<0>(0).sum_all())),
            &[237.171, -79.057, -79.057, -79.057],
            1e-2,
            0.,
        );
    });
}

#[test]
fn masked_rows_have_fixed_answers() {
    const OFF: f32 = f32::NEG_INFINITY;
    everywhere(|t, device| {
        let rows = t(&[OFF, OFF, 0., OFF, 1000., 1000., -1e30, -1e30], &[4, 2]);
        assert_values(&rows.softmax::<1>(), &[NAN, NAN, 1., 0., 0.5, 0.5, 0.5, 0.5]);
        assert_values(&rows.narrow::<0, Const<2>>(0).logsumexp::<1>(), &[-INF, 0.]);

        let (inputs, mask) = (
            [[1., 1.], [0., 0.], [2., 6.]].map(|x| t(&x, &[2, 1])),
            on(device, &tensor(&[true, true, false, false], &[2, 2])),
        );
        assert_values(&inputs[0].masked_attention(&inputs[1], &inputs[2], &mask), &[4., 0.]);
        let grads = grad(&inputs, |[q, k, v]| q.masked_attention(k, v, &mask).sum_all());
        grads
            .iter()
            .zip([[0., 0.], [-1., 1.], [0.5, 0.5]])
            .for_each(|(got, expected)| assert_values(got, &expected));

        for (logits, class, loss, slope) in [
            (&[0., OFF, 0.][..], 0u32, LN_2.into(), &[-0.5, 0., 0.5][..]),
            (&[1000., -1000.], 1, 2000., &[1., -1.]),
        ] {
            let (logits, class) = (t(logits, &[logits.len()]), on(device, &tensor(&[class], &[])));
            assert_values(&cross_entropy(&logits, &class), &[loss]);
            assert_values(&grad(&logits, |logits| cross_entropy(logits, &class)), slope);
        }
    });
}

#[test]
fn padding_does_not_move_across_functions() {
    everywhere(|t, _| {
        let (x, pad) = (t(&[1., 2.], &[2]), |x: &DynTensor| x.pad::<0, 1, 1>(0.));
        let (e, e2) = (1f64.exp(), 2f64.exp());
        assert_values(&pad(&(&x + 1.)), &[0., 2., 3., 0.]);
        assert_values(&(pad(&x) + 1.), &[1., 2., 3., 1.]);
        assert_values(&pad(&(1. / &x)), &[0., 1., 0.5, 0.]);
        assert_values(&pad(&x.exp()), &[0., e, e2, 0.]);
        assert_values(&pad(&x).exp(), &[1., e, e2, 1.]);
        assert_values(&pad(&x.log()).sum_all(), &[LN_2.into()]);
        assert_values(&grad(&x, |x| pad(&x.log()).sum_all()), &[1., 0.5]);
        assert_values(&x.pad::<0, 1, 1>(7.).slice::<0, 3, 4, 1>(), &[7.]);
        assert_values(&pad(&x.pad::<0, 1, 1>(7.)), &[0., 7., 1., 2., 7., 0.]);
        assert_values(&t(&[-3., -1., -2.], &[3]).max_pool1d::<2, 2, 1>(), &[-3., -1.]);
    });
}

#[test]
fn empty_tensors_work() {
    everywhere(|t, _| {
        let (a, b, w, e) = (t(&[], &[2, 0]), t(&[], &[0, 3]), t(&[1.; 6], &[3, 2]), t(&[], &[0]));
        assert_values(&a.matmul(&b), &[0.; 6]);
        let (da, db) = grad((&a, &b), |(a, b)| a.matmul(b).sum_all());
        assert_eq!(
            (da.sizes(), db.sizes(), values(&da), values(&db)),
            (a.sizes(), b.sizes(), vec![], vec![])
        );
        assert_eq!(*b.matmul(&w).sizes(), [0, 2]);
        assert_values(&grad(&w, |w| b.matmul(w).sum_all()), &[0.; 6]);
        assert!(
            panic_message(|| b.matmul(&t(&[0.; 8], &[4, 2]))).contains("3 columns, the right has 4 rows")
        );

        assert_values(&e.sum_all(), &[0.]);
        assert_values(&e.mean_all(), &[NAN]);
        assert_eq!(
            panic_message(|| e.max::<0>()),
            "max: `max` needs at least 1 element, but the axis has 0; the shape is [0]"
        );
        assert!(panic_message(|| e.argmax_all()).contains("needs at least 1 element"));
        assert_eq!(*(&e + t(&[5.], &[1])).sizes(), [0]);
        assert_values(&a.sum::<1>(), &[0., 0.]);
        assert_values(&a.cat::<1, _>(&t(&[1., 2.], &[2, 1])), &[1., 2.]);
    });
}

#[test]
fn gather_adds_repeats_in_its_gradient() {
    everywhere(|t, device| {
        let index = on(device, &vector(&[2i32, 0, 2, 2]));
        for (x, weights) in [
            (t(&[10., 20., 30.], &[3]), t(&[1., 2., 3., 4.], &[4])),
            (t(&[10., 20., 30.], &[3, 1]), t(&[1., 2., 3., 4.], &[4, 1])),
        ] {
            assert_values(&x.gather_rows(&index), &[30., 10., 30., 30.]);
            assert_values(&grad(&x, |x| (x.gather_rows(&index) * &weights).sum_all()), &[2., 0., 8.]);
        }
    });
}

#[test]
fn an_index_out_of_range_is_an_error_that_names_the_line() {
    everywhere(|t, device| {
        for bad in [3i64, -1, 1 << 32] {
            let (x, index) = (t(&[10., 20., 30.], &[3]), on(device, &vector(&[bad])));
            let mut table = Embedding::<Const<3>, One>::new(&mut Rng::new(0));
            table.to_device(device).unwrap();
            let first_line = line!() + 2;
            let ops: [&dyn Fn(&DynTensor) -> DynTensor; 5] = [
                &|x| x.gather::<0, _>(&index),
                &|x| x.scatter_add::<0, _>(&index, 1.) * x,
                &|x| table.forward(&index) * x,
                &|x| index.one_hot::<Const<3>>() * x,
                &|x| cross_entropy(&x.unsqueeze::<0>(), &index).into_dyn(),
            ];
            for (line, op) in (first_line..).zip(ops) {
                let expected = format!(
                    "index {bad} is out of range for an axis of size 3, in the op built at {}:{line}:",
                    file!()
                );
                for result in [op(&x), grad(&x, |x| op(x).sum_all())] {
                    let message = error_message(result.eval());
                    assert!(message.starts_with(&expected), "{message} on {device}");
                }
            }
        }
    });
}

#[test]
fn powers_at_zero_have_fixed_gradients() {
    everywhere(|t, _| {
        for (x, k, value, slope) in
            [(0., 0., 1., 0.), (0., 0.5, 0., INF), (0., 1., 0., 1.), (0., 2., 0., 0.), (-2., 3., -8., 12.)]
        {
            assert_values(&t(&[x], &[]).pow(k), &[value]);
            assert_values(&grad(t(&[x], &[]), |x| x.pow(k).sum_all()), &[slope]);
        }
        let (a, b) = (t(&[0., 0., 0., 2.], &[4]), t(&[0., 1., 2., 3.], &[4]));
        assert_values(&a.pow(&b), &[1., 0., 0., 8.]);
        let (da, db) = grad((&a, &b), |(a, b)| a.pow(b).sum_all());
        assert_values(&da, &[0., 1., 0., 12.]);
        assert_values(&db, &[0., 0., 0., 5.545177]);
    });
}

#[test]
fn half_precision_totals_are_rounded_once() {
    everywhere(|t, _| {
        let half = |values: &[f32]| t(values, &[values.len()]).cast::<f16>();
        assert_values(&half(&[60000., 60000.]).mean_all(), &[60000.]);
        assert_values(&half(&[60000., 60000., -60000.]).sum_all(), &[60000.]);
        assert_values(&half(&[60000., 60000.]).sum_all(), &[INF]);
        assert_values(&half(&[1.; 6000]).sum_all(), &[6000.]);
        assert_eq!(values(&half(&[0.; 8192]).softmax::<0>()), [2f64.powi(-13); 8192]);
        assert_values(&t(&[1.; 1024], &[1024]).cast::<bf16>().sum_all(), &[1024.]);
    });
}

#[test]
fn long_sums_do_not_drift() {
    for device in cpus() {
        let filled =
            |value: f32, sizes: &[usize]| on(device, &tensor(&vec![value; sizes.iter().product()], sizes));
        assert_near("one row", &values(&filled(0.1, &[1_000_000]).sum_all()), &[100_000.], 1., 0.);
        assert_near("two rows", &values(&filled(0.1, &[2, 1_000_000]).sum::<1>()), &[100_000.; 2], 1., 0.);
        assert_near("two columns", &values(&filled(0.1, &[1_000_000, 2]).sum::<0>()), &[100_000.; 2], 1., 0.);
        assert_eq!(values(&filled(1., &[1]).expand::<shape![18_000_000]>().sum_all()), [18_000_000.]);
    }
}

#[test]
fn similar_graphs_do_not_share_a_plan() {
    everywhere(|t, device| {
        let (a, b) = (t(&[1., 2., 3., 4.], &[2, 2]), t(&[10., 20., 30., 40.], &[2, 2]));
        let evaluated = |x: DynTensor| x.eval().map(|()| x).unwrap();
        let cases: [(&dyn Fn() -> DynTensor, &[f64]); 14] = [
            (&|| &a + &b, &[11., 22., 33., 44.]),
            (&|| &a + b.t(), &[11., 32., 23., 44.]),
            (&|| &a + evaluated(b.t()), &[11., 32., 23., 44.]),
            (&|| &a + &a, &[2., 4., 6., 8.]),
            (&|| &a + b.at::<0>(0), &[11., 22., 13., 24.]),
            (&|| &a + b.at::<0>(1), &[31., 42., 33., 44.]),
            (&|| &a + evaluated(b.at::<0>(0)), &[11., 22., 13., 24.]),
            (&|| &a + evaluated(b.at::<0>(1)), &[31., 42., 33., 44.]),
            (&|| &a - &b, &[-9., -18., -27., -36.]),
            (&|| &b - &a, &[9., 18., 27., 36.]),
            (&|| a.sum::<0>(), &[4., 6.]),
            (&|| a.sum::<1>(), &[3., 7.]),
            (&|| on(device, &vector(&[1u8, 2])).cast::<f32>() + 1., &[2., 3.]),
            (&|| on(device, &vector(&[1i64, 2])).cast::<f32>() + 1., &[2., 3.]),
        ];
        cases
            .iter()
            .chain(cases.iter().rev())
            .for_each(|(build, expected)| assert_values(&build(), expected));
    });
}

#[test]
fn remainders_have_the_signs_of_rust_and_of_python() -> Result<()> {
    for device in devices() {
        let a = on(device, &vector(&[7, -7, 7, -7, 6, 5, i32::MIN]));
        let b = on(device, &vector(&[3, 3, -3, -3, -3, 0, -1]));
        assert_eq!((&a % &b).to_vec()?, [1, -1, 1, -1, 0, 0, 0]);
        assert_eq!(a.remainder(&b).to_vec()?, [1, 2, -2, -1, 0, 0, 0]);
        assert_values(
            &on(device, &vector(&[1e30f32, -0.5, f32::INFINITY])).remainder(2.0),
            &[0.0, 1.5, f64::NAN],
        );
    }
    Ok(())
}

#[test]
fn expm1_is_accurate_near_zero_and_elu_has_a_slope_far_from_it() {
    for device in devices() {
        let inputs = [1e-20, -1e-7, 3e-4, 0.5, -20.0, 88.0, f32::INFINITY, f32::NEG_INFINITY];
        let expected = inputs.map(|x| f64::from(x).exp_m1());
        assert_near("expm1", &values(&on(device, &vector(&inputs)).expm1()), &expected, 0.0, 5e-7);
        assert_values(&grad(on(device, &vector(&[500f32, -500.])), |x| x.elu(1.0).sum_all()), &[1., 0.]);
    }
}

#[test]
fn a_norm_and_an_angle_have_no_slope_at_zero_and_ties_share_a_scattered_maximum() {
    for device in devices() {
        let zeros = on(device, &vector(&[0f32; 2]));
        let all = |x: &DynTensor| x.norm_all(2.0) + x.norm_all(0.5) + x.norm_all(3.0) + x.atan2(x).sum_all();
        assert_values(&grad(&zeros, all), &[0., 0.]);
        let far = on(device, &vector(&[256f32]).cast::<f16>());
        assert_values(&grad(&far, |y| y.atan2(&far).sum_all()), &[1. / 512.]);
        let (base, new) = (on(device, &vector(&[1f32, 0.])), on(device, &vector(&[1f32, 1., 0., 2.])));
        let index = on(device, &vector(&[0u8, 0, 0, 1]));
        let (d_base, d_new) =
            grad((&base, &new), |(base, new)| (base.scatter_max::<0, _>(&index, new) * 3.).sum_all());
        assert_values(&d_base, &[1., 0.]);
        assert_values(&d_new, &[1., 1., 0., 3.]);
    }
}

#[test]
fn nonzero_lists_coordinates_in_order() -> Result<()> {
    for device in devices() {
        let x = on(device, &tensor(&[0f32, f32::NAN, -0., 2., 0., -1.], &[1, 2, 3])).t();
        let found = x.nonzero::<Batch>()?;
        assert_eq!((found.to_vec()?, found.device()), (vec![0, 0, 1, 0, 1, 0, 0, 2, 1], device));
        assert_contains(&error_message(x.nonzero::<Const<2>>()), &["nonzero", "must be 2"]);
    }
    assert_eq!(*Tensor::<shape![4], bool>::zeros().nonzero::<Batch>()?.sizes(), [0, 1]);
    Ok(())
}

#[test]
fn paddings_lists_and_resizings_that_cannot_be_are_named() {
    let x = tensor(&[1f32; 6], &[2, 3]);
    assert_contains(
        &panic_message(|| x.pad_reflect::<1, 3, 0>()),
        &["cannot reflect 3 elements of an axis of 3"],
    );
    assert_contains(
        &panic_message(|| x.narrow::<1, Const<0>>(0).pad_edge::<1, 1, 0>()),
        &["at least 1 element"],
    );
    assert_contains(&panic_message(|| x.index_select::<1, _>(&x.cast::<u32>())), &["one axis", "[2, 3]"]);
    assert_contains(
        &panic_message(|| x.resize2d::<Const<0>, One>(Default::default())),
        &["cannot resize", "[0, 1]"],
    );
    assert_contains(&panic_message(|| x.norm_all(f64::NAN)), &["NaN"]);
}
