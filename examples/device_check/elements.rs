//! Every element type, at the ends of its range, and the random bits.

use shapewise::prelude::*;
use shapewise::{Element, Float, Index, Number};

use crate::check::{Check, Output, normal};

const EDGES: [f64; 24] = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -2.5,
    3.5,
    7.0,
    255.0,
    256.7,
    -129.0,
    2049.0,
    65_519.0,
    65_520.0,
    3e-8,
    6.1e-5,
    3e9,
    -3e9,
    1e19,
    -1e19,
    1e300,
    f64::NAN,
    f64::INFINITY,
    f64::NEG_INFINITY,
];

pub fn all() -> Vec<Check> {
    vec![
        Check::new("f32", floats::<f32>),
        Check::new("f64", floats::<f64>),
        Check::new("f16", floats::<f16>),
        Check::new("bf16", floats::<bf16>),
        Check::new("i64", integers::<i64>),
        Check::new("i32", integers::<i32>),
        Check::new("u64", integers::<u64>),
        Check::new("u32", integers::<u32>),
        Check::new("u8", integers::<u8>),
        Check::new("bool", |device| exact(&edges::<bool>(device)?)),
        Check::new("random", random),
        Check::new("wide_positions", wide_positions),
    ]
}

fn edges<T: Element>(device: Device) -> Result<DynTensor<T>> {
    DynTensor::from_slice(&EDGES, [EDGES.len()])?.cast().to_device(device)
}

/// What rounds the same everywhere: casts, and ops that only compare or move.
fn exact<T: Element>(x: &DynTensor<T>) -> Result<Vec<Output>> {
    let (y, order) = (x.flip::<0>(), DynTensor::<u32>::arange_sized(x.sizes()) / 2);
    let floats = (x.cast::<f32>(), x.cast::<f64>(), x.cast::<f16>(), x.cast::<bf16>());
    let integers = (x.cast::<i64>(), x.cast::<i32>(), x.cast::<u64>(), x.cast::<u32>(), x.cast::<u8>());
    let tests = [x.cast::<bool>(), x.eq(&y), x.ne(&y), x.lt(&y), x.le(&y)];
    let moved = [tests[3].select(x, &y), x.gather::<0, _>(&order), x.scatter::<0, _>(&order, &y)];
    eval((&floats, &integers, &tests, &moved))?;
    macro_rules! outputs {
        ($($tensor:expr),*) => { [$(Output::of(&$tensor)?),*] };
    }
    let casts = outputs![
        floats.0, floats.1, floats.2, floats.3, integers.0, integers.1, integers.2, integers.3, integers.4
    ];
    Ok(casts
        .into_iter()
        .chain(Output::all(&tests)?)
        .chain(Output::all(&moved)?)
        .map(|output| output.within(0.0))
        .collect())
}

/// Every pair of edges under each arithmetic op, and their order.
fn arithmetic<T: Number>(device: Device) -> Result<Vec<Output>> {
    let x = edges::<T>(device)?;
    let y = x.unsqueeze::<1>();
    let pairs = Output::all(&[
        &x + &y,
        &x - &y,
        &x * &y,
        &x / &y,
        x.maximum(&y),
        x.minimum(&y),
        x.abs(),
        x.max_keep::<0>(),
    ])?;
    let order = Output::all(&[x.sort::<0>().1, x.sort_descending::<0>().1, x.argmax_keep::<0>()])?;
    Ok(exact(&x)?
        .into_iter()
        .chain(pairs.into_iter().chain(order).map(|output| output.within(0.0)))
        .collect())
}

fn floats<T: Float>(device: Device) -> Result<Vec<Output>> {
    let (x, y) = (normal::<T>(&[6, 40], 0, device)?, normal::<T>(&[40, 6], 1, device)?);
    let unary = [
        x.exp(),
        x.abs().log(),
        x.abs().log1p(),
        x.abs().sqrt(),
        x.sin(),
        x.cos(),
        x.tanh(),
        x.erf(),
        x.floor(),
        x.round(),
    ];
    let others = [
        x.abs().pow(y.t()),
        x.matmul(&y),
        x.sum::<0>(),
        x.cumsum::<1>(),
        x.softmax::<1>(),
        x.causal_attention(&x, &x),
    ];
    Ok([arithmetic::<T>(device)?, Output::all(&[&unary[..], &others].concat())?]
        .into_iter()
        .flatten()
        .collect())
}

fn integers<T: Index>(device: Device) -> Result<Vec<Output>> {
    let (x, table) = (edges::<T>(device)?, normal::<f32>(&[8, 3], 0, device)?);
    let mut outputs = arithmetic::<T>(device)?;
    // Totals of 64 bits wrap, and narrower ones fail.
    for total in [x.sum_keep::<0>(), x.prod_keep::<0>(), x.cumsum::<0>()] {
        outputs.push(match total.eval() {
            Err(error @ Error::Overflow { .. }) => Output::text(&error.to_string()),
            _ => Output::of(&total)?,
        });
    }
    let small = DynTensor::<u32>::from_vec(vec![3, 1, 4, 1, 5, 2], [6])?.cast::<T>().to_device(device)?;
    outputs.extend(Output::all(&[
        small.sum_keep::<0>(),
        small.prod_keep::<0>(),
        small.cumsum::<0>(),
        x.min_keep::<0>(),
    ])?);
    outputs.push(Output::of(&table.gather_rows(&x.narrow::<0, Const<3>>(0)))?);
    // With a single index out of range, since a GPU may name any of several.
    let outcome = table.gather_rows(&x.narrow::<0, Const<2>>(7)).eval();
    outputs.push(Output::text(&format!("{outcome:?}")));
    Ok(outputs)
}

fn random(device: Device) -> Result<Vec<Output>> {
    let (rng, zero) = (&mut Rng::new(0), Tensor::<shape![]>::zeros().to_device(device)?);
    let uniform = Tensor::<shape![3000]>::uniform(rng) + &zero;
    let kept = Dropout::new(0.5, rng).forward(&(Tensor::<shape![3000]>::ones() + &zero));
    let normal = Tensor::<shape![3000]>::normal(rng) + &zero;
    // The logarithm of a number near 1 magnifies the rounding of that number to f32.
    Ok(vec![
        Output::of(&uniform)?.within(0.0),
        Output::of(&kept)?.within(0.0),
        Output::of(&normal)?.within(1e-4),
    ])
}

/// Elements of a range that is longer than 32 bits can count, and takes no memory.
fn wide_positions(device: Device) -> Result<Vec<Output>> {
    const STEP: usize = 3_000_000_019;
    let zeros = DynTensor::<i64>::zeros_sized(Sizes::any([4])).to_device(device)?;
    let steps = match device == Device::reference() {
        // The reference would lay all of it out.
        true => DynTensor::<i64>::arange_sized(Sizes::any([4])) * STEP as i64 + 5,
        false => DynTensor::<i64>::arange_sized(Sizes::any([4 * STEP])).slice_sized::<0, _>(
            5,
            shapewise::shape::Dyn::size(4),
            STEP,
        ),
    };
    Output::all(&[steps + zeros])
}
