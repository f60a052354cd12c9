//! Products of a few rows with a matrix whose columns are contiguous, as in decoding.
//!
//! They only stream their weights. So a team of threads shares each column, and is as large as it takes to fill the GPU.

use std::fmt::Write;

use super::loops::Registers;
use super::matmul::FEW_ROWS;
use super::{BUSY_BLOCKS, Generator, THREADS};
use crate::ir::plan::{Access, Call, Kernel, Loop, Routine};
use crate::ir::{DType, Encoding};

/// The neighbours that a thread takes in a turn.
const LANES: usize = 8;

fn encoding(call: &Call) -> Option<Encoding> {
    if let Routine::Matmul(encoding) = call.routine { encoding } else { None }
}

impl Generator<'_> {
    /// Whether both have become one job, as the two products of a gated layer do. Their epilogue then needs no launch.
    pub(super) fn twin_products(&mut self, first: &Kernel, second: &Kernel) -> bool {
        let (Kernel::Call { call: a, epilogue: None }, Kernel::Call { call: b, epilogue: Some(pass) }) =
            (first, second)
        else {
            return false;
        };
        let product = &a.outputs[0];
        let mut loads = pass.loads.iter().filter(|load| load.buffer == product.buffer).peekable();
        let are_twins = [a, b].iter().all(|call| matches!(call.routine, Routine::Matmul(_)))
            && a.inputs[0] == b.inputs[0]
            && b.inputs[1].buffer != product.buffer
            && product.layout == b.outputs[0].layout
            && pass.accumulators.is_empty()
            && loads.peek().is_some()
            && loads.all(|load| load.is_whole(pass.len));
        if !are_twins {
            return false;
        }
        let earlier = self.written.clone();
        self.written.extend(second.written());
        // The plan may have given the second the memory of the first's weights.
        let results: Vec<Access> = second.written().map(|buffer| Access::dense(buffer, &[])).collect();
        let is_done =
            !self.footprint(&results).meets(&self.footprint(&a.inputs)) && self.few_rows(&[a, b], Some(pass));
        if !is_done {
            self.written = earlier;
        }
        is_done
    }

    /// Whether it has taken the `products`, which have the same left operand and sizes.
    pub(super) fn few_rows(&mut self, products: &[&Call], epilogue: Option<&Loop>) -> bool {
        let (left, result) = (&products[0].inputs[0], &products[0].outputs[0]);
        let &[rows, cols] = result.layout.shape.last_chunk().expect("a matrix");
        let depth = left.layout.innermost().0;
        let suits = rows <= FEW_ROWS
            && result.layout.len() == rows * cols
            && depth.is_multiple_of(LANES)
            && self.dtype(result) == DType::F32;
        let by_columns = |call: &Call| {
            let layout = &call.inputs[1].layout;
            let order: Vec<usize> =
                (0..layout.rank() - 2).chain([layout.rank() - 1, layout.rank() - 2]).collect();
            call.inputs[1].with_layout(layout.permuted(&order))
        };
        let columns: Vec<Access> = products.iter().map(|call| by_columns(call)).collect();
        let mut streams = |(call, columns): (&&Call, &Access)| match encoding(call) {
            Some(_) => columns.layout.is_contiguous(),
            None => self.comes_in_packs(columns, LANES),
        };
        if !suits || !products.iter().zip(&columns).all(&mut streams) || !self.comes_in_packs(left, LANES) {
            return false;
        }
        let filling = (BUSY_BLOCKS / 2 * THREADS).div_ceil(cols).next_power_of_two();
        let team = filling.max(32).min((depth / LANES).next_power_of_two()).min(THREADS);
        let mut body = format!(
            "f32 sums[{}][{rows}] = {{}};\n_Pragma(\"unroll 4\")\n\
             for (I k = lane * {LANES}; is_due && k < {depth}; k += {}) {{\n",
            products.len(),
            team * LANES,
        );
        let mut terms = String::new();
        for (at, (call, columns)) in products.iter().zip(&columns).enumerate() {
            let first = format!("item * {depth} + k");
            let _ = match encoding(call) {
                Some(encoding) => {
                    self.reach(columns.layout.len());
                    let blocks = self.pointer(&columns.blocks(encoding));
                    writeln!(
                        body,
                        "const auto weights{at} = {};",
                        self.decoded(encoding, LANES, &blocks, &first)
                    )
                }
                None => writeln!(
                    body,
                    "const auto weights{at} = load<{LANES}>(&{});",
                    self.element(columns, &first)
                ),
            };
            let _ = writeln!(
                terms,
                "EACH(e, {LANES}) sums[{at}][row] = fmaf((f32)weights{at}.at[e], (f32)x.at[e], sums[{at}][row]);"
            );
        }
        let _ = write!(
            body,
            "EACH(row, {rows}) {{\nconst auto x = load<{LANES}>(&{});\n{terms}}}\n}}\nEACH(row, {rows}) {{\n\
             EACH(at, {}) sums[at][row] = across<{team}>(sums[at][row], [](f32 a, f32 b) {{ return a + b; }});\n\
             const I first = row * {cols} + item;\nif (is_due && lane == 0) {{\n",
            self.element(left, &format!("row * {depth} + k")),
            products.len(),
        );
        let fused = epilogue.filter(|pass| pass.accumulators.is_empty());
        let mut registers = Registers::default();
        for (at, result) in products.iter().map(|call| &call.outputs[0]).enumerate() {
            registers.single.push((result.buffer, format!("sums[{at}][row]")));
            let loads = fused.iter().flat_map(|pass| &pass.loads).filter(|load| load.buffer == result.buffer);
            if self.reads[result.buffer] > loads.count() {
                self.spill(result.buffer);
                let _ = writeln!(body, "{} = sums[{at}][row];", self.element(result, "first"));
            }
        }
        if let Some(pass) = fused {
            body += &self.statements(pass, 1, &mut registers, &[]);
        }
        self.function.operations += 2.0 * (products.len() * rows * cols) as f64 * depth as f64;
        self.launch_teams(cols, team, &(body + "}\n}"));
        if let (Some(pass), None) = (epilogue, fused) {
            self.loops(1, vec![pass.clone()]);
        }
        true
    }
}
