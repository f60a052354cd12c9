//! Finds the work that each streamed product takes along: loops over its result, a rope, a write to a KV cache, half of a norm.
//!
//! That work then runs earlier than the plan has it, when the memory that the plan gave its results may still be in use. So whatever
//! a chain writes to the arena gets memory of its own.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::norm::SplitNorm;
use super::{MAX_TOKENS, Product, STRIP};
use crate::backend::gpu::generate::in_place::updates_an_input;
use crate::backend::gpu::generate::{ALIGNMENT, Generator};
use crate::ir::plan::{Access, Buffer, Call, Home, Kernel, Loop, Routine};
use crate::ir::{DType, Layout, Pages};

/// Memory waits for so many kernels before it is used again, or neighbouring chains could not share a launch.
const RESTING: usize = 16;
/// More would take too many registers.
const MAX_STAGES: usize = 8;

pub(in crate::backend::gpu::generate) enum Item {
    Kernel(Kernel),
    Chain(Chain),
}

/// One job. Each of its threads takes an element of the products through all the stages.
pub(in crate::backend::gpu::generate) struct Chain {
    /// One, or the two of a gated layer, which have the same input and sizes.
    pub(super) products: Vec<Product>,
    /// What the products' rows are still to be multiplied by.
    pub(super) scale: Option<RowScale>,
    pub(super) stages: Vec<Stage>,
    /// If a stage also loads the element that lies so many columns away within a pair, as a rope does.
    pub(super) pair_distance: Option<usize>,
    /// The latest item that writes anything which it loads.
    after: Option<usize>,
}

pub(super) enum Stage {
    /// If it has an accumulator, that is for a sum of each strip.
    Loop(Loop),
    WritePages(Call, Pages),
}

/// The second half of a norm.
#[derive(Clone)]
pub(super) struct RowScale {
    /// `[tokens, strips]`
    pub partial_sums: Access,
    pub factor: Loop,
}

impl Chain {
    pub(super) fn loops(&self) -> impl Iterator<Item = &Loop> {
        self.stages.iter().filter_map(|stage| if let Stage::Loop(pass) = stage { Some(pass) } else { None })
    }

    pub(super) fn reads(&self) -> Vec<&Access> {
        let mut reads = Vec::new();
        for product in &self.products {
            reads.extend([&product.input, &product.weights]);
        }
        reads.extend(self.scale.iter().map(|scale| &scale.partial_sums));
        for stage in &self.stages {
            match stage {
                Stage::Loop(pass) => reads.extend(&pass.loads),
                Stage::WritePages(call, _) => reads.extend(&call.inputs),
            }
        }
        reads
    }

    pub(super) fn written(&self) -> Vec<usize> {
        let mut written: Vec<usize> = self.products.iter().map(|product| product.result.buffer).collect();
        for stage in &self.stages {
            match stage {
                Stage::Loop(pass) => written.extend(pass.written()),
                Stage::WritePages(call, _) => written.push(call.outputs[0].buffer),
            }
        }
        written
    }

    /// Whether each thread has its own element of this buffer in a register.
    pub(super) fn holds(&self, buffer: usize) -> bool {
        self.products.iter().any(|product| product.result.buffer == buffer)
            || self.loops().flat_map(|pass| &pass.stores).any(|(_, to)| to.buffer == buffer)
    }

    fn sizes(&self) -> [usize; 2] {
        [self.products[0].tokens(), self.products[0].cols()]
    }

    fn is_twin_of(&self, other: &Self) -> bool {
        let ([a], [b]) = (&self.products[..], &other.products[..]) else { return false };
        (&a.input, a.cols(), a.format) == (&b.input, b.cols(), b.format)
            && self.pair_distance.is_none()
            && other.pair_distance.is_none()
    }
}

/// How far apart the two columns of each pair lie, if `load` swaps them in a buffer of `[tokens, cols]`. It then reaches every
/// element, so it can start at only one place.
fn pair_distance(load: &Access, [tokens, cols]: [usize; 2]) -> Option<usize> {
    let layout = load.layout.coalesced();
    let distance = layout.strides.iter().find(|&&stride| stride < 0)?.unsigned_abs();
    let step = distance as isize;
    let swapped = Layout::from_axes(
        [(tokens * cols / (2 * distance), 2 * step), (2, -step), (distance, 1)],
        layout.offset,
    );
    // A strip must have whole pairs.
    let half = STRIP / 2;
    let fits =
        cols.is_multiple_of(2 * distance) && (distance.is_multiple_of(half) || half.is_multiple_of(distance));
    (fits && layout == swapped.coalesced()).then_some(distance)
}

struct Finder<'a, 'g> {
    generator: &'a mut Generator<'g>,
    /// With the numbers of their kernels. `None` where a chain has joined its twin.
    items: Vec<Option<(usize, Item)>>,
    /// For each buffer, the last item so far that writes it.
    writer: Vec<Option<usize>>,
    /// How often the plan writes each buffer.
    writes: Vec<usize>,
    /// By `[buffer, tokens]`: how often that is the whole input of a streamed product.
    streamed_reads: FxHashMap<[usize; 2], usize>,
    /// By the buffer that lacks it.
    scales: FxHashMap<usize, RowScale>,
}

impl Generator<'_> {
    /// `kernels` come with their numbers, as do the items.
    pub(in crate::backend::gpu::generate) fn chained(
        &mut self,
        kernels: Vec<(usize, Kernel)>,
    ) -> Vec<(usize, Item)> {
        let (mut writes, mut streamed_reads) = (vec![0; self.buffers.len()], FxHashMap::default());
        let mut products = Vec::new();
        for (_, kernel) in &kernels {
            for buffer in kernel.written() {
                writes[buffer] += 1;
            }
            let product = kernel.call().and_then(|call| self.streamed(call));
            if let Some(product @ Product { input, .. }) = &product
                && input.is_whole(self.buffers[input.buffer].len)
            {
                *streamed_reads.entry([input.buffer, product.tokens()]).or_default() += 1;
            }
            products.push(product);
        }
        let writer = vec![None; self.buffers.len()];
        let mut finder = Finder {
            generator: self,
            items: Vec::new(),
            writer,
            writes,
            streamed_reads,
            scales: FxHashMap::default(),
        };
        for ((number, kernel), product) in kernels.into_iter().zip(products) {
            finder.add(number, kernel, product);
        }
        let items: Vec<(usize, Item)> = finder.items.into_iter().flatten().collect();
        self.give_memory_to_chains(&items);
        items
    }

    fn streamed(&mut self, call: &Call) -> Option<Product> {
        let is_rounded =
            matches!(call.routine, Routine::Matmul(_)) && self.dtype(&call.inputs[0]) == DType::BF16;
        let has_few_tokens =
            call.inputs.first().is_some_and(|input| input.layout.shape.first() <= Some(&MAX_TOKENS));
        if is_rounded && has_few_tokens { self.streamable(call) } else { None }
    }

    /// Also leaves in `reads` only those from outside of the chain that writes a buffer, which must be stored if there are any.
    fn give_memory_to_chains(&mut self, items: &[(usize, Item)]) {
        let mut last_read = vec![0; self.buffers.len()];
        for (at, (_, item)) in items.iter().enumerate() {
            let (reads, own) = match item {
                Item::Kernel(kernel) => (kernel.reads().collect(), Vec::new()),
                Item::Chain(chain) => (chain.reads(), chain.written()),
            };
            for read in reads {
                last_read[read.buffer] = at;
                self.reads[read.buffer] -= usize::from(own.contains(&read.buffer));
            }
        }
        // By their bytes: `(last read, offset)`, oldest first.
        let mut used = FxHashMap::<usize, VecDeque<(usize, usize)>>::default();
        for (at, (_, item)) in items.iter().enumerate() {
            let Item::Chain(chain) = item else { continue };
            for written in chain.written() {
                let buffer = &mut self.buffers[written];
                if self.reads[written] == 0 {
                    buffer.home = Home::Tile;
                } else if matches!(buffer.home, Home::Arena(_) | Home::Tile) {
                    let bytes = buffer.bytes().next_multiple_of(ALIGNMENT);
                    let used = used.entry(bytes).or_default();
                    let spare = used.iter().position(|&(read, _)| read + RESTING < at);
                    let offset = match spare.and_then(|spare| used.remove(spare)) {
                        Some((_, offset)) => offset,
                        None => {
                            self.workspace += bytes;
                            self.workspace - bytes
                        }
                    };
                    buffer.home = Home::Arena(offset);
                    used.push_back((last_read[written], offset));
                }
            }
        }
        self.arena_bytes = self.workspace;
    }
}

impl Finder<'_, '_> {
    fn add(&mut self, number: usize, kernel: Kernel, product: Option<Product>) {
        if let Some(product) = product {
            let after = self.writer[product.input.buffer].max(self.writer[product.weights.buffer]);
            let scale = self.scales.get(&product.input.buffer).cloned();
            self.writer[product.result.buffer] = Some(self.items.len());
            let chain =
                Chain { products: vec![product], scale, stages: Vec::new(), pair_distance: None, after };
            self.items.push(Some((number, Item::Chain(chain))));
            if let [epilogue] = kernel.loops() {
                self.add(number, Kernel::Loops { rows: 1, loops: vec![epilogue.clone()] }, None);
            }
            return;
        }
        let has_joined = match &kernel {
            Kernel::Loops { loops, .. } if loops.len() == 1 => self.join_loop(&loops[0]),
            Kernel::Loops { loops, .. } => self.join_norm(loops).is_some(),
            Kernel::Call { call, .. } => self.join_write(call).is_some(),
        };
        if !has_joined {
            for buffer in kernel.written() {
                self.writer[buffer] = Some(self.items.len());
            }
            self.items.push(Some((number, Item::Kernel(kernel))));
        }
    }

    fn chain(&self, at: usize) -> Option<&Chain> {
        if let Some((_, Item::Chain(chain))) = &self.items[at] { Some(chain) } else { None }
    }

    fn chain_mut(&mut self, at: usize) -> &mut Chain {
        let Some((_, Item::Chain(chain))) = &mut self.items[at] else { unreachable!("it has been asked") };
        chain
    }

    /// The last item that writes what these load, if that is a chain with room for more.
    fn last_writer<'a>(&self, loads: impl IntoIterator<Item = &'a Access>) -> Option<usize> {
        let at = loads.into_iter().filter_map(|load| self.writer[load.buffer]).max()?;
        self.chain(at).filter(|chain| chain.stages.len() < MAX_STAGES).map(|_| at)
    }

    /// Whether each thread of the chain `at` could take its own element through `pass`. If so, the chain's distance of pairs with it.
    fn fits(&self, at: usize, pass: &Loop) -> Option<Option<usize>> {
        let chain = self.chain(at)?;
        let (sizes, buffers) = (chain.sizes(), &self.generator.buffers);
        let is_whole = |access: &Access| access.is_whole(pass.len) && buffers[access.buffer].len == pass.len;
        let can_move = |to: &Access| {
            is_whole(to) && self.writes[to.buffer] == 1 && !self.generator.is_donated(to.buffer)
        };
        if pass.len != sizes[0] * sizes[1] || !pass.stores.iter().all(|(_, to)| can_move(to)) {
            return None;
        }
        let mut distance = chain.pair_distance;
        for load in pass.loads.iter().filter(|load| self.writer[load.buffer] == Some(at)) {
            if !chain.holds(load.buffer) {
                return None;
            }
            if !is_whole(load) {
                let own = pair_distance(load, sizes)?;
                distance = Some(Some(own).filter(|&own| distance.is_none_or(|known| known == own))?);
            }
        }
        Some(distance)
    }

    fn push(&mut self, at: usize, stage: Stage) {
        let (reads, written): (&[Access], Vec<usize>) = match &stage {
            Stage::Loop(pass) => (&pass.loads, pass.written().collect()),
            Stage::WritePages(call, _) => (&call.inputs, vec![call.outputs[0].buffer]),
        };
        let after =
            reads.iter().filter_map(|read| self.writer[read.buffer]).filter(|&writer| writer != at).max();
        for buffer in written {
            self.writer[buffer] = Some(at);
        }
        let chain = self.chain_mut(at);
        chain.after = chain.after.max(after);
        chain.stages.push(stage);
    }

    fn join_loop(&mut self, pass: &Loop) -> bool {
        let Some(mut at) = self.last_writer(&pass.loads).filter(|_| pass.accumulators.is_empty()) else {
            return false;
        };
        let Some(distance) = self.fits(at, pass) else { return false };
        self.chain_mut(at).pair_distance = distance;
        // What else it loads may come from a twin, as in a gated layer. Otherwise it would have to wait for that.
        let others =
            pass.loads.iter().filter_map(|load| self.writer[load.buffer]).filter(|&writer| writer != at);
        if let Some(earlier) = others
            .max()
            .filter(|&earlier| self.are_twins(earlier, at) && self.fits(earlier, pass) == Some(None))
        {
            self.merge(earlier, at);
            at = earlier;
        }
        self.push(at, Stage::Loop(pass.clone()));
        true
    }

    /// Whether the later one could run with the earlier one.
    fn are_twins(&self, earlier: usize, later: usize) -> bool {
        self.chain(earlier)
            .zip(self.chain(later))
            .is_some_and(|(a, b)| a.is_twin_of(b) && b.after < Some(earlier))
    }

    fn merge(&mut self, earlier: usize, later: usize) {
        let Some((_, Item::Chain(twin))) = self.items[later].take() else {
            unreachable!("it has been asked")
        };
        for buffer in twin.written() {
            self.writer[buffer] = Some(earlier);
        }
        let chain = self.chain_mut(earlier);
        chain.after = chain.after.max(twin.after);
        chain.products.extend(twin.products);
        chain.stages.extend(twin.stages);
    }

    fn join_write(&mut self, call: &Call) -> Option<()> {
        let Routine::WritePages(half) = call.routine else { return None };
        let (pages, rows, slots) = (&call.inputs[0], &call.inputs[1], &call.inputs[2]);
        let at = self.last_writer(&call.inputs)?;
        let [tokens, cols] = self.chain(at)?.sizes();
        let fits = self.chain(at)?.holds(rows.buffer)
            && self.writer[slots.buffer] != Some(at)
            && rows.is_whole(tokens * cols)
            && self.generator.buffers[rows.buffer].len == tokens * cols
            && rows.layout.shape[0] == tokens
            && updates_an_input(call, &self.generator.buffers)
            && self.generator.reads[pages.buffer] == 1;
        fits.then(|| self.push(at, Stage::WritePages(call.clone(), half)))
    }

    fn join_norm(&mut self, loops: &[Loop]) -> Option<()> {
        let at = self.last_writer(loops.iter().flat_map(|pass| &pass.loads))?;
        let sizes @ [tokens, cols] = self.chain(at)?.sizes();
        let SplitNorm { mut totalling, factor, unscaled } =
            SplitNorm::of(loops, sizes, &self.generator.reads)?;
        let result = unscaled.stores[0].1.buffer;
        let is_own = |load: &Access| totalling.stores.iter().any(|(_, to)| to.buffer == load.buffer);
        let fits = [&totalling, &unscaled].iter().all(|pass| self.fits(at, pass) == Some(None))
            && unscaled.loads.iter().all(|load| !is_own(load) || load.is_whole(tokens * cols))
            && self.streamed_reads.get(&[result, tokens]) == Some(&self.generator.reads[result]);
        if !fits {
            return None;
        }
        let (buffers, strips) = (&mut self.generator.buffers, cols.div_ceil(STRIP));
        let partial_sums = Access::dense(buffers.len(), &[tokens, strips]);
        buffers.push(Buffer { dtype: DType::F32, len: tokens * strips, home: Home::Tile, is_weights: false });
        self.generator.reads.push(1);
        self.writer.push(None);
        totalling.accumulators[0].buffer = partial_sums.buffer;
        self.push(at, Stage::Loop(totalling));
        self.push(at, Stage::Loop(unscaled));
        self.scales.insert(result, RowScale { partial_sums, factor });
        Some(())
    }
}
