//! Attention for several sequences at once, whose keys and values lie in pages that they may share.
//!
//! No plan knows the pages or the lengths, so one serves sequences of any length, and a sequence grows without a copy.

mod kernel;

use std::sync::Arc;

use half::{bf16, f16};

use super::chunk::{TASK_WORK, chunks};
use super::operands::Matrix;
use super::scratch::{Need, Scratch, padded};
use super::simd::with_simd;
use super::{Isa, team};
use crate::backend::{Array, Device, Storage, try_zeros};
use crate::error::Result;
use crate::ir::{Attention, DType};
use kernel::{Element, Head, TILE};

/// The positions of a page. It is a multiple of two vectors.
const PAGE: usize = 32;
const TASK_QUERIES: usize = 8 * TILE;

/// The keys and the values of one sequence. A clone shares all pages, and whichever writes to one first copies it.
#[derive(Clone)]
pub struct Pages {
    dtype: DType,
    layers: Vec<Vec<Arc<Storage>>>,
}

/// The positions of a sequence that a step adds.
pub struct Span {
    pub pages: Pages,
    pub start: usize,
    pub len: usize,
}

/// A page has, for each head, the keys `[width, PAGE]` and then the values `[PAGE, padded width]`. So both products
/// run along rows.
#[derive(Clone, Copy)]
struct Sizes {
    heads: usize,
    key_heads: usize,
    width: usize,
}

impl Sizes {
    fn padded_width(self) -> usize {
        self.width.next_multiple_of(PAGE)
    }

    /// Where the keys of a head begin, and its values.
    fn offsets(self, head: usize) -> [usize; 2] {
        let keys = head * PAGE * (self.width + self.padded_width());
        [keys, keys + PAGE * self.width]
    }
}

impl Pages {
    /// Of f32, bf16 or f16.
    pub fn new(dtype: DType) -> Self {
        Self { dtype, layers: Vec::new() }
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Lets go of the pages that hold none of the first `len` positions.
    pub fn truncate(&mut self, len: usize) {
        self.layers.iter_mut().for_each(|pages| pages.truncate(len.div_ceil(PAGE)));
    }

    /// The start of a page that nothing else holds. It is there, or comes next.
    fn writable(&mut self, layer: usize, page: usize, sizes: Sizes) -> Result<*mut u8> {
        let bytes = sizes.offsets(sizes.key_heads)[0] * self.dtype.size();
        self.layers.resize_with(self.layers.len().max(layer + 1), Vec::new);
        let pages = &mut self.layers[layer];
        if page == pages.len() {
            let new = Storage::for_result(bytes)?;
            // SAFETY: it is new, and that long.
            unsafe { new.start().write_bytes(0, bytes) };
            pages.push(Arc::new(new));
        }
        assert_eq!(pages[page].bytes(), bytes, "a layer's heads do not change");
        if Arc::get_mut(&mut pages[page]).is_none() {
            let copy = Storage::for_result(bytes)?;
            // SAFETY: both are that long, and the copy is new.
            unsafe { copy.start().copy_from_nonoverlapping(pages[page].start(), bytes) };
            pages[page] = Arc::new(copy);
        }
        Ok(pages[page].start())
    }
}

/// Evaluates `$body` with `$E` standing for the type of the elements.
macro_rules! with_cached {
    ($dtype:expr, $E:ident => $body:expr) => {
        with_cached!($dtype, $E => $body; DType::BF16 => bf16, DType::F16 => f16, _ => f32)
    };
    ($dtype:expr, $E:ident => $body:expr; $($pattern:pat => $type:ty),*) => {
        match $dtype {
            $($pattern => {
                type $E = $type;
                $body
            })*
        }
    };
}

impl Span {
    /// `keys` and `values` are `[len, key heads, width]`.
    fn store<E: Element>(&mut self, layer: usize, sizes: Sizes, [keys, values]: [&[f32]; 2]) -> Result<()> {
        let Sizes { key_heads, width, .. } = sizes;
        let mut narrow = try_zeros::<E>(width)?;
        for (row, position) in (self.start..self.start + self.len).enumerate() {
            let page = self.pages.writable(layer, position / PAGE, sizes)?.cast::<E>();
            for head in 0..key_heads {
                let [to_keys, to_values] = sizes.offsets(head);
                let first = (row * key_heads + head) * width;
                E::round(&keys[first..][..width], &mut narrow);
                // SAFETY: the page is of these sizes and elements, and nothing else holds it.
                unsafe {
                    let column = page.add(to_keys + position % PAGE);
                    narrow.iter().enumerate().for_each(|(at, &key)| column.add(at * PAGE).write(key));
                    let row = page.add(to_values + position % PAGE * sizes.padded_width());
                    E::round(&values[first..][..width], std::slice::from_raw_parts_mut(row, width));
                }
            }
        }
        Ok(())
    }
}

/// Adds keys and values to one layer's pages, and gives the queries' causal attention to all so far.
///
/// The arrays are f32 `[rows, heads, width]`, and their rows are those of the spans, in order. Any further rows get zeros.
/// Each span begins no later than its pages end. Of the options, the scale, the window and the soft cap count.
pub fn attend_to_pages(
    spans: &mut [Span],
    layer: usize,
    [q, k, v]: [&Array; 3],
    options: &Attention,
    device: Device,
) -> Result<Array> {
    let [rows, heads, width] = q.layout.shape[..].try_into().expect("queries have three axes");
    let sizes = Sizes { heads, key_heads: k.layout.shape[1], width };
    assert!(k.layout.shape[..] == [rows, sizes.key_heads, width] && v.layout.shape == k.layout.shape);
    assert!(heads.is_multiple_of(sizes.key_heads));
    let [queries, keys, values] = [q.dense::<f32>()?, k.dense()?, v.dense()?];
    let mut row = 0;
    for span in spans.iter_mut() {
        let own = row * sizes.key_heads * width..(row + span.len) * sizes.key_heads * width;
        let news = [&keys[own.clone()], &values[own]];
        with_cached!(span.pages.dtype, E => span.store::<E>(layer, sizes, news))?;
        row += span.len;
    }
    let mut out = try_zeros(queries.len())?;
    attend(spans, layer, sizes, options, device.isa()?, (&queries, &mut out))?;
    Ok(Array::from_vec(out, &q.layout.shape))
}

fn attend(
    spans: &[Span],
    layer: usize,
    sizes: Sizes,
    options: &Attention,
    isa: Isa,
    (queries, out): (&[f32], &mut [f32]),
) -> Result<()> {
    let group = sizes.heads / sizes.key_heads;
    let mut tasks = Vec::new();
    let (mut row, mut work, mut longest) = (0, 0, 0);
    for span in spans {
        for head in 0..sizes.key_heads {
            tasks.extend(chunks(0..span.len * group, TASK_QUERIES).map(|queries| (span, row, head, queries)));
        }
        row += span.len;
        work += span.len * (span.start + span.len) * sizes.heads * sizes.width;
        longest = longest.max(span.start + span.len);
    }
    // In few sizes, so that the memory is found again.
    let need = Need {
        bytes_per_task: padded::<f32>(TILE * longest.max(PAGE).next_power_of_two()),
        tasks: tasks.len(),
    };
    let bytes = need.bytes(team::threads());
    let memory = Storage::for_result(bytes)?;
    let [queries, out] = [queries.as_ptr().cast_mut(), out.as_mut_ptr()]
        .map(|start| Matrix::row_major(start, sizes.heads * sizes.width));
    let run = |task: usize, mut scratch: Scratch| {
        let (span, row, head, ref range) = tasks[task];
        let [queries, out] = [&queries, &out].map(|rows| rows.from(row, head * group * sizes.width));
        let head =
            Head { pages: &span.pages.layers[layer], head, sizes, start: span.start, queries, out, options };
        let scores = scratch.take(TILE * longest.next_multiple_of(PAGE));
        // SAFETY: the pages hold the span and all before it, the queries and the result have its rows, each query has
        // one task, and `isa` is one that this CPU has.
        with_cached!(span.pages.dtype, E => with_simd!(isa, S => unsafe { head.attend::<S, E>(range.clone(), scores, isa) }));
    };
    let scratch = Scratch::new(memory.start(), bytes);
    if work < TASK_WORK / 16 {
        (0..tasks.len()).for_each(|task| run(task, scratch));
    } else {
        scratch.for_each(need, run);
    }
    Ok(())
}
