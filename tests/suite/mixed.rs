//! Mixed precision, on each unit that this CPU can multiply bf16 on.

use std::path::Path;

use shapewise::prelude::*;
use shapewise::{AttentionOptions, Profile};

use crate::common::*;

const MIXED: Device = Device::cpu().with_mixed_precision();
/// The largest share of a value that rounding to bf16 can change.
const ROUNDING: f64 = 1. / 256.;

/// Each unit's setting, its name in a profile, and whether the system says that the CPU has it.
fn units() -> [(&'static str, &'static str, bool); 4] {
    #[cfg(target_arch = "x86_64")]
    let [avx512, neon] = [is_x86_feature_detected!("avx512bf16"), false];
    #[cfg(target_arch = "aarch64")]
    let [avx512, neon] = [false, std::arch::is_aarch64_feature_detected!("bf16")];
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let [avx512, neon] = [false; 2];
    let amx = std::fs::read_to_string("/proc/cpuinfo").is_ok_and(|flags| flags.contains(" amx_bf16"));
    [
        ("portable", "(bf16, widened)", true),
        ("avx512", "(bf16 on AVX-512)", avx512),
        ("amx", "(bf16 on AMX)", avx512 && amx),
        ("neon", "(bf16 on NEON)", neon),
    ]
}

/// The environment chooses the unit. Where it has not, each gets a process: one that the CPU has must run the
/// products, and any other must be refused.
fn on_each_unit(test: impl FnOnce(Device)) {
    let Ok(chosen) = std::env::var("SHAPEWISE_BF16") else {
        for (unit, _, is_present) in units() {
            let mut child = child("", Path::new(if is_present { "present" } else { "absent" }));
            let output = child.env("SHAPEWISE_BF16", unit).env_remove("SHAPEWISE_ISA").output().unwrap();
            assert!(output.status.success(), "{unit}: {}", String::from_utf8_lossy(&output.stderr));
            assert_contains(&String::from_utf8_lossy(&output.stdout), &["1 passed"]);
        }
        return;
    };
    if child_path().is_some_and(|unit| unit == Path::new("absent")) {
        let x = on(MIXED, &Tensor::<shape![16, 16]>::ones());
        return assert_contains(&error_message(x.matmul(&x).eval()), &["which this CPU cannot use"]);
    }
    let (_, name, _) = units().into_iter().find(|(unit, ..)| *unit == chosen).expect("it names a unit");
    // A profile sees only its own thread, and a test may move to others.
    let x = on(MIXED, &Tensor::<shape![16, 16]>::ones());
    assert_contains(&kernels(|| x.matmul(&x).eval().unwrap()).concat(), &[name]);
    for kernel in kernels(|| test(MIXED)) {
        assert!(!kernel.contains("(bf16") || kernel.contains(name), "{kernel} did not run on {chosen}");
    }
}

fn rounded(x: &DynTensor) -> DynTensor<f64> {
    x.cast::<bf16>().cast()
}

fn kernels(work: impl FnOnce()) -> Vec<String> {
    Profile::record(work).1.kernels().iter().map(|kernel| kernel.name.clone()).collect()
}

#[test]
fn products_sum_rounded_operands_in_f32_for_any_sizes_and_layouts() {
    on_each_unit(|device| {
        let rng = &mut Rng::new(0);
        let large = [[1, 300, 40, 70], [1, 33, 1000, 40], [1, 17, 20, 1100]];
        let small = [(); 24].map(|()| {
            [&[1, 3][..], &[16, 31, 32, 70], &[16, 17, 64, 99], &[16, 33, 64]].map(|sizes| pick(sizes, rng))
        });
        for [batch, m, k, n] in large.into_iter().chain(small) {
            let sizes = [[batch, m, k], [pick(&[1, batch], rng), k, n]];
            let layouts = [(); 2].map(|()| rng.below(3));
            let operands = [0, 1].map(|at| {
                let [batch, rows, cols] = sizes[at];
                match layouts[at] {
                    0 => on(device, &normal(&[batch, rows, cols], rng)),
                    1 => on(device, &normal(&[batch, cols, rows], rng)).t(),
                    _ => on(device, &normal(&[batch, rows, cols, 2], rng)).at::<3>(1),
                }
            });
            let [a, b] = &operands;
            let [wide_a, wide_b] = operands.each_ref().map(|x| rounded(&on(Device::cpu(), x)));
            let (bias, exact) = (normal(&[n], rng), wide_a.matmul(&wide_b));
            let name = format!("{sizes:?} in layouts {layouts:?}");
            let product = a.matmul(b);
            assert_contains(&kernels(|| product.eval().unwrap()).concat(), &["(bf16"]);
            assert_near(&name, &values(&product), &values(&exact), 1e-4, 1e-5);
            // With an epilogue, which alone reads the product, and sums its columns.
            let sums = (a.matmul(b) + on(device, &bias)).relu().sum::<1>();
            assert_near(
                &name,
                &values(&sums),
                &values(&(exact + bias.cast::<f64>()).relu().sum::<1>()),
                1e-3,
                1e-5,
            );
        }
    });
}

#[test]
fn attention_in_both_passes_is_within_a_few_roundings() {
    on_each_unit(|device| {
        let rng = &mut Rng::new(1);
        let new = AttentionOptions::new;
        for ([queries, keys, width, value_width], options) in [
            ([16, 16, 16, 16], new()),
            ([70, 70, 32, 32], new().causal()),
            ([33, 101, 17, 40], new().causal().soft_cap(3.)),
            ([130, 130, 64, 16], new().window(20)),
            ([40, 50, 16, 3], new().dropout(0.25, rng)),
            ([100, 600, 16, 16], new().causal()),
        ] {
            let sizes =
                [[2, queries, width], [1, keys, width], [1, keys, value_width], [2, queries, value_width]];
            let operands = sizes.map(|sizes| rounded(&normal(&sizes, rng)).cast::<f32>());
            let results = |device| {
                let [q, k, v, d_out] = operands.each_ref().map(|x| on(device, x));
                let [d_q, d_k, d_v] =
                    grad([&q, &k, &v], |[q, k, v]| (q.attention_with(k, v, &options) * &d_out).sum_all());
                [q.attention_with(&k, &v, &options), d_q, d_k, d_v]
            };
            let got = results(device);
            let names = kernels(|| eval(&got).unwrap());
            for pass in ["attention ", "attention_grad "] {
                let ran: Vec<&String> = names.iter().filter(|name| name.starts_with(pass)).collect();
                assert!(!ran.is_empty() && ran.iter().all(|name| name.contains("(bf16")), "{names:?}");
            }
            for (part, (got, expected)) in got.iter().zip(&results(Device::cpu())).enumerate() {
                // The weights, the result, the gradients of the scores, and the gradient itself are each rounded once.
                let error = relative_error(&values(got), &values(expected));
                assert!(error > 0. && error < 4. * ROUNDING, "part {part} of {sizes:?}: {error}");
            }
        }
    });
}

#[test]
fn a_transformer_trains_as_in_f32_and_the_same_each_time() {
    on_each_unit(|device| {
        let train = |device| {
            let (mut model, mut optimizer) = (Gpt::new(0.1, 0), AdamW::new(0.01).clip_norm(1.));
            model.to_device(device).unwrap();
            let (ids, next) = text(2, 40);
            let batch = (on(device, &ids), on(device, &next));
            let mut step = shapewise::train::TrainStep::new(&mut model, &mut optimizer, Gpt::loss);
            [(); 6].map(|()| values(&step.call(&batch).unwrap())[0])
        };
        let (mixed, exact) = (with_threads(1, || train(device)), train(Device::cpu()));
        assert_ne!(mixed, exact);
        assert_near("losses", &mixed, &exact, 0.02, 0.);
        assert_eq!(with_threads(3, || train(device)), mixed);
    });
}

#[test]
fn a_decoder_learns_as_in_f32() {
    let losses = |device| -> Vec<f64> {
        let (mut model, mut optimizer, (ids, next)) = (Gpt::new(0., 0), AdamW::new(3e-3), text(2, 20));
        model.to_device(device).unwrap();
        let batch = (on(device, &ids), on(device, &next));
        let mut step = shapewise::train::TrainStep::new(&mut model, &mut optimizer, Gpt::loss);
        (0..40).map(|_| values(&step.call(&batch).unwrap())[0]).collect()
    };
    on_each_unit(|device| {
        let (mixed, exact) = (losses(device), losses(Device::cpu()));
        assert_near("losses", &mixed, &exact, 0.02, 0.);
        assert!(mixed != exact && mixed[39] < mixed[0] / 2.);
    });
}

#[test]
fn weights_sums_and_small_products_stay_in_f32() {
    on_each_unit(|device| {
        // bf16 has 8 bits, so it holds neither 257 nor 1 + 2^-12.
        let [small, large] =
            [15, 16].map(|side| on(device, &DynTensor::full_sized(Sizes::any([side, side]), 257f32)));
        assert_eq!(values(&small.matmul(&small))[0], 15. * 257. * 257.);
        assert_eq!(values(&large.matmul(&large))[0], 16. * 256. * 256.);
        assert_eq!(values(&large.sum_all()), [256. * 257.]);

        let mut layer = Linear::<16, 16>::new(&mut Rng::new(0)).init(Init::Ones, &mut Rng::new(0));
        layer.to_device(device).unwrap();
        let (_, grads) =
            value_and_grad(&layer, |layer| layer.forward(&Tensor::<shape![16, 16]>::ones()).sum_all());
        Sgd::new(1. / 65536.).step(&mut layer, grads).unwrap();
        assert_eq!(values(&layer.weight.tensor()), [1. - 1. / 4096.; 256]);
    });
}

#[test]
fn with_no_unit_it_is_f32_and_an_unknown_one_is_an_error() {
    let x = normal(&[20, 20], &mut Rng::new(0));
    let square = || on(MIXED, &x).matmul(&on(MIXED, &x)).to_vec();
    match child_path() {
        Some(unit) if unit == Path::new("none") => {
            assert_eq!(square().unwrap(), x.matmul(&x).to_vec().unwrap())
        }
        Some(_) => assert_contains(&error_message(square()), &["SHAPEWISE_BF16", "\"fast\"", "amx"]),
        None => {
            for unit in ["none", "fast"] {
                assert!(child("", Path::new(unit)).env("SHAPEWISE_BF16", unit).status().unwrap().success());
            }
        }
    }
}
