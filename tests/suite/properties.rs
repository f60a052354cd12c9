//! Seeded property tests over random shapes, layouts and graphs. `PROPTEST_CASES` asks for more of them.

use proptest::prelude::{Just, Strategy, any, prop};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use shapewise::prelude::*;
use shapewise::shape::Dyn;
use shapewise::{Float, jvp, vmap};

use crate::catalog::catalog;
use crate::common::*;

fn check<S: Strategy>(seed: usize, cases: u32, strategy: S, property: impl Fn(S::Value)) {
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |cases| cases.parse().unwrap());
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(seed as u64),
        failure_persistence: None,
        max_shrink_iters: 50,
        ..Config::default()
    };
    let run = |value| {
        property(value);
        Ok(())
    };
    TestRunner::new(config).run(&strategy, run).unwrap_or_else(|failure| panic!("{failure}"));
}

#[derive(Clone, Copy, Debug)]
enum Layout {
    Dense,
    Transposed,
    Offset,
    Stepped,
    Flipped,
    Broadcast,
}

impl Layout {
    fn any() -> impl Strategy<Value = Self> {
        prop::sample::select(
            &[Self::Dense, Self::Transposed, Self::Offset, Self::Stepped, Self::Flipped, Self::Broadcast][..],
        )
    }

    /// The sizes of the storage behind a view of `[p, q, r]`.
    fn base(self, [p, q, r]: [usize; 3]) -> [usize; 3] {
        match self {
            Self::Dense | Self::Flipped => [p, q, r],
            Self::Transposed => [r, p, q],
            Self::Offset => [p, q + 2, r + 1],
            Self::Stepped => [p, q, 2 * r],
            Self::Broadcast => [1, q, r],
        }
    }

    fn view<T: Float>(self, base: &DynTensor<T>, [p, q, r]: [usize; 3]) -> DynTensor<T> {
        match self {
            Self::Dense => base.clone(),
            Self::Transposed => base.permute::<axes![1, 2, 0]>(),
            Self::Offset => base.narrow_sized::<1, _>(2, Dyn::size(q)).narrow_sized::<2, _>(1, Dyn::size(r)),
            Self::Stepped => base.slice_sized::<2, _>(0, Dyn::size(r), 2),
            Self::Flipped => base.flip::<0>().flip::<2>(),
            Self::Broadcast => base.expand_sized(Sizes::any([p, q, r])),
        }
    }
}

fn operands(smallest: usize, largest: usize) -> impl Strategy<Value = ([usize; 3], [Layout; 2], u64)> {
    ([smallest..4, smallest..8, smallest..largest], [Layout::any(), Layout::any()], any::<u64>())
}

/// `sum(x * weights)`, with weights that every device makes alike.
fn weighted<T: Float>(x: &DynTensor<T>) -> Tensor<shape![], T> {
    (x * DynTensor::<f64>::arange_sized(x.sizes()).cos().cast::<T>()).sum_all()
}

/// Within f32's rounding, measured against the largest of the expected values.
#[track_caller]
fn assert_agree(name: &str, got: &[DynTensor], expected: &[DynTensor]) {
    for (at, (got, expected)) in got.iter().zip(expected).enumerate() {
        assert_eq!(got.sizes(), expected.sizes());
        let expected = values(expected);
        let scale = expected.iter().filter(|x| x.is_finite()).fold(1.0f64, |scale, x| scale.max(x.abs()));
        assert_near(
            &format!("{name}, output {at} on {}", got.device()),
            &values(got),
            &expected,
            3e-5 * scale,
            0.0,
        );
    }
}

#[test]
fn every_op_matches_the_reference_on_any_layout_and_instruction_set() {
    for (seed, case) in catalog::<f32>().iter().enumerate() {
        check(
            seed,
            8,
            (operands(case.smallest, 40), any::<bool>()),
            |((sizes, layouts, seed), evaluate_views)| {
                let rng = &mut Rng::new(seed);
                let bases = layouts.map(|layout| normal(&layout.base(sizes), rng));
                let run = |device| {
                    let [a, b] = [0, 1].map(|i| layouts[i].view(&on(device, &bases[i]), sizes));
                    if evaluate_views {
                        eval((&a, &b)).unwrap();
                    }
                    let (da, db) = grad((&a, &b), |(a, b)| weighted(&(case.op)(a, b)));
                    let outputs = [(case.op)(&a, &b), da, db];
                    eval(&outputs).unwrap();
                    outputs
                };
                let expected = run(Device::reference());
                cpus().into_iter().for_each(|device| assert_agree(case.name, &run(device), &expected));
            },
        );
    }
}

/// Compares the gradient of `f`, in one random direction, with a central difference.
fn assert_gradient(
    name: &str,
    at: &[DynTensor<f64>; 2],
    rng: &mut Rng,
    f: impl Fn(&[DynTensor<f64>; 2]) -> Tensor<shape![], f64>,
) {
    const STEP: f64 = 1e-6;
    let direction = at.each_ref().map(|x| normal(&x.sizes(), rng).cast::<f64>());
    let moved = |step: f64| f(&[0, 1].map(|i| &at[i] + &direction[i] * step)).item().unwrap();
    let [da, db] = grad(at, &f);
    let slope = ((da * &direction[0]).sum_all() + (db * &direction[1]).sum_all()).item().unwrap();
    // A loss of minus infinity, as over an empty axis, has no differences.
    if moved(0.0).is_finite() {
        assert_near(name, &[slope], &[(moved(STEP) - moved(-STEP)) / (2.0 * STEP)], 1e-6, 1e-6);
    }
}

#[test]
fn every_first_and_second_gradient_matches_finite_differences() {
    for (seed, case) in catalog::<f64>().iter().enumerate() {
        check(seed, 4, operands(case.smallest, 7), |(sizes, layouts, seed)| {
            let rng = &mut Rng::new(seed);
            let bases = layouts.map(|layout| normal(&layout.base(sizes), rng).cast::<f64>());
            // The sine gives even a linear op a second derivative.
            let loss = |[a, b]: &[DynTensor<f64>; 2]| {
                weighted(&(case.op)(&layouts[0].view(a, sizes), &layouts[1].view(b, sizes)).sin())
            };
            assert_gradient(case.name, &bases, rng, loss);
            assert_gradient(&format!("{}, twice", case.name), &bases, rng, |at| {
                let [da, db] = grad(at, loss);
                weighted(&da) + weighted(&db)
            });
        });
    }
}

#[test]
fn every_jvp_matches_finite_differences() {
    const STEP: f64 = 1e-6;
    let rng = &mut Rng::new(0);
    for case in catalog::<f64>() {
        let [a, b, da, db] = [(); 4].map(|()| normal(&[2, 3, 4], rng).cast::<f64>());
        let moved = |step: f64| (case.op)(&(&a + &da * step), &(&b + &db * step));
        let (_, slope) = jvp((&a, &b), (&da, &db), |(a, b)| (case.op)(a, b));
        assert_near(
            case.name,
            &values(&slope),
            &values(&((moved(STEP) - moved(-STEP)) / (2.0 * STEP))),
            1e-6,
            1e-6,
        );
    }
}

#[test]
fn vmap_of_every_op_and_its_gradient_matches_a_loop() {
    let rng = &mut Rng::new(0);
    for case in catalog::<f32>() {
        let [a, b] = [(); 2].map(|()| normal(&[3, 2, 3, 4], rng));
        let with_gradients = |a: &DynTensor, b: &DynTensor| {
            let (da, db) = grad((a, b), |(a, b)| weighted(&(case.op)(a, b)));
            [(case.op)(a, b), da, db]
        };
        let [first_a, first_b] = [&a, &b].map(|x| x.at::<0>(0));
        // Either operand may be shared.
        for (mapped, varies) in [
            (vmap((&a, &b), |(a, b)| with_gradients(a, b)), [1, 1]),
            (vmap(&a, |a| with_gradients(a, &first_b)), [1, 0]),
            (vmap(&b, |b| with_gradients(&first_a, b)), [0, 1]),
        ] {
            eval(&mapped).unwrap();
            for at in 0..3 {
                let expected = with_gradients(&a.at::<0>(at * varies[0]), &b.at::<0>(at * varies[1]));
                eval(&expected).unwrap();
                assert_agree(case.name, &mapped.each_ref().map(|batch| batch.at::<0>(at)), &expected);
            }
        }
    }
}

/// One more value of the inputs' shape, or of one that broadcasts to it. All stay near 1 in size.
fn grow(op: u8, x: &DynTensor, y: &DynTensor, inputs: &[DynTensor; 3]) -> DynTensor {
    let full = |x: &DynTensor| x.expand_sized(inputs[0].sizes());
    match op {
        0 => (x + y) * 0.5,
        1 => x * y.tanh(),
        2 => (x - y).sigmoid(),
        3 => x.gelu_tanh(),
        4 => x.mean_keep::<-1>(),
        5 => x.mean_keep::<1>(),
        6 => x.mean_over_keep::<axes![0, 1]>(),
        7 => x.mean_over_keep::<axes![0, 1, 2]>(),
        8 => full(x).softmax::<-1>() + y,
        9 => (x - x.mean_keep::<-1>()) * (x.var_keep::<-1>(0) + 0.5).rsqrt(),
        10 => x.flip::<1>(),
        11 => full(x).transpose::<1, 2>().reshape_sized(inputs[0].sizes()),
        12 => full(x).cat::<2, _>(&full(y)).narrow_sized::<2, _>(1, inputs[0].size::<2>()),
        13 => full(x).matmul(&inputs[2].t()).tanh().matmul(&inputs[2]) + y,
        14 => x.logsumexp_keep::<0>(),
        15 => x.sin() + x * 0.25,
        16 => recompute(|| (x * y).tanh()),
        _ => x.transpose::<0, 1>().tanh().transpose::<0, 1>(),
    }
}

#[test]
fn random_graphs_agree_with_fusion_on_and_off() {
    // Sizes on both sides of the vectors, tiles, row pieces and tasks.
    let shapes = [[1, 1, 1], [2, 3, 5], [3, 7, 16], [2, 45, 33], [1, 300, 9], [2, 2, 2100], [3, 40, 100]];
    let steps =
        prop::collection::vec((0..18u8, any::<prop::sample::Index>(), any::<prop::sample::Index>()), 1..14);
    for (seed, sizes) in shapes.into_iter().enumerate() {
        check(seed, 10, (Just(sizes), steps.clone(), any::<u64>()), |(sizes, steps, seed)| {
            let rng = &mut Rng::new(seed);
            let data = [
                normal(&sizes, rng),
                normal(&[1, 1, sizes[2]], rng),
                normal(&[4, sizes[2]], rng) / (sizes[2] as f32).sqrt(),
            ];
            let build = |inputs: &[DynTensor; 3]| {
                let mut pool = inputs[..2].to_vec();
                for (op, recent, any) in &steps {
                    pool.push(grow(
                        *op,
                        recent.get(&pool[pool.len().saturating_sub(2)..]),
                        any.get(&pool),
                        inputs,
                    ));
                }
                [pool[pool.len() - 1].clone(), pool[pool.len() / 2 + 1].clone()]
            };
            let run = |device| {
                let inputs = data.each_ref().map(|x| on(device, x));
                let loss = |inputs: &[DynTensor; 3]| {
                    build(inputs)
                        .iter()
                        .map(|x| weighted(x) / (x.len() as f32).sqrt())
                        .reduce(|a, b| a + b)
                        .unwrap()
                };
                let outputs = [&build(&inputs)[..], &grad(&inputs, loss)].concat();
                eval(&outputs).unwrap();
                outputs
            };
            let expected = run(Device::reference());
            [cpus(), vec![Device::cpu().without_fusion()]]
                .concat()
                .into_iter()
                .for_each(|device| assert_agree("graph", &run(device), &expected));
        });
    }
}
