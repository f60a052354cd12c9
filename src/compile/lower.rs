//! Resolves views into layouts, and every other op into a value that a kernel can compute.

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::smallvec;

use super::value::{Kind, Lowered, Part, Value};
use crate::ir::plan::{Access, Along, Call, Routine};
use crate::ir::{
    Composite, DType, Dims, Elementwise, Instr, Layout, Op, Program, Reduction, Scalar, Target, View, blocks,
    count,
};

/// Each slice of a slice adds a run-time offset. After this many the data is copied, so that planning stays linear.
const MAX_SHIFTS: usize = 16;

pub(super) fn lower(program: &Program, target: Target) -> Lowered {
    let mut lowering = Lowering {
        half_products: target.half_products,
        partial_sorts: target.partial_sorts,
        ..Lowering::default()
    };
    let mut accesses: Vec<Access> = Vec::with_capacity(program.instrs.len());
    for instr in &program.instrs {
        let inputs = instr.inputs().map(|input| accesses[input].clone()).collect();
        accesses.push(lowering.instr(instr, inputs));
    }
    lowering.lowered.outputs = program.outputs.iter().map(|&at| lowering.in_memory(&accesses[at])).collect();
    lowering.lowered
}

#[derive(Default)]
struct Lowering {
    lowered: Lowered,
    half_products: bool,
    partial_sorts: bool,
    /// One call serves all three gradients of an attention.
    attention_grads: FxHashMap<(Routine, Vec<Access>), Vec<Access>>,
    /// The copies made for reshapes, so that the forward and the backward pass share them.
    copies: FxHashMap<Access, Access>,
    /// The results of `Op::ViewAdjoint`.
    spreads: FxHashSet<Access>,
}

impl Lowering {
    fn instr(&mut self, instr: &Instr, mut inputs: Vec<Access>) -> Access {
        let shape = &instr.shape[..];
        let dtype = instr.dtype;
        if instr.len() == 0 {
            return self.filled(Scalar::Int(0), shape, dtype);
        }
        let from_nothing = inputs.first().is_some_and(|input| input.layout.len() == 0);
        match instr.op {
            Op::Input(ref strides) => {
                let layout = Layout { shape: instr.shape.clone(), strides: strides.clone(), offset: 0 };
                let len = layout.extent().1 as usize + 1;
                self.push(Kind::Input(instr.slot()), &[len], dtype).with_layout(layout)
            }
            Op::Const(bits) => self.uniform(Kind::Const(bits), shape, dtype),
            Op::Scalar => self.uniform(Kind::Scalar(instr.slot()), shape, dtype),
            Op::Iota => self.push(Kind::Iota, shape, dtype),
            Op::Map(op) => {
                let sources =
                    inputs.iter().map(|input| input.with_layout(input.layout.expand(shape))).collect();
                self.push(Kind::Map(Some(op), sources), shape, dtype)
            }
            Op::Reduce(op, _) if from_nothing => self.filled(op.identity(dtype), shape, dtype),
            Op::ViewAdjoint(_) | Op::Matmul if from_nothing => self.filled(Scalar::Int(0), shape, dtype),
            Op::Reduce(op, ref axes) => self.reduce(op, axes.start, axes.end, inputs.remove(0), instr),
            Op::View(ref view) => self.view(&inputs[0], view, shape, instr.slot),
            Op::ViewAdjoint(ref view) => self.spread(&inputs[0], view, instr),
            Op::AddN => self.add_n(&inputs, instr),
            Op::Concat { axis } => self.concat(inputs, axis, instr),
            Op::Matmul => {
                if let [Some(a), Some(b)] = [0, 1].map(|side| self.halves_behind(&inputs[side])) {
                    inputs = vec![a, b];
                }
                // Tensor cores gain more than laying the windows out costs.
                if self.lowered.values[inputs[1].buffer].dtype == dtype {
                    inputs[1] = self.windows_behind(&inputs[1]).unwrap_or_else(|| inputs[1].clone());
                }
                self.call(Routine::Matmul, &inputs, instr)
            }
            Op::Gather { axis } => self.call(Routine::Gather { axis, site: instr.slot() }, &inputs, instr),
            Op::Scatter { axis, add } => {
                self.call(Routine::Scatter { axis, add, site: instr.slot() }, &inputs, instr)
            }
            Op::Overwrite { axis } => {
                self.call(Routine::Overwrite { axis, start: instr.slot() }, &inputs, instr)
            }
            Op::Recurrence => self.call(Routine::Recurrence, &inputs, instr),
            Op::CumSum { axis } => self.call(Routine::CumSum { axis }, &inputs, instr),
            Op::ArgSort { axis, descending } => {
                let sorted = if self.partial_sorts { shape } else { &inputs[0].layout.shape };
                let routine = Routine::ArgSort { axis, descending };
                let mut order =
                    self.call_into(routine, &inputs, vec![Layout::dense(sorted)], dtype).remove(0);
                order.layout.shape[axis] = shape[axis];
                order
            }
            Op::Host => self.call(Routine::Host { slot: instr.slot() }, &inputs, instr),
            Op::RequireFinite => self.call(Routine::RequireFinite, &inputs, instr),
            Op::Alias | Op::Detach | Op::Recompute => inputs.remove(0),
            Op::Fence => self.fence(&inputs[0]),
            Op::Composite(Composite::Attention(kind)) => {
                // Laid out like the queries, so that merging the heads copies nothing.
                let layout = ordered_like(&inputs[0].layout, shape);
                self.call_into(Routine::Attention(kind), &inputs, vec![layout], dtype).remove(0)
            }
            Op::Composite(Composite::AttentionGrad(kind, part)) => {
                let key = (Routine::AttentionGrad(kind), inputs);
                if let Some(grads) = self.attention_grads.get(&key) {
                    return grads[part].clone();
                }
                let layouts = key.1[1..4].iter().map(|x| ordered_like(&x.layout, &x.layout.shape)).collect();
                let grads = self.call_into(key.0, &key.1, layouts, dtype);
                self.attention_grads.entry(key).or_insert(grads)[part].clone()
            }
            Op::Composite(Composite::Linear { transposed }) => {
                let weights = self.linear_weights(&inputs[1], transposed);
                let depth = weights.layout.shape[0];
                let cols = weights.layout.shape[1];
                let rows = self.view(&inputs[0], &View::Reshape, &[instr.len() / cols, depth], None);
                let rows = self.halves_behind(&rows).unwrap_or(rows);
                let layouts = vec![Layout::dense(&[instr.len() / cols, cols])];
                Access::dense(
                    self.call_into(Routine::Matmul, &[rows, weights], layouts, dtype)[0].buffer,
                    shape,
                )
            }
            Op::Composite(other) => unreachable!("{other:?} has no kernel"),
        }
    }

    fn next_buffer(&self) -> usize {
        self.lowered.values.len()
    }

    fn push(&mut self, kind: Kind, shape: &[usize], dtype: DType) -> Access {
        self.lowered.values.push(Value { kind, len: count(shape), dtype });
        Access::dense(self.next_buffer() - 1, shape)
    }

    fn uniform(&mut self, kind: Kind, shape: &[usize], dtype: DType) -> Access {
        let one = self.push(kind, &[], dtype);
        one.with_layout(one.layout.expand(shape))
    }

    fn filled(&mut self, value: Scalar, shape: &[usize], dtype: DType) -> Access {
        self.uniform(Kind::Const(value.encode(dtype)), shape, dtype)
    }

    fn copy(&mut self, source: &Access) -> Access {
        if let Some(copy) = self.copies.get(source) {
            return copy.clone();
        }
        let dtype = self.lowered.values[source.buffer].dtype;
        let copy = self.push(Kind::Map(None, smallvec![source.clone()]), &source.layout.shape, dtype);
        self.copies.insert(source.clone(), copy.clone());
        copy
    }

    /// The same elements with memory behind them, which only loops can do without.
    fn in_memory(&mut self, access: &Access) -> Access {
        if !self.lowered.values[access.buffer].is_generated() {
            return access.clone();
        }
        let shape = access.layout.axes().map(|(size, stride)| if stride == 0 { 1 } else { size }).collect();
        let copy = self.copy(&access.with_layout(Layout { shape, ..access.layout.clone() }));
        copy.with_layout(copy.layout.expand(&access.layout.shape))
    }

    /// The 16-bit floats that an operand of a product was cast from, where the product can take those.
    fn halves_behind(&mut self, operand: &Access) -> Option<Access> {
        let values = &self.lowered.values;
        let mapped = |access: &Access, by: Option<Elementwise>| match &values[access.buffer].kind {
            Kind::Map(op, sources) if *op == by && values[access.buffer].dtype == DType::F32 => {
                Some(sources[0].clone())
            }
            _ => None,
        };
        // A reshape may have put a copy in between.
        let copied = mapped(operand, None);
        let halves = mapped(copied.as_ref().unwrap_or(operand), Some(Elementwise::Cast))?;
        if !self.half_products || !matches!(values[halves.buffer].dtype, DType::F16 | DType::BF16) {
            return None;
        }
        let mut buffer =
            if self.lowered.is_aligned(&halves) { halves.buffer } else { self.copy(&halves).buffer };
        if let Some(copied) = copied {
            buffer = self.copy(&Access { buffer, ..copied }).buffer;
        }
        Some(Access { buffer, ..operand.clone() })
    }

    /// If `matrices` are a copy of overlapping windows, as in a convolution: those, for the product to pack itself.
    fn windows_behind(&self, matrices: &Access) -> Option<Access> {
        let (Kind::Map(None, sources), &[.., depth, cols]) =
            (&self.lowered.values[matrices.buffer].kind, &matrices.layout.shape[..])
        else {
            return None;
        };
        let windows = &sources[0];
        let (low, high) = sources[0].layout.extent();
        let overlap = ((high - low) as usize) < windows.layout.len() - 1 && !windows.layout.is_broadcast();
        windows.layout.split_rows(cols)?.0.split_rows(depth)?;
        (overlap && self.lowered.is_aligned(matrices) && windows.layout.rank() > matrices.layout.rank())
            .then(|| windows.clone())
    }

    /// The weights as the right operand of a product. Narrow ones must have no gaps.
    fn linear_weights(&mut self, weights: &Access, transposed: bool) -> Access {
        let value = &self.lowered.values[weights.buffer];
        let is_dense = self.lowered.is_aligned(weights) && !value.is_generated();
        let weights =
            if is_dense || value.dtype == DType::F32 { weights.clone() } else { self.copy(weights) };
        let mut layout = match weights.layout.shape[..] {
            [rows, count, _] => Layout::dense(&[rows, count * blocks::VALUES]),
            _ => weights.layout.clone(),
        };
        if transposed {
            layout.shape.reverse();
            layout.strides.reverse();
        }
        weights.with_layout(layout)
    }

    fn fence(&mut self, source: &Access) -> Access {
        let source = self.lowered.unfenced(source);
        let value = &self.lowered.values[source.buffer];
        if value.is_generated() {
            return source;
        }
        let fence = self.push(Kind::Fence(source.buffer), &[value.len], value.dtype);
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

    fn reduce(&mut self, op: Reduction, from: usize, to: usize, source: Access, instr: &Instr) -> Access {
        let reduced = count(&source.layout.shape[from..to]);
        let inner = count(&source.layout.shape[to..]);
        if reduced == 1 {
            return source;
        }
        let (along, cols) =
            if inner == 1 { (Along::Row, reduced) } else { (Along::Column { segment: reduced }, inner) };
        self.push(Kind::Reduce { op, along, cols, source }, &instr.shape, instr.dtype)
    }

    fn concat(&mut self, pieces: Vec<Access>, axis: usize, instr: &Instr) -> Access {
        let mut rest = Access::dense(self.next_buffer(), &instr.shape);
        let mut parts = Vec::new();
        for source in pieces.into_iter().filter(|piece| piece.layout.len() > 0) {
            rest.layout.shape = source.layout.shape.clone();
            parts.push(Part { source, destination: rest.clone(), add: false });
            rest.layout.offset += rest.layout.shape[axis] as isize * rest.layout.strides[axis];
        }
        self.push(Kind::Assembled(parts), &instr.shape, instr.dtype)
    }

    fn spread(&mut self, source: &Access, view: &View, instr: &Instr) -> Access {
        let zeros = self.filled(Scalar::Int(0), &instr.shape, instr.dtype);
        let whole = Access::dense(self.next_buffer(), &instr.shape);
        let destination = self.view(&whole, view, &source.layout.shape, instr.slot);
        let mut parts = vec![Part { source: zeros, destination: whole, add: false }];
        if let View::Unfold { .. } = view {
            // Windows overlap, but no two of them do at the same position inside them.
            let at = |access: &Access, position: usize| {
                let mut layout = access.layout.leading(access.layout.rank() - 1);
                layout.offset += position as isize * access.layout.innermost().1;
                access.with_layout(layout)
            };
            let positions = 0..source.layout.innermost().0;
            parts.extend(positions.map(|i| Part {
                source: at(source, i),
                destination: at(&destination, i),
                add: true,
            }));
        } else {
            parts.push(Part { source: source.clone(), destination, add: false });
        }
        let spread = self.push(Kind::Assembled(parts), &instr.shape, instr.dtype);
        self.spreads.insert(spread.clone());
        spread
    }

    fn add_n(&mut self, terms: &[Access], instr: &Instr) -> Access {
        let zeros = self.filled(Scalar::Int(0), &instr.shape, instr.dtype);
        let whole = Access::dense(self.next_buffer(), &instr.shape);
        let added = |source: &Access, place: &Access| Part {
            source: source.clone(),
            destination: Access { buffer: whole.buffer, ..place.clone() },
            add: true,
        };
        let mut parts = vec![Part { source: zeros, destination: whole.clone(), add: false }];
        for term in terms {
            match &self.lowered.values[term.buffer].kind {
                // Without its zeros, which are its first part.
                Kind::Assembled(own) if self.spreads.contains(term) => {
                    parts.extend(own[1..].iter().map(|part| added(&part.source, &part.destination)));
                }
                _ => parts.push(added(term, &whole)),
            }
        }
        self.push(Kind::Assembled(parts), &instr.shape, instr.dtype)
    }

    fn call(&mut self, routine: Routine, inputs: &[Access], instr: &Instr) -> Access {
        self.call_into(routine, inputs, vec![Layout::dense(&instr.shape)], instr.dtype).remove(0)
    }

    fn call_into(
        &mut self,
        routine: Routine,
        inputs: &[Access],
        layouts: Vec<Layout>,
        dtype: DType,
    ) -> Vec<Access> {
        let inputs = inputs.iter().map(|input| self.in_memory(input)).collect();
        let first = self.next_buffer();
        let output = |(buffer, layout)| Access { buffer, layout, shifts: smallvec![] };
        let outputs: Vec<Access> = (first..).zip(layouts).map(output).collect();
        self.push(
            Kind::Call(Call { routine, inputs, outputs: outputs.clone() }),
            &outputs[0].layout.shape,
            dtype,
        );
        for further in &outputs[1..] {
            self.push(Kind::OutputOf(first), &further.layout.shape, dtype);
        }
        outputs
    }
}

/// A layout of `shape` without gaps whose last axis is innermost, and whose others nest as in `model`.
fn ordered_like(model: &Layout, shape: &[usize]) -> Layout {
    let mut order: Dims = (0..shape.len()).collect();
    if !model.is_broadcast() {
        order[..shape.len() - 1].sort_by_key(|&axis| Reverse(model.strides[axis].unsigned_abs()));
    }
    let nested = Layout::dense(&order.iter().map(|&axis| shape[axis]).collect::<Dims>());
    let mut layout = Layout::dense(shape);
    order.iter().zip(nested.strides).for_each(|(&axis, stride)| layout.strides[axis] = stride);
    layout
}
