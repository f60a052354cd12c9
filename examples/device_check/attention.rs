//! Each kernel of attention, with each of its options.

use shapewise::prelude::*;
use shapewise::shape::Dyn;
use shapewise::{AttentionOptions, Float};

use crate::check::{Check, Output, normal, with_gradients};

/// Queries, keys, their width and that of the values.
type Extents = [usize; 4];

#[derive(Clone, Copy)]
enum Kind {
    Plain,
    Causal,
    Window,
    WindowAndNegativeScale,
    Padded,
    CausalWindowAndLengths,
    CapBiasAndMask,
    LowestBias,
    Dropout,
    Documents,
    CausalDocuments,
    PaddedDocuments,
    DocumentsWindowCapAndDropout,
}

const CASES: [(Extents, Kind); 12] = [
    ([150, 150, 32, 32], Kind::Causal),
    ([70, 130, 64, 64], Kind::Plain),
    ([65, 40, 80, 80], Kind::Causal),
    ([33, 70, 128, 128], Kind::Dropout),
    ([140, 200, 24, 8], Kind::WindowAndNegativeScale),
    ([201, 180, 40, 8], Kind::Window),
    ([130, 130, 32, 32], Kind::Padded),
    ([18, 40, 16, 16], Kind::LowestBias),
    ([70, 200, 16, 40], Kind::CausalWindowAndLengths),
    ([20, 70, 16, 16], Kind::CapBiasAndMask),
    ([1, 300, 64, 64], Kind::CausalWindowAndLengths),
    ([3, 150, 20, 9], Kind::CapBiasAndMask),
];

/// Heads too wide to stay in registers.
const WIDE_CASES: [(Extents, Kind); 2] =
    [([70, 135, 256, 256], Kind::Causal), ([20, 40, 192, 136], Kind::CapBiasAndMask)];

const DOCUMENT_CASES: [(Extents, Kind); 5] = [
    ([330, 330, 64, 64], Kind::CausalDocuments),
    ([280, 280, 16, 40], Kind::Documents),
    ([140, 140, 32, 32], Kind::PaddedDocuments),
    ([150, 150, 80, 80], Kind::DocumentsWindowCapAndDropout),
    ([3, 3, 20, 9], Kind::Documents),
];

pub fn all() -> Vec<Check> {
    vec![
        Check::new("attention_options", |device| every_case::<f32>(&CASES, device, 3e-5)),
        Check::new("wide_heads", |device| every_case::<f32>(&WIDE_CASES, device, 3e-5)),
        Check::new("attention_in_bf16", |device| {
            every_case::<bf16>(&CASES, device.with_mixed_precision(), 2e-2)
        }),
        Check::new("documents", |device| every_case::<f32>(&DOCUMENT_CASES, device, 3e-5)),
        Check::new("documents_in_bf16", |device| {
            every_case::<bf16>(&DOCUMENT_CASES, device.with_mixed_precision(), 2e-2)
        }),
        Check::new("large_scores", |device| large_scores(device.with_mixed_precision())),
        Check::new("wide_heads_in_bf16", |device| {
            every_case::<bf16>(&WIDE_CASES, device.with_mixed_precision(), 2e-2)
        }),
    ]
}

fn options(
    kind: Kind,
    [queries, keys, ..]: Extents,
    device: Device,
) -> Result<AttentionOptions<Any, Any, Any>> {
    let options = AttentionOptions::new().into_dyn();
    Ok(match kind {
        Kind::Plain => options,
        Kind::Causal => options.causal(),
        Kind::Window => options.window(140),
        Kind::WindowAndNegativeScale => options.window(50).scale(-0.25),
        Kind::Padded => options.padded(&Tensor::new([0u32, 100]).to_device(device)?).into_dyn(),
        Kind::CausalWindowAndLengths => options
            .causal()
            .window(90)
            .lengths(&Tensor::new([keys as u32 - 9, 50]).to_device(device)?)
            .into_dyn(),
        Kind::CapBiasAndMask => {
            let bias = normal::<f32>(&[queries, keys], 3, device)?;
            options.soft_cap(2.0).mask(&bias.lt(1.0)).bias(&bias)
        }
        // Some models mask with it. It hides nothing from a query that has it for every key.
        Kind::LowestBias => {
            options.bias(&(normal::<f32>(&[queries, 1], 3, device)?.lt(0.0).cast::<f32>() * f32::MIN))
        }
        Kind::Dropout => options.dropout(0.25, &mut Rng::new(4)),
        Kind::Documents => documents(queries, device)?,
        Kind::CausalDocuments => documents(queries, device)?.causal(),
        Kind::PaddedDocuments => {
            documents(queries, device)?.padded(&Tensor::new([30u32, 100]).to_device(device)?).into_dyn()
        }
        Kind::DocumentsWindowCapAndDropout => {
            documents(queries, device)?.window(70).soft_cap(2.0).dropout(0.25, &mut Rng::new(4))
        }
    })
}

/// Some are one token long, one covers whole tiles, and one starts where a tile does.
fn documents(len: usize, device: Device) -> Result<AttentionOptions<Any, Any, Any>> {
    const STARTS: [usize; 5] = [1, 2, 50, 256, 270];
    let ids = (0..len).map(|at| STARTS.iter().filter(|&&start| at < start).count() as u32);
    let ids = Tensor::<shape![Dyn], u32>::from_vec(ids.collect(), [len])?;
    Ok(AttentionOptions::new().documents(&ids.to_device(device)?).into_dyn())
}

/// Two heads share their keys, and the queries are a slice of wider rows.
fn every_case<T: Float>(cases: &[(Extents, Kind)], device: Device, allowed: f64) -> Result<Vec<Output>> {
    let mut outputs = Vec::new();
    for &(sizes @ [queries, keys, width, value_width], kind) in cases {
        let options = options(kind, sizes, device)?;
        let q = normal(&[2, queries, width + 8], 0, device)?;
        let (k, v) = (normal(&[1, keys, width], 1, device)?, normal(&[1, keys, value_width], 2, device)?);
        let results = with_gradients([q, k, v], |[q, k, v]| {
            let q = q.cast::<T>().narrow_sized::<2, _>(8, Dyn::size(width));
            q.attention_with(&k.cast::<T>(), &v.cast::<T>(), &options).cast()
        });
        outputs.extend(Output::all(&results)?.into_iter().map(|output| output.within(allowed)));
    }
    Ok(outputs)
}

/// Each query takes one key alone, so its weight must be 1 in both passes. The other gradients are rounding times the scale.
fn large_scores(device: Device) -> Result<Vec<Output>> {
    let mut outputs = Vec::new();
    for scale in [3e6, 2f64.powi(25), 7e10] {
        let [q, k, v] = [0, 1, 2].map(|seed| normal::<f32>(&[1, 70, 32], seed, device));
        let (q, k) = (q?.cast::<bf16>(), k?.cast::<bf16>());
        let options = AttentionOptions::new().scale(scale).into_dyn();
        let results = with_gradients([v?], |[v]| q.attention_with(&k, &v.cast::<bf16>(), &options).cast());
        outputs.extend(Output::all(&results)?.into_iter().map(|output| output.within(2e-2)));
    }
    Ok(outputs)
}
