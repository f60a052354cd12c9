//! A graph as a list: the key under which its plan is cached, and the compiler's input.

use smallvec::SmallVec;

use super::{Composite, DType, Dims, Op, count};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Instr {
    pub op: Op,
    /// Positions of earlier instructions.
    pub inputs: SmallVec<[u32; 4]>,
    pub shape: Dims,
    pub dtype: DType,
    /// The slot of its run-time argument. An input's data is passed in the same slot.
    pub slot: Option<u32>,
}

impl Instr {
    pub fn len(&self) -> usize {
        count(&self.shape)
    }

    pub fn inputs(&self) -> impl Iterator<Item = usize> {
        self.inputs.iter().map(|&input| input as usize)
    }

    pub fn slot(&self) -> usize {
        self.slot.expect("this op takes an argument") as usize
    }
}

/// Instructions in the order in which they were built, which is the order in which they run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Program {
    pub instrs: Vec<Instr>,
    pub outputs: Vec<usize>,
    /// `(output, slot)`: the output may overwrite the input in that slot.
    pub donations: Vec<(usize, usize)>,
}

impl Program {
    /// Drops what the outputs do not need, and renumbers the rest.
    pub fn without_dead_code(self) -> Self {
        let mut live = vec![false; self.instrs.len()];
        self.outputs.iter().for_each(|&output| live[output] = true);
        for (at, instr) in self.instrs.iter().enumerate().rev() {
            if live[at] {
                instr.inputs().for_each(|input| live[input] = true);
            }
        }
        let mut moved = vec![0; live.len()];
        let mut instrs = Vec::new();
        for (at, mut instr) in self.instrs.into_iter().enumerate().filter(|&(at, _)| live[at]) {
            instr.inputs.iter_mut().for_each(|input| *input = moved[*input as usize]);
            moved[at] = instrs.len() as u32;
            instrs.push(instr);
        }
        let outputs = self.outputs.iter().map(|&output| moved[output] as usize).collect();
        Self { instrs, outputs, donations: self.donations }
    }
}

/// What the layers above a device need to know about it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    /// Whether to simplify and fuse.
    pub optimize: bool,
    /// Whether it has kernels for f32 attention and for narrow weights.
    pub kernels: bool,
    /// Whether its matrix product takes 16-bit floats on either side.
    pub half_products: bool,
    /// Whether its sort can stop after the first positions.
    pub partial_sorts: bool,
}

impl Target {
    /// Whether `instr` must be replaced by its definition.
    pub fn lacks(self, instr: &Instr) -> bool {
        match instr.op {
            Op::Composite(Composite::AttentionGrad(kind, _)) if kind.limited => true,
            Op::Composite(
                Composite::Attention(_) | Composite::AttentionGrad(..) | Composite::Linear { .. },
            ) => !self.kernels || instr.dtype != DType::F32,
            Op::Composite(_) => true,
            _ => false,
        }
    }
}
