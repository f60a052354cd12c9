//! The largest values that buffers of indices can hold. An index that cannot be out of range needs no check, and the host need not
//! wait for a plan that has none.

use super::Generator;
use crate::ir::plan::{Access, Action, Kernel, Loop, Routine};
use crate::ir::{Binary, DType, Elementwise, Scalar};

impl Generator<'_> {
    /// Whether all of `indices` are known to be below `size`.
    pub(super) fn is_in_range(&self, indices: &Access, size: usize) -> bool {
        self.largest.get(&indices.buffer).is_some_and(|&largest| largest < size as u64)
    }

    /// Notes what is known of the buffers of u32 that `kernel` writes whole.
    pub(super) fn note_ranges(&mut self, kernel: &Kernel) {
        if let Some(call) = kernel.call()
            && let Routine::ArgSort { axis, .. } = call.routine
        {
            self.note_range(&call.outputs[0], (call.inputs[0].layout.shape[axis] as u64).checked_sub(1));
        }
        for pass in kernel.loops() {
            let largest = self.largest_in_registers(pass);
            for (register, to) in &pass.stores {
                self.note_range(to, largest[*register]);
            }
        }
    }

    fn note_range(&mut self, to: &Access, largest: Option<u64>) {
        let buffer = &self.buffers[to.buffer];
        match largest.filter(|_| buffer.dtype == DType::U32 && to.is_whole(buffer.len)) {
            Some(largest) => self.largest.insert(to.buffer, largest),
            None => self.largest.remove(&to.buffer),
        };
    }

    fn largest_in_registers(&self, pass: &Loop) -> Vec<Option<u64>> {
        let constant = |register: usize| match pass.steps[register].action {
            Action::Const(bits) => u64::try_from(Scalar::decode(bits, DType::U32).to_int()).ok(),
            _ => None,
        };
        let mut largest: Vec<Option<u64>> = Vec::new();
        for (register, step) in pass.steps.iter().enumerate() {
            largest.push(match &step.action {
                _ if step.dtype != DType::U32 => None,
                Action::Const(_) => constant(register),
                &Action::Load(load) => self.largest.get(&pass.loads[load].buffer).copied(),
                Action::Apply(Elementwise::Binary(Binary::Min), inputs) => {
                    inputs.iter().filter_map(|&input| largest[input]).min()
                }
                Action::Apply(Elementwise::Binary(Binary::Div), inputs) => largest[inputs[0]]
                    .zip(constant(inputs[1]))
                    .and_then(|(dividend, divisor)| dividend.checked_div(divisor)),
                _ => None,
            });
        }
        largest
    }
}
