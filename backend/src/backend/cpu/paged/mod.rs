//! Attention on a paged KV cache, and writing to one.

mod kernel;

use half::{bf16, f16};

use super::chunk::TASK_WORK;
use super::indexing::copy_base;
use super::scratch::{Need, Scratch, padded};
use super::simd::with_simd;
use super::{Frame, Isa, team};
use crate::ir::plan::{Access, Call, Home};
use crate::ir::{Attention, DType, PAGE, PagedInputs, PagedSizes, Pages};
use kernel::{Bias, Element, Head, SPAN, TILE, Table};

/// About so many queries make a task.
const TASK_QUERIES: usize = 8 * TILE;
/// From so many elements on, threads share the writing of keys.
const SHARED_WRITE: usize = 1024;

/// Evaluates `$body` with `$E` standing for the type of a cache's elements.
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

/// # Safety
/// See `Frame`.
pub(super) unsafe fn write(call: &Call, half: Pages, frame: &Frame) {
    // SAFETY: the caller's, and the pages hold `E`.
    with_cached!(frame.dtype(&call.outputs[0]), E => unsafe { write_as::<E>(call, half, frame) });
}

/// # Safety
/// See `Frame`. The pages hold `E`.
unsafe fn write_as<E: Element>(call: &Call, half: Pages, frame: &Frame) {
    /// The features that are rounded at once.
    const RUN: usize = 64;
    let [base, rows, slots] = &call.inputs[..] else { unreachable!("it has three inputs") };
    let result = &call.outputs[0];
    let [count, kv_heads, head_dim] = rows.layout.shape[..] else { unreachable!("the rows have three axes") };
    let [position_stride, feature_stride] = half.strides(head_dim);
    // SAFETY: the caller's. If the result has the base's memory, the planner has made sure that the rows lie elsewhere.
    let (rows, slots) = unsafe {
        if frame.origin::<E>(base) != frame.origin::<E>(result) {
            copy_base::<E>(call, frame);
        }
        let slots = std::slice::from_raw_parts(frame.first::<u32>(slots), count);
        (std::slice::from_raw_parts(frame.first::<f32>(rows), rows.layout.len()), slots)
    };
    let write_head = |head: usize| {
        let mut rounded = [E::default(); RUN];
        for (row, &slot) in rows.chunks_exact(kv_heads * head_dim).zip(slots) {
            let (page, position) = (slot as usize / PAGE, slot as usize % PAGE);
            if page >= result.layout.shape[0] {
                continue;
            }
            let start = (page * kv_heads + head) * PAGE * head_dim + position * position_stride;
            let mut to = frame.first::<E>(result).wrapping_add(start);
            for run in row[head * head_dim..][..head_dim].chunks(RUN) {
                E::round(run, &mut rounded[..run.len()]);
                for &value in &rounded[..run.len()] {
                    // SAFETY: the result is dense, the page is one of its own, and each head has one task.
                    unsafe { to.write(value) };
                    to = to.wrapping_add(feature_stride);
                }
            }
        }
    };
    // Each feature of a key lies in a cache line of its own, so few of them are already worth sharing out.
    if half == Pages::Keys && rows.len() >= SHARED_WRITE {
        team::for_each(kv_heads, write_head);
    } else {
        (0..kv_heads).for_each(write_head);
    }
}

/// Its tasks are a key head and a row, where a row is one query position of one entry. Neighbouring rows of one sequence
/// share their reads of its pages, so the first of such a run does the work of all, and the others' tasks are empty.
pub(super) struct Kernel {
    call: Call,
    options: Attention,
    sizes: PagedSizes,
    isa: Isa,
}

/// What a run is told of its rows.
struct Rows<'a> {
    sizes: PagedSizes,
    sequences: &'a [u32],
    lengths: &'a [u32],
}

impl Rows<'_> {
    fn len(&self) -> usize {
        self.sizes.batch * self.sizes.queries
    }

    fn sequence(&self, row: usize) -> usize {
        (self.sequences[row / self.sizes.queries] as usize).min(self.sizes.sequences - 1)
    }

    /// The keys up to its own. Padding has none.
    fn keys(&self, row: usize) -> usize {
        let PagedSizes { queries, max_keys, .. } = self.sizes;
        (self.lengths[row / queries] as usize).min(max_keys).saturating_sub(queries - 1 - row % queries)
    }

    /// Whether it belongs to the run of the row before it.
    fn continues(&self, row: usize) -> bool {
        let longest_run = TASK_QUERIES.div_ceil(self.sizes.group());
        (1..self.len()).contains(&row)
            && !row.is_multiple_of(longest_run)
            && self.sequence(row) == self.sequence(row - 1)
            && self.keys(row - 1) > 0
            && self.keys(row) == self.keys(row - 1) + 1
    }
}

impl Kernel {
    pub fn new(call: &Call, options: Attention, isa: Isa) -> Self {
        let inputs = PagedInputs::of(&options, &call.inputs).expect("the op has been checked");
        Self { call: call.clone(), options, sizes: PagedSizes::of(&inputs, |input| &input.layout.shape), isa }
    }

    fn scores_len(&self) -> usize {
        let PagedSizes { batch, queries, table_width, .. } = self.sizes;
        TILE.min(batch * queries * self.sizes.group()) * SPAN.min(table_width * PAGE)
    }

    pub fn scratch(&self) -> Need {
        let PagedSizes { batch, queries, kv_heads, .. } = self.sizes;
        Need { bytes_per_task: padded::<f32>(self.scores_len()), tasks: kv_heads * batch * queries }
    }

    /// # Safety
    /// See `Frame`.
    pub unsafe fn run(&self, frame: &Frame) {
        let inputs = PagedInputs::of(&self.options, &self.call.inputs).expect("the op has been checked");
        let sizes = self.sizes;
        // SAFETY: both are dense, with an element for each entry.
        let [sequences, lengths] = [inputs.sequences, inputs.lengths]
            .map(|input| unsafe { std::slice::from_raw_parts(frame.first::<u32>(input), sizes.batch) });
        let rows = Rows { sizes, sequences, lengths };
        let run = |task: usize, scratch: Scratch| {
            let (kv_head, row) = (task / rows.len(), task % rows.len());
            if !rows.continues(row) {
                // SAFETY: the caller's, and each run of rows has one task for each key head.
                unsafe { self.run_task(&inputs, &rows, kv_head, row, frame, scratch) };
            }
        };
        let keys: usize = (0..rows.len()).map(|row| rows.keys(row)).sum();
        if keys * sizes.heads * sizes.head_dim < TASK_WORK / 16 {
            (0..self.scratch().tasks).for_each(|task| run(task, frame.scratch));
        } else {
            frame.scratch.for_each(self.scratch(), run);
        }
    }

    /// # Safety
    /// See `Frame`. No other thread works on this key head and the run of rows that begins at `row`.
    unsafe fn run_task(
        &self,
        inputs: &PagedInputs<&Access>,
        rows: &Rows,
        kv_head: usize,
        row: usize,
        frame: &Frame,
        mut scratch: Scratch,
    ) {
        let sizes = self.sizes;
        let first_head = row * sizes.heads + kv_head * sizes.group();
        let out = frame.first::<f32>(&self.call.outputs[0]).wrapping_add(first_head * sizes.value_dim);
        if rows.keys(row) == 0 {
            // SAFETY: the result is dense, and these are the heads of this task.
            return unsafe { out.write_bytes(0, sizes.group() * sizes.value_dim) };
        }
        let count = 1 + (row + 1..).take_while(|&next| rows.continues(next)).count();
        let first_entry = rows.sequence(row) * sizes.table_width;
        let table = if frame.buffers[inputs.table.buffer].home == Home::Iota {
            Table::From(first_entry)
        } else {
            let entries = frame.first::<u32>(inputs.table).wrapping_add(first_entry);
            // SAFETY: the table is dense, and the sequence is one of its rows.
            Table::Listed(unsafe { std::slice::from_raw_parts(entries, sizes.table_width) })
        };
        // SAFETY: the sinks are dense, with one for each head.
        let sinks = inputs.sinks.map(|sinks| unsafe {
            std::slice::from_raw_parts(frame.first::<f32>(sinks).add(kv_head * sizes.group()), sizes.group())
        });
        let head = Head {
            sizes,
            options: &self.options,
            table,
            kv_head,
            start: rows.keys(row) - 1,
            queries: frame.first::<f32>(inputs.q).wrapping_add(first_head * sizes.head_dim),
            out,
            sinks,
            bias: inputs.bias.map(|bias| Bias {
                start: frame.origin(bias),
                layout: &bias.layout,
                first_row: row,
            }),
        };
        let scores = scratch.take(self.scores_len());
        with_cached!(frame.dtype(inputs.keys), E => {
            let pages = [inputs.keys, inputs.values].map(|pages| frame.first::<E>(pages).cast_const());
            // SAFETY: the pages are dense and hold `E`, no row has more keys than the table has room for, the rows of the
            // result are this task's, and `isa` is one that this CPU has.
            with_simd!(self.isa, S => unsafe { head.attend::<S, E>(pages, count * sizes.group(), scores, self.isa) })
        });
    }
}
