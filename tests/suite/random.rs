use shapewise::prelude::*;

use crate::common::*;

const N: usize = 200_000;

fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), x| (sum + x, count + 1.0));
    sum / count
}

/// Each tolerance is about five standard errors.
fn assert_standard_normal(x: &[f64]) {
    let moments = [1, 2, 4].map(|power| mean(x.iter().map(|x| x.powi(power))));
    assert_near("moments", &[moments[0], moments[1], moments[2] / 7.0], &[0.0, 1.0, 3.0 / 7.0], 0.016, 0.0);
    assert_near(
        "within one deviation",
        &[mean(x.iter().map(|x| f64::from(x.abs() < 1.0)))],
        &[0.682_689],
        0.005,
        0.0,
    );
}

fn assert_uniform(x: &[f64]) {
    assert!(x.iter().all(|x| (0.0..1.0).contains(x)));
    let shares: Vec<f64> =
        (0..10).map(|bin| mean(x.iter().map(|x| f64::from((x * 10.0) as i32 == bin)))).collect();
    assert_near("tenths", &shares, &[0.1; 10], 0.0035, 0.0);
}

#[test]
fn the_generator_is_splitmix64() {
    let mut rng = Rng::new(1_234_567);
    let published = [6_457_827_717_110_365_317, 3_203_168_211_198_807_973, 9_817_491_932_198_370_423];
    assert_eq!([(); 3].map(|()| rng.next_u64()), published);
}

#[test]
fn draws_have_their_distributions() {
    let rng = &mut Rng::new(1);
    assert_uniform(&(0..N).map(|_| rng.uniform()).collect::<Vec<_>>());
    assert_uniform(&(0..N).map(|_| (rng.below(10) as f64 + 0.5) / 10.0).collect::<Vec<_>>());
    assert_standard_normal(&(0..N).map(|_| rng.normal()).collect::<Vec<_>>());
    assert_uniform(&values(&Tensor::<shape![{ N }]>::uniform(rng)));
    assert_standard_normal(&values(&Tensor::<shape![{ N }]>::normal(rng)));
    assert_standard_normal(&values(&Tensor::<shape![{ N }], f64>::normal(rng)));
    assert!(values(&Tensor::<shape![{ N }], bf16>::uniform(rng)).iter().all(|&x| x < 1.0));

    let [a, b] = [(); 2].map(|()| values(&Tensor::<shape![{ N }]>::normal(rng)));
    for (other, lag) in [(&b, 0), (&a, 1), (&a, 2), (&a, 256)] {
        assert_near(
            "correlation",
            &[mean(a.iter().zip(&other[lag..]).map(|(a, b)| a * b))],
            &[0.0],
            0.011,
            0.0,
        );
    }
}

#[test]
fn the_order_of_reading_changes_no_bit() {
    let pair = || {
        let rng = &mut Rng::new(7);
        [(); 2].map(|()| Tensor::<shape![4]>::uniform(rng))
    };
    let ([a, b], [later_a, earlier_b], [fused, alone]) = (pair(), pair(), pair());
    let (a_bits, b_bits) = (bits(&a), bits(&b));
    assert_eq!(
        (bits(&earlier_b), bits(&later_a), bits(&alone)),
        (b_bits.clone(), a_bits.clone(), b_bits.clone())
    );
    assert_ne!(a_bits, b_bits);
    assert_values(&(&fused - &fused), &[0.; 4]);
}

#[test]
fn dropout_uses_one_mask_in_both_passes_on_every_device() {
    let masks = devices().into_iter().flat_map(|device| [(device, false), (device, true)]).map(
        |(device, read_first)| {
            let (dropout, x) =
                (Dropout::new(0.5, &mut Rng::new(7)), on(device, &Tensor::<shape![64]>::ones()));
            let mut y = x.clone();
            let dx = grad(&x, |x| {
                y = dropout.forward(x);
                if read_first {
                    y.eval().unwrap();
                }
                y.sum_all()
            });
            assert_eq!(bits(&dx), bits(&y));
            values(&y)
        },
    );
    let masks: Vec<_> = masks.collect();
    assert!(masks.iter().all(|mask| *mask == masks[0]) && masks[0].iter().all(|y| [0., 2.].contains(y)));
    assert!(masks[0].contains(&0.) && masks[0].contains(&2.));
}

#[test]
fn dropout_drops_its_share_only_in_training() {
    let (mut dropout, x) = (Dropout::new(0.1, &mut Rng::new(0)), Tensor::<shape![{ N }]>::ones());
    let (first, second) = (values(&dropout.forward(&x)), values(&dropout.forward(&x)));
    let both_dropped = mean(first.iter().zip(&second).map(|(a, b)| f64::from(a + b == 0.)));
    assert_near(
        "dropped",
        &[mean(first.iter().map(|&y| f64::from(y == 0.))), mean(first.iter().copied())],
        &[0.1, 1.],
        0.0035,
        0.,
    );
    assert_near("dropped twice", &[both_dropped], &[0.01], 0.0012, 0.);
    dropout.set_training(false);
    assert_eq!(bits(&dropout.forward(&x)), bits(&x));
    assert_values(&Dropout::new(1., &mut Rng::new(0)).forward(&x).max_all(), &[0.]);
    assert!(panic_message(|| Dropout::new(1.5, &mut Rng::new(0))).contains("between 0 and 1, but is 1.5"));
}

#[test]
fn random_integers_are_even_over_any_range() -> Result<()> {
    for device in cpus() {
        let rng = &mut Rng::new(0);
        let drawn =
            (Tensor::<shape![7000], i64>::randint(-3, 4, rng) + on(device, &Tensor::new(0))).to_vec()?;
        let counts: Vec<usize> = (-3..4).map(|value| drawn.iter().filter(|&&x| x == value).count()).collect();
        // Four standard deviations.
        assert!(
            counts.iter().sum::<usize>() == 7000 && counts.iter().all(|count| count.abs_diff(1000) < 117),
            "{counts:?}"
        );
    }
    let huge = Tensor::<shape![1000], i64>::randint(i64::MIN, i64::MAX, &mut Rng::new(0)).to_vec()?;
    assert!(huge.iter().filter(|&&x| x < 0).count().abs_diff(500) < 64);
    assert_contains(
        &panic_message(|| Tensor::<shape![1], u8>::randint(5, 5, &mut Rng::new(0))),
        &["no number in 5..5"],
    );
    Ok(())
}

#[test]
fn categories_come_as_often_as_their_softmax_says() -> Result<()> {
    let shares = [0.5f32, 0.0, 0.125, 0.375];
    let logits = (Tensor::new(shares).log() + 30.0).expand::<shape![8000, 4]>();
    let counts = logits.categorical::<1>(&mut Rng::new(0)).one_hot::<Const<4>>().sum::<0>().to_vec()?;
    for (count, share) in counts.into_iter().zip(shares) {
        assert!(
            (count - 8000.0 * share).abs() <= 4.0 * (8000.0 * share * (1.0 - share)).sqrt(),
            "{count} for {share}"
        );
    }
    Ok(())
}

#[test]
fn large_attention_drops_other_weights_after_two_to_the_32() {
    // Each head has 2^32 weights. The window hides all but a few, which the values then show one by one.
    const KEYS: usize = 1 << 16;
    let heads = |count: usize, device| {
        let zeros = on(device, &DynTensor::<f32>::zeros_sized(Sizes::any([count, KEYS, 1])));
        let options = shapewise::AttentionOptions::new().causal().window(1).dropout(0.5, &mut Rng::new(0));
        values(&zeros.attention_with(&zeros, &(&zeros + 1.0), &options))
    };
    let device = cpus()[0];
    let both = heads(2, device);
    let (first, second) = both.split_at(KEYS);
    assert_eq!(first, heads(1, device));
    let agreement = mean(first.iter().zip(second).map(|(a, b)| f64::from(a == b)));
    assert_near("kept, and alike", &[mean(second.iter().copied()) / 2.0, agreement], &[0.5; 2], 0.01, 0.0);
}
