//! Attention and its gradients, on the matmul's micro-kernels.
//!
//! A thread holds the scores of a few queries for one span of keys, so its memory grows with neither. From span to span
//! the softmax is carried online. Where heads are few, the forward pass cuts each by its queries, and the backward pass by
//! its keys.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function passes on the requirement that `Head` states")]

mod backward;
mod forward;
mod head;
mod products;
mod softmax;
mod task;

use backward::{Forward, Gradients};
use forward::{Results, TASK_QUERIES};
use head::{Head, Operands, has_plain_scores};
use products::Products;
use softmax::Softmaxes;
use task::{QUERY_BLOCK, STRIP, Sizes, Task};

use super::batched::Batched;
use super::chunk::{even_size, nth_chunk, tasks_for};
use super::matmul::{HasKernels, Kernels};
use super::operands::Matrix;
use super::scratch::{Need, Scratch, padded};
use super::{Frame, Isa, bfloat, team};
use crate::ir::Attention;
use crate::ir::plan::{Access, Call, Routine};

/// Up to this many queries, as in decoding, packing the keys cannot pay.
const FEW_QUERIES: usize = 2;
/// The keys that make up for going through all queries again.
const FEWEST_KEYS: usize = 128;
/// Each part of a head holds a gradient for all its queries, so their number must not grow with the keys.
const MOST_KEY_PARTS: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    Unpacked,
    Forward,
    Backward,
}

/// A `Routine::Attention` or `Routine::AttentionGrad`, ready to run.
pub(super) struct Kernel {
    options: Attention,
    route: Route,
    /// For the backward pass: the result's gradient, the result and the softmaxes.
    from_forward: Vec<Batched>,
    inputs: Vec<Batched>,
    outputs: Vec<Batched>,
    sizes: Sizes,
    /// The queries or the keys of a task, and the tasks of one head.
    share: usize,
    parts: usize,
    isa: Isa,
    kernels: Kernels<f32>,
    /// If the operands and the results are bf16.
    bf16: Option<bfloat::Kernels>,
}

impl Kernel {
    pub fn new(call: &Call, options: Attention, isa: Isa, bf16: Option<bfloat::Kernels>) -> Self {
        let is_backward = matches!(call.routine, Routine::AttentionGrad(_));
        // The halves of the random key have no axes.
        let batched = |input: &Access| match input.layout.rank() {
            0 => Batched::new(&input.with_layout(input.layout.expand(&[1, 1]))),
            _ => Batched::new(input),
        };
        let mut from_forward: Vec<Batched> = call.inputs.iter().map(batched).collect();
        let inputs = from_forward.split_off(if is_backward { Attention::GRAD_INPUTS } else { 0 });
        let [heads, queries, keys] = [inputs[0].count(), inputs[0].rows, inputs[1].rows];
        let features = inputs[0].cols.max(inputs[2].cols);
        let tasks = tasks_for([heads, queries, keys, features].into_iter().fold(2, usize::saturating_mul))
            .div_ceil(heads);
        let is_plain = has_plain_scores(&options) && !options.has_mask && options.dropout.is_none();
        let is_dense = inputs[..3].iter().all(Batched::has_dense_rows) && bf16.is_none();
        let (route, share) = if is_backward {
            (Route::Backward, keys.div_ceil(tasks.min(MOST_KEY_PARTS)).next_multiple_of(FEWEST_KEYS))
        } else if queries <= FEW_QUERIES && is_plain && is_dense {
            (Route::Unpacked, queries)
        } else {
            (
                Route::Forward,
                even_size(queries, queries.div_ceil(tasks).clamp(QUERY_BLOCK + STRIP, TASK_QUERIES), STRIP),
            )
        };
        let parts = if is_backward { keys } else { queries }.div_ceil(share);
        let sizes = Sizes::new(if is_backward { keys.min(share) } else { keys }, features);
        let outputs = call.outputs.iter().map(Batched::new).collect();
        Self {
            options,
            route,
            from_forward,
            inputs,
            outputs,
            sizes,
            share,
            parts,
            isa,
            kernels: f32::kernels(isa),
            bf16,
        }
    }

    pub fn unit(&self) -> Option<&'static str> {
        self.bf16.map(|kernels| kernels.unit().name())
    }

    /// That of what one task adds to the gradient of the queries.
    fn partial_len(&self) -> usize {
        self.inputs[0].rows.next_multiple_of(STRIP) * self.sizes.features
    }

    fn tasks(&self) -> usize {
        self.outputs[0].count() * self.parts
    }

    pub fn workspace_bytes(&self) -> usize {
        let has_partials = self.route == Route::Backward && self.parts > 1;
        if has_partials { padded::<f32>(self.tasks() * self.partial_len()) } else { 0 }
    }

    pub fn scratch(&self) -> Need {
        let bytes = |lens: &[usize]| lens.iter().map(|&len| padded::<f32>(len)).sum::<usize>();
        let bytes_per_task = match self.route {
            Route::Unpacked => bytes(&forward::unpacked_lens(self.sizes)),
            Route::Forward => bytes(&forward::scratch_lens(self.sizes, self.share)),
            Route::Backward => {
                let partial = if self.parts == 1 { self.partial_len() } else { 0 };
                bytes(&backward::scratch_lens(self.sizes, self.bf16.is_some())) + bytes(&[partial])
            }
        };
        Need { bytes_per_task, tasks: self.tasks() }
    }

    /// # Safety
    /// See `Frame`.
    pub unsafe fn run(&self, frame: &Frame) {
        match self.bf16 {
            Some(kernels) => self.run_with(kernels, frame),
            None if self.route == Route::Unpacked => {
                frame.scratch.for_each(self.scratch(), |index, scratch| {
                    let head = self.head(index, frame);
                    self.task(self.kernels, &head, index, frame)
                        .forward_unpacked(&self.results(index, frame), scratch);
                })
            }
            None => self.run_with(self.kernels, frame),
        }
    }

    unsafe fn run_with<P: Products>(&self, products: P, frame: &Frame) {
        frame.scratch.for_each(self.scratch(), |number, scratch| {
            let (index, part) = (number / self.parts, number % self.parts);
            let head = self.head(index, frame);
            let task = self.task(products, &head, index, frame);
            products.session(|| match self.route {
                Route::Backward => self.backward(&task, [index, part], frame, scratch),
                _ => task.forward(
                    nth_chunk(part, self.share, head.queries),
                    &self.results(index, frame),
                    scratch,
                ),
            });
        });
        if self.workspace_bytes() > 0 {
            self.add_partials(products, frame);
        }
    }

    unsafe fn backward<P: Products>(
        &self,
        task: &Task<P>,
        [index, part]: [usize; 2],
        frame: &Frame,
        mut scratch: Scratch,
    ) {
        let [d_out, out] = [0, 1].map(|at| self.from_forward[at].matrix(frame, index));
        let forward = Forward { d_out, out, softmaxes: self.from_forward[2].matrix(frame, index) };
        let [d_q, of_keys, of_values] = [0, 1, 2].map(|at| self.outputs[at].matrix(frame, index));
        let of_queries = match self.parts {
            1 => Matrix::row_major(scratch.take(self.partial_len()), self.sizes.features),
            _ => self.partial(index, part, frame),
        };
        let keys = nth_chunk(part, self.share, self.inputs[1].rows);
        task.backward(keys, &forward, &Gradients { of_queries, of_keys, of_values }, scratch);
        for query in (0..task.head.queries).filter(|_| self.parts == 1) {
            task.products.store(of_queries.at(query, 0), d_q.at(query, 0), task.head.width);
        }
    }

    fn partial(&self, index: usize, part: usize, frame: &Frame) -> Matrix<f32> {
        let start =
            frame.workspace.cast::<f32>().wrapping_add((index * self.parts + part) * self.partial_len());
        Matrix::row_major(start, self.sizes.features)
    }

    /// In the order of the parts, whichever threads have computed them.
    unsafe fn add_partials<P: Products>(&self, products: P, frame: &Frame) {
        let d_q = &self.outputs[0];
        let blocks = d_q.rows.div_ceil(QUERY_BLOCK);
        team::for_each(d_q.count() * blocks, |task| {
            let (index, queries) = (task / blocks, nth_chunk(task % blocks, QUERY_BLOCK, d_q.rows));
            let block = |part: usize| self.partial(index, part, frame).at(queries.start, 0);
            let len = queries.len() * self.sizes.features;
            let sums = std::slice::from_raw_parts_mut(block(0), len);
            for terms in (1..self.parts).map(|part| std::slice::from_raw_parts(block(part), len)) {
                sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
            }
            for (sums, query) in sums.chunks(self.sizes.features).zip(queries.clone()) {
                products.store(sums.as_ptr(), d_q.matrix(frame, index).at(query, 0), d_q.cols);
            }
        });
    }

    fn results<E>(&self, index: usize, frame: &Frame) -> Results<E> {
        let softmaxes = self.outputs.get(1).map(|softmaxes| softmaxes.matrix(frame, index));
        Results { out: self.outputs[0].matrix(frame, index), softmaxes }
    }

    fn task<'a, P: Products>(&self, products: P, head: &'a Head, index: usize, frame: &Frame) -> Task<'a, P> {
        let [q, k, v] = [0, 1, 2].map(|at| self.inputs[at].matrix(frame, index));
        Task {
            head,
            q,
            k,
            v,
            products,
            softmaxes: Softmaxes::new(self.isa),
            sizes: self.sizes,
            isa: self.isa,
        }
    }

    unsafe fn head(&self, index: usize, frame: &Frame) -> Head {
        let inputs = self.options.inputs(&self.inputs);
        let sizes = [inputs.q.rows, inputs.k.rows, inputs.q.cols, inputs.v.cols];
        let operands = Operands {
            mask: inputs.mask.map(|mask| mask.matrix(frame, index)),
            bias: inputs.bias.map(|bias| bias.matrix(frame, index)),
            length: inputs.lengths.map(|lengths| *lengths.matrix(frame, index).start),
            documents: inputs.documents.map(|bounds| bounds.matrix(frame, index)),
            random_key: inputs.random_key.map(|halves| halves.map(|half| *half.matrix(frame, 0).start)),
        };
        Head::new(&self.options, operands, index, sizes)
    }
}
