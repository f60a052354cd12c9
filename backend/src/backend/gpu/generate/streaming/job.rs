//! Writes the job of a chain.
//!
//! A tile is a strip of each of its products. After the warps have multiplied, each thread takes an element of a tile through the stages,
//! with the 16 columns of a token in neighbouring lanes.

use std::fmt::Write;

use super::chains::{Chain, RowScale, Stage};
use super::{STRIP, Tiling};
use crate::backend::gpu::generate::Generator;
use crate::backend::gpu::generate::loops::Registers;
use crate::ir::plan::{Access, Home, Loop};

/// With so many tiles, each warp takes several if there are many tokens, since it then loads the input once for all.
const MANY_TILES: usize = 1024;
/// If a thread has no more elements than this, what the stages load for them is requested before the products.
const FEW_ELEMENTS: usize = 2;

impl Generator<'_> {
    pub(in crate::backend::gpu::generate) fn chain(&mut self, chain: &Chain) {
        self.written = chain.written().into_iter().collect();
        let product = &chain.products[0];
        let (tokens, cols, products) = (product.tokens(), product.cols(), chain.products.len());
        let tiles = cols.div_ceil(STRIP);
        let own_tiles = if products == 1 && tokens > 8 && tiles >= MANY_TILES { 2 } else { 1 };
        let tiling = Tiling::new(product, tokens, own_tiles * products, tiles);
        let in_block = tiling.groups() * own_tiles;
        let mut body = self.stream(product, tiling);

        // With pairs far apart, half of a strip has their first columns and half their second ones.
        let col_of = match chain.pair_distance {
            Some(far) if far > STRIP / 2 => {
                format!("tile * 8 / {far} * {} + tile * 8 % {far} + r % 8 + r / 8 * {far}", 2 * far)
            }
            _ => "tile * 16 + r".to_owned(),
        };
        let weights: Vec<String> = chain.products.iter().map(|product| self.weight_bytes(product)).collect();
        let is_constant = chain.products.iter().all(|product| self.is_constant(product.weights.buffer));
        let _ = writeln!(
            body,
            "auto col_of = [](I tile, int r) {{ return {col_of}; }};\nconst u8* const starts[] = {{{}}};\n{}\
             stream.begin([&](int strip, int r) {{\n\
             const I tile = block * {in_block} + (I)threadIdx.x / {} * {own_tiles} + strip / {products};\n\
             return starts[strip % {products}] + (u64)smaller(col_of(tile, r), (I){}) * Weights::ROW_BYTES;\n}});",
            weights.join(", "),
            if is_constant { "" } else { "await_previous();\n" },
            tiling.sharers * 32,
            cols - 1,
        );

        let threads = tiling.warps * 32;
        let elements = in_block * tokens * STRIP;
        let turns = elements.div_ceil(threads);
        let element = format!(
            "const int element = turn * {threads} + threadIdx.x, r = element % 16, token = element / 16 % {tokens}, own_tile = element / {};\n\
             const I tile = block * {in_block} + own_tile, col = col_of(tile, r), first = token * {cols} + col;\n\
             const bool is_due = element < {elements} && col < {cols};\n",
            STRIP * tokens,
        );
        let mut registers = Registers::default();
        let [before_await, after_await] = if turns <= FEW_ELEMENTS {
            self.load_ahead(chain, turns, &element, &mut registers)
        } else {
            Default::default()
        };
        let [sums, factors] = match &chain.scale {
            Some(scale) => self.row_factors(scale, tokens, threads),
            None => Default::default(),
        };
        let _ = writeln!(
            body,
            "{before_await}await_previous();\n{after_await}{sums}\
             stream.multiply([=](int token) {{ return {} + token * {}; }}, [&] {{\n{factors}}});",
            self.pointer(&product.input),
            product.input.layout.strides[0],
        );

        let mut stages = String::new();
        for (at, product) in chain.products.iter().enumerate() {
            let factor = if chain.scale.is_some() { " * factors[token]" } else { "" };
            let value = self.keep(product.result.buffer, &mut registers, &mut stages);
            let _ = writeln!(
                stages,
                "if (is_due) {value} = stream.total(own_tile / {own_tiles}, own_tile % {own_tiles} * {products} + {at}, token, r){factor};"
            );
        }
        for stage in &chain.stages {
            stages += &self.stage_of(chain, stage, &mut registers);
        }
        for (buffer, value) in &registers.single {
            if chain.holds(*buffer) && self.buffers[*buffer].home != Home::Tile {
                let to = self.element(&Access::dense(*buffer, &[tokens * cols]), "first");
                let _ = writeln!(stages, "if (is_due) {to} = {value};");
            }
        }
        let _ = write!(
            body,
            "{} {{\nif (turn * {threads} + (int)threadIdx.x / 32 * 32 >= {elements}) break;\n{element}{stages}}}\n__syncthreads();",
            if turns <= FEW_ELEMENTS {
                format!("EACH(turn, {turns})")
            } else {
                format!("_Pragma(\"unroll 2\") for (int turn = 0; turn < {turns}; turn++)")
            },
        );
        self.function.operations += 2.0 * (products * tokens * cols) as f64 * product.depth() as f64;
        self.function.awaits_itself = true;
        // Its only donated results are pages, whose new slots hold nothing yet.
        self.function.may_follow_failure = true;
        self.launch(tiles.div_ceil(in_block), &body);
    }

    /// Declares a variable for this thread's element of `buffer`, and returns its name.
    fn keep(&self, buffer: usize, registers: &mut Registers, text: &mut String) -> String {
        let name = format!("value{}", registers.single.len());
        let _ = writeln!(text, "{} {name} = {{}};", self.buffers[buffer].dtype);
        registers.single.push((buffer, name.clone()));
        name
    }

    /// Statements that load what the stages need from elsewhere: those that may come before `await_previous`, and the others.
    fn load_ahead(
        &mut self,
        chain: &Chain,
        turns: usize,
        element: &str,
        registers: &mut Registers,
    ) -> [String; 2] {
        let all: Vec<&Access> = chain.loops().flat_map(|pass| &pass.loads).collect();
        let mut texts = <[String; 2]>::default();
        for (at, &load) in all.iter().enumerate() {
            // A register stands for a whole buffer.
            let is_only = all.iter().all(|other| other.buffer != load.buffer || *other == load);
            let is_first = all[..at].iter().all(|other| other.buffer != load.buffer);
            if !is_only
                || !is_first
                || chain.holds(load.buffer)
                || self.buffers[load.buffer].home == Home::Iota
            {
                continue;
            }
            let name = format!("ahead{}", registers.single.len());
            let _ = writeln!(
                texts[usize::from(!self.is_constant(load.buffer))],
                "{} {name}[{turns}];\nEACH(turn, {turns}) {{\n{element}if (is_due) {name}[turn] = {};\n}}",
                self.dtype(load),
                self.element(load, "first"),
            );
            registers.single.push((load.buffer, format!("{name}[turn]")));
        }
        texts
    }

    /// Statements that request the partial sums, and those that then make each token's factor in `factors`.
    fn row_factors(&mut self, scale: &RowScale, tokens: usize, threads: usize) -> [String; 2] {
        let RowScale { partial_sums, factor } = scale;
        let strips = partial_sums.layout.shape[1];
        let team = (threads / tokens.next_power_of_two()).min(32);
        let has_token = format!("if ((int)threadIdx.x / 32 * 32 < {})", tokens * team);
        let sums = format!(
            "f32* factors = SHARED(f32, {});\nconst int summed = smaller((int)threadIdx.x / {team}, {});\n\
             PartialSums<{strips}, {team}> partial_sums;\n{has_token} partial_sums.request({} + summed * {strips});\n",
            self.share(tokens * size_of::<f32>()),
            tokens - 1,
            self.pointer(partial_sums),
        );
        let mut registers = Registers::default();
        registers.single.push((factor.loads[0].buffer, "total".to_owned()));
        registers.single.push((factor.stores[0].1.buffer, "factor".to_owned()));
        let factors = format!(
            "{has_token} {{\nconst f32 total = partial_sums.total();\n{} factor;\n{}\
             if (threadIdx.x == summed * {team}) factors[summed] = (f32)factor;\n}}\n",
            self.dtype(&factor.stores[0].1),
            self.statements(factor, 1, &mut registers, &[]),
        );
        [sums, factors]
    }

    fn stage_of(&mut self, chain: &Chain, stage: &Stage, registers: &mut Registers) -> String {
        let pass = match stage {
            Stage::Loop(pass) => pass,
            Stage::WritePages(call, half) => {
                let (_, value) = registers
                    .single
                    .iter()
                    .find(|(buffer, _)| *buffer == call.inputs[1].buffer)
                    .expect("it holds the rows");
                return format!("if (is_due) {{\n{}\n}}\n", self.write_to_page(call, *half, "first", value));
            }
        };
        let mut text = String::new();
        let mut totals = Vec::new();
        for (_, to) in &pass.stores {
            self.keep(to.buffer, registers, &mut text);
        }
        text += "{\n";
        let (pass, mut own) = self.with_partners(chain, pass, registers, &mut text);
        if !pass.accumulators.is_empty() {
            text += "f32 sum = 0;\n";
            totals.push("sum".to_owned());
        }
        let _ = writeln!(text, "if (is_due) {{\n{}}}", self.statements(&pass, 1, &mut own, &totals));
        if let [total] = &pass.accumulators[..] {
            let strips = chain.products[0].cols().div_ceil(STRIP);
            let sums = Access::dense(total.buffer, &[self.buffers[total.buffer].len]);
            let to = self.element(&sums, &format!("token * {strips} + tile"));
            let _ = writeln!(
                text,
                "sum = across<16>(sum, [](f32 a, f32 b) {{ return a + b; }});\nif (is_due && r == 0) {to} = sum;"
            );
        }
        text + "}\n"
    }

    /// `pass` with each load of the other element of a pair replaced by a variable, which comes from that element's lane.
    fn with_partners(
        &self,
        chain: &Chain,
        pass: &Loop,
        registers: &Registers,
        text: &mut String,
    ) -> (Loop, Registers) {
        let (mut pass, mut own) = (pass.clone(), Registers::default());
        own.single.clone_from(&registers.single);
        for (at, load) in pass.loads.iter_mut().enumerate() {
            let Some(distance) =
                chain.pair_distance.filter(|_| chain.holds(load.buffer) && !load.is_whole(pass.len))
            else {
                continue;
            };
            let (_, value) =
                registers.single.iter().find(|(buffer, _)| *buffer == load.buffer).expect("it is held");
            let dtype = self.dtype(load);
            let _ = writeln!(
                text,
                "const {dtype} partner{at} = exchanged({value}, {});",
                distance.min(STRIP / 2)
            );
            // A number that no buffer has.
            load.buffer = usize::MAX - at;
            own.single.push((load.buffer, format!("partner{at}")));
        }
        (pass, own)
    }
}
