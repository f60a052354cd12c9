//! Attention: how the heads of queries and keys meet, and what its options must fit.

use std::panic::Location;

use super::{Raw, fail, require_share};
use crate::error::Result;
use crate::graph::{Key, Node};
use crate::ir::{Attention, AttentionInputs, Dims, ProductTypes, broadcast_shapes};
use crate::shape::check;
use crate::shape::describe::Axis;

const OP: &str = "attention";

/// What [`AttentionOptions`](crate::AttentionOptions) hold.
#[derive(Clone, Default)]
pub(crate) struct Options {
    pub causal: bool,
    pub scale: Option<f64>,
    pub window: Option<usize>,
    pub soft_cap: Option<f64>,
    pub mask: Option<Raw>,
    pub lengths: Option<Raw>,
    pub is_padded: bool,
    pub documents: Option<Documents>,
    pub bias: Option<Raw>,
    pub sinks: Option<Raw>,
    pub dropout: Option<(f64, Key)>,
}

/// The ids of packed documents, and their bounds, which all layers that take these options share.
#[derive(Clone)]
pub(crate) struct Documents {
    ids: Raw,
    bounds: Node,
}

impl Documents {
    const OP: &str = "attention's documents";

    #[track_caller]
    pub fn new(ids: &Raw) -> Result<Self> {
        ids.axis(Self::OP, -1)?;
        Ok(Self { ids: ids.clone(), bounds: ids.node.document_bounds(Location::caller()) })
    }

    /// `scores` are the axes `[.., heads, T, U]`, from the last. The ids have no heads, and one length.
    fn line_up(&self, scores: &[&'static Axis]) -> Result<()> {
        let mut axes = vec![scores[1]];
        axes.extend(scores.iter().skip(3));
        self.ids.lines_up(Self::OP, &axes)
    }

    /// The bounds for scores of these sizes, with a 1 for the heads.
    #[track_caller]
    fn bounds_for(&self, scores: &[usize]) -> Result<Node> {
        let (leading, &[queries, keys]) = scores.split_last_chunk().expect("scores have two axes");
        let len = self.ids.size(Self::OP, -1)?;
        if queries != len || keys != len {
            return fail(
                Self::OP,
                format_args!(
                    "the ids are for {len} positions, but there are {queries} queries and {keys} keys"
                ),
            );
        }
        let batch = &leading[..leading.len().saturating_sub(1)];
        self.ids.expands_to(Self::OP, &[batch, &[len]].concat())?;
        Ok(match self.ids.node.rank() {
            1 => self.bounds.clone(),
            rank => self.bounds.unsqueeze(rank - 1),
        })
    }
}

impl Options {
    /// Fails if a tensor has a named dim in the wrong place. `scores` are the axes `[.., T, U]`, from the last.
    pub fn line_up(&self, scores: &[&'static Axis]) -> Result<()> {
        let leading = scores.get(2..).unwrap_or_default();
        self.mask.iter().try_for_each(|mask| mask.lines_up("attention's mask", scores))?;
        self.bias.iter().try_for_each(|bias| bias.lines_up("attention's bias", scores))?;
        self.documents.iter().try_for_each(|documents| documents.line_up(scores))?;
        self.lengths.iter().try_for_each(|lengths| lengths.lines_up("attention's lengths", leading))
    }

    pub fn applied_to(&self, plain: Attention) -> Result<Attention> {
        if let Some(scale) = self.scale.filter(|scale| !scale.is_finite()) {
            return fail(OP, format_args!("the scale must be finite, but is {scale}"));
        }
        if let Some(cap) = self.soft_cap.filter(|cap| !(cap.is_finite() && *cap > 0.0)) {
            return fail(OP, format_args!("the soft cap must be finite and above 0, but is {cap}"));
        }
        if self.window == Some(0) {
            return fail(OP, "the window must be at least 1");
        }
        if self.is_padded && (self.causal || self.window.is_some()) {
            return fail(
                OP,
                "`padded` goes with neither `causal` nor a window; hide the padding with `documents`",
            );
        }
        let rate = self.dropout.as_ref().map(|&(rate, _)| rate);
        rate.into_iter().try_for_each(|rate| require_share(OP, "the rate of dropout", rate))?;
        Ok(Attention {
            scale: self.scale.map_or(plain.scale, f64::to_bits),
            causal: self.causal,
            is_padded: self.is_padded,
            window: self.window,
            soft_cap: self.soft_cap.map(f64::to_bits),
            dropout: rate.map(f64::to_bits),
            ..plain
        })
    }
}

/// The leading axes of an attention, of which the last are its heads.
///
/// The graph's op only broadcasts. So where query heads share key heads, their axis is split into the key heads and the
/// group that shares one, along which the keys broadcast.
pub(crate) struct Heads {
    /// Those of the result.
    leading: Dims,
    /// `None` where broadcasting alone serves.
    kv_heads: Option<usize>,
}

impl Heads {
    /// Fails unless the three fit.
    #[track_caller]
    pub fn of(queries: &Raw, keys: &Raw, values: &Raw) -> Result<Self> {
        let leading = |x: &Raw| x.axis(OP, -2).map(|length| Dims::from_slice(&x.node.shape()[..length]));
        keys.broadcasts(OP, values, 2)?;
        queries.broadcasts(OP, keys, 3)?;
        queries.broadcasts(OP, values, 3)?;
        let own = leading(queries)?;
        let mut shared = broadcast_shapes(&leading(keys)?, &leading(values)?).expect("they broadcast");
        if queries.size(OP, -1)? != keys.size(OP, -1)? {
            return queries.mismatch(OP, keys, "queries and keys must be equally wide");
        }
        if keys.size(OP, -2)? != values.size(OP, -2)? {
            return keys.mismatch(OP, values, "there must be as many keys as values");
        }
        let (mut kv_heads, have_one_rank) = (None, own.len() == shared.len());
        if let (Some(&heads), Some(fewer)) = (own.last(), shared.last_mut())
            && heads != *fewer
            && !(heads == 1 && queries.axes.before(2).stretches())
        {
            if !have_one_rank {
                queries.broadcasts(OP, keys, 2)?;
                queries.broadcasts(OP, values, 2)?;
            }
            if let Some(problem) = check::kv_heads(Some(heads), Some(*fewer)) {
                return queries.mismatch(OP, keys, problem.as_str());
            }
            kv_heads = Some(*fewer).filter(|&count| count > 1);
            *fewer = heads;
        }
        Ok(Self { leading: broadcast_shapes(&own, &shared).expect("they broadcast"), kv_heads })
    }

    /// The sizes of the scores.
    pub fn scores(&self, queries: usize, keys: usize) -> Dims {
        self.leading.iter().copied().chain([queries, keys]).collect()
    }

    /// `sinks` as a vector with one for each query head.
    #[track_caller]
    pub fn sinks(&self, sinks: &Raw) -> Result<Node> {
        let heads = [self.leading.last().copied().unwrap_or(1)];
        sinks.expands_to("attention's sinks", &heads)?;
        Ok(sinks.node.expand(&heads))
    }

    /// The leading axes of the graph's op.
    pub fn batch(&self) -> Dims {
        match (self.kv_heads, self.leading.split_last()) {
            (Some(kv_heads), Some((heads, others))) => {
                others.iter().copied().chain([kv_heads, heads / kv_heads]).collect()
            }
            _ => self.leading.clone(),
        }
    }

    /// `x` as the graph's op takes it. Before its last two axes it has the query heads, the key heads, a 1 or nothing.
    #[track_caller]
    pub fn split(&self, x: &Node) -> Node {
        let (Some(kv_heads), Some(axis)) = (self.kv_heads, x.rank().checked_sub(3)) else {
            return x.clone();
        };
        let heads = x.shape()[axis];
        x.regroup(axis..axis + 1, &if heads == 1 { [1, 1] } else { [kv_heads, heads / kv_heads] })
    }

    /// The op's result with one axis of heads.
    #[track_caller]
    pub fn joined(&self, result: Node) -> Node {
        match (self.kv_heads, self.leading.split_last()) {
            (Some(_), Some((&heads, others))) => result.regroup(others.len()..others.len() + 2, &[heads]),
            _ => result,
        }
    }
}

impl Raw {
    /// What the types of these queries and of the keys say of the scores' axes, from the last.
    pub(crate) fn axes_of_scores(&self, keys: &Self) -> Vec<&'static Axis> {
        let leading = (2..self.node.rank().max(keys.node.rank())).map(|later| {
            let own = self.axes.before(later);
            // Beside untyped queries the key heads may be fewer, and so say nothing of the heads.
            if own.stretches() && (later > 2 || own.size.is_some() || self.node.rank() < 3) {
                keys.axes.before(later)
            } else {
                own
            }
        });
        [keys.axes.before(1), self.axes.before(1)].into_iter().chain(leading).collect()
    }

    #[track_caller]
    pub(crate) fn attention(&self, keys: &Self, values: &Self, options: &Options) -> Result<Node> {
        let heads = Heads::of(self, keys, values)?;
        let scores = heads.scores(self.size(OP, -2)?, keys.size(OP, -2)?);
        options.line_up(&self.axes_of_scores(keys))?;
        options.mask.iter().try_for_each(|mask| mask.expands_to(OP, &scores))?;
        options.bias.iter().try_for_each(|bias| bias.expands_to("attention's bias", &scores))?;
        options
            .lengths
            .iter()
            .try_for_each(|lengths| lengths.expands_to("attention's lengths", &heads.leading))?;
        let dtype = self.node.dtype();
        let [q, k, v] = [self, keys, values].map(|x| heads.split(&x.node));
        let mask = options.mask.as_ref().map(|mask| heads.split(&mask.node));
        let bias = options.bias.as_ref().map(|bias| heads.split(&bias.node.cast(dtype.wide())));
        let lengths = options
            .lengths
            .as_ref()
            .map(|Self { node, .. }| heads.split(&node.regroup(node.rank()..node.rank(), &[1, 1])));
        let documents = match &options.documents {
            Some(documents) => Some(heads.split(&documents.bounds_for(&scores)?)),
            None => None,
        };
        let mut sinks = None;
        if let Some(given) = &options.sinks {
            let own_axes = &heads.leading[heads.leading.len().saturating_sub(1)..];
            sinks = Some(heads.split(&heads.sinks(given)?.reshape(&[own_axes, &[1, 1]].concat())));
        }
        let inputs = AttentionInputs {
            q: &q,
            k: &k,
            v: &v,
            mask: mask.as_ref(),
            lengths: lengths.as_ref(),
            documents: documents.as_ref(),
            bias: bias.as_ref(),
            random_key: options.dropout.as_ref().map(|(_, key)| key.0.each_ref()),
        };
        let plain = Attention::plain(self.size(OP, -1)?, ProductTypes::of(dtype));
        let options = options.applied_to(plain)?;
        Ok(heads.joined(Node::attention(inputs, sinks.as_ref(), options, &heads.batch())))
    }
}
