//! Counter-based randomness: each element is a hash of its position and of a key that is drawn when the op
//! is built. So no order of evaluation, fusion, thread count or recomputation can change it.

use std::f64::consts::TAU;

use super::Node;
use crate::ir::{Binary, DType, Scalar, count, dropout};

const TWO_TO_THE_32: f64 = 4_294_967_296.0;

fn offsets_at(positions: &Node) -> Node {
    positions.div(TWO_TO_THE_32).cast(DType::U32).mul(f64::from(dropout::PERIOD_OFFSET))
}

/// 64 random bits, as two run-time scalars.
#[derive(Clone)]
pub(crate) struct Key(pub [Node; 2]);

impl Key {
    pub fn new(bits: u64) -> Self {
        Self(Self::halves(bits).map(|half| Node::scalar(Scalar::Int(half.into()), &[], DType::U32)))
    }

    pub fn halves(bits: u64) -> [u32; 2] {
        [bits as u32, (bits >> 32) as u32]
    }

    fn bits(&self, shape: &[usize]) -> Node {
        Self::first_round(shape, &self.0[0]).binary(Binary::Hash, &self.0[1])
    }

    /// Each position, hashed with the first half of a key.
    pub fn first_round(shape: &[usize], half: &Node) -> Node {
        let hashed = Node::iota(shape, DType::U32).binary(Binary::Hash, half);
        match Self::period_offsets(shape) {
            Some(offsets) => hashed.add(offsets),
            None => hashed,
        }
    }

    /// What the first round adds to each element, as `dropout::random_bits` does. `None` if that is 0 for all.
    pub fn period_offsets(shape: &[usize]) -> Option<Node> {
        (count(shape) as u64 > 1 << 32).then(|| offsets_at(&Node::iota(shape, DType::U64)))
    }

    /// In `[0, 1)`.
    pub fn uniform(&self, shape: &[usize], dtype: DType) -> Node {
        let precision = match dtype {
            DType::BF16 => 8,
            DType::F16 => 11,
            DType::F32 => 24,
            _ => 53,
        };
        // Rounding may have reached 1.
        self.bits(shape)
            .cast(dtype.wide())
            .mul(TWO_TO_THE_32.recip())
            .cast(dtype)
            .min(1.0 - 0.5f64.powi(precision))
    }

    /// By the Box-Muller transform, with this key for the radius.
    pub fn normal(&self, angle: &Self, shape: &[usize], dtype: DType) -> Node {
        let above_zero = self.bits(shape).cast(dtype.wide()).add(1.0).mul(TWO_TO_THE_32.recip());
        above_zero.log().mul(-2.0).sqrt().mul(angle.uniform(shape, dtype.wide()).mul(TAU).cos()).cast(dtype)
    }

    /// Below `bound`, as u64, with this key for the high bits. From 64 bits, the remainder has next to no bias.
    pub fn below(&self, low_bits: &Self, shape: &[usize], bound: u64) -> Node {
        let [high, low] = [self, low_bits].map(|key| key.bits(shape).cast(DType::U64));
        high.mul(TWO_TO_THE_32).add(low).rem(Node::scalar(Scalar::Int(bound.into()), &[], DType::U64))
    }

    /// `logits` with Gumbel noise, which makes each the largest with the probability that a softmax gives it.
    pub fn perturbed(&self, logits: &Node) -> Node {
        let logits = logits.widened();
        // Rare classes win on the smallest numbers, of which floats have the most. At 0, even an impossible one would.
        let uniform = self.uniform(logits.shape(), logits.dtype()).max(0.5 / TWO_TO_THE_32);
        logits.sub(uniform.neg().log1p().neg().log())
    }

    /// Zeros each element with probability `rate`, and scales up the rest.
    pub fn dropout(&self, x: &Node, rate: f64) -> Node {
        let threshold = Node::scalar(Scalar::Int(dropout::threshold(rate).into()), &[], DType::U32);
        self.drop_below(&threshold, &x.mul(x.number(dropout::scale(rate))))
    }

    /// Zeros the elements whose random bits are below `threshold`.
    pub fn drop_below(&self, threshold: &Node, x: &Node) -> Node {
        x.except_where(&self.bits(x.shape()).lt(threshold), 0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Array;

    #[test]
    fn only_positions_from_two_to_the_32_on_get_an_offset() {
        assert!(Key::period_offsets(&[1 << 16, 1 << 16]).is_none());
        let large = Key::new(7).bits(&[1 << 16, (1 << 16) + 1]);
        assert!(super::super::as_text(&large).contains("u64"));
        let positions = Array::from_vec(vec![0u64, (1 << 32) - 1, 1 << 32, (2 << 32) + 5], &[4]);
        let offsets = offsets_at(&Node::from_array(positions, None)).array().unwrap();
        assert_eq!(offsets.to_vec::<u32>().unwrap(), [0, 0, 0x9e37_79b9, 0x3c6e_f372]);
    }
}
