//! Matrix products: by one of the vendor's libraries where any takes them, and by kernels of our own otherwise.

use super::elements::widened;
use super::source::TILES;
use super::{Formula, Generator, THREADS, TILE, VECTOR_BYTES, WIDEST};
use crate::backend::gpu::product::{Contraction, Gemm, Product};
use crate::ir::plan::{Access, Action, Call, Loop};
use crate::ir::{Binary, DType, Elementwise, Encoding, Layout};

/// Up to this many rows, as in decoding, a product is bound by reading its right operand.
pub(in crate::backend::gpu) const FEW_ROWS: usize = 4;
/// The rows or columns of a tile that have a thread each.
pub(super) const SIDE: usize = 16;

/// How many rows a tile takes of this many.
pub(super) fn tile_rows(rows: usize) -> usize {
    rows.next_multiple_of(SIDE).min(TILE)
}

/// An epilogue that only adds to the product, and may round it to the type of the operands.
struct Sums<'a> {
    bias: Option<&'a Access>,
    residual: Option<&'a Access>,
    to: &'a Access,
}

/// The matrices of a product of our own, as functions from a row and a column to that element of the matrix `batch`.
pub(super) struct Factors {
    pub a: String,
    pub b: String,
    pub result: String,
    /// That of the sums.
    pub dtype: DType,
    /// Whether each operand lies in memory row by row.
    pub by_rows: [bool; 2],
    /// Batches, rows, depth and columns.
    pub sizes: [usize; 4],
}

impl Generator<'_> {
    pub(super) fn matmul(&mut self, call: &Call, encoding: Option<Encoding>, epilogue: Option<&Loop>) {
        if self.few_rows(&[call], epilogue) {
            return;
        }
        if let Some(plain) = self.with_plain_weights(call, encoding) {
            return self.matmul(&plain, None, epilogue);
        }
        let left = &call.inputs[0];
        let right = &call.inputs[1];
        let result = &call.outputs[0];
        let input = self.dtype(left);
        let output = self.dtype(result);
        let layouts = [&left.layout, &right.layout, &result.layout];
        let is_uniform = self.dtype(right) == input;
        let gemm = Gemm::of(layouts, input, output).filter(|_| is_uniform);
        let sums = epilogue.and_then(|pass| self.only_sums(result, input, pass));
        let only_rounds = |sums: &&Sums| {
            sums.bias.is_none() && sums.residual.is_none() && self.dtype(sums.to) == DType::BF16
        };
        if self.thin_product(call, epilogue, sums.as_ref().filter(only_rounds).map(|sums| sums.to)) {
            return;
        }
        if let Some((gemm, sums)) = gemm.zip(sums) {
            let output = self.dtype(sums.to);
            let gemm = Gemm { output, bias: sums.bias.is_some(), residual: sums.residual.is_some(), ..gemm };
            let operands =
                [right, left, sums.to, sums.residual.unwrap_or(sums.to), sums.bias.unwrap_or(sums.to)];
            // Some of cuBLASLt's kernels read the bias in vectors, whatever its heuristic was told.
            let is_aligned = sums.bias.is_none_or(|bias| self.is_aligned(bias, [], VECTOR_BYTES));
            let formula = Formula::Gemm { bias: gemm.bias, residual: gemm.residual };
            if is_aligned && self.by_library(Some(Product::Gemm(gemm)), formula, &operands) {
                return;
            }
        }
        self.spill(result.buffer);
        let is_plain = is_uniform && input == output;
        let contraction = Contraction::of(layouts, input).filter(|_| is_plain);
        let no_sums = Formula::Gemm { bias: false, residual: false };
        if !(self.by_library(gemm.map(Product::Gemm), no_sums, &[right, left, result, result, result])
            || self.by_library(
                contraction.map(Product::Contraction),
                Formula::Contraction,
                &[left, right, result],
            ))
        {
            let &[rows, cols] = result.layout.shape.last_chunk().expect("a matrix");
            let batches = result.layout.len() / rows / cols;
            let result = self.matrix(result);
            self.product_of([left, right], encoding, result, output, [batches, rows, cols]);
        }
        if let Some(pass) = epilogue {
            self.loops(1, vec![pass.clone()]);
        }
    }

    /// A product of our own. `result` and `dtype` are as in `Factors`.
    pub(super) fn product_of(
        &mut self,
        [left, right]: [&Access; 2],
        encoding: Option<Encoding>,
        result: String,
        dtype: DType,
        [batches, rows, cols]: [usize; 3],
    ) {
        let depth = left.layout.innermost().0;
        let factors = Factors {
            a: self.operand(left, None, [rows, depth]),
            b: self.operand(right, encoding, [depth, cols]),
            result,
            dtype,
            by_rows: [left, right].map(|operand| operand.layout.innermost().1.abs() <= 1),
            sizes: [batches, rows, depth, cols],
        };
        self.own_product(factors);
    }

    fn only_sums<'a>(&self, product: &Access, input: DType, pass: &'a Loop) -> Option<Sums<'a>> {
        let [(register, to)] = &pass.stores[..] else { return None };
        let cols = product.layout.innermost().0;
        let is_alone = self.reads[product.buffer] == 1 && pass.accumulators.is_empty();
        // A library would write even after a check has failed.
        if !is_alone || !to.is_whole(pass.len) || self.is_donated(to.buffer) {
            return None;
        }
        let (wide, stored) = (self.dtype(product), self.dtype(to));
        let cast_from = |register: usize, dtype: DType| match &pass.steps[register].action {
            Action::Apply(Elementwise::Cast, inputs) => {
                Some(inputs[0]).filter(|&at| pass.steps[at].dtype == dtype)
            }
            _ => None,
        };
        let rounds = [input, stored] == [DType::BF16; 2];
        let sum =
            if rounds { cast_from(*register, wide)? } else { Some(*register).filter(|_| stored == wide)? };
        let each_row = Layout::dense(&[cols]).expand(&[pass.len / cols, cols]).coalesced();
        let mut own = None;
        let mut bias = None;
        let mut residual = None;
        let mut pending = vec![sum];
        while let Some(register) = pending.pop() {
            let step = &pass.steps[cast_from(register, stored).unwrap_or(register)];
            let load = match &step.action {
                Action::Apply(Elementwise::Binary(Binary::Add), terms) if step.dtype == wide => {
                    pending.extend_from_slice(terms);
                    continue;
                }
                &Action::Load(load) => &pass.loads[load],
                _ => return None,
            };
            let role = if load.buffer == product.buffer {
                &mut own
            } else if step.dtype != stored {
                return None;
            } else if load.layout.is_contiguous() {
                // Before the bias, since what is as large as the result may share its memory, as only a residual can.
                &mut residual
            } else if load.layout.axes().eq(each_row.axes()) {
                &mut bias
            } else {
                return None;
            };
            if role.is_some() {
                return None;
            }
            *role = Some(load);
        }
        own.map(|_| Sums { bias, residual, to })
    }

    /// A function from a row and a column to that element of the matrix `batch`, however it is kept.
    pub(super) fn operand(
        &mut self,
        access: &Access,
        encoding: Option<Encoding>,
        [rows, cols]: [usize; 2],
    ) -> String {
        self.reach(access.layout.len());
        let pointer =
            self.pointer(&encoding.map_or_else(|| access.clone(), |encoding| access.blocks(encoding)));
        let distance = self.in_matrix(&access.layout, rows, cols);
        let body = match encoding {
            Some(encoding) => {
                format!("return {}.at[0];", self.decoded(encoding, 1, &pointer, &distance))
            }
            None => format!("return {};", widened(&format!("{pointer}[{distance}]"), self.dtype(access))),
        };
        format!("[=](I row, I col) {{ {body} }}")
    }

    /// A function from a row and a column to that element of the matrix `batch`, to read or to assign to.
    pub(super) fn matrix(&mut self, access: &Access) -> String {
        let &[rows, cols] = access.layout.shape.last_chunk().expect("a matrix");
        let dtype = self.dtype(access);
        let pointer = self.pointer(access);
        let distance = self.in_matrix(&access.layout, rows, cols);
        format!("[=](I row, I col) -> {dtype}& {{ return {pointer}[{distance}]; }}")
    }

    /// An expression for the shared memory of `add_product`. Such a job needs many registers.
    pub(super) fn stage(&mut self, dtype: DType) -> String {
        self.include(&TILES);
        self.function.alone_with = Some(THREADS);
        format!("*SHARED(Stage<{dtype}>, {})", self.share(SIDE * (TILE + 1 + WIDEST + 1) * dtype.size()))
    }

    pub(super) fn own_product(&mut self, factors: Factors) {
        let Factors { a, b, result, dtype, by_rows: [a_rows, b_rows], sizes: [batches, rows, depth, cols] } =
            factors;
        let len = batches * rows * cols;
        self.reach(len.max(depth));
        self.function.operations = 2.0 * len as f64 * depth as f64;
        let operands = format!("auto a = {a};\nauto b = {b};\nauto result = {result};\n");
        if rows <= FEW_ROWS {
            self.include(&TILES);
            // Neighbouring threads read neighbouring weights, whichever way those lie.
            let team = if b_rows && cols > 1 { 1 } else { 32 };
            let body = format!(
                "const I batch = item / {cols} / {rows}, row = item / {cols} % {rows};\n{operands}{dtype} sum = 0;\n\
                 for (I k = lane; is_due && k < {depth}; k += {team}) sum = multiply_add(a(row, k), b(k, item % {cols}), sum);\n\
                 sum = across<{team}>(sum, []({dtype} x, {dtype} y) {{ return x + y; }});\n\
                 if (is_due && lane == 0) result(row, item % {cols}) = sum;"
            );
            return self.launch_teams(len, team, &body);
        }
        let height = tile_rows(rows);
        let width = cols.next_multiple_of(SIDE).min(TILE);
        let down = rows.div_ceil(height);
        let across = cols.div_ceil(width);
        let body = format!(
            "const I batch = block / {across} / {down}, top = block / {across} % {down} * {height}, \
             first = block % {across} * {width};\n{operands}{dtype} sums[{height} / SIDE][{width} / SIDE] = {{}};\n\
             add_product<{a_rows}, {b_rows}>(sums, {}, (I){rows} - top, (I){depth}, (I){cols} - first,\n\
             [&](I row, I k) {{ return a(top + row, k); }}, [&](I k, I col) {{ return b(k, first + col); }});\n\
             store_tile(sums, top, (I){rows}, first, (I){cols}, result);",
            self.stage(dtype),
        );
        self.launch(batches * down * across, &body);
    }
}
