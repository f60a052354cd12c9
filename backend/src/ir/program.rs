//! A graph as a list: the key under which its plan is cached, and the compiler's input.

use std::hash::{Hash, Hasher};

use smallvec::SmallVec;

use super::{DType, Dims, Op, TypeRef, count};

/// The position in the captured program of the instruction that something came from, by which a profile finds its line.
///
/// All are equal, so that it keeps no two instructions from being merged.
#[derive(Clone, Copy, Debug, Default, Eq)]
pub struct Origin(pub u32);

impl PartialEq for Origin {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Hash for Origin {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Instr {
    pub op: Op,
    /// Positions of earlier instructions.
    pub inputs: SmallVec<[u32; 4]>,
    pub shape: Dims,
    pub dtype: DType,
    /// The slot of its run-time argument. An input's data is passed in the same slot.
    pub slot: Option<u32>,
    pub origin: Origin,
}

/// By hand, since a `SmallVec` clones its items one by one.
impl Clone for Instr {
    fn clone(&self) -> Self {
        let (inputs, shape) = (SmallVec::from_slice(&self.inputs), Dims::from_slice(&self.shape));
        Self { op: self.op.clone(), inputs, shape, ..*self }
    }
}

impl Instr {
    pub fn type_ref(&self) -> TypeRef<'_> {
        TypeRef { shape: &self.shape, dtype: self.dtype }
    }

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
pub struct Program {
    pub instrs: Vec<Instr>,
    pub outputs: Vec<usize>,
    /// `(output, slot)`: the output may overwrite the input in that slot.
    pub donations: Vec<(usize, usize)>,
}

impl Program {
    /// In a debug build, panics unless every instruction has the type that its op gives it. `pass` has made the program.
    pub fn verified(self, pass: &str) -> Self {
        if cfg!(debug_assertions)
            && let Err(problem) = self.verify()
        {
            panic!("the pass `{pass}` has made a wrong program: {problem}");
        }
        self
    }

    fn verify(&self) -> Result<(), String> {
        let is_tuple = |at: usize| self.instrs[at].op.is_tuple();
        if self.outputs.iter().any(|&output| output >= self.instrs.len() || is_tuple(output)) {
            return Err("an output is no tensor".to_owned());
        }
        for (at, instr) in self.instrs.iter().enumerate() {
            self.verify_instr(at).map_err(|problem| format!("%{at} = {}: {problem}", instr.op.name()))?;
        }
        Ok(())
    }

    fn verify_instr(&self, at: usize) -> Result<(), &'static str> {
        let instr = &self.instrs[at];
        let types = |of: &Instr| of.inputs().map(|input| self.instrs[input].type_ref()).collect::<Vec<_>>();
        if instr.inputs().any(|input| input >= at) {
            return Err("an input comes later");
        }
        if instr.op.takes_argument() && instr.slot.is_none() {
            return Err("it lacks its run-time argument");
        }
        let is_output = matches!(instr.op, Op::Output(_));
        if instr.inputs().any(|input| self.instrs[input].op.is_tuple() != is_output) {
            return Err("only `Output` reads a tuple, and nothing else");
        }
        instr.op.infer(&types(instr), Some(instr.type_ref()))?;
        if let Op::Output(index) = instr.op {
            let tuple = &self.instrs[instr.inputs[0] as usize];
            if tuple.op.infer_output(index, &types(tuple))?.as_ref() != instr.type_ref() {
                return Err("it is not of that result's type");
            }
        }
        Ok(())
    }

    /// Drops what the outputs do not need, and renumbers the rest.
    pub fn without_dead_code(self) -> Self {
        let mut live = vec![false; self.instrs.len()];
        self.outputs.iter().for_each(|&output| live[output] = true);
        for (at, instr) in self.instrs.iter().enumerate().rev() {
            if live[at] {
                instr.inputs().for_each(|input| live[input] = true);
            }
        }
        let mut moved: Vec<u32> = Vec::with_capacity(live.len());
        let (mut instrs, mut kept) = (self.instrs, 0);
        instrs.retain_mut(|instr| {
            let is_live = live[moved.len()];
            instr.inputs.iter_mut().for_each(|input| *input = moved[*input as usize]);
            moved.push(kept);
            kept += u32::from(is_live);
            is_live
        });
        let outputs = self.outputs.iter().map(|&output| moved[output] as usize).collect();
        Self { instrs, outputs, donations: self.donations }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ir::{Binary, Elementwise, ProductTypes, Reduction, View};

    fn instr(op: Op, inputs: &[u32], shape: &[usize], dtype: DType) -> Instr {
        Instr { op, inputs: inputs.into(), shape: shape.into(), dtype, slot: None, origin: Origin(0) }
    }

    #[test]
    fn the_verifier_refuses_an_instruction_of_the_wrong_type() {
        use DType::{BF16, Bool, F32};
        let less = Op::Map(Elementwise::Binary(Binary::Lt));
        let matmul = Op::Matmul(ProductTypes::of(F32));
        let sum = Op::Reduce(Reduction::Sum, [1][..].into());
        let cases = [
            (instr(less.clone(), &[0, 0], &[2, 3], Bool), true),
            (instr(less.clone(), &[0, 0], &[2, 3], F32), false),
            (instr(less.clone(), &[0, 1], &[3, 3], Bool), false),
            (instr(less, &[0, 3], &[2, 3], Bool), false),
            (instr(matmul.clone(), &[0, 1], &[2, 3], F32), true),
            (instr(matmul.clone(), &[1, 0], &[3, 3], F32), false),
            (instr(matmul, &[0, 2], &[2, 3], F32), false),
            (instr(sum.clone(), &[0], &[2, 1], F32), true),
            (instr(sum, &[0], &[2], F32), false),
            (instr(Op::View(View::Reshape), &[0], &[5], F32), false),
            (instr(Op::View(View::Narrow { axis: 1, start: 1 }), &[0], &[2, 2], F32), true),
            (instr(Op::View(View::Narrow { axis: 1, start: 2 }), &[0], &[2, 2], F32), false),
            (instr(Op::View(View::Slice { axis: 1, step: 1 }), &[0], &[2, 2], F32), false),
            (instr(Op::Output(0), &[0], &[2, 3], F32), false),
        ];
        for (last, is_right) in cases {
            let operands = [([2, 3], F32), ([3, 3], F32), ([3, 3], BF16)];
            let mut instrs = operands.map(|(shape, dtype)| instr(Op::Const(0), &[], &shape, dtype)).to_vec();
            instrs.push(last.clone());
            let program = Program { instrs, outputs: vec![3], donations: vec![] };
            assert_eq!(program.verify().is_ok(), is_right, "{last:?}");
        }
    }
}
