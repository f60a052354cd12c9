//! The LSTM and the GRU, forwards and backwards through time, in f32.
//!
//! If one block can hold the recurrent weights in its registers and shared memory, each block takes a row of the batch through
//! all steps, and waits for no other. A larger layer takes a matmul and a launch of the cells for each step.

use super::source::Header;
use super::{Generator, Parameter, THREADS};
use crate::ir::plan::{Access, Call, Routine};
use crate::ir::{Cell, DType, Layout};

const RECURRENT: Header = Header { text: include_str!("headers/recurrent.cuh"), uses: &[] };

/// The columns of the matrix that a thread multiplies, and the values that it loads from shared memory at once.
const QUAD: usize = 4;
/// The rows of those columns that a thread holds in registers. It needs the rest of its 255 for the cell.
const MAX_HELD: usize = 44;
/// With more rows in the batch, blocks queue for the multiprocessors, and a matmul for each step is faster.
const MAX_BATCH: usize = 1024;

/// One direction of a layer. It has a turn for each state, and before each but the first, a product with `matrix`.
struct Pass<'a> {
    call: &'a Call,
    cell: Cell,
    is_forward: bool,
    steps: usize,
    batch: usize,
    hidden: usize,
    /// The recurrent weights, as the right operand.
    matrix: Access,
}

impl<'a> Pass<'a> {
    fn new(call: &'a Call, cell: Cell) -> Self {
        let weights = &call.inputs[0];
        let is_forward = matches!(call.routine, Routine::Recurrent(_));
        let order = if is_forward { [1, 0] } else { [0, 1] };
        Self {
            call,
            cell,
            is_forward,
            steps: call.inputs[1].layout.shape[0],
            batch: call.inputs[1].layout.shape[1],
            hidden: weights.layout.shape[1],
            matrix: weights.with_layout(weights.layout.permuted(&order)),
        }
    }

    /// What the turn before `turn` has written for the product: the hidden values, or the gates' gradients.
    fn left_operand(&self, turn: usize) -> Access {
        let written = &self.call.outputs[0];
        let width = written.layout.shape[2];
        let at = if self.is_forward { turn - 1 } else { self.steps - turn };
        let axes = [(self.batch, width as isize), (self.matrix.layout.shape[0], 1)];
        written
            .with_layout(Layout::from_axes(axes, written.layout.offset + (at * self.batch * width) as isize))
    }
}

/// How the threads of a block share the matrix. `all_turns` says what the names mean.
struct Tiling {
    team: usize,
    slices: usize,
    depth: usize,
    held: usize,
}

impl Tiling {
    fn of(pass: &Pass) -> Option<Self> {
        let [rows, cols] = [0, 1].map(|axis| pass.matrix.layout.shape[axis]);
        let team = cols.div_ceil(QUAD);
        if team.max(pass.hidden) > THREADS {
            return None;
        }
        let depth = rows.div_ceil(THREADS / team).next_multiple_of(QUAD);
        Some(Self { team, slices: rows.div_ceil(depth), depth, held: depth.min(MAX_HELD) })
    }

    /// Those of `vector`, `sums` and `stored`.
    fn shared_bytes(&self) -> [usize; 3] {
        let sums = self.slices * self.team * QUAD;
        [self.slices * self.depth, sums, sums * (self.depth - self.held)].map(|len| len * size_of::<f32>())
    }
}

impl Generator<'_> {
    pub(super) fn recurrent(&mut self, call: &Call, cell: Cell) {
        let pass = Pass::new(call, cell);
        let room = self.options.abilities.max_shared_bytes();
        match Tiling::of(&pass) {
            Some(tiling)
                if pass.batch <= MAX_BATCH && tiling.shared_bytes().iter().sum::<usize>() <= room =>
            {
                self.through_time(&pass, &tiling);
            }
            _ => self.step_by_step(&pass),
        }
    }

    fn through_time(&mut self, pass: &Pass, tiling: &Tiling) {
        let mut matrix = pass.matrix.clone();
        if !matrix.layout.is_contiguous() {
            matrix = self.temporary(&matrix.layout.shape, DType::F32);
            self.copy(&pass.matrix, &matrix);
        }
        let Tiling { slices, depth, held, .. } = tiling;
        let [vector, sums, stored] = tiling.shared_bytes().map(|bytes| self.share(bytes));
        let body = format!(
            "{}\nall_turns<{slices}, {depth}, {held}>(pass, block, {}, \
             SHARED(f32, {vector}), SHARED(f32, {sums}), SHARED(f32, {stored}));",
            self.declared_pass(pass),
            self.pointer(&matrix),
        );
        self.function.alone_with = Some(THREADS);
        self.function.operations = 2.0 * (pass.steps * pass.batch * matrix.layout.len()) as f64;
        self.launch(pass.batch, &body);
    }

    fn step_by_step(&mut self, pass: &Pass) {
        let Pass { steps, batch, hidden, .. } = *pass;
        let products = self.temporary(&[batch, pass.matrix.layout.shape[1]], DType::F32);
        for turn in 0..=steps {
            if turn > 0 {
                let product = Call {
                    routine: Routine::Matmul(None),
                    inputs: vec![pass.left_operand(turn), pass.matrix.clone()],
                    outputs: vec![products.clone()],
                    origin: pass.call.origin,
                };
                self.matmul(&product, None, None);
            }
            let body = format!(
                "{}\nsingle_turn(pass, (I){}, item / {hidden}, item % {hidden}, {});",
                self.declared_pass(pass),
                self.parameter(Parameter::Number(turn as u64)),
                self.pointer(&products),
            );
            let of_all_steps = self.bytes(pass.call.inputs[1..].iter().chain(&pass.call.outputs));
            self.function.bytes = Some(of_all_steps / steps as f64 + self.bytes([&products]));
            self.launch_each(batch * hidden, &body);
        }
    }

    /// A statement that makes `pass`, a `Forward` or a `Backward`.
    fn declared_pass(&mut self, pass: &Pass) -> String {
        let Pass { call, steps, batch, hidden, .. } = *pass;
        self.include(&RECURRENT);
        let mut fields = vec![format!("(const u8*){}", self.pointer(&call.inputs[1]))];
        for access in call.inputs[2..].iter().chain([&call.outputs[0]]) {
            fields.push(self.pointer(access));
        }
        let drops_gates = pass.is_forward && call.outputs[1].layout.shape[0] < steps;
        fields.push(if drops_gates { "nullptr".to_owned() } else { self.pointer(&call.outputs[1]) });
        format!(
            "const {}<{}, {steps}, {batch}, {hidden}, I> pass = {{{}}};",
            if pass.is_forward { "Forward" } else { "Backward" },
            pass.cell == Cell::Lstm,
            fields.join(", "),
        )
    }
}
