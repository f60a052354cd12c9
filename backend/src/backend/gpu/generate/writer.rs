//! What the source of every job is put together from: its parameters, its addresses and its frame.

use std::fmt::Write;

use super::launches::Job;
use super::source::Header;
use super::{Check, Generator, Parameter, THREADS, VECTOR_BYTES};
use crate::backend::footprint::Extent;
use crate::backend::gpu::cost::{Cost, Unit};
use crate::backend::gpu::driver::Grid;
use crate::ir::Layout;
use crate::ir::plan::Access;

/// Enough to fill any GPU several times over. With more work than that, each block takes several turns.
const MAX_BLOCKS: usize = 1 << 13;
/// Up to here positions are 32 bits wide, which leaves room for the threads that overshoot an end.
const MAX_NARROW: usize = 1 << 30;

/// The job that is being written. In its source, `I` is the type of positions and `U` its unsigned twin.
#[derive(Default)]
pub(super) struct Function {
    parameters: Vec<Parameter>,
    declarations: String,
    /// The largest position or distance that it computes.
    reach: usize,
    shared_bytes: usize,
    has_checks: bool,
    headers: Vec<&'static str>,
    /// If it needs a launch to itself, the threads of each block.
    pub alone_with: Option<usize>,
    /// As in `Job`, if that is not 1 for a job that is alone and 2 for others.
    pub resident: Option<usize>,
    /// Whether its body calls `await_previous` itself, in every thread.
    pub awaits_itself: bool,
    /// Whether it may write its donated results although a check has failed.
    pub may_follow_failure: bool,
    pub operations: f64,
    pub unit: Unit,
    /// Where its accesses would misstate them.
    pub bytes: Option<f64>,
    /// The buffers of which it touches so little that their bytes do not count.
    pub barely_touched: Vec<usize>,
}

impl Generator<'_> {
    pub(super) fn declare(&mut self, line: impl std::fmt::Display) {
        // Writing to a string cannot fail.
        let _ = writeln!(self.function.declarations, "{line}");
    }

    pub(super) fn include(&mut self, header: &Header) {
        for used in header.uses {
            self.include(used);
        }
        self.function.headers.push(header.text);
    }

    /// Returns the name of a variable that holds it.
    pub(super) fn parameter(&mut self, parameter: Parameter) -> String {
        let at = self.function.parameters.len();
        self.function.parameters.push(parameter);
        self.declare(format_args!("const u64 w{at} = parameters[{at}];"));
        format!("w{at}")
    }

    /// Returns the offset of so many further bytes of each block's shared memory.
    pub(super) fn share(&mut self, bytes: usize) -> usize {
        let offset = self.function.shared_bytes;
        self.function.shared_bytes += bytes.next_multiple_of(VECTOR_BYTES);
        offset
    }

    /// An expression for a pointer to so many counters, which are 0 and which the job must leave so.
    pub(super) fn counters(&mut self, count: usize) -> String {
        self.counters = self.counters.max(count);
        format!("((u64*){})", self.parameter(Parameter::Counters))
    }

    /// Notes that the job counts up to `len`.
    pub(super) fn reach(&mut self, len: usize) {
        self.function.reach = self.function.reach.max(len);
    }

    /// To the first element of `access`.
    pub(super) fn pointer(&mut self, access: &Access) -> String {
        let (low, high) = access.layout.extent();
        self.reach(high.abs_diff(low).max(access.layout.len()));
        format!("(({}*){})", self.dtype(access), self.parameter(Parameter::Address(access.clone())))
    }

    /// How far the element at the row-major position `index` lies from the first.
    pub(super) fn distance(&mut self, layout: &Layout, index: &str) -> String {
        let (layout, (low, high)) = (layout.coalesced(), layout.extent());
        self.reach(high.abs_diff(low).max(layout.len()));
        let mut terms = Vec::new();
        let mut inner = layout.len();
        for (axis, (size, stride)) in layout.axes().enumerate() {
            inner /= size.max(1);
            let divided = if inner > 1 { format!(" / {inner}u") } else { String::new() };
            let wrapped = if axis > 0 { format!(" % {size}u") } else { String::new() };
            terms.extend((stride != 0).then(|| format!("(I)((U)({index}){divided}{wrapped}) * {stride}")));
        }
        if terms.is_empty() { "0".to_owned() } else { terms.join(" + ") }
    }

    /// The element at the row-major position `index`, to read or to assign to.
    pub(super) fn element(&mut self, access: &Access, index: &str) -> String {
        format!("{}[{}]", self.pointer(access), self.distance(&access.layout, index))
    }

    /// The element at `position` along `axis`, in the line that is number `line` of all such.
    pub(super) fn in_line(&mut self, access: &Access, axis: usize, line: &str, position: &str) -> String {
        let pointer = self.pointer(access);
        let start = self.distance(&access.layout.without(axis), line);
        format!("{pointer}[{start} + (I)({position}) * {}]", access.layout.strides[axis])
    }

    /// The distance of an element at `row` and `col` of the matrix `batch`, each of which may span several axes.
    pub(super) fn in_matrix(&mut self, layout: &Layout, rows: usize, cols: usize) -> String {
        let (outer, cols) = layout.split_rows(cols).expect("the columns are whole axes");
        let (starts, rows) = outer.split_rows(rows).expect("the rows are whole axes");
        [(starts, "batch"), (rows, "row"), (cols, "col")]
            .map(|(part, index)| self.distance(&part, index))
            .join(" + ")
    }

    /// A statement that makes the run fail, with `value` at fault.
    pub(super) fn failure(&mut self, check: Check, value: &str) -> String {
        self.checks.push(check);
        self.function.has_checks = true;
        let number = Parameter::Number(self.checks.len() as u64);
        format!("report({}, {}, (u64){value});", self.parameter(Parameter::Status), self.parameter(number))
    }

    /// Ends the job. All threads of a block run `body` together, once for each `block` below `blocks`.
    pub(super) fn launch(&mut self, blocks: usize, body: &str) {
        let accesses = || self.function.parameters.iter().filter_map(Parameter::access);
        let mut footprint = self.footprint(accesses());
        let bytes = self.function.bytes.unwrap_or_else(|| {
            self.bytes(accesses().filter(|access| !self.function.barely_touched.contains(&access.buffer)))
        });
        // So the host need not wait for the checks before it queues an update.
        let reads_status = !self.checks.is_empty()
            && !self.function.may_follow_failure
            && accesses().any(|access| self.is_donated(access.buffer));
        if reads_status || !self.function.awaits_itself {
            self.declare("await_previous();");
        }
        if reads_status {
            let status = self.parameter(Parameter::Status);
            self.declare(format_args!("if (*(const u64*){status} != 0) return;"));
            footprint.read.push(Extent::APART);
        }
        let Function {
            parameters,
            declarations,
            reach,
            shared_bytes,
            has_checks,
            headers,
            alone_with,
            resident,
            awaits_itself,
            operations,
            unit,
            ..
        } = std::mem::take(&mut self.function);
        // All jobs share the status and the counters.
        if has_checks || parameters.iter().any(|parameter| matches!(parameter, Parameter::Counters)) {
            footprint.written.push(Extent::APART);
        }
        let bits = if reach.max(blocks.saturating_mul(THREADS)) > MAX_NARROW { 64 } else { 32 };
        // A compiler that expects further turns keeps values in registers for them.
        let next = if blocks <= MAX_BLOCKS {
            format!("is_tail ? block + 1 : {blocks}")
        } else {
            "block + block_step".to_owned()
        };
        let body = format!(
            "{{\ntypedef i{bits} I;\ntypedef u{bits} U;\n{declarations}\
             _Pragma(\"unroll 1\") for (I block = first_block; block < {blocks}; block = {next}) {{\n{body}\n}}\n}}\n"
        );
        let [launched, threads, shared_bytes] =
            [blocks.min(MAX_BLOCKS), alone_with.unwrap_or(THREADS), shared_bytes].map(|n| n as u32);
        self.launches.add(Job {
            body,
            headers,
            grid: Grid { blocks: launched, threads, shared_bytes, begins_early: false },
            parameters,
            footprint,
            cost: Cost { bytes, operations, unit, blocks: Some(blocks) },
            is_alone: alone_with.is_some(),
            begins_early: awaits_itself,
            resident: resident.unwrap_or(if alone_with.is_some() { 1 } else { 2 }),
            has_checks,
            kernel: self.kernel,
        });
    }

    /// Ends the job. One thread runs `body` for each `item` below `items`.
    pub(super) fn launch_each(&mut self, items: usize, body: &str) {
        let body =
            format!("const I item = block * THREADS + (I)threadIdx.x;\nif (item < {items}) {{\n{body}\n}}");
        self.launch(items.div_ceil(THREADS), &body);
    }

    /// Ends the job. `team` threads run `body` for each `item`, each with its `lane`. Those past the last item
    /// run it too, without `is_due`, since every thread must take part in an exchange.
    pub(super) fn launch_teams(&mut self, items: usize, team: usize, body: &str) {
        let teams = THREADS / team;
        let body = format!(
            "const I team_index = threadIdx.x / {team}, lane = threadIdx.x % {team}, item = block * {teams} + team_index;\n\
             const bool is_due = item < {items};\n{body}"
        );
        self.launch(items.div_ceil(teams), &body);
    }
}
