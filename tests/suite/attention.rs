//! Attention's options, against the formula in other ops.

use shapewise::prelude::*;
use shapewise::{AttentionOptions, Profile};

use crate::common::*;

#[derive(Clone, Debug, Default)]
struct Case {
    /// Queries, keys, their width and that of the values.
    sizes: [usize; 4],
    causal: bool,
    scale: Option<f64>,
    window: Option<usize>,
    soft_cap: Option<f64>,
    lengths: Option<[u32; 2]>,
    has_mask: bool,
    has_bias: bool,
}

impl Case {
    fn random(sizes: [usize; 4], rng: &mut Rng) -> Self {
        let keys = sizes[1] as u32;
        Self {
            sizes,
            causal: pick(&[false, true], rng),
            scale: pick(&[None, None, Some(0.5), Some(-0.25), Some(0.0)], rng),
            window: pick(&[None, None, Some(1), Some(3), Some(sizes[1] / 2 + 1), Some(usize::MAX)], rng),
            soft_cap: pick(&[None, None, Some(1.5)], rng),
            lengths: pick(&[None, None, Some([keys / 2, keys + 3]), Some([keys, 0])], rng),
            has_mask: pick(&[false, false, true], rng),
            has_bias: pick(&[false, false, true], rng),
        }
    }

    /// Queries, keys, values and a bias, for 2 examples with 2 heads that share their keys.
    fn inputs(&self, rng: &mut Rng) -> [DynTensor; 4] {
        let [queries, keys, width, value_width] = self.sizes;
        [[2, 2, queries, width], [2, 1, keys, width], [2, 1, keys, value_width], [1, 2, queries, keys]]
            .map(|sizes| normal(&sizes, rng))
    }

    fn is_unmasked(query: usize, key: usize) -> bool {
        !(query * 7 + key * 3).is_multiple_of(5)
    }

    fn by_kernel(&self, [q, k, v, bias]: &[DynTensor; 4]) -> DynTensor {
        let [queries, keys, ..] = self.sizes;
        let mask: Vec<bool> = (0..queries * keys).map(|at| Self::is_unmasked(at / keys, at % keys)).collect();
        let mut options = AttentionOptions::new().into_dyn();
        options = self.scale.into_iter().fold(options, AttentionOptions::scale);
        options = self.window.into_iter().fold(options, AttentionOptions::window);
        options = self.soft_cap.into_iter().fold(options, AttentionOptions::soft_cap);
        options = self
            .lengths
            .iter()
            .fold(options, |all, lengths| all.lengths(&on(q.device(), &tensor(lengths, &[2, 1]))));
        options = if self.causal { options.causal() } else { options };
        options = if self.has_mask {
            options.mask(&on(q.device(), &tensor(&mask, &[queries, keys])))
        } else {
            options
        };
        options = if self.has_bias { options.bias(bias) } else { options };
        q.attention_with(k, v, &options)
    }

    fn by_formula(&self, [q, k, v, bias]: &[DynTensor<f64>; 4]) -> DynTensor<f64> {
        let [queries, keys, width, _] = self.sizes;
        let sees = |at: usize| {
            let [example, query, key] = [at / keys / queries, at / keys % queries, at % keys];
            let counted = self.lengths.map_or(keys, |lengths| keys.min(lengths[example] as usize));
            let behind = (query + counted) as i64 - (queries + key) as i64;
            key < counted
                && (!self.causal || behind >= 0)
                && self.window.is_none_or(|window| (behind.unsigned_abs() as usize) < window)
                && (!self.has_mask || Self::is_unmasked(query, key))
        };
        let is_seen = tensor(&(0..2 * queries * keys).map(sees).collect::<Vec<_>>(), &[2, 1, queries, keys]);
        let scores = q.matmul(&k.t()) * self.scale.unwrap_or((width as f64).sqrt().recip());
        let scores = self.soft_cap.into_iter().fold(scores, |scores, cap| (scores / cap).tanh() * cap);
        let powers = if self.has_bias { scores + bias } else { scores }.exp() * is_seen.cast::<f64>();
        (&powers / powers.sum_keep::<-1>().maximum(1e-300)).matmul(v)
    }

    fn check(&self, devices: &[Device], rng: &mut Rng) {
        let inputs = self.inputs(rng);
        let d_out = normal(&[2, 2, self.sizes[0], self.sizes[3]], rng);
        let wide = inputs.each_ref().map(|input| input.cast::<f64>());
        let gradients = grad(&wide, |inputs| (self.by_formula(inputs) * d_out.cast::<f64>()).sum_all());
        let expected: Vec<Vec<f64>> = gradients.iter().chain([&self.by_formula(&wide)]).map(values).collect();
        for &device in devices {
            let inputs = inputs.each_ref().map(|input| on(device, input));
            let gradients = grad(&inputs, |inputs| (self.by_kernel(inputs) * on(device, &d_out)).sum_all());
            eval(&gradients).unwrap();
            for (part, got) in gradients.iter().chain([&self.by_kernel(&inputs)]).enumerate() {
                assert_near(
                    &format!("part {part} of {self:?} on {device}"),
                    &values(got),
                    &expected[part],
                    5e-5,
                    5e-5,
                );
            }
        }
    }
}

#[test]
fn random_options_match_the_formula_in_both_passes() {
    let rng = &mut Rng::new(0);
    for _ in 0..if chosen_device().is_some() { 6 } else { 40 } {
        let sizes =
            [&[1, 2, 7, 20][..], &[1, 5, 18, 70], &[4, 17], &[3, 16]].map(|choices| pick(choices, rng));
        Case::random(sizes, rng).check(&devices(), rng);
    }
}

#[test]
fn large_attention_with_options_crosses_blocks_and_spans() {
    let rng = &mut Rng::new(1);
    for sizes in [[150, 300, 8, 8], [600, 540, 4, 4], [9, 4400, 4, 4], [2, 2500, 16, 8]] {
        (0..4).for_each(|_| Case::random(sizes, rng).check(&cpus()[..1], rng));
        Case { sizes, causal: true, window: Some(sizes[1] * 24 / 25), ..Case::default() }.check(&cpus(), rng);
        Case { sizes, window: Some(70), ..Case::default() }.check(&[Device::cpu()], rng);
    }
}

#[test]
fn dropout_zeros_the_same_weights_on_every_device_and_in_both_passes() {
    const LEN: usize = 70;
    let rng = &mut Rng::new(2);
    let [q, k, d_out] = [8, 8, LEN].map(|width| normal(&[2, LEN, width], rng));
    // With these values, the result is the weights themselves.
    let identity = DynTensor::eye_sized(Sizes::any([LEN, LEN]));
    let options = AttentionOptions::new().dropout(0.25, rng);
    let is_kept = on(
        Device::cpu(),
        &on(Device::reference(), &q)
            .attention_with(&on(Device::reference(), &k), &identity, &options)
            .ne(0.0),
    );
    let share = is_kept.cast::<f32>().mean_all().item().unwrap();
    assert!((0.73..0.77).contains(&share), "{share}");
    let by_formula = |[q, k, v]: &[DynTensor; 3]| {
        ((q.matmul(&k.t()) / 8f32.sqrt()).softmax::<-1>() * is_kept.cast::<f32>() / 0.75).matmul(v)
    };
    let results = |device: Device, attend: &dyn Fn(&[DynTensor; 3]) -> DynTensor| {
        let inputs = [&q, &k, &identity].map(|input| on(device, input));
        let gradients = grad(&inputs, |inputs| (attend(inputs) * on(device, &d_out)).sum_all());
        gradients.iter().chain([&attend(&inputs)]).flat_map(values).collect::<Vec<f64>>()
    };
    let expected = results(Device::cpu(), &by_formula);
    for device in devices() {
        assert_near(
            &device.to_string(),
            &results(device, &|[q, k, v]| q.attention_with(k, v, &options)),
            &expected,
            1e-5,
            1e-5,
        );
    }
}

#[test]
fn its_gradient_with_options_can_be_differentiated_again() -> Result<()> {
    let rng = &mut Rng::new(3);
    let inputs = [[3, 2], [4, 2], [4, 3], [3, 4]].map(|sizes| normal(&sizes, rng).cast::<f64>());
    let options = AttentionOptions::new().soft_cap(2.0).window(2).dropout(0.2, rng);
    gradcheck(&inputs, |inputs| {
        let gradients = grad(inputs, |[q, k, v, bias]| {
            q.attention_with(k, v, &options.clone().bias(bias)).sin().sum_all()
        });
        gradients.iter().fold(Tensor::new(0.0), |sum, gradient| sum + gradient.square().sum_all())
    })
}

#[test]
fn a_step_runs_one_kernel_for_each_pass_under_all_options() {
    let rng = &mut Rng::new(4);
    let case = Case {
        sizes: [30, 40, 8, 8],
        causal: true,
        window: Some(9),
        soft_cap: Some(5.0),
        lengths: Some([20, 40]),
        has_mask: true,
        has_bias: true,
        scale: Some(1.0),
    };
    let [q, k, v, bias] = case.inputs(rng);
    let gradients = grad([&q, &k, &v], |[q, k, v]| {
        case.by_kernel(&[q, k, v, &bias].map(Tensor::clone)).square().sum_all()
    });
    let (result, profile) = Profile::record(|| eval(&gradients));
    result.unwrap();
    let calls = |start: &str| {
        profile.kernels().iter().filter(|it| it.name.starts_with(start)).map(|it| it.calls).sum::<usize>()
    };
    assert_eq!([calls("attention "), calls("attention_grad "), calls("matmul")], [1, 1, 0], "{profile}");
}

#[test]
fn options_out_of_range_name_themselves() {
    let x = Tensor::<shape![3, 4]>::ones();
    let options = || AttentionOptions::new().into_dyn();
    let cases = [
        (options().scale(f64::NAN), "scale"),
        (options().soft_cap(0.0), "soft cap"),
        (options().window(0), "window"),
        (options().dropout(1.5, &mut Rng::new(0)), "dropout"),
        (options().bias(&x).into_dyn(), "[3, 4] to [3, 3]"),
        (options().lengths(&Tensor::new([1u32, 2])).into_dyn(), "[2] to []"),
    ];
    for (options, part) in cases {
        assert_contains(&panic_message(|| x.attention_with(&x, &x, &options)), &["attention", part]);
    }
}
