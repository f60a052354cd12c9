//! Narrow weights, the KV cache, rotary embeddings and the scan, on every device.

use shapewise::prelude::*;
use shapewise::shape::Dyn;

use crate::common::*;

#[test]
fn narrow_weights_multiply_as_their_values_do() -> Result<()> {
    let rng = &mut Rng::new(0);
    // Few and many rows, ragged edges, several passes over the depth, and single rows and columns.
    let sizes = [
        [1, 64, 37],
        [3, 96, 5],
        [4, 544, 130],
        [7, 32, 1],
        [50, 544, 70],
        [210, 64, 33],
        [2, 1, 9],
        [9, 257, 17],
        [0, 32, 4],
    ];
    for ([rows, inputs, outputs], precision) in sizes
        .into_iter()
        .flat_map(|sizes| [Precision::BF16, Precision::F16, Precision::Q8].map(|p| (sizes, p)))
    {
        let mut layer = Dense::new_sized(Dyn::size(inputs), Dyn::size(outputs), rng);
        let (x, dy) = (normal(&[rows, inputs], rng), normal(&[rows, outputs], rng));
        layer.set_precision(precision)?;
        let (w, bias) = (
            layer.weight.tensor().into_dyn().cast::<f64>(),
            layer.bias.as_ref().unwrap().tensor().cast::<f64>(),
        );
        let expected =
            [values(&(x.cast().matmul(&w.transpose::<0, 1>()) + bias).relu()), values(&dy.cast().matmul(&w))];
        for device in devices().into_iter().filter(|&device| device != Device::reference() || rows < 10) {
            layer.to_device(device)?;
            let (x, dy, name) = (
                on(device, &x),
                on(device, &dy),
                format!("{rows}x{inputs}x{outputs} in {precision} on {device}"),
            );
            assert_near(&name, &values(&layer.forward(&x).relu()), &expected[0], 1e-4, 0.);
            assert_near(
                &name,
                &values(&grad(&x, |x| (layer.forward(x) * &dy).sum_all())),
                &expected[1],
                1e-5,
                0.,
            );
        }
    }
    Ok(())
}

#[test]
fn weights_that_are_kept_packed_give_the_same_bits_and_follow_every_change() -> Result<()> {
    let rng = &mut Rng::new(0);
    // Rows that are streamed and not, ragged panels, and several passes over the depth.
    for [rows, inputs, outputs] in [[8, 70, 300], [13, 1100, 261], [49, 33, 270], [200, 40, 75]] {
        let x = normal(&[rows, inputs], rng);
        for device in cpus() {
            let mut layer = Dense::new_sized(Dyn::size(inputs), Dyn::size(outputs), rng).without_bias();
            layer.to_device(device)?;
            let (x, name) = (on(device, &x), format!("{rows}x{inputs}x{outputs} on {device}"));
            // The second step overwrites the weights where they lie.
            for _ in 0..3 {
                let expected = values(&x.cast::<f64>().matmul(&layer.weight.tensor().cast().t()));
                let runs = [(); 3].map(|()| bits(&layer.forward(&x)));
                assert!(runs[0] == runs[1] && runs[0] == runs[2], "{name}");
                assert_near(&name, &values(&layer.forward(&x)), &expected, 1e-4, 0.);
                let (_, grads) = value_and_grad(&layer, |layer| layer.weight.tensor().square().sum_all());
                Sgd::new(0.25).step(&mut layer, grads)?;
            }
        }
    }
    Ok(())
}

#[test]
fn eight_bits_keep_each_block_within_half_a_step() -> Result<()> {
    let rng = &mut Rng::new(0);
    let exact = normal(&[6, 64], rng) * tensor(&[1., 1e-20, 1e20, 0., 300., 1e-3], &[6, 1]);
    let mut table = Embedding::new_sized(Dyn::size(6), Dyn::size(64), rng);
    table.set_precision(Precision::Q8)?;
    table.weight.set(&exact.fit())?;
    assert!(
        table.weight.is_frozen() && table.summary().contains("[6, 64]    384  frozen, q8"),
        "{}",
        table.summary()
    );
    for (kept, exact) in
        values(&table.forward(&Tensor::<shape![6], u8>::arange())).chunks(32).zip(values(&exact).chunks(32))
    {
        let step = exact.iter().fold(0., |most: f64, x| most.max(x.abs())) / 127.;
        assert_near("block", kept, exact, 0.505 * step, 0.);
    }
    // What is saved is the values, which 8 bits hold exactly.
    let (path, before) = (folder("q8").join("file"), bits(&table.weight.tensor()));
    table.save_weights(&path)?;
    table.load_weights(&path)?;
    assert_eq!(bits(&table.weight.tensor()), before);
    table.set_precision(Precision::F32).and_then(|()| table.load_weights(&path))?;
    assert_eq!((bits(&table.weight.tensor()), table.weight.is_frozen()), (before, false));
    Ok(())
}

#[test]
fn integer_products_pass_on_what_is_not_finite_and_survive_outliers() -> Result<()> {
    let mut layer = Dense::from_params(Param::new(Tensor::<shape![2, 32]>::ones().tril(30) * 127.), None);
    layer.set_precision(Precision::Q8)?;
    for device in cpus() {
        layer.to_device(device)?;
        let with_last = |last: f32| {
            values(&layer.forward(&on(device, &vector(&[[1f32; 31].as_slice(), &[last]].concat()))))
        };
        assert_near("an outlier", &with_last(1000.), &[31. * 127., 1031. * 127.], 0., 0.01);
        assert!([f32::NAN, f32::INFINITY].into_iter().all(|bad| !with_last(bad)[1].is_finite()));
        assert_values(&layer.forward(&on(device, &vector(&[0f32; 32]))), &[0., 0.]);
    }
    Ok(())
}

#[test]
fn a_cache_attends_as_the_whole_sequence_does_with_the_same_gradients() {
    let rng = &mut Rng::new(0);
    let all = [[2, 3, 40, 12], [2, 1, 40, 12], [2, 1, 40, 20]].map(|sizes| normal(&sizes, rng));
    for device in devices() {
        let inputs = all.each_ref().map(|x| on(device, x));
        let cached = |inputs: &[DynTensor; 3]| {
            let mut cache = KvCache::new(45);
            let outputs = [1, 17, 2, 1, 19].map(|len| {
                let [q, k, v] =
                    inputs.each_ref().map(|x| x.narrow_sized::<2, _>(cache.len(), Dyn::size(len)));
                let output = cache.attend(&q, &k, &v);
                output.eval().map(|()| output).unwrap()
            });
            Tensor::cat_all::<2, Dyn>(&outputs)
        };
        let whole = |[q, k, v]: &[DynTensor; 3]| q.causal_attention(k, v);
        assert_values(&cached(&inputs), &values(&whole(&inputs)));
        let slopes = |f: &dyn Fn(&[DynTensor; 3]) -> DynTensor| {
            grad(&inputs, |x| f(x).sin().sum_all()).each_ref().map(values).concat()
        };
        assert_near("gradients", &slopes(&cached), &slopes(&whole), 2e-5, 1e-5);
    }
}

#[test]
fn a_cache_follows_every_option_on_random_sizes() {
    let rng = &mut Rng::new(0);
    for device in devices() {
        for case in 0..8 {
            let (kv_heads, len) = (1 + rng.below(2), 1 + rng.below(100));
            let (heads, capacity) = (kv_heads * (1 + rng.below(7)), len + rng.below(2) * rng.below(40));
            let [width, value_width] = [(); 2].map(|()| pick(&[1, 5, 16, 33, 40], rng));
            let [q, k, v] = [(heads, width), (kv_heads, width), (kv_heads, value_width)]
                .map(|(heads, width)| on(device, &normal(&[2, heads, len, width], rng)));
            let bias = on(device, &normal(&[heads, len, capacity], rng));
            let window = 1 + rng.below(50);
            let options = |start: usize, queries: usize, keys: usize| {
                let mut options = shapewise::AttentionOptions::new().causal().into_dyn();
                if case & 1 > 0 {
                    options = options.window(window);
                }
                if case & 2 > 0 {
                    options = options.soft_cap(1.5).scale(0.7);
                }
                if case & 4 > 0 {
                    let rows = bias.narrow_sized::<1, _>(start, Dyn::size(queries));
                    options = options.bias(&rows.narrow_sized::<2, _>(0, Dyn::size(keys)));
                }
                options
            };
            let (mut cache, mut outputs) = (KvCache::new(capacity), Vec::new());
            while cache.len() < len {
                let (start, count) = (cache.len(), pick(&[1, 3, 60], rng).min(len - cache.len()));
                let [q, k, v] = [&q, &k, &v].map(|x| x.narrow_sized::<2, _>(start, Dyn::size(count)));
                outputs.push(cache.attend_with(&q, &k, &v, &options(start, count, capacity)));
                outputs[outputs.len() - 1].eval().unwrap();
            }
            let whole = values(&q.attention_with(&k, &v, &options(0, len, len)));
            assert_near(
                &format!("{case} on {device}"),
                &values(&Tensor::cat_all::<2, Dyn>(&outputs)),
                &whole,
                2e-5,
                0.,
            );
        }
    }
}

#[test]
fn a_clone_of_a_cache_goes_its_own_way() {
    // With equal keys, attention is the mean of the values.
    let append = |cache: &mut KvCache, value: f32| {
        let zeros = Tensor::new([[0f32]]);
        cache.attend(&zeros, &zeros, &Tensor::new([[value]])).item().unwrap()
    };
    let mut cache = KvCache::new(100_003);
    assert_eq!([2., 4., 6.].map(|value| append(&mut cache, value)), [2., 3., 4.]);
    assert_eq!(append(&mut cache, 8.), 5.);
    let mut fork = cache.clone();
    assert_eq!(
        [append(&mut cache, 10.), append(&mut fork, 0.), append(&mut cache, 12.), append(&mut fork, 4.)],
        [6., 4., 7., 4.]
    );

    let mut small = KvCache::new(1);
    append(&mut small, 1.);
    assert_contains(&panic_message(|| append(&mut small, 1.)), &["2 positions do not fit a capacity of 1"]);
}

#[test]
fn rotary_embeddings_turn_their_pairs() {
    // At position 3, the frequencies 1 and 0.1 give the angles 3 and 0.3.
    let ([(s, c), (t, d)], x) = ([3f64.sin_cos(), 0.3f64.sin_cos()], Tensor::new([[1f32, 2., 3., 4.]]));
    let turned = |pairing| Rotary::<Const<4>>::new(100., pairing).at(3, 1).forward(&x);
    assert_values(&turned(Pairing::Interleaved), &[c - 2. * s, s + 2. * c, 3. * d - 4. * t, 3. * t + 4. * d]);
    assert_values(&turned(Pairing::HalfSplit), &[c - 3. * s, 2. * d - 4. * t, s + 3. * c, 2. * t + 4. * d]);
}

#[test]
fn the_scan_has_the_same_values_everywhere_and_right_gradients_through_its_state() -> Result<()> {
    type Input = Tensor<shape![70, 2]>;
    let rng = &mut Rng::new(0);
    let inputs = ([(); 4].map(|()| Input::normal(rng)), Tensor::<shape![2, 2]>::normal(rng));
    let scan = |([x, steps, b, c], state): &([Input; 4], Tensor<shape![2, 2]>)| {
        let mut state = Some(state.clone());
        let y = SelectiveScan::new().forward_cached(x, &(steps.sigmoid() * 0.1), [b, c], &mut state);
        y + state.unwrap().sum::<1>()
    };
    gradcheck(&inputs, scan)?;
    let results = devices()
        .into_iter()
        .map(|device| values(&scan(&(inputs.0.each_ref().map(|x| on(device, x)), on(device, &inputs.1)))));
    results.for_each(|result| assert_near("scan", &result, &values(&scan(&inputs)), 1e-5, 0.));
    Ok(())
}
