//! Dot products with one left operand, such as those of queries, keys and values, or a gate and what it scales.
//!
//! They run as one product: the left operand is quantized once, and a task takes its share of the columns of each in turn.

use super::blocking::{INTEGER_COLS, Route};
use super::{Matmul, Narrow, Task};
use crate::backend::cpu::chunk::nth_chunk;
use crate::backend::cpu::scratch::Need;
use crate::backend::cpu::{Frame, team};
use crate::backend::footprint::{Extent, Footprint};
use crate::ir::plan::{Access, Kernel, Plan};

/// What a kernel touches.
struct Touch<'a> {
    access: &'a Access,
    is_written: bool,
    /// Whether each task touches just the elements of its own tile.
    is_by_tile: bool,
}

fn touches(kernel: &Kernel) -> Vec<Touch<'_>> {
    let Kernel::Call { call, epilogue } = kernel else { unreachable!("a product is a call") };
    let len = call.outputs[0].layout.len();
    let tiled = |access, is_written| Touch { access, is_written, is_by_tile: Access::is_whole(access, len) };
    let operands = call.inputs.iter().map(|access| Touch { access, is_written: false, is_by_tile: false });
    let loads = epilogue.iter().flat_map(|pass| &pass.loads).map(|load| tiled(load, false));
    let stores = epilogue.iter().flat_map(|pass| &pass.stores).map(|(_, to)| to);
    operands.chain(loads).chain(stores.chain(&call.outputs).map(|to| tiled(to, true))).collect()
}

pub(in crate::backend::cpu) fn are_siblings(
    first: (&Matmul<f32>, &Kernel),
    second: (&Matmul<f32>, &Kernel),
    plan: &Plan,
) -> bool {
    let suits = |(product, kernel): (&Matmul<f32>, &Kernel)| {
        #[cfg(feature = "blas")]
        if product.blas.is_some() {
            return false;
        }
        product.blocking.route == Route::Dots
            && product.c.count() == 1
            && product.c.cols >= INTEGER_COLS
            && kernel.loops().iter().all(|pass| pass.accumulators.is_empty())
    };
    let footprint = |touch: &Touch| {
        let extents = Vec::from_iter(Extent::of(&plan.buffers[touch.access.buffer], &plan.results));
        match touch.is_written {
            true => Footprint { written: extents, read: Vec::new() },
            false => Footprint { read: extents, written: Vec::new() },
        }
    };
    // They may meet where one task does both things to each element, in the plan's order.
    let is_safe = |a: &Touch, b: &Touch| {
        let [one, other] = [a, b].map(|touch| &plan.buffers[touch.access.buffer]);
        let are_alike =
            first.0.c.cols == second.0.c.cols && (one.home, one.dtype) == (other.home, other.dtype);
        are_alike && a.is_by_tile && b.is_by_tile || !footprint(a).meets(&footprint(b))
    };
    suits(first)
        && suits(second)
        && first.0.blocking.rows == second.0.blocking.rows
        && first.1.reads().next() == second.1.reads().next()
        && touches(first.1).iter().all(|a| touches(second.1).iter().all(|b| is_safe(a, b)))
}

/// Each product comes with the offset of its workspace. `need` is enough for the tasks of all.
///
/// # Safety
/// See `Frame`. Each two of the products, in their order, `are_siblings`.
pub(in crate::backend::cpu) unsafe fn run_siblings<'a>(
    products: impl Iterator<Item = (&'a Matmul<f32>, usize)> + Clone + Sync,
    need: Need,
    frame: &Frame,
) {
    let encoding = |product: &Matmul<f32>| product.narrow.as_ref().and_then(Narrow::encoding);
    // Where the first product of the same encoding has prepared the left operand.
    let prepared = |product: &Matmul<f32>| {
        let first = products.clone().find(|(other, _)| encoding(other) == encoding(product));
        first.map_or(0, |(first, offset)| offset + first.shared_a)
    };
    let frame_at = |offset: usize| Frame { workspace: frame.workspace.wrapping_add(offset), ..*frame };
    let (mut down, mut across) = (1, 1);
    for (product, offset) in products.clone() {
        if prepared(product) == offset + product.shared_a {
            // SAFETY: the caller's.
            unsafe { product.prepare_dots(&frame_at(offset)) };
        }
        down = product.c.rows.div_ceil(product.blocking.rows);
        across = across.max(product.c.cols.div_ceil(product.blocking.cols_for(team::threads)));
    }
    frame.scratch.for_each(Need { tasks: down * across, ..need }, |index, scratch| {
        for (product, offset) in products.clone() {
            let share = product.c.cols.div_ceil(across).next_multiple_of(INTEGER_COLS);
            let task = Task {
                batch: 0,
                rows: nth_chunk(index / across, product.blocking.rows, product.c.rows),
                cols: nth_chunk(index % across, share, product.c.cols),
                ks: 0..product.a.cols,
            };
            if !task.cols.is_empty() {
                // SAFETY: each tile has one task, and what another product touches of it, the same task does.
                // Dot products read nothing of their workspace but the prepared operand.
                unsafe {
                    product.tile(
                        &frame_at(prepared(product) - product.shared_a),
                        &task,
                        None,
                        0,
                        None,
                        scratch,
                    );
                    product.finish(&frame_at(offset), task, scratch);
                }
            }
        }
    });
}
