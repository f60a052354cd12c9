//! Attention with fewer key heads than query heads, and names that outlive their types.

use shapewise::nn::{EncoderBlock, SelfAttention};
use shapewise::prelude::*;
use shapewise::{AttentionOptions, Profile, vmap};

use crate::common::*;

dim!(Batch, Heads, KeyHeads, Seq, Source);

/// Each of the two key heads for three query heads in a row, as PyTorch's `enable_gqa` has it.
fn repeated(x: &DynTensor) -> DynTensor {
    x.repeat_interleave::<-3, 3>()
}

#[test]
fn shared_keys_give_what_repeated_keys_give_with_every_option() {
    for device in devices() {
        let rng = &mut Rng::new(0);
        let mut random = |sizes: &[usize]| on(device, &normal(sizes, rng));
        let inputs =
            [random(&[2, 6, 5, 8]), random(&[2, 2, 7, 8]), random(&[1, 2, 7, 4]), random(&[6, 5, 7])];
        let d_out = random(&[2, 6, 5, 4]);
        let masks = [&[2, 6, 5, 7][..], &[2, 1, 1, 7], &[5, 7]].map(|sizes| random(sizes).lt(1.0));
        let lengths = [tensor(&[7u32, 3], &[2, 1]), tensor(&[7, 6, 5, 4, 3, 2], &[6]), tensor(&[6], &[])];
        for (mask, lengths) in masks.iter().zip(lengths) {
            let options = AttentionOptions::new()
                .mask(mask)
                .lengths(&on(device, &lengths))
                .dropout(0.2, &mut Rng::new(1));
            let results = |share: fn(&DynTensor) -> DynTensor| {
                let attend = |[q, k, v, bias]: &[DynTensor; 4]| {
                    q.biased_attention(&share(k), &share(v), bias, &options)
                };
                let gradients = grad(&inputs, |inputs| (attend(inputs) * &d_out).sum_all());
                gradients.iter().chain([&attend(&inputs)]).flat_map(values).collect::<Vec<f64>>()
            };
            assert_near(&format!("on {device}"), &results(Clone::clone), &results(repeated), 2e-5, 2e-5);
        }
    }
}

#[test]
fn shared_keys_are_one_kernel_and_can_be_mapped_and_cached() {
    let rng = &mut Rng::new(0);
    let [q, k] = [[2, 6, 5, 8], [2, 2, 5, 8]].map(|sizes| normal(&sizes, rng));
    let expected = values(&q.causal_attention(&repeated(&k), &repeated(&k)));
    assert_values(&vmap((&q, &k), |(q, k)| q.causal_attention(k, k)), &expected);

    let mut cache = KvCache::new(9);
    let steps = [(0, 3), (3, 2)].map(|(start, len)| {
        let [q, k] = [&q, &k].map(|x| x.narrow_sized::<2, _>(start, Seq::size(len)));
        cache.attend(&q, &k, &k)
    });
    assert_values(&steps[0].cat::<2, _>(&steps[1]), &expected);

    let [q, k] = [&q, &k].map(|x| on(Device::cpu(), x));
    let (_, profile) = Profile::record(|| q.causal_attention(&k, &k).eval().unwrap());
    assert_eq!(profile.kernels().len(), 1, "{profile}");
}

#[test]
fn key_heads_must_divide_the_heads_and_one_query_head_broadcasts() {
    let keys = |heads| Tensor::<_>::ones_sized(sizes![1, KeyHeads::size(heads), 5, 8]);
    let q = Tensor::<_>::ones_sized(sizes![1, Heads::size(6), 3, 8]);
    for heads in [1, 2, 6] {
        let y: Tensor<shape![1, Heads, 3, 8]> = q.attention(&keys(heads), &keys(heads));
        assert_values(&y, &[1.; 144]);
    }
    for heads in [0, 4, 12] {
        let message = panic_message(|| q.attention(&keys(heads), &keys(heads)));
        assert_contains(&message, &[&format!("6 query heads do not split among {heads} key heads")]);
    }
    let pooled: Tensor<shape![1, KeyHeads, 3, 8]> =
        Tensor::<shape![1, 3, 8]>::ones().attention(&keys(4), &keys(4));
    assert_eq!(*pooled.sizes(), [1, 4, 3, 8]);
}

#[test]
fn a_name_along_another_axis_panics_though_the_sizes_are_equal() {
    let (batch, seq, rng) = (Batch::size(4), Seq::size(4), &mut Rng::new(0));
    let (x, q) =
        (Tensor::<_>::ones_sized(sizes![batch, seq, 8]), Tensor::<_>::ones_sized(sizes![batch, 4, seq, 2]));
    let by_example = Tensor::<_>::ones_sized(sizes![batch, seq, seq]);
    let lengths = Tensor::<_, u32>::ones_sized(sizes![batch]);
    let wrong = [
        ("mask", AttentionOptions::new().mask(&by_example.gt(0.)).into_dyn()),
        ("bias", AttentionOptions::new().bias(&by_example).into_dyn()),
        ("lengths", AttentionOptions::new().lengths(&lengths).into_dyn()),
    ];
    let attention = SelfAttention::<Const<8>, Const<4>>::new(rng);
    let block = EncoderBlock::<Const<8>, Const<4>, Const<8>>::new(0., rng);
    let cross = CrossAttention::<Const<8>, Const<4>>::new(rng);
    for (name, options) in &wrong {
        let messages = [
            panic_message(|| q.attention_with(&q, &q, options)),
            panic_message(|| attention.forward_with(&x, options)),
            panic_message(|| block.forward_with(&x, options)),
            panic_message(|| cross.forward_with(&x, &cross.keys_and_values(&x), options)),
        ];
        messages.iter().for_each(|message| assert_contains(message, &[name, "Batch lies along 4"]));
    }
    assert_contains(
        &panic_message(|| KvCache::new(4).attend_with(&q, &q, &q, &wrong[1].1)),
        &["Batch lies along 4"],
    );

    let right =
        AttentionOptions::new().mask(&by_example.unsqueeze::<1>().gt(0.)).lengths(&lengths.unsqueeze::<1>());
    assert_eq!(
        bits(&attention.forward_with(&x, &right)),
        bits(&attention.forward_with(&x, &right.clone().into_dyn()))
    );
    // What a memory's length is called, only the memory knows.
    let memory = cross.keys_and_values(&x.rename::<1, Source>());
    assert_contains(&panic_message(|| cross.forward_with(&x, &memory, &right)), &["Seq lies along Source"]);
}

#[test]
fn a_cache_and_a_rotation_remember_their_names() {
    let x = Tensor::<_>::ones_sized(sizes![Batch::size(2), Heads::size(2), Seq::size(2), 4]);
    let (mut cache, swapped) = (KvCache::new(8), x.transpose::<0, 1>());
    cache.attend(&x, &x, &x);
    let one = x.narrow::<2, One>(0);
    cache.attend(&one, &one, &one);
    assert_contains(
        &panic_message(|| cache.attend(&swapped, &swapped, &swapped)),
        &["KvCache", "Batch lies along Heads"],
    );

    let rotation =
        Rotation::<Const<4>>::by_angles(&Tensor::zeros_sized(sizes![Seq::size(2), 2]), Pairing::HalfSplit);
    assert_values(&rotation.forward(&x), &[1.; 32]);
    assert_contains(&panic_message(|| rotation.along::<1, _>(&x)), &["Rotation", "Heads lies along Seq"]);
}

#[test]
fn formulas_keys_and_layers_have_names_too() {
    let (batch, seq, rng) = (Batch::size(2), Seq::size(2), &mut Rng::new(0));
    let by_heads = Tensor::<_>::ones_sized(sizes![batch, Heads::size(2), seq, 4]);
    let mask = AttentionOptions::new().mask(&Tensor::ones_sized(sizes![batch, seq, seq])).into_dyn();
    let one_head = by_heads.mean_keep::<1>();
    assert_contains(
        &panic_message(|| one_head.attention_with(&by_heads, &by_heads, &mask)),
        &["Batch lies along Heads"],
    );
    let windows = batch * Source::size(1);
    let q = Tensor::<_>::ones_sized(sizes![windows, Heads::size(2), seq, 4]);
    let mask = AttentionOptions::new().mask(&Tensor::ones_sized(sizes![windows, seq, seq])).into_dyn();
    assert_contains(
        &panic_message(|| q.attention_with(&q, &q, &mask)),
        &["(Batch * Source) lies along Heads"],
    );

    let x = Tensor::<_>::ones_sized(sizes![batch, seq, 4]);
    let layer = GroupedQueryAttention::<Const<4>, Const<2>, One, Const<2>>::new(rng);
    let rotation = Rotation::by_angles(&Tensor::zeros_sized(sizes![Source::size(2), 1]), Pairing::HalfSplit);
    assert_contains(
        &panic_message(|| layer.forward_cached(&x, Some(&rotation), None)),
        &["Seq lies along Source"],
    );
    let mut cache = KvCache::new(8);
    layer.forward_cached(&x, None, Some(&mut cache));
    let other = x.rename::<0, Source>();
    assert_contains(
        &panic_message(|| layer.forward_cached(&other, None, Some(&mut cache))),
        &["Source lies along Batch"],
    );
}

#[test]
fn untyped_keys_that_lack_their_heads_only_broadcast() {
    let [q, k] = [&[2, 4, 5, 8][..], &[2, 5, 8]].map(|sizes| normal(sizes, &mut Rng::new(0)));
    assert_contains(
        &panic_message(|| q.attention(&k, &k)),
        &["an axis of 4 does not broadcast with one of 2"],
    );
}

#[test]
fn the_panic_is_at_the_users_line() {
    if child_path().is_some() {
        let q = Tensor::<_>::ones_sized(sizes![Batch::size(2), Heads::size(2), 3, 4]);
        let mask = Tensor::<_, bool>::ones_sized(sizes![Batch::size(2), 3, 3]);
        q.attention_with(&q, &q, &AttentionOptions::new().mask(&mask).into_dyn());
    }
    let output = child("", &folder("misplaced_mask")).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_contains(&text, &["panicked at tests/suite/grouped_keys.rs", "Batch lies along Heads"]);
}

#[test]
fn heads_with_no_features_attend_evenly_through_a_cache() {
    let (empty, v) = (tensor::<f32>(&[], &[3, 0]), tensor(&[3f32, 5., 10.], &[3, 1]));
    assert_values(&KvCache::new(8).attend(&empty, &empty, &v), &[3., 4., 6.]);
}

#[test]
fn the_gradient_through_a_cache_is_that_of_attention_and_runs_on_its_kernels() {
    type X = Tensor<shape![2, 6, 4]>;
    let cached = |x: &X| {
        let (mut cache, first, rest) =
            (KvCache::new(40), x.narrow::<1, Const<4>>(0), x.narrow::<1, Const<2>>(4));
        let loss = cache.attend(&first, &first, &first).square().sum_all();
        loss + cache.attend(&rest, &rest, &rest).square().sum_all()
    };
    let whole = |x: &X| x.causal_attention(x, x).square().sum_all();
    let xs = Tensor::<shape![3, 2, 6, 4]>::normal(&mut Rng::new(0));
    let x = xs.at::<0>(0);
    let (slopes, profile) = Profile::record(|| values(&grad(&x, cached)));
    assert_near("gradient", &slopes, &values(&grad(&x, whole)), 1e-5, 1e-5);
    assert!(profile.kernels().iter().any(|kernel| kernel.name.starts_with("attention")), "{profile}");
    assert_near("vmap", &values(&vmap(&xs, cached)), &values(&vmap(&xs, whole)), 1e-5, 1e-5);
}

#[test]
fn a_cache_of_thousands_of_keys_gives_the_attention_of_the_reference() {
    let rng = &mut Rng::new(0);
    // The scores grow along the keys, so that each part of them raises the softmax's peak.
    let growth = DynTensor::<f32>::arange_sized(Sizes::any([2051, 1])) / 700.0;
    let (q, k, v) =
        (normal(&[3, 5, 8], rng), normal(&[1, 2051, 8], rng) * growth, normal(&[1, 2051, 11], rng));
    for options in [AttentionOptions::new().causal(), AttentionOptions::new().causal().window(1025)] {
        let attend = |device| [&q, &k, &v].map(|x| on(device, x));
        let [q, k, v] = attend(Device::reference());
        let expected = values(&q.attention_with(&k, &v, &options));
        for device in cpus() {
            let [q, k, v] = attend(device);
            assert_near(
                "attention",
                &values(&KvCache::new(3000).attend_with(&q, &k, &v, &options)),
                &expected,
                1e-5,
                1e-5,
            );
        }
    }
}
