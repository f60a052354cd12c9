//! Updates of a part of an input, which write only that part if the input is donated.

use rustc_hash::FxHashMap;

use crate::ir::Layout;
use crate::ir::plan::{Access, Action, Buffer, Call, Home, Kernel, Loop, Plan, Routine, Step};

/// Where an overwrite puts its values.
pub(super) fn places(call: &Call, axis: usize, start: usize) -> Access {
    let (values, result) = (&call.inputs[1], &call.outputs[0]);
    let mut places =
        result.with_layout(Layout { shape: values.layout.shape.clone(), ..result.layout.clone() });
    places.shifts.push((start as u32, result.layout.strides[axis]));
    places
}

pub(super) fn copying(from: &Access, to: Access, buffers: &[Buffer]) -> Loop {
    Loop {
        len: from.layout.len(),
        loads: vec![from.clone()],
        steps: vec![Step { action: Action::Load(0), dtype: buffers[from.buffer].dtype }],
        stores: vec![(0, to)],
        ..Loop::default()
    }
}

/// Whether its result is a whole input with a part changed. The run copies that input first, unless it is donated.
pub(super) fn updates_an_input(call: &Call, buffers: &[Buffer]) -> bool {
    let (base, result) = (&buffers[call.inputs[0].buffer], &buffers[call.outputs[0].buffer]);
    matches!((base.home, result.home), (Home::Input(_), Home::Result(_))) && call.inputs[0].is_whole(base.len)
}

/// The kernels with their numbers, but for those that overwrite a part of an input, and `Schedule::copies` for these.
pub(super) fn without_overwrites(plan: &Plan, reads: &[usize]) -> (Vec<(usize, Kernel)>, Vec<[usize; 2]>) {
    let can_fail = |kernel: &Kernel| kernel.call().is_some_and(|call| call.routine.can_fail());
    let last_check = plan.kernels.iter().rposition(can_fail);
    let is_whole = |access: &Access| access.is_whole(plan.buffers[access.buffer].len);
    let mut kernels = Vec::<(usize, Kernel)>::new();
    let mut copies = Vec::new();
    // The position in `kernels` of the one that writes each buffer, unless several do.
    let mut writers = FxHashMap::<usize, Option<usize>>::default();
    for (number, kernel) in plan.kernels.iter().enumerate() {
        let mut kernel = kernel.clone();
        if let Some(call @ &Call { routine: Routine::Overwrite { axis, start }, .. }) = kernel.call()
            && let [base, values, result] = [&call.inputs[0], &call.inputs[1], &call.outputs[0]]
            && updates_an_input(call, &plan.buffers)
            && values.layout.len() > 0
        {
            copies.push([base.buffer, result.buffer]);
            let places = places(call, axis, start);
            let is_private = reads[base.buffer] == 1 && reads[values.buffer] == 1 && is_whole(values);
            let writer = writers.get(&values.buffer).copied().flatten();
            let writer = writer.filter(|&at| is_private && last_check < Some(kernels[at].0));
            if writer.is_some_and(|at| redirect(&mut kernels[at].1, values, &places, &plan.buffers)) {
                continue;
            }
            kernel = Kernel::Loops { rows: 1, loops: vec![copying(values, places, &plan.buffers)] };
        }
        if let Some(call @ Call { routine: Routine::WritePages(_), .. }) = kernel.call()
            && updates_an_input(call, &plan.buffers)
        {
            copies.push([call.inputs[0].buffer, call.outputs[0].buffer]);
        }
        for buffer in kernel.written() {
            writers.entry(buffer).and_modify(|writer| *writer = None).or_insert(Some(kernels.len()));
        }
        kernels.push((number, kernel));
    }
    (kernels, copies)
}

/// Whether `kernel` could be made to store `values` in `places`.
fn redirect(kernel: &mut Kernel, values: &Access, places: &Access, buffers: &[Buffer]) -> bool {
    let loops = match kernel {
        Kernel::Loops { loops, .. } => &mut loops[..],
        Kernel::Call { epilogue: Some(pass), .. } => std::slice::from_mut(pass),
        Kernel::Call { call, epilogue } => {
            let is_product = matches!(call.routine, Routine::Matmul(_));
            *epilogue = is_product.then(|| copying(values, places.clone(), buffers));
            return is_product;
        }
    };
    let mut stores = loops.iter_mut().flat_map(|pass| &mut pass.stores).map(|(_, to)| to);
    let store = stores.find(|to| to.buffer == values.buffer && to.is_whole(values.layout.len()));
    store.map(|to| *to = places.clone()).is_some()
}
