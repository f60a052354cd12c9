//! Criterion suites: `cargo bench --bench suites -- [kernels|autograd|layers|threads]`.
//!
//! `SHAPEWISE_BENCH` is `smoke` (small sizes, to see that everything runs), `quick` (the default) or `full`.

use std::time::Duration;

use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};
use shapewise::prelude::*;

#[derive(Clone, Copy)]
enum Depth {
    Smoke,
    Quick,
    Full,
}

struct Suites {
    criterion: Criterion,
    depth: Depth,
}

fn data(sizes: &[usize]) -> DynTensor {
    let x = Tensor::normal_sized(Sizes::any(sizes), &mut Rng::new(0));
    x.eval().map(|()| x).expect("the inputs fit in memory")
}

impl Suites {
    /// `sizes` has one for smoke, two more for quick, and any others for full.
    fn measure<R: FnMut() -> Result<()>>(
        &mut self,
        name: &str,
        sizes: &[usize],
        work: fn(u64) -> u64,
        setup: impl Fn(usize) -> R,
    ) {
        let sizes = match self.depth {
            Depth::Smoke => &sizes[..1],
            Depth::Quick => &sizes[1..3],
            Depth::Full => &sizes[1..],
        };
        let mut group = self.criterion.benchmark_group(name);
        group.sampling_mode(SamplingMode::Flat);
        for &size in sizes {
            let mut run = None;
            group.throughput(Throughput::Elements(work(size as u64))).bench_function(
                BenchmarkId::from_parameter(size),
                |bencher| {
                    let run = run.get_or_insert_with(|| setup(size));
                    bencher.iter(|| run().expect("a benchmark evaluates"));
                },
            );
        }
    }

    /// An op on one square matrix.
    fn square(&mut self, name: &str, work: fn(u64) -> u64, op: fn(&DynTensor) -> DynTensor) {
        self.measure(name, &[32, 128, 1024, 2048], work, |side| {
            let x = data(&[side, side]);
            move || op(&x).eval()
        });
    }

    fn kernels(&mut self) {
        let (elements, flops) = (|n| n * n, |n| 2 * n * n * n);
        self.square("kernels/matmul", flops, |x| x.matmul(x));
        self.square("kernels/matmul_transposed", flops, |x| x.t().matmul(&x.t()));
        self.square("kernels/matrix_vector", elements, |x| x.matmul(&x.at::<0>(0)));
        self.square("kernels/add", elements, |x| x + x);
        self.square("kernels/transpose", elements, |x| x.t() + 1.0);
        self.square("kernels/gelu", elements, Tensor::gelu_tanh);
        self.square("kernels/softmax", elements, Tensor::softmax::<-1>);
        self.square("kernels/row_sums", elements, Tensor::sum::<1>);
        self.square("kernels/column_sums", elements, Tensor::sum::<0>);
        const LINES: &[usize] = &[1000, 100_000, 10_000_000];
        self.measure(
            "kernels/top_5",
            LINES,
            |len| len,
            |len| {
                let x = data(&[len]);
                move || eval(x.topk::<0, Const<5>>())
            },
        );
        self.measure(
            "kernels/sort",
            LINES,
            |len| len,
            |len| {
                let x = data(&[len]);
                move || eval(x.sort::<0>())
            },
        );
        self.measure(
            "kernels/conv2d",
            &[8, 28, 56, 112],
            |side| 2 * 4 * 32 * 32 * 9 * side * side,
            |side| {
                let (images, filters) = (data(&[4, 32, side, side]), data(&[32, 32, 3, 3]));
                move || images.conv2d(&filters, Window::<1, 1>).eval()
            },
        );
    }

    fn autograd(&mut self) {
        /// About `nodes` nodes, counting those of the gradient.
        fn chain(x: &DynTensor, nodes: usize) -> DynTensor {
            grad(x, |x| (0..nodes / 10).fold(x.clone(), |y, _| (&y * x).tanh()).sum_all())
        }
        const NODES: &[usize] = &[100, 10_000, 100_000];
        self.measure(
            "autograd/build",
            NODES,
            |nodes| nodes,
            |nodes| {
                let x = data(&[4]);
                move || chain(&x, nodes).typed::<Any>().map(drop)
            },
        );
        self.measure(
            "autograd/cached_plan",
            NODES,
            |nodes| nodes,
            |nodes| {
                let x = data(&[4]);
                move || chain(&x, nodes).eval()
            },
        );
        // A shape that has not been seen for a while misses the cache.
        self.measure(
            "autograd/new_plan",
            NODES,
            |nodes| nodes,
            |nodes| {
                let mut shapes = (0..1024)
                    .map(|bits| (0..4).map(|axis| 1 + (bits >> (2 * axis) & 3)).collect::<Vec<usize>>())
                    .cycle();
                move || chain(&data(&shapes.next().unwrap_or_default()), nodes).eval()
            },
        );
        self.measure(
            "autograd/two_plans",
            &[100, 10_000, 40_000],
            |products| 2 * products,
            |products| {
                let x = data(&[4, 4]);
                let layers = move |count: usize| {
                    (0..count).fold(x.clone(), |y, _| (y.matmul(&x.t()) * 0.5 + 1.0).tanh())
                };
                move || layers(products).eval().and_then(|()| layers(products + 1).eval())
            },
        );
        self.measure(
            "autograd/steps_both_ways",
            &[30, 300, 3000],
            |steps| steps,
            |steps| {
                let x = data(&[steps, 8, 64]);
                let order = (0..steps).chain((0..steps).rev());
                move || {
                    grad(&x, |x| {
                        order.clone().fold(x.at::<0>(0), |state, t| (state + x.at::<0>(t)).tanh()).sum_all()
                    })
                    .eval()
                }
            },
        );
        self.measure(
            "autograd/logged_epochs",
            &[10, 1000, 10_000],
            |epochs| epochs,
            |epochs| {
                let batches = Batches::new(data(&[1]), 1).expect("there is an example");
                move || {
                    Trainer::new(&mut Param::new(Tensor::new(1f32)), &mut Sgd::new(0.001), &batches)
                        .epochs(epochs)
                        .csv(concat!(env!("CARGO_TARGET_TMPDIR"), "/logged_epochs.csv"))
                        .verbosity(Verbosity::Silent)
                        .fit(|weight, _| weight.tensor())
                        .map(drop)
                }
            },
        );
        self.measure(
            "autograd/traced",
            NODES,
            |nodes| nodes,
            |nodes| {
                let mut traced = trace(data(&[4]), |x| chain(x, nodes)).expect("the function traces");
                move || traced.call(data(&[4])).map(drop)
            },
        );
    }

    /// The forward and backward pass of a layer of width 192, by the length of one sequence.
    fn layer<M: Module + Forward<DynTensor, Output = DynTensor>>(
        &mut self,
        name: &str,
        new: fn(&mut Rng) -> M,
    ) {
        self.measure(
            name,
            &[8, 128, 512, 5120],
            |length| length,
            |length| {
                let (layer, x) = (new(&mut Rng::new(0)), data(&[length, 192]));
                move || gradients(&layer, &x)
            },
        );
    }

    fn layers(&mut self) {
        self.layer("layers/linear", Linear::<192, 768>::new);
        self.layer("layers/layer_norm", |_| LayerNorm::<Const<192>>::new());
        self.layer("layers/attention", CausalSelfAttention::<Const<192>, Const<6>>::new);
        self.layer("layers/decoder_block", block);
    }

    fn threads(&mut self) {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let counts: Vec<usize> =
            [2, 1, 2].into_iter().chain((2..=cores.ilog2()).map(|power| 1 << power)).collect();
        let batch = if let Depth::Smoke = self.depth { 1 } else { 16 };
        self.measure(
            "threads/decoder_block",
            &counts,
            |_| 1,
            |threads| {
                let pool =
                    rayon::ThreadPoolBuilder::new().num_threads(threads).build().expect("the threads start");
                let (layer, x) = (block(&mut Rng::new(0)), data(&[batch, 128, 192]));
                move || pool.install(|| gradients(&layer, &x))
            },
        );
        // Each caller does the same work on one shared layer, so the time should grow in proportion.
        self.measure(
            "threads/callers",
            &[2, 1, 4],
            |callers| callers,
            |callers| {
                let (layer, x) = (block(&mut Rng::new(0)), data(&[batch, 128, 192]));
                move || {
                    let call = || (0..4).try_for_each(|_| gradients(&layer, &x));
                    std::thread::scope(|scope| {
                        let threads: Vec<_> = (0..callers).map(|_| scope.spawn(call)).collect();
                        threads.into_iter().try_for_each(|thread| thread.join().expect("a caller finishes"))
                    })
                }
            },
        );
    }
}

fn block(rng: &mut Rng) -> DecoderBlock<Const<192>, Const<6>, Const<768>> {
    DecoderBlock::new(0.1, rng)
}

fn gradients<M: Module + Forward<DynTensor, Output = DynTensor>>(layer: &M, x: &DynTensor) -> Result<()> {
    let (_, mut grads) = value_and_grad(layer, |layer| layer.forward(x).square().sum_all());
    grads.eval()
}

fn main() -> Result<(), String> {
    let (depth, samples, milliseconds) = match std::env::var("SHAPEWISE_BENCH").as_deref().unwrap_or("quick")
    {
        "smoke" => (Depth::Smoke, 10, 30),
        "quick" => (Depth::Quick, 10, 1000),
        "full" => (Depth::Full, 50, 5000),
        other => return Err(format!("SHAPEWISE_BENCH is `{other}`; set it to smoke, quick or full")),
    };
    let time = Duration::from_millis(milliseconds);
    let criterion = Criterion::default()
        .sample_size(samples)
        .warm_up_time(time / 3)
        .measurement_time(time)
        .nresamples(2000);
    let mut suites = Suites { criterion: criterion.configure_from_args(), depth };
    suites.kernels();
    suites.autograd();
    suites.layers();
    suites.threads();
    suites.criterion.final_summary();
    Ok(())
}
