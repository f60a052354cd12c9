//! Every op with its gradients, and the sizes at which kernels take other routes.

use shapewise::prelude::*;
use shapewise::shape::Dyn;

use crate::catalog::{Case, catalog};
use crate::check::{Check, Output, normal, with_gradients};

/// Each on one operand that is dense, and one that is transposed and flipped.
pub fn ops() -> Vec<Check> {
    let check = |(single, double): (Case<f32>, Case<f64>)| {
        Check::new(single.name, move |device| {
            let (a, b) = (normal::<f32>(&[2, 5, 35], 0, device)?, normal::<f32>(&[35, 2, 5], 1, device)?);
            let b = b.permute::<axes![1, 2, 0]>().flip::<1>();
            let in_f64 = (double.op)(&a.cast(), &b.cast());
            let in_f32 = with_gradients([a, b], |[a, b]| (single.op)(a, b));
            eval((&in_f32, &in_f64))?;
            in_f32.iter().map(Output::of).chain([Output::of(&in_f64)]).collect()
        })
    };
    catalog().into_iter().zip(catalog()).map(check).collect()
}

/// `y` of normal values of these sizes, with its gradients.
fn sized<const N: usize>(
    name: &str,
    sizes: [&'static [usize]; N],
    y: fn(&[DynTensor; N]) -> DynTensor,
) -> Check {
    Check::new(name, move |device| {
        let inputs =
            (0..).zip(sizes).map(|(seed, sizes)| normal(sizes, seed, device)).collect::<Result<Vec<_>>>()?;
        Output::all(&with_gradients(std::array::from_fn(|at| inputs[at].clone()), y))
    })
}

fn layer_norm([x, gain]: &[DynTensor; 2]) -> DynTensor {
    let centered = x - x.mean_keep::<-1>();
    &centered * (centered.square().mean_keep::<-1>() + 1e-5).rsqrt() * gain
}

/// Far more elements than a launch has threads. The reference takes the few that are compared.
fn many_blocks(device: Device) -> Result<Vec<Output>> {
    let (column, row) = (normal::<f32>(&[1100, 1], 0, device)?, normal::<f32>(&[2000], 1, device)?);
    let last_rows = |x: &DynTensor| x.narrow::<0, Const<60>>(1040);
    if device == Device::reference() {
        return Output::all(&[last_rows(&column) * row]);
    }
    let all = column * row;
    all.eval().and_then(|()| Output::all(&[last_rows(&all)]))
}

fn cached_attention(device: Device) -> Result<Vec<Output>> {
    let (q, k) = (normal::<f32>(&[2, 72, 8], 0, device)?, normal::<f32>(&[1, 72, 8], 1, device)?);
    let mut cache = KvCache::new(100);
    let step = |len| {
        let [q, k] = [&q, &k].map(|x| x.narrow_sized::<1, _>(cache.len(), Dyn::size(len)));
        Output::of(&cache.attend(&q, &k, &k.sin()))
    };
    [62, 1, 1, 1, 1, 6].into_iter().map(step).collect()
}

fn rounded_products(device: Device) -> Result<Vec<Output>> {
    let product = |device, round: fn(DynTensor) -> DynTensor| {
        let (a, b) = (round(normal(&[40, 48], 0, device)?), round(normal(&[24, 48], 1, device)?));
        // Small whole numbers as the result's gradient, which so has no rounding of its own to differ in.
        let (da, db) = grad((&a, &b), |(a, b)| {
            (a.matmul(&b.t()) * DynTensor::<f32>::arange_sized(Sizes::any([24]))).sum_all()
        });
        let (images, filters) = (normal::<f32>(&[2, 4, 6, 6], 2, device)?, normal(&[6, 2, 3, 2], 3, device)?);
        let convolved = images.grouped_conv2d::<Const<2>, _, _>(&filters, Window::<1, 1>);
        Output::all(&[a.matmul(&b.t()), da, db, convolved])
    };
    let tf32 = product(device.with_tf32(), |x| x)?.into_iter().map(|output| output.within(2e-3));
    // A CPU may round nothing, so the matrices are rounded beforehand. A GPU's convolution also gives bf16.
    let mut mixed = product(device.with_mixed_precision(), |x| x.cast::<bf16>().cast())?;
    let convolved = mixed.pop().map(|output| output.within(2e-2));
    Ok(mixed.into_iter().chain(convolved).chain(tf32).collect())
}

/// More indices than one block sorts, into more places than one digit counts: for whole rows, and for each line by itself.
fn long_scatters(device: Device) -> Result<Vec<Output>> {
    let indices = |sizes: &[usize]| {
        Ok::<_, Error>((normal::<f32>(sizes, 0, device)?.abs() * 100.0).cast::<u32>() % 300)
    };
    let (of_rows, of_lines) = (indices(&[1300])?, indices(&[3, 700])?);
    let rows = with_gradients([normal(&[300, 5], 1, device)?], |[table]| table.gather_rows(&of_rows));
    let lines = with_gradients([normal(&[3, 300], 2, device)?], |[x]| x.gather::<1, _>(&of_lines));
    Output::all(&[rows, lines].concat())
}

/// Inputs that begin between two vectors.
fn odd_slices(device: Device) -> Result<Vec<Output>> {
    let all = normal::<f32>(&[203], 0, device)?;
    let slices = [1, 2, 4].map(|start| all.narrow::<0, Const<192>>(start));
    let [a, b, c] = &slices;
    let flipped = c.flip::<0>();
    eval((&slices, &flipped))?;
    Output::all(&[
        (a * b + c).exp(),
        flipped.sin() * a,
        a.reshape::<shape![3, 64]>().softmax::<1>().into_dyn(),
    ])
}

/// Biases that begin 4 and 16 bytes into their memory, where a library would expect 256.
fn sliced_biases(device: Device) -> Result<Vec<Output>> {
    let (x, w) = (normal::<f32>(&[32, 64], 0, device)?, normal::<f32>(&[64, 64], 1, device)?);
    let all = normal::<f32>(&[80], 2, device)?;
    let mut outputs = Vec::new();
    for start in [0, 1, 4] {
        let bias = all.narrow::<0, Const<64>>(start);
        outputs.push(Output::of(&(x.matmul(&w) + &bias))?);
        bias.eval()?;
        outputs.push(Output::of(&(x.matmul(&w) + &bias))?);
    }
    Ok(outputs)
}

/// More examples than the 65,535 that a grid can have along its later axes. With small whole numbers, every sum is exact.
fn batch_of_70000(device: Device) -> Result<Vec<Output>> {
    let whole = |sizes: &[usize], seed| Ok::<_, Error>(normal::<f32>(sizes, seed, device)?.sign());
    let (a, b) = (whole(&[70_000, 2, 2], 0)?, whole(&[70_000, 2, 1], 1)?);
    let (images, filters) = (whole(&[70_000, 1, 1, 2], 2)?, whole(&[1, 1, 1, 2], 3)?);
    let convolved = |x: &DynTensor, w: &DynTensor| x.conv2d(w, Window::<1, 0>);
    let (of_images, of_filters) = grad((&images, &filters), |(x, w)| convolved(x, w).square().sum_all());
    Output::all(&[a.matmul(&b), convolved(&images, &filters), of_images, of_filters])
}

pub fn large() -> Vec<Check> {
    vec![
        Check::new("many_blocks", many_blocks),
        sized("long_rows", [&[2, 9001]], |[x]| x.log_softmax::<1>() + x.max_all()),
        sized("long_columns", [&[2, 2100, 3]], |[x]| x.square().sum::<1>() * x.max::<1>()),
        sized("norm_of_short_rows", [&[70, 50], &[50]], layer_norm),
        sized("norm_of_wide_rows", [&[3, 1100], &[1100]], layer_norm),
        sized("norm_of_many_rows", [&[9, 1024], &[1024]], |inputs| {
            (layer_norm(inputs).softmax::<1>() * 50.0).tanh().softmax::<1>() * 1024.0
        }),
        sized("norm_with_many_blocks", [&[540, 516], &[516]], |inputs| layer_norm(inputs) * 0.125),
        sized("norm_of_long_rows", [&[3, 5000], &[5000]], layer_norm),
        sized("norm_of_columns", [&[1100, 24], &[24]], |[x, gain]| {
            let centered = x - x.mean_keep::<0>();
            &centered * centered.square().mean_keep::<0>().rsqrt() * gain
        }),
        sized("rows_through_memory", [&[5, 48]], |[x]| {
            let y = x.softmax::<1>().exp();
            (y.flip::<1>() * &y).softmax::<1>() * 48.0
        }),
        Check::new("odd_slices", odd_slices),
        Check::new("long_scatters", long_scatters),
        sized("gated_row", [&[2, 2056], &[12, 2056], &[12, 2056]], |[x, gate, up]| {
            let [gate, up] = [gate, up].map(|weights| x.matmul(&weights.t()));
            (gate / 32.0).sigmoid() * up
        }),
        sized("product_with_a_product", [&[1, 64], &[64, 64]], |[x, w]| {
            let y = x.matmul(&w.t());
            x.matmul(&y.t().expand_sized(Sizes::any([64, 64]))) + y
        }),
        Check::new("whole_quotients", |device| {
            let x = DynTensor::<f32>::arange_sized(Sizes::any([100]))
                .to_device(device.with_mixed_precision())?
                + 1.0;
            Output::all(&[(&x * 3.0 / &x).floor()])
        }),
        sized("long_scans", [&[3, 300]], |[x]| x.cumsum::<1>() + x.sort::<1>().0),
        sized("bias_and_residual", [&[70, 33], &[33, 80], &[80], &[70, 80]], |[x, w, bias, residual]| {
            x.matmul(w) + bias + residual
        }),
        Check::new("sliced_biases", sliced_biases),
        Check::new("batch_of_70000", batch_of_70000),
        sized("residual_of_one_row", [&[1, 40], &[40, 40]], |[x, w]| {
            let x = x.matmul(w);
            (x.matmul(w) + x).matmul(w)
        }),
        sized("flipped_product", [&[2, 70, 33], &[2, 80, 33]], |[a, b]| a.flip::<2>().matmul(&b.t())),
        sized("product_of_heads", [&[2, 9, 3, 8], &[2, 1, 8, 5]], |[a, b]| a.transpose::<1, 2>().matmul(b)),
        sized("product_of_pairs", [&[2, 1, 9, 8], &[1, 3, 8, 5]], |[a, b]| a.matmul(b)),
        sized("image_batch", [&[3, 4, 9, 11], &[6, 2, 3, 2]], |[x, w]| {
            x.grouped_conv2d::<Const<2>, _, _>(w, (Window::<2, 1>, Window::<1, 0, 2>))
        }),
        sized("many_windows", [&[5, 8, 12, 12], &[70, 8, 3, 3]], |[x, w]| {
            x.conv2d(w, Window::<1, 1>) * 0.125
        }),
        sized("long_attention", [&[70, 20], &[150, 20], &[150, 9]], |[q, k, v]| q.causal_attention(k, v)),
        sized("wide_attention", [&[2, 9, 136], &[2, 5, 136], &[2, 5, 140]], |[q, k, v]| {
            q.causal_attention(k, v)
        }),
        sized("host_kernel", [&[4, 5]], |[x]| {
            let arctan = |x: &DynTensor| Ok(x.to_vec()?.into_iter().map(f32::atan).collect());
            let op = CustomOp::host("arctan", DynTensor::sizes, arctan)
                .gradient(|x, _, dy| dy / (x.square() + 1.0));
            op.call(&x.sin().t()).cos()
        }),
        Check::new("cached_attention", cached_attention),
        Check::new("rounded_products", rounded_products),
    ]
}
