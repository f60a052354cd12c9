//! Rotary position embeddings.

use std::marker::PhantomData;
use std::sync::Arc;

use crate::backend::{Array, try_zeros};
use crate::error::{Error, Result};
use crate::graph::Node;
use crate::ir::{DType, Dims};
use crate::shape::compare::after;
use crate::shape::describe::Axis;
use crate::shape::{At, Dim, Project, Sequence, Size, Sum, check};
use crate::tensor::misfit;
use crate::tensor::raw::{self, Raw};
use crate::{Forward, Module, Tensor, Visitor};

const LAYER: &str = "Rotation";
/// Of a head. Real ones have some hundreds of features.
const MAX_WIDTH: usize = 1 << 20;

/// Which features of a head turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pairing {
    /// `i` and `i + D / 2`, as in Hugging Face's Llama files.
    HalfSplit,
    /// `2 i` and `2 i + 1`, as in the paper and GPT-J.
    Interleaved,
}

/// Rotary embeddings for heads of width `D`: each pair of features turns by its frequency times the position.
#[derive(Clone, Debug)]
pub struct Rotary<D> {
    frequencies: Vec<f32>,
    pairing: Pairing,
    marker: PhantomData<D>,
}

/// On no device.
fn table(values: Vec<f32>, shape: &[usize]) -> Node {
    Node::from_array(Array::from_vec(values, shape), None)
}

const fn pairs_up(width: Option<usize>) -> check::Verdict {
    check::divides(width, Some(2), "a width of # does not divide by #")
}

impl<D: Dim> Rotary<D> {
    /// With the frequencies `base^(-2 i / D)`. The usual base is 10000. An odd width fails the build.
    pub fn new(base: f64, pairing: Pairing) -> Self {
        const { check::require([check::constant("new", D::AXIS), pairs_up(D::SIZE)]) };
        Self::new_sized(Size::constant(), base, pairing)
    }

    /// [`new`](Self::new) with a run-time size.
    ///
    /// # Panics
    /// If the width is odd, or above 1,048,576.
    #[track_caller]
    pub fn new_sized(width: Size<D>, base: f64, pairing: Pairing) -> Self {
        misfit::report(raw::require("Rotary", pairs_up(Some(width.get()))));
        if width.get() > MAX_WIDTH {
            let problem = format_args!("the width is {}, and the limit is {MAX_WIDTH}", width.get());
            misfit::report::<()>(raw::fail("Rotary", problem));
            return Self { frequencies: Default::default(), pairing, marker: PhantomData };
        }
        let frequency = |pair: usize| libm::pow(base, -2.0 * pair as f64 / width.get() as f64) as f32;
        Self { frequencies: (0..width.get() / 2).map(frequency).collect(), pairing, marker: PhantomData }
    }

    /// With each frequency changed, as by the schemes that stretch a model's context.
    #[must_use]
    pub fn scaled(mut self, change: impl Fn(f64) -> f64) -> Self {
        self.frequencies.iter_mut().for_each(|frequency| *frequency = change((*frequency).into()) as f32);
        self
    }

    /// The angles of `len` positions from `start` on, which all layers can share. If they do not fit in memory,
    /// evaluating what they turn is an error.
    pub fn at(&self, start: usize, len: usize) -> Rotation<D> {
        let pairs = self.frequencies.len();
        let is_split = self.pairing == Pairing::HalfSplit;
        let shape = if is_split { [len, 2, pairs] } else { [len, pairs, 2] };
        let [cosines, sines] = match self.tables(start, len) {
            Ok(tables) => tables.map(|values| table(values, &shape)),
            Err(_) => {
                let bytes = len.saturating_mul(2 * pairs * size_of::<f32>());
                let fail = Arc::new(move |_| Err(Error::out_of_memory(bytes)));
                let failing = Node::host(fail, &[], &[], DType::F32).expand(&shape);
                [failing.clone(), failing]
            }
        };
        Rotation { cosines, sines, is_split, positions: &Axis::DYN, marker: PhantomData }
    }

    /// The same from a start that is a tensor, such as a cache's [`position`](super::KvCache::position).
    #[track_caller]
    pub fn at_position(&self, start: &Tensor<(), u32>, len: usize) -> Rotation<D> {
        let frequencies = table(self.frequencies.clone(), &[self.frequencies.len()]);
        let positions = Node::iota(&[len, 1], DType::U32).add(start.node()).cast(DType::F32);
        Rotation::of(&positions.mul(frequencies), self.pairing)
    }

    /// The cosines and the sines.
    fn tables(&self, start: usize, len: usize) -> Result<[Vec<f32>; 2]> {
        let pairs = self.frequencies.len();
        let is_split = self.pairing == Pairing::HalfSplit;
        let mut cosines = try_zeros(len.saturating_mul(2 * pairs))?;
        let mut sines = try_zeros(cosines.len())?;
        for position in 0..len {
            for (pair, frequency) in self.frequencies.iter().enumerate() {
                // The angle is rounded to f32, as it was when the models were trained.
                let (sine, cosine) = libm::sincosf((start + position) as f32 * frequency);
                let within = if is_split { [pair, pairs + pair] } else { [2 * pair, 2 * pair + 1] };
                for (at, sine) in within.map(|at| position * 2 * pairs + at).into_iter().zip([-sine, sine]) {
                    (cosines[at], sines[at]) = (cosine, sine);
                }
            }
        }
        Ok([cosines, sines])
    }
}

#[diagnostic::do_not_recommend]
impl<D> Module for Rotary<D> {
    fn visit(&self, _: &mut Visitor<'_>) {}
}

/// [`Rotary`] at some positions. As a layer it turns queries or keys `[.., length, D]`.
#[derive(Clone)]
pub struct Rotation<D> {
    /// A row for each position, with the members of a pair along an axis of their own.
    cosines: Node,
    /// Negative for the first member.
    sines: Node,
    is_split: bool,
    /// The dim that its angles had, if they came from a tensor.
    positions: &'static Axis,
    marker: PhantomData<D>,
}

crate::opaque::debug_as_name!([D] Rotation<D>);

impl<D> Rotation<D> {
    /// From an angle for each position and each pair of features, for positions or frequencies of one's own.
    ///
    /// Other than `D / 2` pairs fail the build. If `L` is a name, turning a tensor along another name panics.
    #[track_caller]
    pub fn by_angles<L: Dim, Pairs: Dim>(angles: &Tensor<crate::shape![L, Pairs]>, pairing: Pairing) -> Self
    where
        D: Dim,
    {
        const {
            check::require([check::equal(
                D::SIZE,
                Sum::<Pairs, Pairs>::SIZE,
                "the rotation is for # features, but its angles turn #",
            )])
        };
        Self { positions: L::AXIS, ..Self::of(angles.node(), pairing) }
    }

    /// One that also multiplies by `factor`, as YaRN's does.
    #[must_use]
    #[track_caller]
    pub fn scaled(self, factor: f64) -> Self {
        Self { cosines: self.cosines.mul(factor), sines: self.sines.mul(factor), ..self }
    }

    /// Turns `x`, whose positions are along `AXIS`, and whose features come last.
    #[track_caller]
    pub fn along<const AXIS: isize, S: Project<D> + At<AXIS>>(&self, x: &Tensor<S>) -> Tensor<S>
    where
        D: Dim,
    {
        const { check::require([check::features(D::SIZE, S::AXES)]) };
        Tensor::checked(self.turn(&x.raw, AXIS))
    }

    #[track_caller]
    fn of(angles: &Node, pairing: Pairing) -> Self {
        let is_split = pairing == Pairing::HalfSplit;
        let (members, by_member) = if is_split { (1, [2, 1]) } else { (2, [1, 2]) };
        let angles = angles.unsqueeze(members);
        let sines = angles.sin().mul(table(vec![-1.0, 1.0], &by_member));
        Self {
            cosines: angles.cos().expand(sines.shape()),
            sines,
            is_split,
            positions: &Axis::DYN,
            marker: PhantomData,
        }
    }

    /// Fails if `axis` has another name than the angles' positions.
    pub(super) fn check_names(&self, x: &Raw, axis: isize) -> Result<()> {
        let mut axes = vec![&Axis::DYN; x.node.rank().saturating_sub(1 + x.axis(LAYER, axis)?)];
        axes.push(self.positions);
        x.lines_up(LAYER, &axes)
    }

    /// `x` has its positions along `axis` and its features last.
    #[track_caller]
    fn turn(&self, x: &Raw, axis: isize) -> Result<Node> {
        let (&[len, a, b], rank) = (self.cosines.shape(), x.node.rank()) else {
            unreachable!("tables have three axes")
        };
        x.require(
            LAYER,
            check::equal(Some(len), Some(x.size(LAYER, axis)?), "it is for # positions, but is given #"),
        )?;
        x.has_features(LAYER, a * b)?;
        let between: Dims = (x.axis(LAYER, axis)? + 2..rank).map(|_| 1).collect();
        self.check_names(x, axis)?;
        let [cosines, sines] = [&self.cosines, &self.sines].map(|table| table.regroup(1..1, &between));
        let pairs = x.node.regroup(rank - 1..rank, &[a, b]);
        let partners = pairs.flip(if self.is_split { rank - 1 } else { rank });
        Ok(pairs.mul(cosines).add(partners.mul(sines)).reshape(x.node.shape()))
    }
}

impl<S: Project<D> + Sequence, D: Dim> Forward<Tensor<S>> for Rotation<D> {
    type Output = Tensor<after!(S: Project<D> => S)>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        const { check::require([check::features(D::SIZE, S::AXES)]) };
        Tensor::checked(self.turn(&x.raw, -2))
    }
}
