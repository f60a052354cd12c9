//! The jobs of `split_attention.cuh`.

use super::Heads;
use crate::backend::gpu::generate::matmul::FEW_ROWS;
use crate::backend::gpu::generate::source::Header;
use crate::backend::gpu::generate::{BUSY_BLOCKS, Generator, THREADS};
use crate::ir::DType;
use crate::ir::plan::Access;

const HEADER: Header =
    Header { text: include_str!("../headers/split_attention.cuh"), uses: &[&super::RULES] };

const FEWEST_KEYS: usize = 64;
/// The features that a thread joins.
const FEATURES: usize = 4;

pub(super) fn takes(heads: Heads) -> bool {
    heads.queries <= FEW_ROWS && heads.value_width <= THREADS
}

impl Generator<'_> {
    pub(super) fn attend_in_parts(&mut self, heads: Heads, out: &Access, softmaxes: Option<&Access>) {
        let Heads { queries, width, value_width, .. } = heads;
        let rows = heads.count * queries;
        let keys = (rows * heads.keys / BUSY_BLOCKS).next_power_of_two().clamp(FEWEST_KEYS, THREADS);
        let (parts, pitch) = (heads.keys.div_ceil(keys), value_width + 2);
        let partials = self.temporary(&[rows, parts, pitch], DType::F32);

        self.include(&HEADER);
        self.function.operations = heads.operations(2);
        self.share((keys + THREADS) * size_of::<f32>());
        let [q, k, v] = [0, 1, 2].map(|input| self.matrix(&heads.inputs[input]));
        let body = format!(
            "const I batch = block / {parts} / {queries};\n{}\
             attend_to_part<{keys}, {}, I>(rules, block / {parts} % {queries}, block % {parts} * {keys}, {width}, {value_width},\n\
             {q},\n{k},\n{v},\n{} + block * {pitch});",
            self.rules(heads),
            value_width.next_power_of_two(),
            self.pointer(&partials),
        );
        self.launch(rows * parts, &body);

        self.include(&HEADER);
        let threads = value_width.div_ceil(FEATURES);
        let body = format!(
            "const I batch = item / {threads} / {queries};\n{}\
             join_parts<{keys}, {FEATURES}, I>(rules, item / {threads} % {queries}, item % {threads} * {FEATURES}, {value_width},\n\
             {} + item / {threads} * {},\n{},\n{});",
            self.rules(heads),
            self.pointer(&partials),
            parts * pitch,
            self.matrix(out),
            self.softmaxes(softmaxes),
        );
        self.launch_each(rows * threads, &body);
    }
}
