//! The tensors that a model's pages lie in: one of keys and one of values for each layer.
//!
//! Layers with the same window form a group, whose tensors are equally long and are numbered by one allocator. A group
//! doubles when it is full, and never shrinks, since its size is part of every plan.

use std::sync::Arc;

use super::pages::{Allocator, BlockTable, Page, REWIND_MARGIN};
use super::prefixes::PrefixCache;
use crate::backend::{Array, Device};
use crate::error::{Error, Result};
use crate::graph::{Node, evaluate};
use crate::ir::{DType, PAGE, count};
use crate::nn::{LayerShape, State};

const MIN_PAGES: usize = 16;
/// Slots are numbered in u32.
const MAX_PAGES: usize = (1 << 31) / PAGE;

/// In tokens.
#[derive(Clone, Copy, Default)]
pub(super) struct Limits {
    /// The cache grows past this only for pages that sequences hold.
    pub budget: Option<usize>,
    /// The capacity of the prefix cache.
    pub prefixes: usize,
}

pub(super) struct Group {
    pub window: Option<usize>,
    pub allocator: Allocator,
    pages: usize,
}

/// One that has pages.
#[derive(Clone, Copy)]
pub(super) struct Layer {
    /// As the model numbers it.
    pub index: usize,
    pub shape: LayerShape,
    pub group: usize,
}

pub(super) struct PagedCache {
    pub layers: Vec<Layer>,
    pub groups: Vec<Group>,
    /// The keys and then the values of each of the layers.
    pub stores: Vec<State>,
    /// Whether it has been told how large to be.
    pub is_reserved: bool,
    pub prefixes: PrefixCache,
    /// In pages.
    budget: usize,
    dtype: DType,
    device: Device,
    context: usize,
}

impl PagedCache {
    /// With no pages yet. `shapes` has `None` for a layer that does not attend.
    pub fn new(
        shapes: &[Option<LayerShape>],
        dtype: DType,
        device: Device,
        context: usize,
        prefixes: PrefixCache,
    ) -> Self {
        let mut cache = Self {
            layers: Vec::new(),
            groups: Vec::new(),
            stores: Vec::new(),
            is_reserved: false,
            prefixes,
            budget: usize::MAX,
            dtype,
            device,
            context,
        };
        for (index, shape) in shapes.iter().enumerate() {
            let Some(shape) = *shape else { continue };
            let known = cache.groups.iter().position(|group| group.window == shape.window);
            let group = known.unwrap_or(cache.groups.len());
            if known.is_none() {
                cache.groups.push(Group { window: shape.window, allocator: Allocator::default(), pages: 0 });
            }
            cache.layers.push(Layer { index, shape, group });
            cache.stores.extend(shape.shapes(0).map(|shape| State(Node::constant(0.0, &shape, dtype))));
        }
        cache
    }

    pub fn set_limits(&mut self, limits: Limits) {
        self.budget = limits.budget.map_or(usize::MAX, |tokens| tokens.div_ceil(PAGE));
        self.prefixes.set_capacity(limits.prefixes);
    }

    pub fn empty_tables(&self) -> Vec<BlockTable> {
        self.groups.iter().map(|group| BlockTable::new(group.window)).collect()
    }

    pub fn bytes_per_token(&self) -> usize {
        let elements: usize =
            self.layers.iter().flat_map(|layer| layer.shape.shapes(1)).map(|shape| count(&shape)).sum();
        elements / PAGE * self.dtype.size()
    }

    /// The most pages that one sequence can hold in a group.
    fn longest_table(&self, group: usize) -> usize {
        let step = self.device.target().steps.tokens.last().copied().unwrap_or(0);
        let in_window =
            self.groups[group].window.map(|window| window.saturating_add(REWIND_MARGIN + step + PAGE));
        self.context.min(in_window.unwrap_or(usize::MAX)).div_ceil(PAGE)
    }

    /// The columns of each group's block table.
    pub fn table_widths(&self) -> Vec<usize> {
        (0..self.groups.len()).map(|group| self.longest_table(group).min(self.groups[group].pages)).collect()
    }

    /// Makes room for so many tokens in all, of at most so many sequences.
    pub fn reserve(&mut self, tokens: usize, sequences: usize) -> Result<()> {
        for group in 0..self.groups.len() {
            self.grow(group, tokens.div_ceil(PAGE).min(self.longest_table(group).saturating_mul(sequences)))?;
        }
        self.is_reserved = true;
        Ok(())
    }

    /// Makes room for `more` pages beside those in use. `soon` are likely to be needed, so it grows for those if it must grow.
    pub fn make_room(&mut self, group: usize, more: usize, soon: usize) -> Result<()> {
        let Group { pages, window, .. } = self.groups[group];
        // Prefixes give way, where the cache has been told its size.
        let ceiling = if self.is_reserved { pages.min(self.budget) } else { self.budget };
        self.prefixes.free(group, (self.in_use(group) + more).saturating_sub(ceiling));
        let needed = self.in_use(group) + more;
        if needed <= pages && pages > 0 {
            return Ok(());
        }
        let wanted = needed + if window.is_some() { 0 } else { soon.saturating_sub(more) };
        let mut doubled = wanted.next_power_of_two().max(MIN_PAGES);
        if wanted <= self.longest_table(group) {
            doubled = doubled.min(self.longest_table(group));
        }
        let by_an_eighth = needed.max(pages + pages / 8);
        match self.grow(group, if needed <= self.budget { doubled.min(self.budget) } else { by_an_eighth }) {
            Err(Error::OutOfMemory { .. }) => {
                self.prefixes.free(group, needed.saturating_sub(pages));
                let fits = self.in_use(group) + more <= pages && pages > 0;
                if fits { Ok(()) } else { self.grow(group, by_an_eighth) }
            }
            outcome => outcome,
        }
    }

    fn in_use(&self, group: usize) -> usize {
        self.groups[group].allocator.in_use()
    }

    /// After an error it gives back what it has taken.
    fn grow(&mut self, group: usize, pages: usize) -> Result<()> {
        let old_pages = self.groups[group].pages;
        if pages <= old_pages {
            return Ok(());
        }
        if pages > MAX_PAGES {
            return Err(Error::cache_full(pages.saturating_mul(PAGE), MAX_PAGES * PAGE));
        }
        if let Err(error) = self.resize(group, pages) {
            // If this fails too, some layers merely have more pages than are handed out.
            self.resize(group, old_pages).ok();
            return Err(error);
        }
        self.groups[group].pages = pages;
        Ok(())
    }

    /// A layer at a time, so that only one layer's old tensors stand beside their successors.
    fn resize(&mut self, group: usize, pages: usize) -> Result<()> {
        let kept = pages.min(self.groups[group].pages);
        let resized = |State(old): &State| -> Result<State> {
            let blank = Array::blank(&old.resized(0, pages), self.dtype, self.device)?;
            let mut new = Node::from_array(blank, Some(self.device));
            if kept > 0 {
                new = new.overwrite(0, 0, &old.fixed_narrow(0, 0, kept));
                evaluate(&[&new])?;
            }
            Ok(State(new))
        };
        for (layer, [keys, values]) in self.layers.iter().zip(self.stores.as_chunks_mut().0) {
            if layer.group == group && keys.0.shape()[0] != pages {
                (*keys, *values) = (resized(keys)?, resized(values)?);
            }
        }
        Ok(())
    }

    fn stores_of(&self, group: usize) -> Vec<usize> {
        (0..self.stores.len()).filter(|at| self.layers[at / 2].group == group).collect()
    }

    /// A copy of what a page holds in each of the group's tensors.
    pub fn read_page(&self, group: usize, page: &Page) -> Result<Vec<Node>> {
        let mut copies = Vec::new();
        for at in self.stores_of(group) {
            let view = self.stores[at].0.resident()?.rows(page.index as usize, 1);
            copies.push(Node::from_array(view, Some(self.device)).copied());
        }
        evaluate(&copies.iter().collect::<Vec<_>>()).map(|()| copies)
    }

    /// A new page that holds `contents`.
    pub fn page_with(&mut self, group: usize, contents: &[Node]) -> Result<Arc<Page>> {
        self.make_room(group, 1, 1)?;
        let page = self.groups[group].allocator.allocate();
        let stores = self.stores_of(group);
        for (&at, content) in stores.iter().zip(contents) {
            let State(store) = &mut self.stores[at];
            *store = store.overwrite(0, page.index as usize, content);
        }
        evaluate(&stores.iter().map(|&at| &self.stores[at].0).collect::<Vec<_>>()).map(|()| page)
    }

    /// Gives `table` pages of its own for the positions `start..end`.
    pub fn prepare_to_write(
        &mut self,
        group: usize,
        table: &mut BlockTable,
        start: usize,
        end: usize,
    ) -> Result<()> {
        // Only the first can be shared, since later ones would hold nothing that has been read.
        table.truncate(start);
        let first = table.entry_of(start);
        if let Some(page) = table.pages.get_mut(first)
            && !Page::claim(page)
        {
            *page = self.page_with(group, &self.read_page(group, page)?)?;
        }
        let missing = table.missing_for(end);
        self.make_room(group, missing, missing)?;
        table.pages.extend((0..missing).map(|_| self.groups[group].allocator.allocate()));
        Ok(())
    }
}
