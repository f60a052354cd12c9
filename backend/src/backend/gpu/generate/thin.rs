//! Products of bf16 with one thin side, as a low-rank adapter has in both passes.
//!
//! They are bound by their one large matrix. As jobs of our own they share launches, and take their epilogues along.

use std::fmt::Write;

use super::loops::Registers;
use super::source::{Header, TENSOR_CORES};
use super::{BUSY_BLOCKS, Generator, THREADS, VECTOR_BYTES};
use crate::backend::gpu::cost::Unit;
use crate::ir::DType;
use crate::ir::plan::{Access, Call, Loop};

const THIN_PRODUCTS: Header =
    Header { text: include_str!("headers/thin_products.cuh"), uses: &[&TENSOR_CORES] };

/// The most that the thin side can have before registers run out, and for a gradient, shared memory.
const MAX_THIN: usize = 32;
const MAX_THIN_OF_GRADIENT: usize = 16;
/// The least that the other two sides have.
const LONG: usize = 128;
const WARPS: usize = THREADS / 32;
/// The elements of a vector, which are also the columns of a tile of `mma`.
const LANES: usize = 8;
/// The rows of a tile of `mma`, and the columns of the large matrix that a warp takes.
const STRIP: usize = 16;
const PANEL: usize = 64;

fn transposed(matrix: &Access) -> Access {
    matrix.with_layout(matrix.layout.permuted(&[1, 0]))
}

fn sides(matrix: &Access) -> [usize; 2] {
    [matrix.layout.shape[0], matrix.layout.shape[1]]
}

impl Generator<'_> {
    /// Whether it has taken the product and its epilogue. `rounded` is where the epilogue stores it, if that only rounds.
    pub(super) fn thin_product(
        &mut self,
        call: &Call,
        epilogue: Option<&Loop>,
        rounded: Option<&Access>,
    ) -> bool {
        let [left, right, result] = [&call.inputs[0], &call.inputs[1], &call.outputs[0]];
        let &[rows, cols] = &result.layout.shape[..] else { return false };
        let depth = left.layout.shape[1];
        if !self.options.abilities.has_tensor_cores()
            || [left, right, result].map(|x| self.dtype(x)) != [DType::BF16, DType::BF16, DType::F32]
        {
            return false;
        }
        let is_gradient = |thin: usize, wide: usize| thin <= MAX_THIN_OF_GRADIENT && wide.min(depth) >= LONG;
        let mut rest = epilogue;
        if cols <= MAX_THIN && rows.min(depth) >= LONG && self.has_rows_of_vectors(left) {
            let fused = rest.take_if(|pass| pass.accumulators.is_empty());
            self.product_to_thin(left, right, result, fused);
        } else if let Some(to) = rounded
            && depth <= MAX_THIN
            && rows.min(cols) >= LONG
            && self.is_aligned(to, [cols as isize], VECTOR_BYTES)
        {
            self.product_from_thin(left, right, to);
            rest = None;
        } else if is_gradient(cols, rows) && self.has_rows_of_vectors(&transposed(left)) {
            self.thin_gradient(&transposed(left), right, result);
        } else if is_gradient(rows, cols) && left.layout.strides[0] == 1 && self.has_rows_of_vectors(right) {
            self.thin_gradient(right, &transposed(left), &transposed(result));
        } else {
            return false;
        }
        if let Some(pass) = rest {
            self.loops(1, vec![pass.clone()]);
        }
        true
    }

    fn has_rows_of_vectors(&mut self, matrix: &Access) -> bool {
        let (cols, step) = matrix.layout.innermost();
        step == 1
            && cols.is_multiple_of(LANES)
            && self.is_aligned(matrix, [matrix.layout.strides[0]], VECTOR_BYTES)
    }

    fn begin_thin_product(&mut self, multiplications: usize) {
        self.include(&THIN_PRODUCTS);
        self.function.operations = 2.0 * multiplications as f64;
        self.function.unit = Unit::Half;
    }

    /// A function from a row and a column to that element, or to 0 past the ends.
    fn element_or_zero(&mut self, matrix: &Access) -> String {
        let ([rows, cols], strides) = (sides(matrix), &matrix.layout.strides);
        format!(
            "[=](I row, I col) {{ return row < {rows} && col < {cols} ? {}[row * {} + col * {}] : bf16{{}}; }}",
            self.pointer(matrix),
            strides[0],
            strides[1],
        )
    }

    /// Of few columns. A block takes a strip of rows.
    fn product_to_thin(&mut self, left: &Access, right: &Access, result: &Access, epilogue: Option<&Loop>) {
        let ([rows, depth], [_, cols]) = (sides(left), sides(right));
        self.begin_thin_product(rows * depth * cols);
        let tiles = cols.div_ceil(LANES);
        let has_columns_of_vectors = self.has_rows_of_vectors(&transposed(right));
        let mut body = if has_columns_of_vectors {
            format!(
                "auto right = [=](I k, I col) {{ return vector_or_zeros({} + col * {} + k, k < {depth} && col < {cols}); }};\n",
                self.pointer(right),
                right.layout.strides[1],
            )
        } else {
            format!(
                "auto element = {};\nauto right = [=](I k, I col) {{\nWords<4> vector;\n\
                 EACH(e, 4) vector.at[e] = side_by_side(element(k + 2 * e, col), element(k + 2 * e + 1, col));\nreturn vector; }};\n",
                self.element_or_zero(right),
            )
        };
        // As many steps as there are registers for.
        let ahead = match (tiles, has_columns_of_vectors) {
            (1, false) | (1..=3, true) => 4,
            (2, false) | (_, true) => 2,
            _ => 1,
        };
        let part = STRIP * tiles * LANES;
        let parts = self.share(WARPS * part * size_of::<f32>());
        let stride = left.layout.strides[0];
        let _ = write!(
            body,
            "f32* const parts = SHARED(f32, {parts});\nconst I top = block * {STRIP};\n\
             multiply_to_thin<{tiles}, {ahead}>(parts, {} + top * {stride}, (I){stride}, (I){rows} - top, (I){depth}, right);\n\
             __syncthreads();\nfor (I at = threadIdx.x; at < {STRIP} * {cols} && top + at / {cols} < {rows}; at += THREADS) {{\n\
             const f32 sum = total_of_warps(parts + at / {cols} * {} + at % {cols}, {part});\nconst I first = top * {cols} + at;\n",
            self.pointer(left),
            tiles * LANES,
        );
        let loads = epilogue.iter().flat_map(|pass| &pass.loads).filter(|load| load.buffer == result.buffer);
        if epilogue.is_none() || self.reads[result.buffer] > loads.count() {
            self.spill(result.buffer);
            let _ = writeln!(body, "{} = sum;", self.element(result, "first"));
        }
        if let Some(pass) = epilogue {
            let mut registers = Registers::default();
            registers.single.push((result.buffer, "sum".to_owned()));
            body += &self.statements(pass, 1, &mut registers, &[]);
        }
        self.launch(rows.div_ceil(STRIP), &(body + "}\n__syncthreads();"));
    }

    /// Of little depth, into a dense matrix of bf16. A warp takes a few strips of a panel.
    fn product_from_thin(&mut self, left: &Access, right: &Access, to: &Access) {
        const STRIPS: usize = 2;
        let ([rows, depth], [_, cols]) = (sides(left), sides(right));
        self.begin_thin_product(rows * depth * cols);
        let (height, panels) = (STRIPS * STRIP, cols.div_ceil(PANEL));
        let body = format!(
            "const I item = block * {WARPS} + (I)threadIdx.x / 32, top = item / {panels} * {height}, first = item % {panels} * {PANEL};\n\
             auto left = {};\nauto right = {};\n\
             multiply_from_thin<{}, {STRIPS}>({} + top * {cols} + first, (I){cols}, (I){rows} - top, (I){cols} - first,\n\
             [=](I row, I k) {{ return left(top + row, k); }}, [=](I k, I col) {{ return right(k, first + col); }});",
            self.element_or_zero(left),
            self.element_or_zero(right),
            depth.div_ceil(STRIP),
            self.pointer(to),
        );
        self.launch((rows.div_ceil(height) * panels).div_ceil(WARPS), &body);
    }

    /// The transpose of `wide` times `thin`. A block takes a panel and a part of the depth, and a second job adds the parts.
    fn thin_gradient(&mut self, wide: &Access, thin: &Access, result: &Access) {
        let ([depth, rows], [_, cols]) = (sides(wide), sides(thin));
        self.spill(result.buffer);
        self.begin_thin_product(rows * depth * cols);
        let tiles = cols.div_ceil(LANES);
        let ahead = 4 / tiles;
        let panels = rows.div_ceil(PANEL);
        let chunk = depth.div_ceil((BUSY_BLOCKS / 2 / panels).max(1)).next_multiple_of(ahead * WARPS * STRIP);
        let chunks = depth.div_ceil(chunk);
        let sums =
            if chunks == 1 { result.clone() } else { self.temporary(&[chunks, rows, cols], DType::F32) };
        let part = PANEL * tiles * LANES;
        let parts = self.share(WARPS * part * size_of::<f32>());
        let stride = wide.layout.strides[0];
        let body = format!(
            "f32* const parts = SHARED(f32, {parts});\nconst I top = block % {panels} * {PANEL}, chunk = block / {panels};\n\
             multiply_transposed<{tiles}, {ahead}>(parts, {} + top, (I){stride}, (I){rows} - top, chunk * {chunk},\n\
             smaller((chunk + 1) * {chunk}, (I){depth}), {});\n__syncthreads();\n\
             for (I at = threadIdx.x; at < {PANEL} * {cols} && top + at / {cols} < {rows}; at += THREADS) {{\n\
             {} = total_of_warps(parts + at / {cols} * {} + at % {cols}, {part});\n}}\n__syncthreads();",
            self.pointer(wide),
            self.element_or_zero(thin),
            self.element(&sums, &format!("(chunk * {rows} + top) * {cols} + at")),
            tiles * LANES,
        );
        self.launch(panels * chunks, &body);
        if chunks > 1 {
            let body = format!(
                "f32 sum = 0;\nfor (I chunk = 0; chunk < {chunks}; chunk++) sum += {}[chunk * {} + item];\n{} = sum;",
                self.pointer(&sums),
                rows * cols,
                self.element(result, "item"),
            );
            self.launch_each(rows * cols, &body);
        }
    }
}
