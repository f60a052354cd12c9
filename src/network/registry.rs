//! Components under names.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use super::{Config, DynOptimizer, LayerPlugin, LossPlugin, OpPlugin, OptimizerPlugin, standard};
use crate::error::{Error, Result};

/// Ops, layers, losses and optimizers by name. It is a plain value: what one registry gets, no other has.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Registry {
    /// Functions of tensors. The layer `op` puts one into a network.
    pub ops: Table<OpPlugin>,
    /// What a [`Network`](super::Network) is made of.
    pub layers: Table<LayerPlugin>,
    /// What a [`Training`](super::Training) can minimize.
    pub losses: Table<LossPlugin>,
    /// Update rules. [`optimizer`](Self::optimizer) makes an optimizer of one.
    pub optimizers: Table<OptimizerPlugin>,
}

impl Registry {
    /// With nothing in it.
    pub fn empty() -> Self {
        Self {
            ops: Table::new("op"),
            layers: Table::new("layer"),
            losses: Table::new("loss"),
            optimizers: Table::new("optimizer"),
        }
    }

    /// With all that is built in. `docs/plugins.md` lists the names and their settings.
    pub fn standard() -> Self {
        let mut registry = Self::empty();
        standard::add_all(&mut registry).expect("the built-in names are distinct");
        registry.ops.mark_built_in();
        registry.layers.mark_built_in();
        registry.losses.mark_built_in();
        registry.optimizers.mark_built_in();
        registry
    }

    /// The loss that `config` names, with its settings.
    ///
    /// # Errors
    /// If the name or a field is unknown, or a setting is out of range.
    pub fn loss(&self, config: &Config) -> Result<LossPlugin> {
        let (name, settings) = config.component()?;
        let plugin = self.losses.get(&name).map_err(|error| config.error(error))?;
        plugin.configured(&settings).map_err(|error| config.blame(format_args!("the loss `{name}`"), error))
    }

    /// The optimizer that `config` describes: its `type` and `learning_rate`, any of `weight_decay`, `clip_norm`,
    /// `clip_value`, `schedule` and `groups`, and the settings of its rule. A group has `paths`, and any of `matrices`,
    /// `learning_rate`, `weight_decay` and an `optimizer` of its own.
    ///
    /// # Errors
    /// If the name or a field is unknown, or a setting is missing or out of range.
    pub fn optimizer(&self, config: &Config) -> Result<DynOptimizer> {
        let (name, settings) = config.component()?;
        let plugin = self.optimizers.get(&name).map_err(|error| config.error(error))?;
        plugin
            .build(&settings, self)
            .map_err(|error| config.blame(format_args!("the optimizer `{name}`"), error))
    }
}

/// The components of one kind in a [`Registry`].
#[derive(Clone)]
pub struct Table<P> {
    kind: &'static str,
    plugins: BTreeMap<String, P>,
    /// The names that still stand for a standard component.
    built_in: BTreeSet<String>,
}

impl<P> Table<P> {
    fn new(kind: &'static str) -> Self {
        Self { kind, plugins: BTreeMap::new(), built_in: BTreeSet::new() }
    }

    fn mark_built_in(&mut self) {
        self.built_in = self.plugins.keys().cloned().collect();
    }

    /// Registers one. It shadows a standard one of the same name, so a program keeps its own when a release adds names.
    ///
    /// # Errors
    /// If the program has registered the name already.
    pub fn add(&mut self, name: &str, plugin: impl Into<P>) -> Result<()> {
        if self.plugins.contains_key(name) && !self.built_in.contains(name) {
            return Err(Error::name_taken(self.kind, name.to_owned()));
        }
        self.replace(name, plugin);
        Ok(())
    }

    /// Registers one, and returns any that had the name.
    pub fn replace(&mut self, name: &str, plugin: impl Into<P>) -> Option<P> {
        self.built_in.remove(name);
        self.plugins.insert(name.to_owned(), plugin.into())
    }

    /// Looks one up.
    ///
    /// # Errors
    /// If the name is unknown. The error lists the closest that are known.
    pub fn get(&self, name: &str) -> Result<&P> {
        self.plugins.get(name).ok_or_else(|| {
            // Comparing takes time by the length, and a name may come from a file.
            let start = name[..name.floor_char_boundary(100)].to_lowercase();
            let likeness = |known: &str| strsim::jaro_winkler(&start, &known.to_lowercase());
            let mut known: Vec<&str> = self.names().collect();
            known.sort_by(|a, b| likeness(b).total_cmp(&likeness(a)));
            let closest = known.into_iter().take(3).map(String::from).collect();
            Error::unknown_name(self.kind, name.to_owned(), closest)
        })
    }

    /// The names, in alphabetical order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.plugins.keys().map(String::as_str)
    }
}

impl<P> fmt::Debug for Table<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.names()).finish()
    }
}
