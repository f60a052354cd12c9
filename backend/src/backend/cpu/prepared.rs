//! The kernel for each routine, with whatever could be worked out before it runs.

use super::for_loop;
use super::matmul::{Matmul, Routed};
use super::scratch::Need;
use super::{
    Frame, Isa, Options, attention, bfloat, conv, host, indexing, loops, paged, pool, recurrent, rows, scan,
    sort,
};
use crate::error::{Error, Result};
use crate::ir::plan::{Buffer, Call, Kernel, Plan, Routine};
use crate::ir::{ConvPass, DType, Element, Requirement, vec_bytes, with_element};

pub(super) enum Prepared {
    Loops(loops::Tiled),
    ForLoop(Box<for_loop::Kernel>),
    MatmulF32(Box<Matmul<f32>>),
    MatmulF64(Box<Matmul<f64>>),
    MatmulBF16(Box<bfloat::Matmul>),
    Routed(Box<Routed>),
    Convolution(Box<conv::Kernel>),
    WeightGrad(Box<conv::WeightGrad>),
    Pool(Box<pool::Kernel>),
    Attention(Box<attention::Kernel>),
    PagedAttention(Box<paged::Kernel>),
    Recurrent(Box<recurrent::Kernel>),
    Call(Call, Isa),
}

impl Prepared {
    pub fn new(kernel: &Kernel, plan: &Plan, options: Options) -> Result<Self> {
        let buffers = &plan.buffers;
        let (call, epilogue) = match kernel {
            Kernel::Loops { rows, loops } => {
                return Ok(Self::Loops(loops::Tiled::new(*rows, loops, buffers, options)));
            }
            Kernel::Call { call, epilogue } => (call, epilogue.as_ref()),
        };
        let is_bf16 = call.inputs.first().is_some_and(|first| buffers[first.buffer].dtype == DType::BF16);
        let bf16 = options.bf16.filter(|_| is_bf16).map(|unit| bfloat::Kernels::new(unit, options.isa));
        if let (Routine::Matmul(_), Some(kernels)) = (&call.routine, bf16) {
            return Ok(Self::MatmulBF16(Box::new(bfloat::Matmul::new(
                call, kernels, epilogue, buffers, options,
            ))));
        }
        Ok(match call.routine {
            Routine::ForLoop { ref for_loop, slot, ref target } => {
                Self::ForLoop(Box::new(for_loop::Kernel::new(call, for_loop, slot, **target, options)?))
            }
            Routine::Matmul(encoding) if buffers[call.outputs[0].buffer].dtype == DType::F32 => {
                Self::MatmulF32(Box::new(
                    Matmul::new(call, encoding, epilogue, buffers, options)?.keeping_weights(call, plan),
                ))
            }
            Routine::Matmul(_) => {
                Self::MatmulF64(Box::new(Matmul::new(call, None, epilogue, buffers, options)?))
            }
            Routine::RoutedLinear { .. } | Routine::RoutedWeightGrad => {
                Self::Routed(Box::new(Routed::new(call, buffers, options.isa)))
            }
            Routine::Convolution(ConvPass::WeightGrad, ref geometry) => {
                Self::WeightGrad(Box::new(conv::WeightGrad::new(call, geometry, options)))
            }
            Routine::Convolution(pass, ref geometry) => {
                Self::Convolution(Box::new(conv::Kernel::new(call, pass, geometry, epilogue, plan, options)))
            }
            Routine::Pool(pool, ref slidings) | Routine::PoolGrad(pool, ref slidings) => {
                Self::Pool(Box::new(pool::Kernel::new(call, pool, slidings, options.isa)))
            }
            Routine::Attention(attention) | Routine::AttentionGrad(attention) => {
                Self::Attention(Box::new(attention::Kernel::new(call, attention, options.isa, bf16)))
            }
            Routine::PagedAttention(attention) => {
                Self::PagedAttention(Box::new(paged::Kernel::new(call, attention, options.isa)))
            }
            Routine::Recurrent(cell) | Routine::RecurrentGrad(cell) => {
                Self::Recurrent(Box::new(recurrent::Kernel::new(call, cell, options.isa)))
            }
            _ => Self::Call(call.clone(), options.isa),
        })
    }

    /// About how much it holds, apart from its loops.
    pub fn heap_bytes(&self) -> usize {
        match self {
            Self::Loops(_) => 0,
            Self::ForLoop(kernel) => kernel.heap_bytes(),
            Self::MatmulF32(kernel) => size_of_val(&**kernel),
            Self::MatmulF64(kernel) => size_of_val(&**kernel),
            Self::MatmulBF16(kernel) => size_of_val(&**kernel),
            Self::Routed(kernel) => size_of_val(&**kernel),
            Self::Convolution(kernel) => size_of_val(&**kernel),
            Self::WeightGrad(kernel) => size_of_val(&**kernel),
            Self::Pool(kernel) => size_of_val(&**kernel),
            Self::Attention(kernel) => size_of_val(&**kernel),
            Self::PagedAttention(kernel) => size_of_val(&**kernel),
            Self::Recurrent(kernel) => size_of_val(&**kernel),
            Self::Call(call, _) => vec_bytes(&call.inputs) + vec_bytes(&call.outputs),
        }
    }

    /// For the profile, where a routine has several.
    pub fn route(&self) -> Option<&'static str> {
        match self {
            Self::Convolution(kernel) => Some(kernel.route().name()),
            Self::WeightGrad(kernel) => Some(kernel.route().name()),
            Self::MatmulBF16(kernel) => Some(kernel.route()),
            Self::Attention(kernel) => kernel.unit(),
            _ => None,
        }
    }

    pub fn workspace_bytes(&self) -> usize {
        match self {
            Self::Loops(loops) => loops.workspace_bytes(),
            Self::ForLoop(kernel) => kernel.workspace_bytes(),
            Self::MatmulF32(matmul) => matmul.workspace_bytes(),
            Self::MatmulF64(matmul) => matmul.workspace_bytes(),
            Self::MatmulBF16(matmul) => matmul.workspace_bytes(),
            Self::Routed(kernel) => kernel.workspace_bytes(),
            Self::Convolution(kernel) => kernel.workspace_bytes(),
            Self::WeightGrad(kernel) => kernel.workspace_bytes(),
            Self::Recurrent(kernel) => kernel.workspace_bytes(),
            Self::Attention(kernel) => kernel.workspace_bytes(),
            Self::Pool(_) | Self::PagedAttention(_) | Self::Call(..) => 0,
        }
    }

    pub fn scratch(&self, buffers: &[Buffer]) -> Need {
        match self {
            Self::Loops(loops) => loops.scratch(),
            Self::ForLoop(kernel) => kernel.scratch(),
            Self::MatmulF32(matmul) => matmul.scratch(),
            Self::MatmulF64(matmul) => matmul.scratch(),
            Self::MatmulBF16(matmul) => matmul.scratch(),
            Self::Convolution(kernel) => kernel.scratch(),
            Self::WeightGrad(kernel) => kernel.scratch(),
            Self::Pool(kernel) => kernel.scratch(),
            Self::Attention(attention) => attention.scratch(),
            Self::PagedAttention(attention) => attention.scratch(),
            Self::Routed(kernel) => kernel.scratch(),
            Self::Recurrent(_) => Need::default(),
            Self::Call(call, _) => match call.routine {
                Routine::ArgSort { axis, .. } => {
                    sort::scratch(call, axis, buffers[call.inputs[0].buffer].dtype)
                }
                _ => Need::default(),
            },
        }
    }

    /// # Safety
    /// See `Frame`.
    pub unsafe fn run(&self, frame: &Frame) -> Result<()> {
        // SAFETY: each kernel requires just what this function does.
        unsafe {
            match self {
                Self::Loops(loops) => loops.run(frame),
                Self::ForLoop(kernel) => kernel.run(frame)?,
                Self::MatmulF32(matmul) => matmul.run(frame),
                Self::MatmulF64(matmul) => matmul.run(frame),
                Self::MatmulBF16(matmul) => matmul.run(frame),
                Self::Routed(kernel) => kernel.run(frame),
                Self::Convolution(kernel) => kernel.run(frame),
                Self::WeightGrad(kernel) => kernel.run(frame),
                Self::Pool(kernel) => kernel.run(frame),
                Self::Attention(attention) => attention.run(frame),
                Self::PagedAttention(attention) => attention.run(frame),
                Self::Recurrent(kernel) => kernel.run(frame),
                Self::Call(call, isa) => run_call(call, *isa, frame)?,
            }
        }
        Ok(())
    }
}

/// # Safety
/// See `Frame`.
unsafe fn run_call(call: &Call, isa: Isa, frame: &Frame) -> Result<()> {
    // SAFETY: each kernel requires just what this function does.
    unsafe {
        match call.routine {
            Routine::Decode(encoding) => rows::decode(call, encoding, isa, frame),
            Routine::GatherRows { site } => rows::gather(call, site, frame)?,
            Routine::ScatterRows { add, site } => rows::scatter(call, add, site, isa, frame)?,
            Routine::Gather { axis, site } => indexing::gather(call, axis, site, frame)?,
            Routine::Scatter { axis, reduce, site } => indexing::scatter(call, axis, reduce, site, frame)?,
            Routine::Overwrite { axis, start } => indexing::overwrite(call, axis, start, frame),
            Routine::WritePages(half) => paged::write(call, half, frame),
            Routine::Recurrence => scan::recurrence(call, isa, frame),
            Routine::CumSum { axis } => scan::cumsum(call, axis, frame),
            Routine::ArgSort { axis, descending } => sort::argsort(call, axis, descending, isa, frame),
            Routine::Numerical(op) => super::numerical::run(op, call, frame)?,
            Routine::Host { slot } => host::run(call, slot, frame)?,
            Routine::RequireFinite => require_finite(call, frame)?,
            Routine::Check { requirement, site } => check(call, requirement, site, frame)?,
            Routine::PadImages { .. } => unreachable!("a CPU has no `half_products`"),
            Routine::GeluMatmul | Routine::GeluMatmulGrad => {
                unreachable!("only a GPU has {:?}", call.routine)
            }
            Routine::Matmul(_)
            | Routine::RoutedLinear { .. }
            | Routine::RoutedWeightGrad
            | Routine::Convolution(..)
            | Routine::Pool(..)
            | Routine::PoolGrad(..)
            | Routine::Recurrent(_)
            | Routine::RecurrentGrad(_)
            | Routine::ForLoop { .. }
            | Routine::PagedAttention(_)
            | Routine::Attention(_)
            | Routine::AttentionGrad(_) => unreachable!("{:?} is prepared", call.routine),
        }
    }
    Ok(())
}

/// # Safety
/// See `Frame`.
unsafe fn require_finite(call: &Call, frame: &Frame) -> Result<()> {
    let from = &call.inputs[0];
    let to = &call.outputs[0];
    with_element!(frame.dtype(from), T => for index in 0..from.layout.len() {
        // SAFETY: both accesses have an element `index`.
        unsafe {
            let value = *frame.origin::<T>(from).offset(from.layout.address(index));
            if !value.to_scalar().to_f64().is_finite() {
                return Err(Error::non_finite_gradients(None, None));
            }
            frame.origin::<T>(to).add(index).write(value);
        }
    });
    Ok(())
}

/// # Safety
/// See `Frame`.
unsafe fn check(call: &Call, requirement: Requirement, site: usize, frame: &Frame) -> Result<()> {
    let from = &call.inputs[0];
    for index in 0..from.layout.len() {
        // SAFETY: both accesses have a boolean `index`.
        unsafe {
            if *frame.origin::<bool>(from).offset(from.layout.address(index)) {
                return Err(requirement.error(frame.args[site].site()));
            }
            frame.origin::<bool>(&call.outputs[0]).add(index).write(false);
        }
    }
    Ok(())
}
