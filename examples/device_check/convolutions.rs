//! The convolutions that a GPU runs on kernels of its own, and those that are plain products.

use shapewise::prelude::*;

use crate::check::{Check, Output, normal};

#[derive(Clone, Copy)]
struct Case {
    images: &'static [usize],
    filters: &'static [usize],
    /// The stride, the padding and the dilation along every axis.
    window: [usize; 3],
}

const fn case(images: &'static [usize], filters: &'static [usize], window: [usize; 3]) -> Case {
    Case { images, filters, window }
}

const DEPTHWISE: [Case; 4] = [
    case(&[2, 12, 9, 11], &[12, 1, 3, 3], [1, 1, 1]),
    case(&[3, 144, 10, 9], &[144, 1, 3, 3], [2, 1, 1]),
    case(&[1, 8, 9, 10], &[8, 1, 7, 7], [1, 3, 1]),
    case(&[2, 268, 19], &[268, 1, 4], [1, 3, 1]),
];

const NARROW_GROUPS: [Case; 5] = [
    case(&[2, 6, 8, 9], &[12, 1, 3, 2], [2, 2, 2]),
    case(&[2, 3, 11, 7], &[9, 1, 2, 3], [3, 1, 1]),
    case(&[1, 20, 5, 6], &[20, 4, 3, 3], [1, 1, 1]),
    case(&[2, 12, 9], &[32, 3, 3], [2, 0, 1]),
    case(&[1, 4, 4, 5, 6], &[4, 1, 3, 3, 3], [1, 1, 1]),
];

const FIRST_LAYERS: [Case; 6] = [
    case(&[1, 3, 9, 8], &[10, 3, 3, 3], [2, 1, 1]),
    case(&[1, 3, 9, 8], &[8, 3, 2, 3], [1, 2, 2]),
    case(&[2, 3, 25, 22], &[64, 3, 7, 7], [2, 3, 1]),
    case(&[2, 1, 7, 9], &[8, 1, 3, 3], [1, 1, 1]),
    case(&[3, 6, 21], &[40, 6, 5], [3, 2, 1]),
    case(&[1, 2, 3, 4, 5], &[16, 2, 2, 2, 2], [1, 0, 1]),
];

const POINTWISE: [Case; 4] = [
    case(&[2, 16, 7, 5], &[40, 16, 1, 1], [1, 0, 1]),
    case(&[3, 136, 13], &[24, 136, 1], [1, 0, 1]),
    case(&[2, 24, 7, 6], &[16, 24, 1, 1], [2, 0, 1]),
    case(&[2, 9, 3, 4], &[11, 9, 1, 1], [1, 0, 1]),
];

impl Case {
    /// All three passes, each with an epilogue that has totals. The values are small whole numbers, so that every sum is
    /// exact, and only a gradient of the filters is too large for bf16.
    fn run(self, device: Device) -> Result<Vec<Output>> {
        let whole = |sizes: &[usize], seed| Ok::<_, Error>(normal::<f32>(sizes, seed, device)?.sign());
        let (x, w) = (whole(self.images, 0)?, whole(self.filters, 1)?);
        let [stride, padding, dilation] = self.window;
        let windows = vec![DynWindow::new(stride, padding, dilation); self.images.len() - 2];
        let convolved = |x: &DynTensor, w: &DynTensor| {
            x.try_conv(w, &windows, self.images[1] / self.filters[1]).expect("the channels fit")
        };
        let of_channels =
            |channels: usize, seed| whole(&[vec![1, channels], vec![1; windows.len()]].concat(), seed);
        let (gain, bias) = (of_channels(self.images[1], 2)?, of_channels(self.filters[0], 3)?);
        let y = convolved(&x, &w);
        let weights = whole(y.sizes().as_ref(), 4)?;
        let of_gain = grad(&gain, |gain| (convolved(&(&x * gain), &w) * &weights).sum_all());
        let (of_images, of_filters) = grad((&x, &w), |(x, w)| (convolved(x, w) * &weights).sum_all());
        let of_bias = grad(&bias, |bias| (convolved(&(&x * 2.0), &w) + bias).square().sum_all());
        let activated = (convolved(&-&x, &w) + &bias).relu();
        let exact = [y, of_images, of_gain, of_bias, activated];
        eval((&exact, &of_filters))?;
        let mut outputs = Vec::new();
        for tensor in &exact {
            outputs.push(Output::of(tensor)?.within(0.0));
        }
        let is_mixed = device == device.with_mixed_precision();
        outputs.push(Output::of(&of_filters)?.within(if is_mixed { 4e-3 } else { 0.0 }));
        Ok(outputs)
    }
}

fn check(name: &str, cases: &'static [Case], with: fn(Device) -> Device) -> Check {
    Check::new(name, move |device| {
        let mut outputs = Vec::new();
        for case in cases {
            outputs.extend(case.run(with(device))?);
        }
        Ok(outputs)
    })
}

pub fn all() -> Vec<Check> {
    let (exact, mixed) = (|device| device, Device::with_mixed_precision);
    vec![
        check("depthwise", &DEPTHWISE, exact),
        check("depthwise_in_bf16", &DEPTHWISE, mixed),
        check("narrow_groups", &NARROW_GROUPS, exact),
        check("narrow_groups_in_bf16", &NARROW_GROUPS, mixed),
        check("first_layers_in_bf16", &FIRST_LAYERS, mixed),
        check("pointwise", &POINTWISE, exact),
        check("pointwise_in_bf16", &POINTWISE, mixed),
    ]
}
