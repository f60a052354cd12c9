//! The CPU's kernels at sizes that reach every route, edge and block boundary.

use shapewise::Element;
use shapewise::prelude::*;

use crate::common::*;

/// Small whole numbers, whose sums and products are exact in any order.
fn whole(len: usize, seed: u64) -> Vec<f32> {
    let rng = &mut Rng::new(seed);
    (0..len).map(|_| rng.below(7) as f32 - 3.0).collect()
}

/// `[batch, rows, cols]` from row-major values, stored by rows, by columns, or with gaps both ways.
fn stored<T: Element>(x: &DynTensor<T>, layout: usize, device: Device) -> DynTensor<T> {
    let copied = |x: &DynTensor<T>| on(device, &tensor(&x.to_vec().unwrap(), &x.sizes()));
    match layout {
        0 => copied(x),
        1 => copied(&x.t()).t(),
        _ => copied(&Tensor::stack::<-1, _>([x, x])).at::<-1>(1),
    }
}

fn product(a: &[f32], b: &[f32], [batch, m, k, n]: [usize; 4]) -> Vec<f32> {
    let mut c = vec![0.0; batch * m * n];
    for row in 0..batch * m {
        for (inner, &x) in a[row * k..][..k].iter().enumerate() {
            c[row * n..][..n]
                .iter_mut()
                .zip(&b[(row / m * k + inner) * n..])
                .for_each(|(sum, y)| *sum += x * y);
        }
    }
    c
}

#[test]
fn matmul_is_exact_on_every_route() -> Result<()> {
    let edges = (1..=13).flat_map(|m| [1, 7, 16, 29, 48, 67].map(|n| [1, m, 9 + m, n]));
    let routes = [
        [1, 1, 70, 3001],
        [1, 3, 300, 700],
        [1, 500, 130, 1],
        [1, 700, 40, 3],
        [1, 1, 5000, 1],
        [1, 90, 1, 70],
        [1, 64, 64, 64],
        [1, 210, 270, 83],
        [1, 45, 530, 290],
        [1, 200, 31, 1100],
        [1, 40, 130, 190],
        [3, 130, 90, 70],
        [20, 17, 33, 21],
    ];
    edges.chain(routes).try_for_each(|sizes| assert_exact(sizes, &[(0, 0), (0, 1), (1, 0), (1, 1), (2, 2)]))
}

#[test]
fn matmul_packs_a_large_operand_in_slabs() -> Result<()> {
    assert_exact([1, 200, 1100, 1000], &[(1, 1)])
}

#[test]
fn matmul_cuts_both_sides_of_a_small_product_of_large_operands() -> Result<()> {
    assert_exact([1, 140, 4200, 130], &[(0, 0), (1, 0)])
}

#[test]
fn matmul_cuts_the_depth_of_a_product_with_few_elements() -> Result<()> {
    [[1, 20, 1030, 17], [1, 70, 2100, 45]]
        .into_iter()
        .try_for_each(|sizes| assert_exact(sizes, &[(0, 0), (0, 1), (1, 0), (2, 2)]))
}

fn assert_exact(sizes @ [batch, m, k, n]: [usize; 4], layouts: &[(usize, usize)]) -> Result<()> {
    let (a, b) = (whole(batch * m * k, 1), whole(batch * k * n, 2));
    let expected = product(&a, &b, sizes);
    let (a, b) = (tensor(&a, &[batch, m, k]), tensor(&b, &[batch, k, n]));
    for device in cpus().into_iter().filter(|&device| device != device.without_jit()).chain([Device::cpu()]) {
        for &(left, right) in layouts {
            let (a, b) = (stored(&a, left, device), stored(&b, right, device));
            assert!(a.matmul(&b).to_vec()? == expected, "{sizes:?}, layouts {left} and {right}, on {device}");
        }
    }
    Ok(())
}

#[test]
fn matmul_is_exact_in_f64() -> Result<()> {
    for sizes @ [batch, m, k, n] in [[1, 1, 40, 300], [2, 13, 7, 19], [1, 210, 150, 43]] {
        let (a, b) = (whole(batch * m * k, 1), whole(batch * k * n, 2));
        let expected = product(&a, &b, sizes);
        for (device, layout) in cpus().into_iter().flat_map(|device| [(device, 0), (device, 1)]) {
            let [a, b] = [tensor(&a, &[batch, m, k]), tensor(&b, &[batch, k, n])]
                .map(|x| stored(&x.cast::<f64>(), layout, device));
            assert!(a.matmul(&b).cast::<f32>().to_vec()? == expected, "{sizes:?} on {device}");
        }
    }
    Ok(())
}

#[test]
fn an_epilogue_sees_each_element_of_the_product_once() -> Result<()> {
    for sizes @ [batch, m, k, n] in [
        [1, 5, 8, 3],
        [1, 410, 40, 75],
        [2, 50, 300, 330],
        [1, 2, 20, 2500],
        [1, 40, 130, 190],
        [1, 600, 32, 2],
        [1, 40, 1100, 30],
    ] {
        let (a, b, bias) = (whole(batch * m * k, 1), whole(batch * k * n, 2), whole(n, 3));
        let expected: Vec<f32> =
            product(&a, &b, sizes).iter().enumerate().map(|(i, x)| (x + bias[i % n]).max(0.0)).collect();
        let columns: Vec<f32> = (0..n).map(|col| expected[col..].iter().step_by(n).sum()).collect();
        for device in cpus() {
            let (a, b) = (
                stored(&tensor(&a, &[batch, m, k]), 0, device),
                stored(&tensor(&b, &[batch, k, n]), 1, device),
            );
            let result = (a.matmul(&b) + on(device, &vector(&bias))).relu();
            let (totals, total) = (result.sum_over::<axes![0, 1]>(), a.matmul(&b).abs().max_all());
            eval((&result, &totals))?;
            assert!(result.to_vec()? == expected && totals.to_vec()? == columns, "{sizes:?} on {device}");
            assert_eq!(total.item()?, a.matmul(&b).to_vec()?.into_iter().map(f32::abs).fold(0.0, f32::max));
        }
    }
    Ok(())
}

#[test]
fn reductions_are_exact_across_pieces_and_blocks() -> Result<()> {
    for sizes @ [outer, len, inner] in
        [[1, 70_001, 1], [3, 4100, 1], [5000, 3, 1], [1, 1100, 37], [3, 290, 5], [2, 40, 2100], [70, 2, 3]]
    {
        let x = whole(outer * len * inner, 4);
        let line =
            |at: usize| x[at / inner * len * inner + at % inner..].iter().step_by(inner).take(len).copied();
        let sums: Vec<f32> = (0..outer * inner).map(|at| line(at).sum()).collect();
        let peaks: Vec<u32> = (0..outer * inner)
            .map(|at| line(at).position(|x| x == line(at).fold(f32::MIN, f32::max)).unwrap() as u32)
            .collect();
        for (device, layout) in cpus().into_iter().flat_map(|device| [(device, 0), (device, 1)]) {
            let x = stored(&tensor(&x, &sizes), layout, device);
            assert!(x.sum::<1>().to_vec()? == sums, "sum of {sizes:?} on {device}");
            assert!(
                x.cast::<i64>().sum::<1>().cast::<f32>().to_vec()? == sums,
                "integer sum of {sizes:?} on {device}"
            );
            assert!(x.argmax::<1>().to_vec()? == peaks, "argmax of {sizes:?} on {device}");
        }
    }
    Ok(())
}

#[test]
fn attention_matches_its_definition_across_blocks() -> Result<()> {
    let rng = &mut Rng::new(5);
    for (queries, keys, width, value_width) in
        [(1, 37, 8, 8), (75, 75, 5, 19), (20, 290, 4, 3), (90, 30, 33, 4), (540, 9, 2, 2)]
    {
        let data =
            [[2, queries, width], [2, keys, width], [2, keys, value_width]].map(|sizes| normal(&sizes, rng));
        let weights = normal(&[2, queries, value_width], rng);
        // A band, with holes: whole blocks are hidden on both sides, and some queries see nothing.
        let is_seen = |i: usize| {
            (i / keys * keys / queries).abs_diff(i % keys) < 12 && !i.is_multiple_of(5) && i / keys % 17 != 3
        };
        let mask = tensor(&(0..queries * keys).map(is_seen).collect::<Vec<_>>(), &[queries, keys]);
        for kind in ["plain", "causal", "masked"] {
            let run = |device, layout| {
                let attend = |[q, k, v]: &[DynTensor; 3]| match kind {
                    "plain" => q.attention(k, v),
                    "causal" => q.causal_attention(k, v),
                    _ => q.masked_attention(k, v, &on(device, &mask)),
                };
                let (inputs, weights) =
                    (data.each_ref().map(|x| stored(x, layout, device)), stored(&weights, layout, device));
                let outputs =
                    [&[attend(&inputs)][..], &grad(&inputs, |inputs| (attend(inputs) * &weights).sum_all())]
                        .concat();
                eval(&outputs).unwrap();
                outputs.iter().flat_map(values).collect::<Vec<f64>>()
            };
            let expected = run(Device::reference(), 0);
            for (device, layout) in cpus().into_iter().flat_map(|device| [(device, 0), (device, 1)]) {
                assert_near(
                    &format!("{kind} {queries}x{keys} on {device}"),
                    &run(device, layout),
                    &expected,
                    2e-5,
                    2e-5,
                );
            }
        }
    }
    Ok(())
}

#[test]
fn compiled_loops_give_the_interpreters_bits() {
    let rng = &mut Rng::new(6);
    for device in cpus().into_iter().filter(|&device| device != device.without_jit()) {
        for cols in (1..70).step_by(3).chain([128, 2049]) {
            let data = [normal(&[17, cols], rng), normal(&[17, 1], rng), normal(&[cols], rng)];
            let run = |device| {
                let [x, column, row] = data.each_ref().map(|x| on(device, x));
                // More values are alive at once than there are registers.
                let terms: Vec<DynTensor> =
                    (0..36).map(|i| (&x * (0.1 * i as f32) + &column).maximum(&row) - &x).collect();
                let crowded = terms.iter().fold(x.clone(), |sum, term| sum + term).tanh();
                let crowded = terms.iter().rev().fold(crowded, |sum, term| sum * 0.5 + term);
                drop(terms);
                let functions = (x.exp() + x.erf()).log1p() * x.abs().log()
                    + (&x / &row).floor()
                    + (&x * 4.0).round().abs().sqrt();
                let rounded = (x.cast::<bf16>() * row.cast::<bf16>()).cast::<f32>();
                [crowded, functions, rounded].map(|x| {
                    x.to_vec().unwrap().iter().map(|x| (!x.is_nan()).then(|| x.to_bits())).collect::<Vec<_>>()
                })
            };
            assert!(run(device) == run(device.without_jit()), "{cols} columns on {device}");
        }
    }
}

#[test]
fn gather_and_scatter_span_many_tasks() -> Result<()> {
    let (rows, width, picks) = (300, 130, 700);
    let (table, ids) =
        (whole(rows * width, 7), (0..picks).map(|i| (i * i % rows) as u32).collect::<Vec<_>>());
    let expected: Vec<f32> =
        ids.iter().flat_map(|&id| &table[id as usize * width..][..width]).copied().collect();
    let counts: Vec<f32> = (0..rows * width)
        .map(|i| ids.iter().filter(|&&id| id as usize == i / width).count() as f32)
        .collect();
    let (table, ids) = (tensor(&table, &[rows, width]), vector(&ids));
    assert!(table.gather_rows(&ids).to_vec()? == expected);
    assert!(grad(&table, |table| table.gather_rows(&ids).sum_all()).to_vec()? == counts);
    Ok(())
}

#[test]
fn a_transposed_operand_is_read_in_tiles() -> Result<()> {
    let (rows, cols) = (150, 333);
    let x = whole(rows * cols, 8);
    let expected: Vec<f32> = (0..rows * cols).map(|i| x[i % rows * cols + i / rows] + 1.0).collect();
    assert!((tensor(&x, &[rows, cols]).t() + 1.0).to_vec()? == expected);
    Ok(())
}

#[test]
fn results_do_not_depend_on_the_number_of_threads() {
    let train = || {
        let (mut model, batch) = (Gpt::new(0.1, 3), text(24, 80));
        let mut optimizer = AdamW::new(1e-2).clip_norm(0.5);
        let mut step = || {
            let (loss, grads) = value_and_grad(&model, |model| model.loss(&batch));
            optimizer.step(&mut model, grads).unwrap();
            bits(&loss)
        };
        let losses = [step(), step(), step()];
        let [a, b] = [[300, 700], [700, 500]].map(|sizes| normal(&sizes, &mut Rng::new(9)));
        // The one product that is cut by the number of threads.
        let by_vector = b.at::<0>(0).matmul(&b.t()).tanh();
        (losses, weights(&model), bits(&a.matmul(&b).tanh().sum::<0>()), bits(&b.sum_all()), bits(&by_vector))
    };
    let alone = with_threads(1, train);
    assert!([2, 5].into_iter().all(|threads| with_threads(threads, train) == alone));
}

/// The keys are more than a thread holds at once, so the softmax is carried from one span of them to the next.
#[test]
fn large_attention_matches_the_formula_in_f64() {
    let rng = &mut Rng::new(6);
    for (queries, keys) in [(1, 2500), (2, 4100), (9, 8300), (540, 4200)] {
        let mut data = [[queries, 3], [keys, 3], [keys, 2]].map(|sizes| normal(&sizes, rng));
        // Larger scores come later, so that earlier spans must be scaled down.
        data[1] = &data[1] * Tensor::linspace_sized(Sizes::any([keys, 1]), 0.5, 2.);
        let weights = normal(&[queries, 2], rng);
        // Some queries see nothing, some only the first keys, and some only the last.
        let is_seen = |i: usize| {
            [false, i % keys < 50, i % keys + 50 > keys, i.is_multiple_of(3)][(i / keys / 6 + 3) % 4]
        };
        let mask = tensor(&(0..queries * keys).map(is_seen).collect::<Vec<_>>(), &[queries, keys]);
        fn run<T: shapewise::Float>(kind: &str, inputs: [&DynTensor; 4], mask: &DynTensor<bool>) -> Vec<f64> {
            let [q, k, v, weights] = inputs.map(|x| on(mask.device(), x).cast::<T>());
            let attend = |[q, k, v]: &[DynTensor<T>; 3]| match kind {
                "plain" => q.attention(k, v),
                "causal" => q.causal_attention(k, v),
                _ => q.masked_attention(k, v, mask),
            };
            let inputs = [q, k, v];
            let outputs =
                [&[attend(&inputs)][..], &grad(&inputs, |inputs| (attend(inputs) * &weights).sum_all())]
                    .concat();
            eval(&outputs).unwrap();
            outputs.iter().flat_map(values).collect()
        }
        let inputs = [&data[0], &data[1], &data[2], &weights];
        for kind in ["plain", "causal", "masked"] {
            // In f64 it is written out in products and a softmax.
            let expected = run::<f64>(kind, inputs, &mask);
            for device in cpus() {
                let name = format!("{kind} {queries}x{keys} on {device}");
                assert_near(&name, &run::<f32>(kind, inputs, &on(device, &mask)), &expected, 2e-5, 2e-5);
            }
        }
    }
}

#[test]
fn top_k_and_sorting_keep_ties_in_order_on_long_lines() -> Result<()> {
    fn check<T: shapewise::Element>(numbers: &[f64]) -> Result<()> {
        let numbers = values(&vector(numbers).cast::<T>());
        let rising = |&a: &u32, &b: &u32| {
            let [a, b] = [a, b].map(|at| numbers[at as usize]);
            a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()))
        };
        let [mut up, mut down] = [(); 2].map(|()| (0..numbers.len() as u32).collect::<Vec<_>>());
        up.sort_by(rising);
        down.sort_by(|a, b| rising(b, a));
        for device in cpus().into_iter().take(1) {
            let x = on(device, &vector(&numbers).cast::<T>());
            assert!(x.sort::<0>().1.to_vec()? == up, "{}", T::DTYPE);
            assert!(x.sort_descending::<0>().1.to_vec()? == down, "{}", T::DTYPE);
            assert_eq!(x.topk::<0, Const<5>>().1.to_vec()?, down[..5], "{}", T::DTYPE);
            assert!(x.topk::<0, Const<700>>().1.to_vec()? == down[..700], "{}", T::DTYPE);
        }
        Ok(())
    }
    let rng = &mut Rng::new(7);
    let odd = [f64::NAN, -0., 0., f64::INFINITY, f64::NEG_INFINITY];
    let random: Vec<f64> = (0..3000)
        .map(|i| if i % 401 == 0 { odd[i % 5] } else { (rng.normal() * 90.).round() / 2. })
        .collect();
    // In a rising line, every element is a candidate.
    for numbers in [random, (0..3000).map(|i| f64::from(i / 3)).collect()] {
        check::<f32>(&numbers)?;
        check::<f64>(&numbers)?;
        check::<bf16>(&numbers)?;
        check::<i32>(&numbers)?;
        check::<i64>(&numbers)?;
        check::<u8>(&numbers)?;
    }
    Ok(())
}
