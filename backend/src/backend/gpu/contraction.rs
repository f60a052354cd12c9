//! cuTENSOR 2 and hipTensor 2, which have the same functions under two prefixes.

use std::ffi::{c_int, c_void};

use libloading::Library;

use super::Address;
use super::driver::{Driver, Owned};
use super::foreign::{Handle, WORKSPACE_BYTES, factor, functions, pointer, succeeded, type_number};
use super::product::{Contraction, Modes, Prepared};
use crate::error::{Error, Result};
use crate::ir::{DType, Layout};

const IDENTITY: c_int = 1;
const DEFAULT_ALGORITHM: c_int = -1;
const NO_JIT: c_int = 0;

functions! {
    struct Functions {
        Create(*mut Handle);
        CreateTensorDescriptor(Handle, *mut Handle, u32, *const i64, *const i64, c_int, u32);
        DestroyTensorDescriptor(Handle);
        CreateContraction(Handle, *mut Handle, Handle, *const i32, c_int, Handle, *const i32, c_int, Handle, *const i32, c_int, Handle, *const i32, usize);
        DestroyOperationDescriptor(Handle);
        CreatePlanPreference(Handle, *mut Handle, c_int, c_int);
        DestroyPlanPreference(Handle);
        CreatePlan(Handle, *mut Handle, Handle, Handle, u64);
        DestroyPlan(Handle);
        Contract(Handle, Handle, *const c_void, Handle, Handle, *const c_void, Handle, Handle, Handle, u64, Handle);
    }
}

#[derive(Clone, Copy)]
pub(super) struct Contractor {
    functions: Functions,
    name: &'static str,
    handle: Handle,
    /// For f32 and for f64. One vendor's are pointers and the other's numbers, which are passed alike.
    computes: [usize; 2],
    stream: Handle,
    workspace: Address,
}

// SAFETY: as for `Owned`.
unsafe impl Send for Contractor {}

impl Contractor {
    /// An error for a version that lacks these functions, or does not support the GPU.
    ///
    /// # Safety
    /// `library` is the one called `name`, the driver of `stream` is entered, and `workspace` has `WORKSPACE_BYTES`.
    pub unsafe fn new(
        library: &'static Library,
        name: &'static str,
        computes: [usize; 2],
        stream: Handle,
        workspace: Address,
    ) -> Result<Self> {
        let mut handle = std::ptr::null_mut();
        // SAFETY: the caller's.
        unsafe {
            let functions = Functions::load(library, &name.to_lowercase())?;
            succeeded(name, (functions.Create)(&raw mut handle))?;
            Ok(Self { functions, name, handle, computes, stream, workspace })
        }
    }

    /// Fails unless it gets one awkward product right: with a transposed operand, a broadcast, NaN in the result's memory,
    /// and unless `only_simple`, gaps and a batch. A library may take a product and compute another without a word.
    pub fn check_trial(self, driver: &dyn Driver, only_simple: bool) -> Result<()> {
        const LEN: usize = 256;
        let layout = |shape: [usize; 4], strides: [isize; 4]| Layout {
            shape: shape[..].into(),
            strides: strides[..].into(),
            offset: 0,
        };
        let [of_left, of_right] =
            if only_simple { [[0, 5, 15, 1], [10, 0, 1, 5]] } else { [[100, 6, 20, 1], [16, 0, 1, 7]] };
        let left = layout([2, 3, 4, 5], of_left);
        let right = layout([2, 3, 5, 2], of_right);
        let result = Layout::dense(&[2, 3, 4, 2]);
        let value = |at: isize| (at * at % 13) as f32;
        let element = |at: usize| {
            let term = |k: usize| {
                value(left.address(at / 2 * 5 + k)) * value(right.address(at / 8 * 10 + k * 2 + at % 2))
            };
            (0..5).map(term).sum::<f32>()
        };
        let contraction =
            Contraction::of([&left, &right, &result], DType::F32).expect("the strides are positive");
        let mut prepared = self.prepare(&contraction)?;
        let memory = driver.allocate(8 * LEN)?.ok_or(Error::OutOfMemory { bytes: 8 * LEN })?;
        let values = (0..LEN as isize).map(value).chain([f32::NAN; LEN]);
        let to = memory + 4 * LEN as u64;
        let mut got = vec![0f32; result.len()];
        // SAFETY: both operands lie within the first half of the memory, and the result within the second.
        unsafe {
            driver.upload(&values.flat_map(f32::to_le_bytes).collect::<Vec<_>>(), memory)?;
            prepared.run(&[memory, memory, to])?;
            driver.download(to, got.as_mut_ptr().cast(), size_of_val(&got[..]))?;
            driver.free(memory)?;
        }
        if !got.into_iter().eq((0..result.len()).map(element)) {
            return Err(Error::device(format!("{} got a trial product wrong", self.name)));
        }
        Ok(())
    }

    pub fn prepare(self, contraction: &Contraction) -> Result<Box<dyn Prepared>> {
        let Self { functions: f, handle, name, .. } = self;
        let dtype = contraction.dtype;
        // SAFETY: each list is as long as the count that goes with it, and each descriptor outlives the plan.
        unsafe {
            let describe = |Modes { sizes, strides, .. }: &Modes| {
                let rank = sizes.len() as u32;
                let number = type_number(dtype);
                let alignment = dtype.size() as u32;
                Owned::new(
                    |to| {
                        succeeded(
                            name,
                            (f.CreateTensorDescriptor)(
                                handle,
                                to,
                                rank,
                                sizes.as_ptr(),
                                strides.as_ptr(),
                                number,
                                alignment,
                            ),
                        )
                    },
                    move |raw| (f.DestroyTensorDescriptor)(raw),
                )
            };
            let [a, b, c] = contraction.tensors.each_ref().map(describe);
            let a = a?;
            let b = b?;
            let c = c?;
            let [of_a, of_b, of_c] = contraction.tensors.each_ref().map(|tensor| tensor.modes.as_ptr());
            let compute = self.computes[usize::from(dtype == DType::F64)];
            let operation = Owned::new(
                |to| {
                    succeeded(
                        name,
                        (f.CreateContraction)(
                            handle, to, a.raw, of_a, IDENTITY, b.raw, of_b, IDENTITY, c.raw, of_c, IDENTITY,
                            c.raw, of_c, compute,
                        ),
                    )
                },
                move |raw| (f.DestroyOperationDescriptor)(raw),
            )?;
            let preference = Owned::new(
                |to| succeeded(name, (f.CreatePlanPreference)(handle, to, DEFAULT_ALGORITHM, NO_JIT)),
                move |raw| (f.DestroyPlanPreference)(raw),
            )?;
            let plan = Owned::new(
                |to| {
                    succeeded(
                        name,
                        (f.CreatePlan)(handle, to, operation.raw, preference.raw, WORKSPACE_BYTES as u64),
                    )
                },
                move |raw| (f.DestroyPlan)(raw),
            )?;
            Ok(Box::new(Planned {
                contractor: self,
                dtype,
                plan,
                _descriptors: [preference, operation, a, b, c],
            }))
        }
    }
}

struct Planned {
    contractor: Contractor,
    dtype: DType,
    plan: Owned,
    _descriptors: [Owned; 5],
}

impl Prepared for Planned {
    fn library(&self) -> &'static str {
        self.contractor.name
    }

    unsafe fn run(&mut self, operands: &[Address]) -> Result<()> {
        let Contractor { functions, name, handle, stream, workspace, .. } = self.contractor;
        let [a, b, c] = [0, 1, 2].map(|at| pointer(operands[at]));
        let [zero, one] = [false, true].map(|is_one| factor(is_one, self.dtype));
        let workspace = pointer(workspace);
        let bytes = WORKSPACE_BYTES as u64;
        // SAFETY: the caller's.
        succeeded(name, unsafe {
            (functions.Contract)(handle, self.plan.raw, one, a, b, zero, c, c, workspace, bytes, stream)
        })
    }
}
