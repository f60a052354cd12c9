//! The reference device: each primitive by its definition, one element at a time, in f64.
//!
//! It shares neither the compiler nor any kernel with the other devices, which are tested against it.
//! FFTs and factorizations are the exception: it runs the same kernels, in f64.

mod for_loop;

use rustc_hash::FxHashMap;

use super::storage::Counted;
use super::{Array, Bindings, Codec};
use crate::error::{Error, Result};
use crate::ir::{
    Binary, DType, Dims, Element, Elementwise, Instr, Layout, Op, Program, Scalar, View, count, with_element,
};
use crate::memory::try_collect;

struct Dense {
    shape: Dims,
    values: Vec<Scalar>,
    _counted: Counted,
}

impl Dense {
    fn new(shape: &[usize], element: impl FnMut(Dims) -> Scalar) -> Result<Self> {
        let values = try_collect(positions(shape).map(element))?;
        Ok(Self { shape: Dims::from_slice(shape), _counted: Counted::new(size_of_val(&values[..])), values })
    }

    fn of(array: &Array) -> Result<Self> {
        let shape = &array.layout.shape;
        Self::new(shape, |at| with_element!(array.dtype, T => array.get::<T>(flat(&at, shape)).to_scalar()))
    }

    fn to_array(&self, dtype: DType) -> Result<Array> {
        with_element!(dtype, T => Ok(Array::from_vec(try_collect(self.values.iter().map(|&x| T::from_scalar(x)))?, &self.shape)))
    }

    fn copied(&self) -> Result<Self> {
        Self::new(&self.shape, |at| self.at(&at))
    }

    /// The element at `position`, which may be of a shape that this one broadcasts to.
    fn at(&self, position: &[usize]) -> Scalar {
        self.values[flat(&position[position.len() - self.shape.len()..], &self.shape)]
    }

    fn update(&mut self, position: &[usize], change: impl FnOnce(Scalar) -> Scalar) {
        let value = &mut self.values[flat(position, &self.shape)];
        *value = change(*value);
    }
}

fn flat(position: &[usize], shape: &[usize]) -> usize {
    position.iter().zip(shape).fold(0, |index, (&i, &size)| index * size + if size == 1 { 0 } else { i })
}

fn unflat(mut index: usize, shape: &[usize]) -> Dims {
    let mut position = Dims::from_slice(shape);
    for i in position.iter_mut().rev() {
        (index, *i) = (index / *i, index % *i);
    }
    position
}

fn positions(shape: &[usize]) -> impl ExactSizeIterator<Item = Dims> {
    (0..count(shape)).map(|index| unflat(index, shape))
}

fn moved(position: &[usize], axis: usize, to: usize) -> Dims {
    let mut position = Dims::from_slice(position);
    position[axis] = to;
    position
}

pub(super) fn run(program: &Program, bindings: &Bindings) -> Result<Vec<Array>> {
    let done = all_values(program, bindings, &|_| None)?;
    program.outputs.iter().map(|&at| done[at].to_array(program.instrs[at].dtype)).collect()
}

/// That of each instruction. `given` has those of a loop's inputs, which stay in f64 from step to step.
fn all_values(
    program: &Program,
    bindings: &Bindings,
    given: &dyn Fn(&Instr) -> Option<Result<Dense>>,
) -> Result<Vec<Dense>> {
    let mut done: Vec<Dense> = Vec::new();
    let mut tuples = FxHashMap::<usize, Vec<Dense>>::default();
    for instr in &program.instrs {
        let inputs: Vec<&Dense> = instr.inputs().map(|input| &done[input]).collect();
        let of_a_loop = match instr.op {
            Op::ForLoop(ref op) => {
                tuples.insert(done.len(), for_loop::run(op, instr, &inputs, bindings)?);
                Some(Dense::new(&[], |_| Scalar::Int(0)))
            }
            Op::Output(index) => tuples.get(&(instr.inputs[0] as usize)).map(|all| all[index].copied()),
            _ => given(instr),
        };
        if let Some(value) = of_a_loop {
            done.push(value?);
            continue;
        }
        done.push(if instr.op == Op::Host {
            let arrays = instr.inputs().map(|input| done[input].to_array(program.instrs[input].dtype));
            Dense::of(&bindings.kernels[bindings.args[instr.slot()].bits() as usize](
                arrays.collect::<Result<_>>()?,
            )?)?
        } else {
            evaluate(instr, &inputs, bindings)?
        });
    }
    Ok(done)
}

fn evaluate(instr: &Instr, inputs: &[&Dense], bindings: &Bindings) -> Result<Dense> {
    let shape = &instr.shape[..];
    let dtype = instr.dtype;
    let arg = || bindings.args[instr.slot()];
    let zero = Scalar::Int(0).cast(dtype);
    let binary = |op, a, b| Elementwise::Binary(op).apply(&[a, b], dtype);
    let checked = |index: Scalar, size: usize| {
        let index = index.to_int();
        usize::try_from(index).ok().filter(|&i| i < size).ok_or_else(|| Error::Index {
            index,
            size,
            site: arg().site(),
        })
    };
    // Where a view of a tensor of shape `source` finds its element at `position`.
    let viewed = |view: &View, mut position: Dims, viewed: &[usize], source: &[usize]| match *view {
        View::Reshape => unflat(flat(&position, viewed), source),
        View::Expand => position,
        View::Permute(ref order) => {
            let mut from = position.clone();
            order.iter().zip(position).for_each(|(&axis, i)| from[usize::from(axis)] = i);
            from
        }
        View::Slice { axis, step } => {
            moved(&position, axis, (arg().bits() as isize + position[axis] as isize * step) as usize)
        }
        View::Narrow { axis, start } => moved(&position, axis, start + position[axis]),
        View::Unfold { axis, step, dilation } => {
            let inside = position.pop().unwrap_or(0);
            moved(&position, axis, position[axis] * step + inside * dilation)
        }
    };
    match instr.op {
        Op::Input(ref strides) => {
            let (storage, offset) = bindings.input(instr.slot());
            let layout = Layout { shape: instr.shape.clone(), strides: strides.clone(), offset };
            Dense::of(&Array { storage: storage.clone(), layout, dtype })
        }
        Op::Const(bits) => Dense::new(shape, |_| Scalar::decode(bits, dtype)),
        Op::Scalar => Dense::new(shape, |_| Scalar::decode(arg().bits(), dtype)),
        Op::Iota => Dense::new(shape, |at| Scalar::Int(flat(&at, shape) as i128)),
        Op::Map(op) => Dense::new(shape, |at| {
            op.apply(&inputs.iter().map(|x| x.at(&at)).collect::<smallvec::SmallVec<[_; 3]>>(), dtype)
        }),
        Op::Reduce(op, _) => {
            let mut totals = Dense::new(shape, |_| op.identity(dtype))?;
            for at in positions(&inputs[0].shape) {
                totals.update(&at, |total| binary(op.combiner(), total, inputs[0].at(&at)));
            }
            Ok(totals)
        }
        Op::View(ref view) => {
            Dense::new(shape, |at| inputs[0].at(&viewed(view, at, shape, &inputs[0].shape)))
        }
        Op::ViewAdjoint(ref view) => {
            let mut spread = Dense::new(shape, |_| zero)?;
            for (at, &value) in positions(&inputs[0].shape).zip(&inputs[0].values) {
                spread.update(&viewed(view, at, &inputs[0].shape, shape), |total| {
                    binary(Binary::Add, total, value)
                });
            }
            Ok(spread)
        }
        Op::AddN => Dense::new(shape, |at| {
            inputs.iter().fold(zero, |sum, term| binary(Binary::Add, sum, term.at(&at)))
        }),
        Op::Concat { axis } => Dense::new(shape, |mut at| {
            let mut piece = 0;
            while at[axis] >= inputs[piece].shape[axis] {
                at[axis] -= inputs[piece].shape[axis];
                piece += 1;
            }
            inputs[piece].at(&at)
        }),
        Op::Matmul(types) => {
            let a = inputs[0];
            let b = inputs[1];
            let rank = shape.len();
            let depth = a.shape[rank - 1];
            let cols = shape[rank - 1];
            Dense::new(shape, |at| {
                let row = flat(&moved(&at, rank - 1, 0), &a.shape);
                let col = flat(&moved(&at, rank - 2, 0), &b.shape);
                let term = |k: usize| a.values[row + k].to_f64() * b.values[col + k * cols].to_f64();
                let sum = Scalar::Float((0..depth).fold(0.0, |sum, k| sum + term(k)));
                if types.result == types.accumulator { sum } else { sum.cast(dtype) }
            })
        }
        Op::Decode(encoding) => {
            let bytes = try_collect(inputs[0].values.iter().map(|&byte| u8::from_scalar(byte)))?;
            Dense::new(shape, |at| {
                let index = flat(&at, shape);
                let block = &bytes[index / encoding.values * encoding.bytes..][..encoding.bytes];
                (Codec::of(encoding).value)(block, index % encoding.values).to_scalar()
            })
        }
        Op::Gather { axis } => {
            let size = inputs[0].shape[axis];
            inputs[1].values.iter().try_for_each(|&index| checked(index, size).map(drop))?;
            Dense::new(shape, |at| inputs[0].at(&moved(&at, axis, inputs[1].at(&at).to_int() as usize)))
        }
        Op::Scatter { axis, reduce } => {
            let mut result = Dense::new(shape, |at| inputs[0].at(&at))?;
            for at in positions(&inputs[1].shape) {
                let to = moved(&at, axis, checked(inputs[1].at(&at), shape[axis])?);
                let value = inputs[2].at(&at);
                result.update(&to, |old| reduce.map_or(value, |op| binary(op.combiner(), old, value)));
            }
            Ok(result)
        }
        Op::Overwrite { axis } => Dense::new(shape, |at| match at[axis].checked_sub(arg().bits() as usize) {
            Some(inside) if inside < inputs[1].shape[axis] => inputs[1].at(&moved(&at, axis, inside)),
            _ => inputs[0].at(&at),
        }),
        Op::Recurrence => Dense::new(shape, |at| {
            let term = inputs[1].at(&moved(&at, 1, 0));
            (1..=at[1]).map(|step| moved(&at, 1, step)).fold(term, |state, at| {
                binary(Binary::Add, binary(Binary::Mul, inputs[0].at(&at), state), inputs[1].at(&at))
            })
        }),
        Op::CumSum { axis } => Dense::new(shape, |at| {
            (0..=at[axis])
                .fold(zero, |total, i| binary(Binary::Add, total, inputs[0].at(&moved(&at, axis, i))))
        }),
        Op::ArgSort { axis, descending } => {
            let mut orders = Dense::new(shape, |_| zero)?;
            for line in positions(shape).filter(|at| at[axis] == 0) {
                let value = |i| inputs[0].at(&moved(&line, axis, i));
                let mut order = try_collect(0..inputs[0].shape[axis])?;
                order.sort_unstable_by(|&i, &j| {
                    let (first, second) = if descending { (j, i) } else { (i, j) };
                    value(first).sort_order(value(second)).then(i.cmp(&j))
                });
                for (place, &i) in order[..shape[axis]].iter().enumerate() {
                    orders.update(&moved(&line, axis, place), |_| Scalar::Int(i as i128));
                }
            }
            Ok(orders)
        }
        Op::RequireFinite if inputs[0].values.iter().any(|x| !x.to_f64().is_finite()) => {
            Err(Error::non_finite_gradients(None, None))
        }
        Op::Check(requirement) if inputs[0].values.iter().any(|x| x.to_int() != 0) => {
            Err(requirement.error(arg().site()))
        }
        Op::RequireFinite | Op::Check(_) | Op::Alias | Op::Detach | Op::Fence | Op::Recompute => {
            Dense::new(shape, |at| inputs[0].at(&at))
        }
        Op::Host | Op::ForLoop(_) => unreachable!("`all_values` runs {}", instr.op.name()),
        Op::Numerical(op) => {
            let arrays = inputs.iter().map(|input| input.to_array(DType::F64)).collect::<Result<Vec<_>>>()?;
            let exact = Dense::of(&super::cpu::numerical::on_arrays(op, &arrays, shape)?)?;
            Dense::new(shape, |at| exact.at(&at).cast(dtype))
        }
        Op::Composite(_) | Op::Output(_) => unreachable!("composites are expanded for this device"),
    }
}
