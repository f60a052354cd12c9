//! Runs the plan of a `ForLoop`'s body once for each step. From one step to the next only addresses change.

use std::sync::Arc;

use super::scratch::Need;
use super::{Address, Executable, Frame, Options};
use crate::backend::Array;
use crate::compile::{compile_body, input_layout};
use crate::error::Result;
use crate::ir::plan::{Access, Call, Home};
use crate::ir::{ForLoop, Target};

pub(super) struct Kernel {
    call: Call,
    for_loop: Arc<ForLoop>,
    slot: usize,
    body: Executable,
    /// The body's buffers that are its inputs or its results.
    outside: Vec<usize>,
    /// For each input, the lowest and the highest address of its elements.
    extents: Vec<(isize, isize)>,
}

impl Kernel {
    pub fn new(
        call: &Call,
        for_loop: &Arc<ForLoop>,
        slot: usize,
        target: Target,
        options: Options,
    ) -> Result<Self> {
        let body = Executable::new(compile_body(for_loop, call, target)?, options)?;
        let buffers = &body.plan.buffers;
        let is_outside = |&at: &usize| matches!(buffers[at].home, Home::Input(_) | Home::Result(_));
        Ok(Self {
            call: call.clone(),
            for_loop: for_loop.clone(),
            slot,
            outside: (0..buffers.len()).filter(is_outside).collect(),
            extents: (0..call.inputs.len()).map(|at| input_layout(for_loop, call, at).extent()).collect(),
            body,
        })
    }

    pub fn heap_bytes(&self) -> usize {
        size_of::<Self>() + self.body.heap_bytes()
    }

    /// The body's arena, and then its own workspace.
    pub fn workspace_bytes(&self) -> usize {
        self.body.plan.arena_bytes.saturating_add(self.body.workspace_bytes)
    }

    pub fn scratch(&self) -> Need {
        self.body.scratch.iter().copied().fold(Need::default(), Need::or)
    }

    /// # Safety
    /// See `Frame`.
    pub unsafe fn run(&self, frame: &Frame) -> Result<()> {
        let Self { call, for_loop, body, .. } = self;
        let buffers = &body.plan.buffers;
        let mut bindings = frame.bindings.of_body(for_loop, call.inputs.len(), self.slot, call.origin);
        // An invariant may lie in the arena. Its packed form is kept with an empty storage, and so lasts just for this run.
        for holder in &mut bindings.inputs[body.plan.varying.end..] {
            *holder = Some(Array::from_vec(Vec::<u8>::new(), &[0]).storage);
        }
        body.bounds.check_within(buffers, &bindings.args, |slot, _| self.extents[slot - for_loop.arguments]);

        let in_arena = |home: Home| match home {
            Home::Arena(offset) => frame.workspace.wrapping_add(offset),
            _ => std::ptr::null_mut(),
        };
        let mut starts: Vec<Address> = buffers.iter().map(|buffer| Address(in_arena(buffer.home))).collect();
        for turn in 0..for_loop.steps {
            for &buffer in &self.outside {
                let (operand, offset) = match buffers[buffer].home {
                    Home::Input(slot) => for_loop.input_at(call, slot - for_loop.arguments, turn),
                    Home::Result(result) => for_loop.output_at(call, result, turn),
                    home => unreachable!("a buffer in {home:?} is not outside"),
                };
                starts[buffer] = element(frame, operand, offset);
            }
            let step = Frame {
                starts: &starts,
                buffers,
                args: &bindings.args,
                bindings: &bindings,
                workspace: frame.workspace.wrapping_add(body.plan.arena_bytes),
                scratch: frame.scratch,
            };
            // SAFETY: the body reads only its parts of this call's operands, as just checked. Each of its results is a
            // dense part of this call's outputs, which the same turn does not read. The rest of its memory was asked for.
            unsafe { body.run_waves(&step) }?;
        }
        Ok(())
    }
}

/// Of the element that lies `offset` after the first of `access`.
fn element(frame: &Frame, access: &Access, offset: isize) -> Address {
    let position = access.layout.offset + access.shift(frame.args) + offset;
    Address(frame.start(access.buffer).wrapping_offset(position * frame.dtype(access).size() as isize))
}
