//! Resolves views into layouts, and every other op into a value that a kernel can compute.
//!
//! Each instruction becomes an access. That has the instruction's elements in their order, but after a reshape of
//! images it may have more axes (see `order`). `shaped` then gives the instruction's own.

mod assemble;
mod calls;
mod first_layer;
mod for_loop;
mod numerical;
mod order;
mod reduce;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::{SmallVec, smallvec};

use super::value::{Kind, Lowered, Value};
use crate::ir::plan::{Access, Routine};
use crate::ir::{DType, Dims, Instr, Layout, Op, Origin, Program, Scalar, Target, View, count};

/// Each slice of a slice adds a run-time offset. After this many the data is copied, so that planning stays linear.
const MAX_SHIFTS: usize = 16;

/// Those of an instruction: one, unless it is a tuple.
type Results = SmallVec<[Access; 1]>;

pub(super) fn lower(program: &Program, target: Target) -> Lowered {
    let mut lowering = Lowering::new(target);
    lowering.lowered.values.reserve(program.instrs.len());
    let mut results: Vec<Results> = Vec::with_capacity(program.instrs.len());
    for (instr, used) in program.instrs.iter().zip(results_in_use(program)) {
        lowering.origin = instr.origin;
        results.push(if let Op::Output(index) = instr.op {
            smallvec![results[instr.inputs[0] as usize][index].clone()]
        } else {
            let operand = |at: usize| Operand { access: &results[at][0], shape: &program.instrs[at].shape };
            lowering.instr(instr, &instr.inputs().map(operand).collect::<SmallVec<[_; 4]>>(), used)
        });
    }
    for &at in &program.outputs {
        lowering.origin = program.instrs[at].origin;
        let shaped = lowering.shaped(Operand { access: &results[at][0], shape: &program.instrs[at].shape });
        let output = lowering.in_memory(&shaped);
        lowering.lowered.outputs.push(output);
    }
    lowering.lowered
}

/// For each instruction, how many of its results there are up to the last that is read.
fn results_in_use(program: &Program) -> Vec<usize> {
    let mut used = vec![1; program.instrs.len()];
    for instr in &program.instrs {
        if let Op::Output(index) = instr.op {
            let tuple = instr.inputs[0] as usize;
            used[tuple] = used[tuple].max(index + 1);
        }
    }
    used
}

/// An input of an instruction.
#[derive(Clone, Copy)]
struct Operand<'a> {
    access: &'a Access,
    shape: &'a [usize],
}

impl Operand<'_> {
    fn is_shaped(self) -> bool {
        self.access.layout.shape[..] == *self.shape
    }
}

struct Lowering {
    lowered: Lowered,
    target: Target,
    /// That of the current instruction.
    origin: Origin,
    /// Copies and widenings by their source and their type, so that the forward and the backward pass share them.
    copies: FxHashMap<(Access, DType), Access>,
    /// Likewise padded images, by their source, the zeros before it and their shape.
    padded_images: FxHashMap<(Access, Dims, Dims), Access>,
    /// What each result of `Op::ViewAdjoint` was made of.
    adjoints: FxHashMap<Access, assemble::Adjoint>,
    /// The buffers whose axes lie in an order of the compiler's choice.
    reordered: FxHashSet<usize>,
    /// The maps that read no whole array, and so are as quick in any order, with the depths of their expressions.
    orderless: FxHashMap<usize, usize>,
}

impl Lowering {
    fn new(target: Target) -> Self {
        Self {
            lowered: Lowered::default(),
            target,
            origin: Origin::default(),
            copies: FxHashMap::default(),
            padded_images: FxHashMap::default(),
            adjoints: FxHashMap::default(),
            reordered: FxHashSet::default(),
            orderless: FxHashMap::default(),
        }
    }

    fn instr(&mut self, instr: &Instr, operands: &[Operand], used_results: usize) -> Results {
        let shape = &instr.shape[..];
        let dtype = instr.dtype;
        let from_nothing = operands.first().is_some_and(|first| count(first.shape) == 0);
        smallvec![match instr.op {
            _ if instr.len() == 0 => self.filled(Scalar::Int(0), shape, dtype),
            Op::Reduce(op, _) if from_nothing => self.filled(op.identity(dtype), shape, dtype),
            Op::ViewAdjoint(_) | Op::Matmul(_) if from_nothing => self.filled(Scalar::Int(0), shape, dtype),
            Op::Map(op) => self.map(op, operands, shape, dtype),
            Op::Reduce(op, ref axes) => self.reduce(op, axes, operands[0], shape),
            Op::View(View::Reshape) => self.reshape(operands[0].access, shape),
            Op::Alias | Op::Detach | Op::Recompute => operands[0].access.clone(),
            Op::Fence => self.fence(operands[0].access),
            _ => {
                let inputs: Vec<Access> = operands.iter().map(|&operand| self.shaped(operand)).collect();
                match instr.op {
                    Op::Composite(ref op) => return self.composite(op, &inputs, instr, used_results),
                    Op::ForLoop(ref for_loop) => return self.for_loop(for_loop, &inputs, instr.slot()),
                    _ => self.primitive(instr, &inputs),
                }
            }
        }]
    }

    fn primitive(&mut self, instr: &Instr, inputs: &[Access]) -> Access {
        let shape = &instr.shape[..];
        let dtype = instr.dtype;
        match instr.op {
            Op::Input(ref strides) => {
                let layout = Layout { shape: instr.shape.clone(), strides: strides.clone(), offset: 0 };
                let len = layout.extent().1 as usize + 1;
                self.push(Kind::Input(instr.slot()), &[len], dtype).with_layout(layout)
            }
            Op::Const(bits) => self.uniform(Kind::Const(bits), shape, dtype),
            Op::Scalar => self.uniform(Kind::Scalar(instr.slot()), shape, dtype),
            Op::Iota => self.push(Kind::Iota, shape, dtype),
            Op::View(ref view) => self.view(&inputs[0], view, shape, instr.slot),
            Op::ViewAdjoint(ref view) => self.view_adjoint(&inputs[0], view, instr),
            Op::AddN => self.add_n(inputs, instr),
            Op::Concat { axis } => self.concat(inputs, axis, instr),
            Op::Matmul(types) => self.matmul(inputs, shape, types),
            Op::Decode(encoding) => {
                let blocks = self.contiguous(&inputs[0]);
                self.call(Routine::Decode(encoding), &[blocks], instr)
            }
            Op::Gather { axis } => self.call(Routine::Gather { axis, site: instr.slot() }, inputs, instr),
            Op::Scatter { axis, reduce } => {
                self.call(Routine::Scatter { axis, reduce, site: instr.slot() }, inputs, instr)
            }
            Op::Overwrite { axis } => {
                self.call(Routine::Overwrite { axis, start: instr.slot() }, inputs, instr)
            }
            Op::Recurrence => self.call(Routine::Recurrence, inputs, instr),
            Op::CumSum { axis } => self.call(Routine::CumSum { axis }, inputs, instr),
            Op::ArgSort { axis, descending } => {
                self.call(Routine::ArgSort { axis, descending }, inputs, instr)
            }
            Op::Numerical(op) => self.numerical(op, inputs, instr),
            Op::Host => self.call(Routine::Host { slot: instr.slot() }, inputs, instr),
            Op::RequireFinite => self.call(Routine::RequireFinite, inputs, instr),
            Op::Check(requirement) => {
                self.call(Routine::Check { requirement, site: instr.slot() }, inputs, instr)
            }
            Op::Map(_) | Op::Reduce(..) | Op::Composite(_) | Op::ForLoop(_) | Op::Output(_) => {
                unreachable!("it is lowered apart")
            }
            Op::Alias | Op::Detach | Op::Recompute | Op::Fence => unreachable!("it computes nothing"),
        }
    }

    fn next_buffer(&self) -> usize {
        self.lowered.values.len()
    }

    fn dtype(&self, access: &Access) -> DType {
        self.lowered.values[access.buffer].dtype
    }

    fn is_generated(&self, access: &Access) -> bool {
        self.lowered.values[access.buffer].is_generated()
    }

    fn push(&mut self, kind: Kind, shape: &[usize], dtype: DType) -> Access {
        self.lowered.values.push(Value {
            kind,
            len: count(shape),
            dtype,
            origin: self.origin,
            is_weights: false,
        });
        Access::dense(self.next_buffer() - 1, shape)
    }

    fn uniform(&mut self, kind: Kind, shape: &[usize], dtype: DType) -> Access {
        let one = self.push(kind, &[], dtype);
        one.with_layout(one.layout.expand(shape))
    }

    fn filled(&mut self, value: Scalar, shape: &[usize], dtype: DType) -> Access {
        self.uniform(Kind::Const(value.encode(dtype)), shape, dtype)
    }

    /// The same elements, row-major.
    fn copy(&mut self, source: &Access) -> Access {
        let key = (source.clone(), self.dtype(source));
        if let Some(copy) = self.copies.get(&key) {
            return copy.clone();
        }
        let copy = self.push(Kind::Map(None, smallvec![source.clone()]), &source.layout.shape, key.1);
        self.copies.insert(key, copy.clone());
        copy
    }

    fn contiguous(&mut self, access: &Access) -> Access {
        if access.layout.is_contiguous() && !self.is_generated(access) {
            access.clone()
        } else {
            self.copy(access)
        }
    }

    /// The same elements with memory behind them, which only loops can do without.
    fn in_memory(&mut self, access: &Access) -> Access {
        if !self.is_generated(access) {
            return access.clone();
        }
        let copy = self.copy(&without_broadcast(access));
        copy.with_layout(copy.layout.expand(&access.layout.shape))
    }

    fn fence(&mut self, source: &Access) -> Access {
        let source = self.lowered.unfenced(source);
        let value = &self.lowered.values[source.buffer];
        if value.is_generated() {
            return source;
        }
        let fence = self.push(Kind::Fence(source.buffer), &[value.len], value.dtype);
        if self.reordered.contains(&source.buffer) {
            self.reordered.insert(fence.buffer);
        }
        Access { buffer: fence.buffer, ..source }
    }

    fn view(&mut self, source: &Access, view: &View, shape: &[usize], slot: Option<u32>) -> Access {
        if slot.is_some() && source.shifts.len() == MAX_SHIFTS {
            let copy = self.copy(source);
            return self.view(&copy, view, shape, slot);
        }
        let Some(layout) = source.layout.view(view, shape) else {
            return Access::dense(self.copy(source).buffer, shape);
        };
        let mut viewed = source.with_layout(layout);
        if let (View::Slice { axis, .. }, Some(slot)) = (view, slot) {
            viewed.shifts.push((slot, source.layout.strides[*axis]));
        }
        viewed
    }
}

/// With size 1 on each axis along which it repeats.
fn without_broadcast(access: &Access) -> Access {
    let shape = access.layout.axes().map(|(size, stride)| if stride == 0 { 1 } else { size }).collect();
    access.with_layout(Layout { shape, ..access.layout.clone() })
}
