//! Gated DeltaNet, the linear attention of Qwen3.5.

mod rule;

use rule::Tokens;

use super::{Cache, CausalConv1d, Dense, RmsNorm, Vector};
use crate::shape::{Any, Dim, Dyn, Project, Shape, Size, Sizes, check};
use crate::tensor::{raw, shape_error};
use crate::{DynTensor, Forward, Module, Param, Result, Rng, Tensor, shape, sizes};

const LAYER: &str = "GatedDeltaNet";
/// What is added to the squared length of a query or a key before it is scaled to 1.
const LENGTH_EPS: f32 = 1e-6;

/// Describes a [`GatedDeltaNet`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct GatedDeltaConfig {
    /// The heads of the queries and the keys.
    pub key_heads: usize,
    /// The features of each.
    pub key_dim: usize,
    /// The heads of the values. Each key head serves a run of them.
    pub value_heads: usize,
    /// The features of each.
    pub value_dim: usize,
    /// The positions that the convolution sees.
    pub kernel_size: usize,
}

impl GatedDeltaConfig {
    /// With so many heads of `head_dim` for both keys and values, and a convolution over 4 positions.
    pub fn new(heads: usize, head_dim: usize) -> Self {
        Self { key_heads: heads, key_dim: head_dim, value_heads: heads, value_dim: head_dim, kernel_size: 4 }
    }

    /// With these heads for the values.
    pub fn values(self, value_heads: usize, value_dim: usize) -> Self {
        Self { value_heads, value_dim, ..self }
    }

    /// With a convolution over so many positions.
    pub fn kernel_size(self, kernel_size: usize) -> Self {
        Self { kernel_size, ..self }
    }

    /// A layer for `hidden_size` features, whose norm has the epsilon `norm_eps`. Its heads fade at rates from 0.01 to 16.
    ///
    /// # Panics
    /// If a size is 0, or the value heads do not split among the key heads.
    #[track_caller]
    pub fn build<D: Dim>(&self, hidden_size: Size<D>, norm_eps: f64, rng: &mut Rng) -> GatedDeltaNet<D> {
        shape_error::report(self.check());
        let (keys, values) = (self.key_features(), self.value_features());
        let channels = Dyn::size(keys.saturating_mul(2).saturating_add(values));
        let (values, heads) = (Dyn::size(values), Dyn::size(self.value_heads));
        let mut conv1d = CausalConv1d::new_sized(channels, Dyn::size(self.kernel_size), rng);
        conv1d.bias = None;
        GatedDeltaNet {
            in_proj_qkv: Dense::new_sized(hidden_size, channels, rng).without_bias(),
            in_proj_z: Dense::new_sized(hidden_size, values, rng).without_bias(),
            in_proj_b: Dense::new_sized(hidden_size, heads, rng).without_bias(),
            in_proj_a: Dense::new_sized(hidden_size, heads, rng).without_bias(),
            conv1d,
            dt_bias: Param::new(Tensor::ones_sized(sizes![heads])),
            a_log: Param::new(
                (Tensor::<Vector<Dyn>>::uniform_sized(sizes![heads], rng) * 15.99 + 0.01).log(),
            ),
            norm: RmsNorm::new_sized(Dyn::size(self.value_dim)).eps(norm_eps),
            out_proj: Dense::new_sized(values, hidden_size, rng).without_bias(),
            config: *self,
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { key_heads, key_dim, value_heads, value_dim, kernel_size } = *self;
        if [key_heads, key_dim, value_heads, value_dim, kernel_size].contains(&0) {
            return raw::fail(LAYER, "each of its sizes must be at least 1");
        }
        let problem = "# value heads do not split among # key heads";
        raw::require(LAYER, check::divides(Some(value_heads), Some(key_heads), problem))
    }

    fn key_features(&self) -> usize {
        self.key_heads.saturating_mul(self.key_dim)
    }

    fn value_features(&self) -> usize {
        self.value_heads.saturating_mul(self.value_dim)
    }
}

/// Linear attention by the gated delta rule, as in Qwen3.5: `[batch, length, D] -> [batch, length, D]`. A
/// [`GatedDeltaConfig`] builds it, with the paths that its parameters have in transformers.
///
/// Each head keeps one matrix from keys to values in place of a KV cache, so a token takes constant time and memory. Several
/// tokens are read in chunks of 32, by matmuls in a [`scan`](crate::scan), so the plan does not grow with their number.
///
/// ```
/// # use shapewise::{nn::GatedDeltaConfig, prelude::*};
/// let rng = &mut Rng::new(0);
/// let layer = GatedDeltaConfig::new(2, 8).values(4, 8).build(Size::<Const<32>>::fixed(), 1e-6, rng);
/// let mut cache = Cache::new(64);
/// layer.forward_cached(&Tensor::<shape![1, 5, 32]>::normal(rng), &mut cache, 0).eval()?;
/// layer.forward_cached(&Tensor::<shape![1, 1, 32]>::normal(rng), &mut cache, 0).eval()?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Module, Clone, Debug)]
#[doc(alias = "linear_attention", alias = "gated_delta_rule")]
pub struct GatedDeltaNet<D: Dim> {
    in_proj_qkv: Dense<D, Dyn>,
    /// The gate on the outputs.
    in_proj_z: Dense<D, Dyn>,
    /// How strongly a token corrects each head's state.
    in_proj_b: Dense<D, Dyn>,
    /// How long a token lets each head's state fade.
    in_proj_a: Dense<D, Dyn>,
    conv1d: CausalConv1d<Dyn, Dyn>,
    dt_bias: Param<Vector<Dyn>>,
    /// The logarithm of how fast each head's state fades.
    #[module(rename = "A_log")]
    a_log: Param<Vector<Dyn>>,
    norm: RmsNorm<Dyn>,
    out_proj: Dense<Dyn, D>,
    #[module(skip)]
    config: GatedDeltaConfig,
}

impl<D: Dim> GatedDeltaNet<D> {
    /// `x` continues the sequences that `cache` has seen. The layer with the number `layer` keeps the states `2 * layer` and
    /// `2 * layer + 1` there: its convolution's last inputs, and its heads' matrices.
    ///
    /// # Panics
    /// If those are of another layer or another batch.
    #[track_caller]
    pub fn forward_cached<B: Dim, L: Dim, W: Dim>(
        &self,
        x: &Tensor<shape![B, L, W]>,
        cache: &mut Cache,
        layer: usize,
    ) -> Tensor<shape![B, L, W]>
    where
        shape![W]: Project<D>,
    {
        const { check::require([check::features(D::SIZE, <shape![W]>::AXES)]) };
        match shape_error::report(self.mix(&x.clone().into_dyn(), cache, layer)) {
            Some(y) => y.fit(),
            None => x.clone(),
        }
    }

    #[track_caller]
    fn mix(&self, x: &DynTensor, cache: &mut Cache, layer: usize) -> Result<DynTensor> {
        let GatedDeltaConfig { key_dim, value_heads, value_dim, .. } = self.config;
        let (batch, len) = (x.size::<0>().get(), x.size::<1>().get());
        let qkv: Tensor<shape![Dyn, Dyn, Dyn]> = self.in_proj_qkv.forward(x).fit();
        let qkv = cache.with_state(2 * layer, |past| self.conv1d.forward_cached(&qkv, past)).silu();
        let tokens = self.tokens(x, &qkv.into_dyn())?;
        let y = cache.with_state::<Any, _>(2 * layer + 1, |state| {
            let sizes = [batch, value_heads, key_dim, value_dim];
            let before = state.take().unwrap_or_else(|| Tensor::zeros_sized(Sizes::any(sizes)));
            if before.sizes()[..] != sizes {
                return raw::fail(LAYER, format_args!("its state must be {sizes:?}, but is {}", before.raw));
            }
            let (y, after) = tokens.apply(&before)?;
            *state = Some(after);
            Ok(y)
        })?;
        let y =
            self.norm.forward(&y.transpose::<1, 2>()).try_reshape(&[batch, len, value_heads * value_dim])?;
        Ok(self.out_proj.forward(&(y * self.in_proj_z.forward(x).silu())))
    }

    /// What the rule needs of each token, for each value head. `qkv` has been through the convolution.
    #[track_caller]
    fn tokens(&self, x: &DynTensor, qkv: &DynTensor) -> Result<Tokens> {
        let GatedDeltaConfig { key_heads, key_dim, value_heads, .. } = self.config;
        let keys = self.config.key_features();
        let by_head = |x: DynTensor, heads: usize| x.split_heads_sized(Dyn::size(heads));
        let of_unit_length = |x: DynTensor| {
            let x = by_head(x, key_heads);
            let unit = &x / (x.square().sum_keep::<-1>() + LENGTH_EPS).sqrt();
            unit.repeat_interleave_sized::<1, _>(Dyn::size(value_heads / key_heads))
        };
        let steps = (self.in_proj_a.forward(x) + self.dt_bias.tensor()).softplus();
        Ok(Tokens {
            q: of_unit_length(qkv.try_slice(-1, 0, keys, 1)?) / (key_dim as f32).sqrt(),
            k: of_unit_length(qkv.try_slice(-1, keys, keys, 1)?),
            v: by_head(qkv.try_slice(-1, 2 * keys, self.config.value_features(), 1)?, value_heads),
            log_decay: by_head(-(steps * self.a_log.tensor().exp()), value_heads),
            strength: by_head(self.in_proj_b.forward(x).sigmoid(), value_heads),
        })
    }
}

impl<B: Dim, L: Dim, W: Dim, D: Dim> Forward<Tensor<shape![B, L, W]>> for GatedDeltaNet<D>
where
    shape![W]: Project<D>,
{
    type Output = Tensor<shape![B, L, W]>;

    #[track_caller]
    fn forward(&self, x: &Tensor<shape![B, L, W]>) -> Self::Output {
        self.forward_cached(x, &mut Cache::none(), 0)
    }
}
