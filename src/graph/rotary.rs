//! The rotation of rotary position embeddings.

use super::Node;

impl Node {
    /// Turns the pairs along the last axis, whose members are neighbours, or if `is_split`, half the axis apart.
    ///
    /// The tables broadcast to this shape with its last axis as `[pairs, 2]`, or if `is_split`, as `[2, pairs]`. The
    /// `sines` are negative for a pair's first member.
    #[track_caller]
    pub fn rotate_pairs(&self, cosines: &Self, sines: &Self, is_split: bool) -> Self {
        let last = self.rank() - 1;
        let count = self.shape()[last] / 2;
        let (sizes, members) = if is_split { ([2, count], last) } else { ([count, 2], last + 1) };
        let pairs = self.regroup(last..last + 1, &sizes);
        pairs.mul(cosines).add(pairs.flip(members).mul(sines)).reshape(self.shape())
    }
}
