//! Einstein summation, as matrix products in the cheapest order.

use super::Node;
use crate::ir::{Dims, count};

/// The most operands whose every order is tried. The work grows as 3 to this power.
const SEARCHED: usize = 10;

/// An operand, with a label for each axis. Axes with one label have one size.
#[derive(Clone)]
pub(crate) struct Term {
    pub node: Node,
    pub labels: Dims,
}

/// Sums the product of `terms` over the labels that `output` lacks.
#[track_caller]
pub(crate) fn einsum(terms: Vec<Term>, output: &[usize]) -> Node {
    let dtype = terms[0].node.dtype();
    // 16-bit floats are rounded only once. Where that takes more than one op, they are widened first.
    let is_one_product = matches!(&terms[..], [a, b] if a.is_within(b, output) && b.is_within(a, output));
    let operand = |term: Term| if is_one_product { term } else { Term { node: term.node.widened(), ..term } };
    let mut terms: Vec<Term> = terms.into_iter().map(|term| operand(term).diagonal()).collect();
    loop {
        let some = terms.split_off(terms.len().saturating_sub(SEARCHED));
        let wanted: Dims = terms.iter().flat_map(|term| &term.labels).chain(output).copied().collect();
        let result = Order::cheapest(&some, &wanted).contract((1 << some.len()) - 1);
        if terms.is_empty() {
            return result.arranged(output).cast(dtype);
        }
        terms.push(result);
    }
}

impl Term {
    fn axis(&self, label: usize) -> Option<usize> {
        self.labels.iter().position(|&own| own == label)
    }

    /// Whether none of its labels is summed before it meets `other`.
    fn is_within(&self, other: &Self, output: &[usize]) -> bool {
        self.labels.iter().all(|label| other.labels.contains(label) || output.contains(label))
    }

    fn sizes(&self, labels: &[usize]) -> Dims {
        labels.iter().filter_map(|&label| self.axis(label)).map(|axis| self.node.shape()[axis]).collect()
    }

    fn arranged(&self, labels: &[usize]) -> Node {
        self.node.permute(&labels.iter().filter_map(|&label| self.axis(label)).collect::<Dims>())
    }

    /// With each label once: a repeated one selects a diagonal.
    fn diagonal(mut self) -> Self {
        while let Some(second) =
            (0..self.labels.len()).find(|&axis| self.axis(self.labels[axis]) != Some(axis))
        {
            let label = self.labels[second];
            let size = self.node.shape()[second];
            let first = self.axis(label).unwrap_or(second);
            let others: Dims =
                (0..self.labels.len()).filter(|&axis| axis != first && axis != second).collect();
            let square = self.node.permute(&[&others[..], &[first, second]].concat());
            self.node = square.regroup(others.len()..square.rank(), &[size * size]).slice(
                others.len(),
                0,
                size as isize + 1,
                size,
            );
            self.labels = others.iter().map(|&axis| self.labels[axis]).chain([label]).collect();
        }
        self
    }

    fn summed_except(&self, kept: &[usize]) -> Self {
        let axes: Dims = (0..self.labels.len()).filter(|&axis| !kept.contains(&self.labels[axis])).collect();
        Self {
            node: self.node.sum(&axes).squeeze(&axes),
            labels: self.labels.iter().copied().filter(|label| kept.contains(label)).collect(),
        }
    }

    /// Every label that `kept` lacks is in both terms.
    #[track_caller]
    fn times(&self, other: &Self, kept: &[usize]) -> Self {
        let (shared, rows): (Dims, Dims) =
            self.labels.iter().copied().partition(|&label| other.axis(label).is_some());
        let (batch, summed): (Dims, Dims) = shared.into_iter().partition(|label| kept.contains(label));
        let cols: Dims = other.labels.iter().copied().filter(|&label| self.axis(label).is_none()).collect();
        let matrices = |term: &Self, down: &[usize], across: &[usize]| {
            let sizes = [count(&term.sizes(down)), count(&term.sizes(across))];
            term.arranged(&[&batch, down, across].concat()).regroup(batch.len()..term.labels.len(), &sizes)
        };
        let a = matrices(self, &rows, &summed);
        let b = matrices(other, &summed, &cols);
        let product = if summed.is_empty() { a.mul(b) } else { a.matmul(&b) };
        let node =
            product.regroup(batch.len()..product.rank(), &[self.sizes(&rows), other.sizes(&cols)].concat());
        Self { node, labels: [batch, rows, cols].concat().into() }
    }
}

/// For each set of terms, as a bit mask, the best way to contract it.
struct Order<'a> {
    terms: &'a [Term],
    /// The labels that are still needed once the set is contracted.
    kept: Vec<Dims>,
    /// The part of the set to contract first, and apart from the rest.
    split: Vec<usize>,
}

impl<'a> Order<'a> {
    fn cheapest(terms: &'a [Term], wanted: &[usize]) -> Self {
        let sets = 1usize << terms.len();
        let labels_of = |set: usize| {
            terms
                .iter()
                .enumerate()
                .filter(move |(at, _)| set >> at & 1 == 1)
                .flat_map(|(_, term)| &term.labels)
        };
        let size = |label: &usize| {
            terms.iter().find_map(|term| Some(term.node.shape()[term.axis(*label)?] as f64)).unwrap_or(1.0)
        };
        let kept_by = |set: usize| {
            let mut kept: Dims = labels_of(set)
                .copied()
                .filter(|label| wanted.contains(label) || labels_of(!set).any(|other| other == label))
                .collect();
            kept.sort_unstable();
            kept.dedup();
            kept
        };
        let kept: Vec<Dims> = (0..sets).map(kept_by).collect();
        let mut costs = vec![0.0; sets];
        let mut split = vec![0; sets];
        for set in (1..sets).filter(|set| !set.is_power_of_two()) {
            let cost = |part: usize| {
                let left = &kept[part];
                let right = &kept[set ^ part];
                let work: f64 =
                    left.iter().chain(right.iter().filter(|label| !left.contains(label))).map(size).product();
                (costs[part] + costs[set ^ part] + work, part)
            };
            let parts = std::iter::successors(Some((set - 1) & set), |part| Some(part.checked_sub(1)? & set))
                .take_while(|&part| part > 0);
            let best = parts.filter(|&part| part < set ^ part).map(cost).min_by(|a, b| a.0.total_cmp(&b.0));
            (costs[set], split[set]) = best.expect("a set of two or more can be split");
        }
        Self { terms, kept, split }
    }

    #[track_caller]
    fn contract(&self, set: usize) -> Term {
        if set.is_power_of_two() {
            return self.terms[set.ilog2() as usize].summed_except(&self.kept[set]);
        }
        self.contract(self.split[set]).times(&self.contract(set ^ self.split[set]), &self.kept[set])
    }
}
