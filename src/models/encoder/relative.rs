//! The biases that T5 and MPNet add to attention's scores, by the distance from a query to a key.

use crate::Visitor;
use crate::models::dims::{Batch, Seq};
use crate::models::transformer::Options;
use crate::nn::Positions;
use crate::prelude::*;

dim!(Buckets, Distances, Heads);

/// Half of the buckets are for one distance each, and the others for ranges that grow up to `furthest`.
fn bucket(distance: usize, buckets: usize, furthest: usize) -> usize {
    let exact = buckets / 2;
    if distance < exact {
        return distance;
    }
    // In f32, since how that rounds at the ends of the ranges is what the models have learnt.
    let share = libm::logf(distance as f32 / exact as f32) / libm::log(furthest as f64 / exact as f64) as f32;
    (exact + (share * (buckets - exact) as f32) as usize).min(buckets - 1)
}

/// A learned bias for each head and each bucket of distances.
#[derive(Clone, Debug)]
pub(in crate::models) struct RelativeBiases {
    table: Embedding<Buckets, Heads>,
    /// That of each distance from a query to a key, from the furthest before it to the furthest after it.
    buckets: Vec<u32>,
}

#[diagnostic::do_not_recommend]
impl Module for RelativeBiases {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.table.visit(visitor);
    }
}

impl RelativeBiases {
    /// With `count` buckets. Unless attention is causal, half of them are for the keys after a query.
    pub fn new(heads: usize, count: usize, furthest: usize, is_causal: bool, rng: &mut Rng) -> Self {
        let bucket_at = |at: usize| match (is_causal, at.checked_sub(furthest + 1)) {
            (true, _) => bucket(furthest.saturating_sub(at), count, furthest),
            (false, None) => bucket(furthest - at, count / 2, furthest),
            (false, Some(after)) => count / 2 + bucket(after + 1, count / 2, furthest),
        };
        Self {
            table: Embedding::new_sized(Buckets::size(count), Heads::size(heads), rng),
            buckets: (0..=2 * furthest).map(|at| bucket_at(at) as u32).collect(),
        }
    }

    /// `options` with the biases for `queries` at `positions`, and `keys` from 0 on.
    pub fn add_to(
        &self,
        options: Options,
        positions: &Positions,
        queries: Size<Seq>,
        keys: usize,
    ) -> Options {
        let furthest = self.buckets.len() as i32 / 2;
        let queries = positions.to_tensor(Batch::size(positions.rows()), queries).cast::<i32>();
        let distances = Tensor::<_, i32>::arange_sized(sizes![Dyn::size(keys)]) - queries.unsqueeze::<2>();
        let buckets: Tensor<shape![Distances], u32> =
            Tensor::on_any_device(self.buckets.clone(), [self.buckets.len()]).expect("that is their number");
        let biases =
            self.table.forward(&buckets).gather_rows(&(distances.clamp(-furthest, furthest) + furthest));
        options.bias(&biases.permute::<axes![0, 3, 1, 2]>().into_dyn()).into_dyn()
    }
}
