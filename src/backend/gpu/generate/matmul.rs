//! Matrix products: by one of the vendor's libraries where any takes them, and by kernels of our own otherwise.

use super::attention::{SIDE, tile_rows};
use super::elements::widened;
use super::{Generator, TILE, Work};
use crate::backend::Codec;
use crate::backend::gpu::cost::{Cost, Unit};
use crate::backend::gpu::product::{Contraction, Gemm, Product};
use crate::ir::plan::{Access, Action, Call, Loop};
use crate::ir::{Binary, Elementwise, Encoding, Layout};

/// Up to this many rows, as in decoding, a product is bound by reading its right operand.
const FEW_ROWS: usize = 4;

/// An epilogue that only adds to the product.
struct Sums<'a> {
    bias: Option<&'a Access>,
    residual: Option<&'a Access>,
    to: &'a Access,
}

/// The operands of a product of our own, as functions from a row and a column to that element of the matrix `batch`.
pub(super) struct Factors {
    pub a: String,
    pub b: String,
    /// Whether each lies in memory row by row.
    pub by_rows: [bool; 2],
    /// Rows, depth and columns.
    pub sizes: [usize; 3],
}

/// An expression for the value at `position` among the blocks at `pointer`.
fn decoded(encoding: Encoding, pointer: &str, position: &str) -> String {
    let Encoding { values, bytes, .. } = encoding;
    let value = Codec::of(encoding).gpu_value;
    format!(
        "[](const u8* block, I at) -> f32 {{ {value} }}({pointer} + {position} / {values} * {bytes}, {position} % {values})"
    )
}

impl Generator<'_> {
    pub(super) fn decode(&mut self, call: &Call, encoding: Encoding) {
        let value = decoded(encoding, &self.pointer(&call.inputs[0]), "item");
        let body = format!("{} = {value};", self.element(&call.outputs[0], "item"));
        self.launch_each(call.outputs[0].layout.len(), &body);
    }

    pub(super) fn matmul(&mut self, call: &Call, encoding: Option<Encoding>, epilogue: Option<&Loop>) {
        let left = &call.inputs[0];
        let right = &call.inputs[1];
        let result = &call.outputs[0];
        let input = self.dtype(left);
        let output = self.dtype(result);
        let layouts = [&left.layout, &right.layout, &result.layout];
        let is_uniform = self.dtype(right) == input;
        let gemm = Gemm::of(layouts, input, output).filter(|_| is_uniform);
        if let Some((gemm, sums)) = gemm.zip(epilogue.and_then(|pass| self.only_sums(result, pass))) {
            let gemm = Gemm { bias: sums.bias.is_some(), residual: sums.residual.is_some(), ..gemm };
            let operands =
                [right, left, sums.to, sums.residual.unwrap_or(sums.to), sums.bias.unwrap_or(sums.to)];
            if self.by_library(Some(Product::Gemm(gemm)), &operands) {
                return;
            }
        }
        let is_plain = is_uniform && input == output;
        let contraction = Contraction::of(layouts, input).filter(|_| is_plain);
        if !(self.by_library(gemm.map(Product::Gemm), &[right, left, result, result, result])
            || self.by_library(contraction.map(Product::Contraction), &[left, right, result]))
        {
            let &[rows, cols] = result.layout.shape.last_chunk().expect("a matrix");
            let depth = left.layout.innermost().0;
            let factors = Factors {
                a: self.operand(left, None, [rows, depth]),
                b: self.operand(right, encoding, [depth, cols]),
                by_rows: [left, right].map(|operand| operand.layout.innermost().1.abs() <= 1),
                sizes: [rows, depth, cols],
            };
            self.own_product(factors, result);
        }
        epilogue.into_iter().for_each(|pass| self.loops(1, vec![pass.clone()]));
    }

    pub(super) fn by_library(&mut self, product: Option<Product>, operands: &[&Access]) -> bool {
        let Some(product) = product else { return false };
        let Some(prepared) = (self.offer)(&product) else { return false };
        let unit = if self.dtype(operands[0]).size() == 2 { Unit::Half } else { Unit::F32 };
        let cost = Cost {
            bytes: self.bytes(operands.iter().copied()),
            operations: product.operations(),
            unit,
            blocks: None,
        };
        let operands = operands.iter().map(|&operand| operand.clone()).collect();
        self.push(Work::Library { product: self.products.len(), operands, cost });
        self.products.push(prepared);
        true
    }

    /// A library's own activations are left alone: they would round differently, and might not pass NaN on.
    fn only_sums<'a>(&self, product: &Access, pass: &'a Loop) -> Option<Sums<'a>> {
        let [(register, to)] = &pass.stores[..] else { return None };
        let dtype = self.dtype(product);
        let cols = product.layout.innermost().0;
        let is_alone = self.readers[product.buffer] == 1 && pass.accumulators.is_empty();
        if !is_alone || pass.steps.iter().any(|step| step.dtype != dtype) {
            return None;
        }
        let each_row = Layout::dense(&[cols]).expand(&[pass.len / cols, cols]).coalesced();
        let mut own = None;
        let mut bias = None;
        let mut residual = None;
        let mut pending = vec![*register];
        while let Some(register) = pending.pop() {
            let load = match &pass.steps[register].action {
                Action::Apply(Elementwise::Binary(Binary::Add), terms) => {
                    pending.extend_from_slice(terms);
                    continue;
                }
                &Action::Load(load) => &pass.loads[load],
                _ => return None,
            };
            let role = match () {
                () if load.buffer == product.buffer => &mut own,
                // First, since what is as large as the result may share its memory, as only a residual can.
                () if load.layout.is_contiguous() => &mut residual,
                () if load.layout.axes().eq(each_row.axes()) => &mut bias,
                () => return None,
            };
            if role.replace(load).is_some() {
                return None;
            }
        }
        own.map(|_| Sums { bias, residual, to })
    }

    /// A function from a row and a column to that element of the matrix `batch`, however it is kept.
    fn operand(&mut self, access: &Access, encoding: Option<Encoding>, [rows, cols]: [usize; 2]) -> String {
        let pointer = self.pointer(access);
        let distance = self.in_matrix(&access.layout, rows, cols);
        let body = match encoding {
            Some(encoding) => {
                format!("const I position = {distance};\nreturn {};", decoded(encoding, &pointer, "position"))
            }
            None => format!("return {};", widened(&format!("{pointer}[{distance}]"), self.dtype(access))),
        };
        format!("[=](I row, I col) {{ {body} }}")
    }

    /// `result` is contiguous.
    pub(super) fn own_product(&mut self, factors: Factors, result: &Access) {
        let Factors { a, b, by_rows: [a_rows, b_rows], sizes: [rows, depth, cols] } = factors;
        let dtype = self.dtype(result);
        let to = self.pointer(result);
        self.function.operations = 2.0 * result.layout.len() as f64 * depth as f64;
        let operands = format!("auto a = {a};\nauto b = {b};\n");
        if rows <= FEW_ROWS {
            // Neighbouring threads read neighbouring weights, whichever way those lie.
            let team = if b_rows && cols > 1 { 1 } else { 32 };
            let body = format!(
                "const I batch = item / {cols} / {rows};\n{operands}{dtype} sum = 0;\n\
                 for (I k = lane; is_due && k < {depth}; k += {team})\n\
                 sum = multiply_add(a(item / {cols} % {rows}, k), b(k, item % {cols}), sum);\n\
                 sum = across<{team}>(sum, []({dtype} x, {dtype} y) {{ return x + y; }});\n\
                 if (is_due && lane == 0) {to}[item] = sum;"
            );
            return self.launch_teams(result.layout.len(), team, &body);
        }
        let height = tile_rows(rows);
        let width = cols.next_multiple_of(SIDE).min(TILE);
        let down = rows.div_ceil(height);
        let across = cols.div_ceil(width);
        self.declare(format_args!("__shared__ Stage<{dtype}> stage;"));
        let body = format!(
            "const I batch = block / {across} / {down}, top = block / {across} % {down} * {height}, \
             first = block % {across} * {width};\n{operands}{dtype} sums[{height} / SIDE][{width} / SIDE] = {{}};\n\
             add_product<{a_rows}, {b_rows}>(sums, stage, (I){rows} - top, (I){depth}, (I){cols} - first,\n\
             [&](I row, I k) {{ return a(top + row, k); }}, [&](I k, I col) {{ return b(k, first + col); }});\n\
             store_tile(sums, top, (I){rows}, first, (I){cols},\n\
             [&](I row, I col) -> {dtype}& {{ return {to}[(batch * {rows} + row) * {cols} + col]; }});"
        );
        self.launch(result.layout.len() / rows / cols * down * across, &body);
    }
}
