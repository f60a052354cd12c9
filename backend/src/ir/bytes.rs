//! About how much of the heap programs and plans hold. Shapes of very many axes count as the usual ones do.

use super::plan::{Kernel, Loop, Plan};
use super::{Instr, Op, Program};

/// What a vector has allocated, without what its items hold.
pub(crate) fn vec_bytes<T>(items: &Vec<T>) -> usize {
    items.capacity() * size_of::<T>()
}

impl Program {
    pub fn heap_bytes(&self) -> usize {
        let body = |instr: &Instr| match &instr.op {
            Op::ForLoop(for_loop) => for_loop.body.heap_bytes(),
            _ => 0,
        };
        let bodies: usize = self.instrs.iter().map(body).sum();
        vec_bytes(&self.instrs) + vec_bytes(&self.outputs) + vec_bytes(&self.donations) + bodies
    }
}

impl Plan {
    pub fn heap_bytes(&self) -> usize {
        let lists = vec_bytes(&self.buffers)
            + vec_bytes(&self.kernels)
            + vec_bytes(&self.outputs)
            + vec_bytes(&self.results);
        lists + self.kernels.iter().map(of_kernel).sum::<usize>()
    }
}

fn of_kernel(kernel: &Kernel) -> usize {
    let lists = match kernel {
        Kernel::Loops { loops, .. } => vec_bytes(loops),
        Kernel::Call { call, .. } => vec_bytes(&call.inputs) + vec_bytes(&call.outputs),
    };
    lists + kernel.loops().iter().map(of_loop).sum::<usize>()
}

fn of_loop(Loop { loads, scalars, steps, stores, accumulators, .. }: &Loop) -> usize {
    vec_bytes(loads) + vec_bytes(scalars) + vec_bytes(steps) + vec_bytes(stores) + vec_bytes(accumulators)
}
