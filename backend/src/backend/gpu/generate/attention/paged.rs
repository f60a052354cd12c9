//! Attention on a paged KV cache, and writing to one.
//!
//! A few queries of each entry read the pages where they lie, with `paged_attention.cuh`. For a prompt, the keys and values
//! are first copied out of their pages, which costs little beside its matmuls, and the usual kernels then take them.

use super::{Heads, number};
use crate::backend::gpu::cost::Unit;
use crate::backend::gpu::generate::in_place::updates_an_input;
use crate::backend::gpu::generate::source::Header;
use crate::backend::gpu::generate::{BUSY_BLOCKS, Generator, Parameter, THREADS, VECTOR_BYTES, streaming};
use crate::ir::plan::{Access, Call, Home};
use crate::ir::{Attention, DType, Layout, PAGE, PagedInputs, PagedSizes, Pages};

const HEADER: Header =
    Header { text: include_str!("../headers/paged_attention.cuh"), uses: &[&super::RULES] };
const ON_CORES: Header =
    Header { text: include_str!("../headers/paged_cores.cuh"), uses: &[&HEADER, &streaming::HEADER] };

const WARPS: usize = THREADS / 32;
/// From so many queries of an entry on, attention is worth a matmul.
const PROMPT_QUERIES: usize = 16;
/// The heads that a block takes together, and all their features, which must fit its registers and its shared memory.
const MAX_GROUP: usize = 8;
const MAX_FEATURES: usize = 512;
const MAX_SPLITS: usize = 32;
/// Wider heads would not fit the registers of the kernel on tensor cores.
const MAX_DIM_ON_CORES: usize = 256;

type Inputs<'a> = PagedInputs<&'a Access>;

impl Generator<'_> {
    pub(in crate::backend::gpu::generate) fn write_pages(&mut self, call: &Call, half: Pages) {
        let rows = &call.inputs[1];
        if !updates_an_input(call, &self.buffers) {
            self.copy(&call.inputs[0], &call.outputs[0]);
        }
        let value = self.element(rows, "item");
        let body = self.write_to_page(call, half, "item", &value);
        self.function.bytes = Some(2.0 * self.bytes([rows]));
        self.function.may_follow_failure = true;
        self.launch_each(rows.layout.len(), &body);
    }

    /// Statements that write `value`, which is the element `index` of the rows.
    pub(in crate::backend::gpu::generate) fn write_to_page(
        &mut self,
        call: &Call,
        half: Pages,
        index: &str,
        value: &str,
    ) -> String {
        let (rows, slots, result) = (&call.inputs[1], &call.inputs[2], &call.outputs[0]);
        let [_, kv_heads, head_dim] = rows.layout.shape[..] else { unreachable!("the rows have three axes") };
        let [position_stride, feature_stride] = half.strides(head_dim);
        self.function.barely_touched.push(result.buffer);
        format!(
            "const u64 slot = {}, head = {index} / {head_dim} % {kv_heads}, feature = {index} % {head_dim};\n\
             const u64 part = (slot / PAGE * {kv_heads} + head) * {};\n\
             if (slot / PAGE < {}) {}[part + slot % PAGE * {position_stride} + feature * {feature_stride}] = ({}){value};",
            self.element(slots, &format!("{index} / {}", kv_heads * head_dim)),
            PAGE * head_dim,
            self.page_count(result),
            self.pointer(result),
            self.dtype(result),
        )
    }

    /// As a parameter, so that a cache which has grown needs no new source.
    fn page_count(&mut self, pages: &Access) -> String {
        self.parameter(Parameter::Number(pages.layout.shape[0] as u64))
    }

    pub(in crate::backend::gpu::generate) fn paged_attention(&mut self, call: &Call, options: Attention) {
        let inputs = PagedInputs::of(&options, &call.inputs).expect("the op has been checked");
        let sizes = PagedSizes::of(&inputs, |input| &input.layout.shape);
        if sizes.queries >= PROMPT_QUERIES || sizes.head_dim.max(sizes.value_dim) > MAX_FEATURES {
            self.attend_to_copies(&inputs, sizes, options, &call.outputs[0]);
        } else {
            self.attend_in_place(&inputs, sizes, options, &call.outputs[0]);
        }
    }

    /// A statement that makes the `length` of `entry`.
    fn length(&mut self, inputs: &Inputs, sizes: PagedSizes) -> String {
        self.reach(2 * sizes.max_keys);
        format!("const I length = smaller({}[entry], {}u);\n", self.pointer(inputs.lengths), sizes.max_keys)
    }

    /// Statements that make `block_of(page)`, for `entry` and `kv_head`.
    fn block_of(&mut self, inputs: &Inputs, sizes: PagedSizes) -> String {
        let page = match self.buffers[inputs.table.buffer].home {
            Home::Iota => "(first_entry + page)".to_owned(),
            _ => format!("{}[first_entry + page]", self.pointer(inputs.table)),
        };
        format!(
            "const I first_entry = (I)smaller({}[entry], {}u) * {};\n\
             auto block_of = [=](I page) {{ return smaller((u64){page}, {} - 1) * {} + kv_head; }};\n",
            self.pointer(inputs.sequences),
            sizes.sequences - 1,
            sizes.table_width,
            self.page_count(inputs.keys),
            sizes.kv_heads,
        )
    }

    /// Only a run knows the lengths, so the estimate is for a cache that is half full and shared evenly.
    fn likely_keys(sizes: PagedSizes) -> usize {
        sizes.max_keys.min(sizes.pages * PAGE / sizes.batch).div_ceil(2)
    }

    fn attend_in_place(&mut self, inputs: &Inputs, sizes: PagedSizes, options: Attention, out: &Access) {
        let PagedSizes { queries, heads, head_dim, value_dim, .. } = sizes;
        let is_on_cores = self.options.approximates
            && self.options.abilities.has_tensor_cores()
            && [head_dim, value_dim].iter().all(|&dim| dim.is_multiple_of(16) && dim <= MAX_DIM_ON_CORES)
            && [inputs.q, inputs.keys, inputs.values]
                .iter()
                .all(|input| self.is_aligned(input, [], VECTOR_BYTES));
        let max_features = if is_on_cores { 2 * MAX_FEATURES } else { MAX_FEATURES };
        let largest = MAX_GROUP.min(max_features / head_dim.max(value_dim));
        let group = (1..=largest).rfind(|&group| sizes.group().is_multiple_of(group)).unwrap_or(1);
        let (rows, groups, pitch) = (sizes.batch * queries, heads / group, value_dim + 2);
        let max_splits = sizes.table_width.div_ceil(WARPS).min(MAX_SPLITS);
        let splits = (BUSY_BLOCKS / (rows * groups)).clamp(1, max_splits);
        let parts = self.temporary(&[rows, heads, splits, pitch], DType::F32);
        let window = options.window.filter(|&window| window < sizes.max_keys).unwrap_or(0);

        let mut score = format!("product * {}", number(f64::from_bits(options.scale)));
        if let Some(cap) = options.soft_cap.map(|cap| number(f64::from_bits(cap))) {
            score = format!("tanhf({score} / {cap}) * {cap}");
        }
        if let Some(bias) = inputs.bias {
            let [by_entry, by_head, by_query, by_key] = [0, 1, 2, 3].map(|axis| bias.layout.strides[axis]);
            score = format!(
                "{score} + {}[entry * {by_entry} + (head + g) * {by_head} + row % {queries} * {by_query} + key * {by_key}]",
                self.pointer(bias)
            );
        }
        let is_known_early = [inputs.table, inputs.sequences, inputs.lengths]
            .iter()
            .all(|input| self.is_constant(input.buffer));
        let sinks = match inputs.sinks {
            Some(sinks) => format!("{} + head", self.pointer(sinks)),
            None => "(const f32*)0".to_owned(),
        };
        // A block without pages ends at once, which leaves its room to the launch after this one.
        let body = format!(
            "const I own = block / {splits}, split = block % {splits}, row = own / {groups}, head = own % {groups} * {group};\n\
             const I entry = row / {queries}, kv_head = head / {};\n{}{}{}\
             const Visible<I> seen(length, {} - row % {queries}, {window});\nif (split >= seen.splits({splits})) continue;\n\
             auto score = [=](f32 product, int g, I key) {{ return {score}; }};\n\
             {}<{group}, {head_dim}, {value_dim}, {splits}>(seen, split, {} + (row * {heads} + head) * {head_dim}, {}, {}, block_of, score);\n\
             finish_split<{group}, {value_dim}, {splits}>(split, seen.splits({splits}), {} + (row * {heads} + head) * {}, {} + own,\n\
             {sinks}, {} + (row * {heads} + head) * {value_dim});",
            sizes.group(),
            if is_known_early { "" } else { "await_previous();\n" },
            self.length(inputs, sizes),
            self.block_of(inputs, sizes),
            queries - 1,
            if is_on_cores { "attend_on_cores" } else { "attend_in_f32" },
            self.pointer(inputs.q),
            self.pointer(inputs.keys),
            self.pointer(inputs.values),
            self.pointer(&parts),
            splits * pitch,
            if splits > 1 { self.counters(rows * groups) } else { "(u64*)0".to_owned() },
            self.pointer(out),
        );
        let of_f32 = if is_on_cores { 0 } else { head_dim + WARPS * PAGE };
        self.share(group * (WARPS * pitch + of_f32) * size_of::<f32>());
        self.include(if is_on_cores { &ON_CORES } else { &HEADER });
        let element_bytes = self.dtype(inputs.keys).size();
        self.function.resident = (is_on_cores && head_dim.max(value_dim) * element_bytes > 128).then_some(1);
        self.function.awaits_itself = true;
        self.function.may_follow_failure = !self.is_donated(out.buffer);
        let elements = (rows * Self::likely_keys(sizes) * (head_dim + value_dim)) as f64;
        self.function.bytes = Some(elements * (groups * element_bytes) as f64);
        self.function.operations = 2.0 * elements * heads as f64;
        self.function.unit = if is_on_cores { Unit::Half } else { Unit::F32 };
        self.launch(rows * groups * splits, &body);
    }

    /// `[batch, kv heads, keys, dim]` in the queries' type, filled up to each entry's length.
    fn copied_from_pages(&mut self, inputs: &Inputs, sizes: PagedSizes, half: Pages) -> Access {
        let (pages, dim) = match half {
            Pages::Keys => (inputs.keys, sizes.head_dim),
            Pages::Values => (inputs.values, sizes.value_dim),
        };
        let PagedSizes { batch, kv_heads, max_keys, .. } = sizes;
        let copy = self.temporary(&[batch, kv_heads, max_keys, dim], self.dtype(inputs.q));
        let [position_stride, feature_stride] = half.strides(dim);
        let heads = batch * kv_heads;
        let body = format!(
            "const I page = block / {heads}, entry = block % {heads} / {kv_heads}, kv_head = block % {kv_heads};\n{}{}\
             const I count = smaller((I)PAGE, length - page * PAGE) * {dim};\n\
             for (I at = threadIdx.x; at < count; at += THREADS) {{\n\
             {}[(block % {heads} * {max_keys} + page * PAGE) * {dim} + at] =\n\
             (f32){}[block_of(page) * {} + at / {dim} * {position_stride} + at % {dim} * {feature_stride}];\n}}",
            self.length(inputs, sizes),
            self.block_of(inputs, sizes),
            self.pointer(&copy),
            self.pointer(pages),
            PAGE * dim,
        );
        self.reach(max_keys.saturating_mul(dim));
        self.function.bytes =
            Some(2.0 * self.bytes([&copy]) * Self::likely_keys(sizes) as f64 / max_keys as f64);
        self.launch(heads * max_keys.div_ceil(PAGE), &body);
        copy
    }

    fn attend_to_copies(&mut self, inputs: &Inputs, sizes: PagedSizes, options: Attention, out: &Access) {
        let PagedSizes { batch, kv_heads, .. } = sizes;
        let group = sizes.group();
        // From `[batch, heads, rows, cols]`, where the heads may be the key heads, to `[batch, kv heads, group, rows, cols]`.
        let by_group = |access: &Access, order: [usize; 4]| {
            let layout = access.layout.permuted(&order);
            let [entries, (heads, stride), rows, cols] =
                std::array::from_fn(|axis| (layout.shape[axis], layout.strides[axis]));
            let within = if heads == kv_heads { 0 } else { stride };
            let between = stride * (heads / kv_heads) as isize;
            let axes = [entries, (kv_heads, between), (group, within), rows, cols];
            access.with_layout(Layout::from_axes(axes, layout.offset))
        };
        let (as_it_is, heads_first) = ([0, 1, 2, 3], [0, 2, 1, 3]);
        let keys = self.copied_from_pages(inputs, sizes, Pages::Keys);
        let values = self.copied_from_pages(inputs, sizes, Pages::Values);
        let lengths = [(batch, 1), (kv_heads, 0), (group, 0), (1, 0), (1, 0)];
        let mut operands = vec![
            by_group(inputs.q, heads_first),
            by_group(&keys, as_it_is),
            by_group(&values, as_it_is),
            inputs.lengths.with_layout(Layout::from_axes(lengths, inputs.lengths.layout.offset)),
        ];
        operands.extend(inputs.bias.map(|bias| by_group(bias, as_it_is)));
        let heads = Heads::new(Attention { has_lengths: true, has_sinks: false, ..options }, &operands);
        let Some(sinks) = inputs.sinks else { return self.attend(heads, &by_group(out, heads_first), None) };
        let softmaxes = self.temporary(&[batch, kv_heads, group, sizes.queries, 2], DType::F32);
        self.attend(heads, &by_group(out, heads_first), Some(&softmaxes));
        self.apply_sinks(sinks, &softmaxes, sizes, out);
    }

    /// Scales each result by the share of its softmax that the sink leaves to the keys.
    fn apply_sinks(&mut self, sinks: &Access, softmaxes: &Access, sizes: PagedSizes, out: &Access) {
        let PagedSizes { queries, heads, value_dim, .. } = sizes;
        let result = self.pointer(out);
        let body = format!(
            "const I head = item / {value_dim} % {heads}, row = item / {value_dim} / {heads};\n\
             const f32* softmax = {} + ((row / {queries} * {heads} + head) * {queries} + row % {queries}) * 2;\n\
             const f32 total = softmax[1], sunk = expf({}[head] - softmax[0]);\n\
             {result}[item] = (f32){result}[item] * (total == 0.0f ? 0.0f : total / (total + sunk));",
            self.pointer(softmaxes),
            self.pointer(sinks),
        );
        self.function.bytes = Some(2.0 * self.bytes([out]));
        self.launch_each(out.layout.len(), &body);
    }
}
