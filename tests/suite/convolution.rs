//! Convolution and pooling: every route against the definition in primitives, and that against plain loops.

use std::collections::BTreeSet;

use shapewise::prelude::*;
use shapewise::{Float, Profile};

use crate::common::*;

/// Along one axis.
#[derive(Clone, Copy, Debug)]
struct Along {
    size: usize,
    kernel: usize,
    stride: usize,
    padding: usize,
    dilation: usize,
}

impl Along {
    fn same(size: usize, kernel: usize, stride: usize) -> Self {
        Self { size, kernel, stride, padding: kernel / 2, dilation: 1 }
    }

    fn random(most: usize, rng: &mut Rng) -> Self {
        let [kernel, stride, padding, dilation]: [usize; 4] =
            [&[1, 2, 3, 3, 4][..], &[1, 1, 2, 3], &[0, 1, 1, 2, 4], &[1, 1, 2, 3]]
                .map(|choices| pick(choices, rng));
        let least = (dilation * (kernel - 1) + 1).saturating_sub(2 * padding).max(1);
        Self { size: least + rng.below(most), kernel, stride, padding, dilation }
    }

    fn windows(self) -> usize {
        (self.size + 2 * self.padding - self.dilation * (self.kernel - 1) - 1) / self.stride + 1
    }
}

#[derive(Clone, Debug)]
struct Case {
    batch: usize,
    groups: usize,
    /// Those of one group.
    channels: [usize; 2],
    axes: Vec<Along>,
}

impl Case {
    fn new(batch: usize, groups: usize, channels: [usize; 2], axes: &[Along]) -> Self {
        Self { batch, groups, channels, axes: axes.to_vec() }
    }

    /// Every fourth is of the kind that each route takes.
    fn random(number: usize, rng: &mut Rng) -> Self {
        let rank = pick(&[1, 2, 2, 3], rng);
        let batch = pick(&[1, 2, 3], rng);
        let mut axes: Vec<Along> = (0..rank).map(|_| Along::random([40, 7, 3][rank - 1], rng)).collect();
        let mut groups = pick(&[1, 1, 2, 3], rng);
        let mut channels = [&[1, 2, 3, 8, 17][..], &[1, 2, 5, 16, 19]].map(|choices| pick(choices, rng));
        match number % 4 {
            2 if number % 8 == 2 => (groups, channels) = (pick(&[2, 3, 5], rng), [pick(&[2, 4, 8], rng); 2]),
            0 => (groups, channels) = (pick(&[1, 3, 16, 21, 40], rng), [1, 1]),
            1 if number % 8 == 1 => axes.iter_mut().for_each(|along| *along = Along::same(along.size, 1, 1)),
            1 if number % 16 == 5 => {
                let mut along = || Along {
                    padding: pick(&[0, 1, 2, 3], rng),
                    ..Along::same(pick(&[21, 22, 23, 24], rng), 3, 1)
                };
                return Self::new(
                    1,
                    1,
                    [pick(&[16, 19], &mut Rng::new(number as u64)), 17],
                    &[along(), along()],
                );
            }
            _ => {}
        }
        Self { batch, groups, channels, axes }
    }

    fn shape(&self, leading: [usize; 2], size: fn(Along) -> usize) -> Vec<usize> {
        leading.into_iter().chain(self.axes.iter().copied().map(size)).collect()
    }

    /// Those of the input, the weight and the result.
    fn shapes(&self) -> [Vec<usize>; 3] {
        let [inputs, outputs] = self.channels;
        [
            self.shape([self.batch, self.groups * inputs], |along| along.size),
            self.shape([self.groups * outputs, inputs], |along| along.kernel),
            self.shape([self.batch, self.groups * outputs], Along::windows),
        ]
    }

    fn tensors(&self, rng: &mut Rng) -> [DynTensor; 3] {
        self.shapes().map(|shape| normal(&shape, rng))
    }

    fn windows(&self) -> Vec<DynWindow> {
        self.axes.iter().map(|along| DynWindow::new(along.stride, along.padding, along.dilation)).collect()
    }

    /// The gradient of the input, that of the weight, and the result.
    fn passes<T: Float>(&self, tensors: &[DynTensor; 3], device: Device) -> [Vec<f64>; 3] {
        let [x, w, dy] = tensors.each_ref().map(|tensor| on(device, &tensor.cast::<T>()));
        let forward =
            |x: &DynTensor<T>, w: &DynTensor<T>| x.try_conv(w, &self.windows(), self.groups).unwrap();
        let [dx, dw] = grad([&x, &w], |[x, w]| (forward(x, w) * &dy).sum_all());
        let results = [dx, dw, forward(&x, &w)];
        eval(&results).unwrap();
        results.each_ref().map(values)
    }

    /// Calls `visit` on the positions in the input, the weight and the result of each product.
    fn for_each_product(&self, mut visit: impl FnMut([usize; 3])) {
        let [inputs, outputs] = self.channels;
        let mut places = Vec::new();
        for (image, filter, channel) in (0..self.batch)
            .flat_map(|n| (0..self.groups * outputs).flat_map(move |o| (0..inputs).map(move |c| (n, o, c))))
        {
            let plane = (image * self.groups + filter / outputs) * inputs + channel;
            places.push([plane, filter * inputs + channel, image * self.groups * outputs + filter]);
        }
        for along in &self.axes {
            let mut finer = Vec::new();
            for (window, tap) in
                (0..along.windows()).flat_map(|window| (0..along.kernel).map(move |tap| (window, tap)))
            {
                let position = (window * along.stride + tap * along.dilation).wrapping_sub(along.padding);
                let step = |&[x, w, y]: &[usize; 3]| {
                    [x * along.size + position, w * along.kernel + tap, y * along.windows() + window]
                };
                finer.extend(places.iter().filter(|_| position < along.size).map(step));
            }
            places = finer;
        }
        places.into_iter().for_each(&mut visit);
    }

    fn by_loops(&self, tensors: &[DynTensor; 3]) -> [Vec<f64>; 3] {
        let [x, w, dy] = tensors.each_ref().map(values);
        let [mut dx, mut dw, mut y] = [&x, &w, &dy].map(|values| vec![0.0; values.len()]);
        self.for_each_product(|[in_x, in_w, in_y]| {
            dx[in_x] += w[in_w] * dy[in_y];
            dw[in_w] += x[in_x] * dy[in_y];
            y[in_y] += x[in_x] * w[in_w];
        });
        [dx, dw, y]
    }
}

/// What Winograd's route stays within, as a share of the largest result. The others stay within a fifth of it.
const WINOGRAD_ERROR: f64 = 1e-5;

/// Checks all passes on `device`, and notes the pass and the route of each kernel.
fn assert_passes(
    case: &Case,
    tensors: &[DynTensor; 3],
    expected: &[Vec<f64>; 3],
    device: Device,
    routes: &mut BTreeSet<String>,
) {
    let (got, profile) = Profile::record(|| case.passes::<f32>(tensors, device));
    let names =
        profile.kernels().into_iter().map(|kernel| &kernel.name).filter(|name| name.starts_with("conv"));
    let taken: Vec<String> = names
        .filter_map(|name| Some(format!("{} ({}", name.split_once(' ')?.0, name.split_once('(')?.1)))
        .collect();
    let limit = if taken.iter().any(|route| route.contains("Winograd")) {
        WINOGRAD_ERROR
    } else {
        WINOGRAD_ERROR / 5.0
    };
    for (pass, (got, expected)) in got.iter().zip(expected).enumerate() {
        let error = relative_error(got, expected);
        assert!(error <= limit, "pass {pass} of {case:?} on {device} is off by {error}");
    }
    routes.extend(taken);
}

fn assert_all_routes(routes: &BTreeSet<String>) {
    // Three passes of four routes. Other devices have their own.
    assert!(routes.len() == 12 || chosen_device().is_some(), "{routes:?}");
}

#[test]
fn every_route_matches_the_definition_on_random_windows() {
    let rng = &mut Rng::new(1);
    let mut routes = BTreeSet::new();
    for number in 0..if chosen_device().is_some() { 12 } else { 120 } {
        let case = Case::random(number, rng);
        let tensors = case.tensors(rng);
        let expected = case.passes::<f32>(&tensors, Device::reference());
        for (definition, by_loops) in expected.iter().zip(case.by_loops(&tensors)) {
            assert!(relative_error(definition, &by_loops) < 1e-7, "the definition of {case:?}");
        }
        devices().into_iter().filter(|&device| device != Device::reference()).for_each(|device| {
            assert_passes(&case, &tensors, &expected, device, &mut routes);
        });
    }
    assert_all_routes(&routes);
}

/// A GPU has kernels of its own for these: narrow groups, first layers and 1 x 1 kernels. Small whole numbers survive bf16.
#[test]
fn few_channels_match_plain_loops_under_mixed_precision_and_keep_a_nan_in_its_windows() {
    let rng = &mut Rng::new(2);
    for number in 0..36 {
        let mut case = Case::random(3, rng);
        (case.groups, case.channels) = match number % 3 {
            0 => (pick(&[5, 6, 24], rng), [pick(&[1, 1, 2, 3, 4], rng), pick(&[1, 1, 2, 3, 8], rng)]),
            1 => (1, [pick(&[1, 3, 4, 6, 8], rng), pick(&[8, 24, 40], rng)]),
            _ => (1, [pick(&[8, 12, 72], rng), pick(&[8, 16, 40], rng)]),
        };
        if number % 3 == 2 {
            case.axes.iter_mut().for_each(|along| *along = Along::same(along.size, 1, along.stride));
        }
        let mut tensors = case.tensors(rng).map(|tensor| tensor.sign());
        let mut images = tensors[0].to_vec().unwrap();
        let at = rng.below(images.len());
        images[at] = f32::NAN;
        tensors[0] = tensor(&images, &case.shapes()[0]);
        let got = case.passes::<f32>(&tensors, cpus()[0].with_mixed_precision());
        for (pass, (got, expected)) in got.iter().zip(case.by_loops(&tensors)).enumerate() {
            assert_near(&format!("pass {pass} of {case:?}"), got, &expected, 0.0, 1.0 / 256.0);
        }
    }
}

/// Each spans several tasks, passes, panels or parts of its route.
fn large_cases() -> Vec<Case> {
    let square = |size, kernel, stride| [Along::same(size, kernel, stride); 2];
    vec![
        Case::new(2, 1, [3, 40], &square(45, 7, 2)),
        Case::new(1, 1, [70, 150], &square(5, 3, 1)),
        Case::new(3, 1, [33, 70], &square(19, 3, 2)),
        Case::new(2, 2, [20, 70], &square(13, 3, 1)),
        Case::new(2, 1, [300, 90], &square(14, 1, 1)),
        Case::new(2, 1, [20, 530], &square(9, 1, 2)),
        Case::new(2, 1, [70, 83], &square(18, 3, 1)),
        Case::new(1, 1, [16, 24], &[Along::same(6, 3, 1), Along::same(301, 3, 1)]),
        Case::new(5, 1, [130, 64], &square(7, 3, 1)),
        Case::new(3, 100, [1, 1], &square(29, 3, 1)),
        Case::new(2, 19, [4, 4], &square(15, 3, 1)),
        Case::new(1, 11, [8, 8], &square(16, 3, 2)),
        Case::new(2, 21, [1, 3], &square(17, 3, 2)),
        Case::new(2, 72, [1, 1], &square(30, 5, 2)),
        Case::new(1, 1, [2, 9], &[Along::same(3000, 301, 7)]),
        Case::new(1, 1, [5, 12], &[Along::same(9, 3, 2); 3]),
        Case::new(2, 1, [3, 24], &[Along { padding: 0, ..Along::same(35, 8, 8) }; 2]),
    ]
}

#[test]
fn large_convolutions_match_the_definition_in_f64() {
    let rng = &mut Rng::new(2);
    let mut routes = BTreeSet::new();
    for case in large_cases() {
        let tensors = case.tensors(rng);
        let expected = case.passes::<f64>(&tensors, Device::cpu());
        cpus().into_iter().for_each(|device| assert_passes(&case, &tensors, &expected, device, &mut routes));
    }
    assert_all_routes(&routes);
}

#[test]
fn large_convolutions_and_their_epilogues_give_the_same_bits_on_any_threads() {
    for case in large_cases() {
        let [x, w, dy] = case.tensors(&mut Rng::new(3));
        let axes: Vec<isize> = (0..x.sizes().len() as isize).filter(|&axis| axis != 1).collect();
        let results = |device: Device| {
            let [x, w, dy] = [&x, &w, &dy].map(|tensor| on(device, tensor));
            let y = |x: &DynTensor, w: &DynTensor| {
                (x.try_conv(w, &case.windows(), case.groups).unwrap() + &dy).tanh()
            };
            let [dx, dw] = grad([&x, &w], |[x, w]| y(&x.tanh(), w).sum_all());
            let results =
                [y(&x, &w).try_sum(&axes, false).unwrap(), dx.try_sum(&axes, false).unwrap(), dx, dw];
            eval(&results).unwrap();
            results.each_ref().map(values)
        };
        let [alone, together] = [1, 3].map(|threads| with_threads(threads, || results(Device::cpu())));
        assert!(alone == together, "{case:?}");
        // The sums of an epilogue, against those of separate loops.
        for (got, expected) in alone.iter().zip(results(Device::cpu().without_fusion())) {
            assert!(relative_error(got, &expected) < 2e-4, "{case:?}");
        }
    }
}

#[test]
#[ignore = "it only prints the figures of docs/performance.md"]
fn errors_of_winograd_and_of_the_plain_sums() {
    for (channels, side) in [(64, 56), (128, 28), (256, 14), (512, 7)] {
        let case = Case::new(8, 1, [channels; 2], &[Along::same(side, 3, 1); 2]);
        let tensors = case.tensors(&mut Rng::new(0));
        let expected = case.passes::<f64>(&tensors, Device::cpu());
        for device in [Device::cpu(), Device::cpu().without_winograd()] {
            let got = case.passes::<f32>(&tensors, device);
            let errors = [2, 0, 1].map(|pass| relative_error(&got[pass], &expected[pass]));
            println!(
                "{channels} x {side} x {side} on {device}: {:.1e} {:.1e} {:.1e}",
                errors[0], errors[1], errors[2]
            );
            assert!(errors.iter().all(|&error| error < WINOGRAD_ERROR));
        }
    }
}

#[test]
fn without_winograd_whole_numbers_are_exact_and_a_nan_stays_in_its_windows() {
    let mut pixels = vec![1.0; 32 * 24 * 24];
    pixels[5 * 24 + 5] = f32::NAN;
    let x = on(Device::cpu().without_winograd(), &tensor(&pixels, &[1, 32, 24, 24]));
    let y = x.conv2d(&DynTensor::ones_sized(Sizes::any([32, 32, 3, 3])), Window::<1>).to_vec().unwrap();
    assert_eq!(y.iter().filter(|value| value.is_nan()).count(), 32 * 9);
    assert!(y.iter().all(|&value| value.is_nan() || value == 288.0));
}

#[test]
fn a_nan_or_an_infinity_reaches_only_its_own_windows_in_every_pass() {
    let along = |size, padding| Along { padding, ..Along::same(size, 3, 1) };
    let winograd = [
        Case::new(2, 1, [16, 17], &[along(22, 1), along(23, 1)]),
        Case::new(1, 1, [70, 66], &[along(17, 0), along(22, 2)]),
    ];
    let others = [
        Case::new(2, 1, [3, 5], &[along(6, 0), along(7, 0)]),
        Case::new(2, 5, [1, 1], &[along(6, 0), along(7, 0)]),
        Case::new(2, 3, [2, 2], &[along(6, 0), along(7, 0)]),
        Case::new(2, 1, [16, 16], &[Along { stride: 2, ..along(9, 0) }; 2]),
    ];
    let rng = &mut Rng::new(0);
    // The input, the weight or the result's gradient gets them.
    let runs = winograd.iter().flat_map(|case| [0, 1, 2].map(|operand| (case, operand, true)));
    let runs = runs.chain(others.iter().flat_map(|case| [0, 2].map(|operand| (case, operand, false))));
    for (case, operand, is_winograd) in runs {
        let mut tensors = case.tensors(rng);
        let mut elements = tensors[operand].to_vec().unwrap();
        let len = elements.len();
        // Two corners, two neighbours of opposite signs, and anywhere.
        let middle = rng.below(len - 1);
        let places = [0, len - 1, middle, middle + 1, rng.below(len)];
        for (at, odd) in
            places.into_iter().zip([f32::INFINITY, f32::NAN, f32::INFINITY, -f32::INFINITY, f32::NAN])
        {
            elements[at] = odd;
        }
        tensors[operand] = tensor(&elements, &case.shapes()[operand]);
        // The plain loops skip the padding, whose zeros the other two operands would turn into NaN.
        let expected =
            if operand == 0 { case.by_loops(&tensors) } else { case.passes::<f64>(&tensors, Device::cpu()) };
        for device in cpus() {
            let (got, profile) = Profile::record(|| case.passes::<f32>(&tensors, device));
            let transformed =
                profile.kernels().iter().filter(|kernel| kernel.name.contains("Winograd")).count();
            assert!(transformed == if is_winograd { 3 } else { 0 } || chosen_device().is_some(), "{profile}");
            for (pass, (got, expected)) in got.iter().zip(&expected).enumerate() {
                let largest =
                    expected.iter().filter(|x| x.is_finite()).fold(0.0, |most: f64, x| most.max(x.abs()));
                let name = format!("pass {pass} of {case:?} with operand {operand} on {device}");
                assert_near(&name, got, expected, WINOGRAD_ERROR * largest, 0.0);
            }
        }
    }
}

#[test]
fn values_that_would_overflow_winograds_transform_give_finite_results() {
    let x = DynTensor::full_sized(Sizes::any([1, 32, 24, 24]), 2f32.powi(127));
    let w = DynTensor::full_sized(Sizes::any([32, 32, 3, 3]), 2f32.powi(-126));
    for device in cpus() {
        assert_eq!(on(device, &x).conv2d(&w, Window::<1>).to_vec().unwrap(), [576.0; 32 * 22 * 22]);
    }
}

#[test]
fn transposed_convolution_is_the_gradient_of_the_input() {
    let rng = &mut Rng::new(4);
    for number in 0..if chosen_device().is_some() { 3 } else { 24 } {
        let case = Case::random(2 * number, rng);
        let tensors @ [_, w, dy] = &case.tensors(rng);
        let unread = |along: &Along| {
            (along.size + 2 * along.padding - along.dilation * (along.kernel - 1) - 1) % along.stride
        };
        let extra: Vec<usize> = case.axes.iter().map(unread).collect();
        for device in devices() {
            let x = on(device, dy)
                .try_conv_transpose(&on(device, w), &case.windows(), &extra, case.groups)
                .unwrap();
            assert_eq!(x.sizes()[..], case.shapes()[0]);
            assert!(relative_error(&values(&x), &case.by_loops(tensors)[0]) < 2e-6, "{case:?} on {device}");
        }
    }
}

#[test]
fn pools_and_their_gradients_match_plain_loops_with_ties_and_nan() {
    let rng = &mut Rng::new(5);
    for number in 0..if chosen_device().is_some() { 6 } else { 60 } {
        let mut case = match number {
            // More taps than a window's winners have bits for, and more phases than the kernels take.
            1 => Case::new(2, 5, [1, 1], &[Along::same(9, 7, 1); 2]),
            2 => Case::new(1, 2, [1, 1], &[Along::same(70, 3, 33); 2]),
            _ => Case::random(4 * number, rng),
        };
        for along in &mut case.axes {
            along.padding = along.padding.min(along.kernel / 2);
            along.size = along.size.max(along.dilation * (along.kernel - 1) + 1);
        }
        let [input, kernel, output] = case.shapes();
        let taps: usize = kernel[2..].iter().product();
        let odd = if number % 3 == 0 { f32::NAN } else { 2.0 };
        let x: Vec<f32> = (0..input.iter().product())
            .map(|_| pick(&[-3.0, -2.0, -1.0, -1.0, 0.5, 0.5, 1.0, odd], rng))
            .collect();
        let dy = normal(&output, rng);
        let mut windows = vec![Vec::new(); dy.len()];
        case.for_each_product(|[in_x, _, in_y]| windows[in_y].push(in_x));
        for is_max in [false, true] {
            let mut expected = [Vec::new(), vec![0.0; x.len()]];
            for (window, gradient) in windows.iter().zip(values(&dy)) {
                let inside = window.iter().map(|&at| f64::from(x[at]));
                let largest = inside.clone().max_by(f64::total_cmp).unwrap_or(f64::NEG_INFINITY);
                let wins = |at: &&usize| !is_max || x[**at].is_nan() || f64::from(x[**at]) == largest;
                let shares = if is_max { window.iter().filter(wins).count() } else { taps };
                expected[0].push(if is_max { largest } else { inside.sum::<f64>() / taps as f64 });
                window.iter().filter(wins).for_each(|&at| expected[1][at] += gradient / shares as f64);
            }
            for device in devices() {
                let pool = if is_max { DynTensor::try_max_pool } else { DynTensor::try_avg_pool };
                let pool = |x: &DynTensor| pool(x, &kernel[2..], &case.windows()).unwrap();
                let x = on(device, &tensor(&x, &input));
                let got = [pool(&x), grad(&x, |x| (pool(x) * on(device, &dy)).sum_all())];
                for (got, expected) in got.iter().zip(&expected) {
                    assert_near(&format!("{case:?} on {device}"), &values(got), expected, 2e-6, 1e-6);
                }
            }
        }
    }
}

#[test]
fn gradients_of_convolutions_and_pools_can_be_differentiated_again() -> Result<()> {
    let rng = &mut Rng::new(6);
    let case =
        Case::new(2, 2, [2, 1], &[Along::same(5, 3, 2), Along { dilation: 2, ..Along::same(6, 2, 1) }]);
    let [x, w, _] = case.tensors(rng).map(|tensor| tensor.cast::<f64>());
    let loss = |[x, w]: &[DynTensor<f64>; 2]| {
        let y = x.try_conv(w, &case.windows(), 2).unwrap();
        (y.max_pool2d::<2, 1, 1>().sin() * y.avg_pool2d::<2, 1, 1>().square()).sum_all()
    };
    gradcheck([&x, &w], |inputs| {
        let [dx, dw] = grad(inputs, loss);
        dx.square().sum_all() + dw.square().sum_all()
    })
}

#[test]
fn weights_that_were_packed_follow_every_change() -> Result<()> {
    let rng = &mut Rng::new(7);
    let mut layer = Conv2d::<16, 16, 3, 1, 1>::new(rng);
    let images = [6, 24].map(|side| normal(&[2, 16, side, side], rng));
    let mut optimizer = Sgd::new(0.5);
    for _ in 0..3 {
        // Each of the two sizes has its own route, and so its own packing.
        for x in images.iter().cycle().take(6) {
            let copy = Param::new(Tensor::from_vec(layer.weight.tensor().to_vec()?, [16, 16, 3, 3])?);
            let mut fresh = layer.clone();
            fresh.weight = copy;
            assert_eq!(bits(&layer.forward(x)), bits(&fresh.forward(x)));
        }
        let (_, grads) = value_and_grad(&layer, |layer| layer.forward(&images[1]).square().mean_all());
        optimizer.step(&mut layer, grads)?;
    }
    Ok(())
}

#[test]
fn a_long_stride_costs_no_more_than_its_result() -> Result<()> {
    let x = tensor(&[1f32, 2., 3., 4.], &[1, 1, 2, 2]);
    let w = tensor(&[10f32], &[1, 1, 1, 1]);
    let apart = |stride| x.try_conv_transpose(&w, &[DynWindow::new(stride, 0, 1); 2], &[0, 0], 1);
    let y = apart(2000)?.to_vec()?;
    let set: Vec<(usize, f32)> = y.into_iter().enumerate().filter(|&(_, value)| value != 0.0).collect();
    assert_eq!(set, [(0, 10.), (2000, 20.), (2000 * 2001, 30.), (2000 * 2002, 40.)]);
    assert_contains(&error_message(apart(1 << 26)?.eval()), &["cannot allocate"]);
    Ok(())
}

#[test]
fn a_large_max_pool_is_one_kernel() -> Result<()> {
    let x = on(Device::cpu(), &normal(&[1, 20, 20, 8], &mut Rng::new(0))).try_permute(&[0, 3, 1, 2])?;
    let pooled = x.try_max_pool(&[13, 13], &[DynWindow::new(1, 6, 1); 2])?;
    assert_eq!(crate::plans::kernels(|| pooled.eval()), ["max_pool 1x8x20x20"]);
    Ok(())
}

#[test]
fn windows_that_do_not_fit_are_errors() {
    let ones = |sizes: &[usize]| DynTensor::<f32>::ones_sized(Sizes::any(sizes));
    let x = ones(&[2, 4, 5, 5]);
    let w = ones(&[4, 2, 3, 3]);
    let plain = DynWindow::new(1, 0, 1);
    let cases = [
        (x.try_conv(&w, &[plain; 2], 1), "do not fit"),
        (x.try_conv(&w, &[plain; 2], 0), "do not fit"),
        (x.try_conv(&w, &[plain], 2), "the weight 3"),
        (x.try_conv(&w, &[plain; 4], 2), "1 to 3 windows"),
        (x.try_conv(&w, &[DynWindow::new(0, 0, 1); 2], 2), "stride"),
        (x.try_conv(&w, &[DynWindow::new(1, 0, 3); 2], 2), "[2, 4, 5, 5]"),
        (x.try_conv_transpose(&w, &[plain; 2], &[0, 0], 3), "3 groups"),
        (x.try_conv_transpose(&w, &[plain; 2], &[0, 1], 1), "output padding of 1"),
        (x.try_conv_transpose(&w, &[DynWindow::new(1, 4, 1); 2], &[0, 0], 1), "padding of 4"),
        (x.try_conv_transpose(&w, &[DynWindow::new(usize::MAX, 0, 1); 2], &[0, 0], 1), "no size"),
        (x.try_conv(&w, &[DynWindow::new(usize::MAX, usize::MAX, 1); 2], 2), "too large"),
        (x.try_conv(&w, &[DynWindow::new(1 << 40, 1 << 40, 1); 2], 2), "too large"),
        (x.try_conv_transpose(&w, &[DynWindow::new(1 << 40, 1 << 41, 1); 2], &[0, 0], 1), "too large"),
        (x.try_max_pool(&[1 << 41; 2], &[DynWindow::new(1 << 41, 1 << 40, 1); 2]), "too large"),
        (x.try_max_pool(&[2], &[plain; 2]), "one size of the kernel"),
        (x.try_avg_pool(&[6, 1], &[plain; 2]), "[2, 4, 5, 5]"),
        (x.try_permute(&[0, 1, 1, 2]), "twice"),
        (x.try_slice(1, 2, 2, 2), "slice"),
        (x.try_reshape(&[7]), "200 elements"),
        (x.try_mean(&[-5], true), "axis -5"),
        (DynTensor::try_cat(&[&x, &w], 0), "only on axis 0"),
    ];
    for (result, part) in cases {
        assert_contains(&error_message(result), &[part]);
    }
}

#[test]
fn a_window_that_is_a_value_gives_what_the_same_one_in_the_type_does() {
    type Grouped<W> = Convolution<Const<4>, Const<6>, shape![3, 2], W, Const<2>>;
    let x: Tensor<shape![2, 4, 7, 8]> = Tensor::normal(&mut Rng::new(1));
    let expected = Grouped::<(Window<2, 1>, Window<3>)>::new(&mut Rng::new(0)).forward(&x);
    let layer =
        Grouped::<(DynWindow, Window<3>)>::new(&mut Rng::new(0)).window((DynWindow::new(2, 1, 1), Window));
    let y = layer.forward(&x);
    assert_eq!((&*y.sizes(), bits(&y)), (&[2, 6, 4, 3][..], bits(&expected)));

    let pooled: Tensor<shape![2, 4, Dyn, Dyn]> =
        MaxPool::new_sized(sizes![3, 3], DynWindow::new(2, 1, 1)).forward(&x);
    assert_eq!(bits(&pooled), bits(&x.max_pool2d::<3, 2, 1>()));
}

#[test]
fn a_layer_may_be_generic_over_its_window() {
    #[derive(Module)]
    struct Stem<W>(Convolution2d<Const<1>, Const<2>, Const<3>, Const<3>, W>);

    fn run<W: shapewise::shape::Window2d>(window: W) -> Vec<usize> {
        let (one, two, three) = (Size::fixed(), Size::fixed(), Size::fixed());
        let stem = Stem(Convolution2d::new_sized(one, two, three, three, window, &mut Rng::new(0)));
        let _: Tensor<shape![2, { 1 }, 3, 3]> = stem.0.weight.tensor();
        stem.0.forward(&Tensor::<shape![1, 7, 7]>::zeros()).sizes().to_vec()
    }
    assert_eq!(run((Window::<2>, Window::<1, 1>)), [2, 3, 7]);
}
