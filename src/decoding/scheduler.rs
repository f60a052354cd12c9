//! Decides which tokens go into each pass of a step.

use crate::ir::Steps;

/// The most sequences that share a pass, and the most tokens that they put into it.
pub(super) const MAX_SEQUENCES: usize = 256;

/// One run of the model, on `[batch, len]` tokens that are padded to sizes which have a plan.
///
/// With a `len` of 1, each token is a row of the batch, and a sequence may have several rows. Otherwise it is one sequence's
/// prompt, and the padding comes first.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Pass {
    pub batch: usize,
    pub len: usize,
    /// `(sequence, tokens)`
    pub parts: Vec<(usize, usize)>,
}

#[derive(Clone, Copy)]
pub(super) struct Scheduler {
    pub steps: Steps,
    /// Whether the model has states, which take a sequence's tokens in order and would take padding too.
    pub is_recurrent: bool,
}

impl Scheduler {
    /// The next size that has a plan.
    pub fn padded(&self, tokens: usize) -> usize {
        self.steps
            .tokens
            .iter()
            .copied()
            .find(|&size| size >= tokens)
            .expect("no pass is larger than the last size")
    }

    fn size_below(&self, tokens: usize) -> usize {
        self.steps.tokens.iter().copied().rfind(|&size| size <= tokens).expect("the first size is 1")
    }

    fn max_tokens(&self) -> usize {
        self.size_below(usize::MAX)
    }

    /// The most tokens that a sequence may put into a shared pass.
    pub fn max_shared(&self) -> usize {
        if self.is_recurrent { 1 } else { self.steps.max_shared_prompt }
    }

    /// The `[batch, len]` of every pass that it can make.
    pub fn all_sizes(&self) -> impl Iterator<Item = [usize; 2]> + use<> {
        let sizes = self.steps.tokens.iter().copied();
        let shared = sizes.clone().filter(|&size| size <= MAX_SEQUENCES).map(|batch| [batch, 1]);
        shared.chain(sizes.skip(1).map(|len| [1, len]))
    }

    /// The passes of one step, for sequences with so many `unread` tokens. Those that are decoding come first, so that a long
    /// prompt holds none of them up for long, and the prompts then fill the step in their order.
    ///
    /// A sequence that is alone gets a pass to itself, which gives only its last hidden state, unless it `needs_rows`.
    pub fn passes(&self, unread: &[usize], needs_rows: bool) -> Vec<Pass> {
        let is_alone = unread.iter().filter(|&&count| count > 0).count() == 1;
        let max_shared = if is_alone && !needs_rows { 1 } else { self.max_shared() };
        let mut passes = Vec::new();
        let shared: Vec<usize> =
            unread.iter().map(|&count| if count <= max_shared { count } else { 0 }).collect();
        if shared.iter().any(|&count| count > 0) {
            passes.push(self.shared_pass(&shared));
        }
        let mut room = self.max_tokens();
        for (sequence, &count) in unread.iter().enumerate() {
            if count > max_shared && room > 0 {
                let pass = self.prompt_pass(sequence, count.min(room));
                room = room.saturating_sub(pass.len);
                passes.push(pass);
            }
        }
        passes
    }

    fn prompt_pass(&self, sequence: usize, wanted: usize) -> Pass {
        let max_padding = if self.is_recurrent { 0 } else { self.steps.max_padding };
        let count = if self.padded(wanted) - wanted > max_padding { self.size_below(wanted) } else { wanted };
        Pass { batch: 1, len: self.padded(count), parts: vec![(sequence, count)] }
    }

    /// There are at most `MAX_SEQUENCES`, so those that are decoding cannot keep a prompt out for ever.
    fn shared_pass(&self, unread: &[usize]) -> Pass {
        let decoding = unread.iter().filter(|&&count| count == 1).count();
        let wanted = unread.iter().sum::<usize>().min(MAX_SEQUENCES);
        let is_wasteful =
            self.padded(wanted) - wanted > self.steps.max_padding && self.size_below(wanted) > decoding;
        let tokens = if is_wasteful { self.size_below(wanted) } else { wanted };
        let mut room_for_prompts = tokens - decoding;
        let mut parts = Vec::new();
        for (sequence, &count) in unread.iter().enumerate() {
            if count == 1 {
                parts.push((sequence, 1));
            } else if count > 1 && room_for_prompts > 0 {
                let taken = count.min(room_for_prompts);
                room_for_prompts -= taken;
                parts.push((sequence, taken));
            }
        }
        Pass { batch: self.padded(tokens), len: 1, parts }
    }
}

#[cfg(test)]
mod tests {
    use super::{Pass, Scheduler};
    use crate::Device;

    fn passes(device: &str, is_recurrent: bool, unread: &[usize]) -> Vec<([usize; 2], Vec<(usize, usize)>)> {
        let steps = device.parse::<Device>().unwrap().target().steps;
        let passes = Scheduler { steps, is_recurrent }.passes(unread, false);
        passes.into_iter().map(|Pass { batch, len, parts }| ([batch, len], parts)).collect()
    }

    #[test]
    fn decoding_comes_first_and_a_step_is_padded_by_little() {
        assert_eq!(passes("cpu", false, &[1000, 1, 5, 1]), [([256, 1], vec![(0, 254), (1, 1), (3, 1)])]);
        assert_eq!(passes("cpu", false, &[200]), [([1, 192], vec![(0, 192)])]);
        assert_eq!(passes("cpu", false, &[0, 250]), [([1, 256], vec![(1, 250)])]);
        assert_eq!(passes("cpu", false, &[1; 100]), [([128, 1], (0..100).map(|at| (at, 1)).collect())]);
        let crowded = passes("cpu", false, &[[9].as_slice(), &[1; 255]].concat());
        assert_eq!((crowded.len(), crowded[0].1[0], crowded[0].1.len()), (1, (0, 1), 256));
    }

    #[test]
    fn a_long_prompt_has_its_own_pass_on_a_gpu_and_any_prompt_in_a_recurrent_model() {
        let shared = ([8, 1], vec![(1, 1), (2, 5)]);
        assert_eq!(passes("dry:h200", false, &[5000, 1, 5, 99]), [shared, ([1, 2048], vec![(0, 2048)])]);
        let unpadded = [([1, 1], vec![(1, 1)]), ([1, 96], vec![(0, 96)]), ([1, 4], vec![(2, 4)])];
        assert_eq!(passes("cpu", true, &[100, 1, 5]), unpadded);
    }
}
