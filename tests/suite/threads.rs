//! What one thread does with a model changes nothing of another's gradients, statistics or traces.

use std::sync::{Condvar, Mutex};

use rayon::prelude::*;
use shapewise::prelude::*;

use crate::common::*;

/// Runs `work` on another thread, and waits for it.
fn elsewhere<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    std::thread::scope(|scope| scope.spawn(work).join().unwrap())
}

#[test]
fn weights_read_before_the_closure_are_constants_while_other_gradients_are_open() {
    let w = Param::new(Tensor::new([3f32]));
    let slope = || {
        let w0 = w.tensor();
        let (_, grads) = value_and_grad(&w, |w| (w.tensor() * &w0).sum_all());
        grads.get(&w).unwrap()
    };
    let (_, outer) = value_and_grad(&w, |_| {
        assert_values(&elsewhere(slope), &[3.]);
        let nested = slope();
        assert_values(&nested, &[3.]);
        nested.sum_all()
    });
    // For the outer gradient, `w0` was read inside the closure.
    assert_values(&outer.get(&w).unwrap(), &[1.]);
    with_threads(4, || (0..400).into_par_iter().for_each(|_| assert_values(&slope(), &[3.])));
}

#[test]
fn a_step_through_a_tied_handle_loses_no_part_of_an_open_gradient() {
    let w = Param::new(Tensor::new(3f32));
    let (_, grads) = value_and_grad(&w, |w| {
        let first = w.tensor();
        elsewhere(|| {
            let mut tied = w.tie();
            let (_, grads) = value_and_grad(&tied, Param::tensor);
            Sgd::new(0.).step(&mut tied, grads).unwrap();
        });
        first * w.tensor()
    });
    assert_values(&grads.get(&w).unwrap(), &[6.]);
}

#[test]
fn only_the_closures_own_batches_move_the_running_statistics() -> Result<()> {
    let batch = |mean: f32| Tensor::new([[mean - 1.], [mean + 1.]]);
    let own = batch(20.);
    for (is_frozen, on_a_worker) in [(false, false), (false, true), (true, false), (true, true)] {
        let mut norm = BatchNorm::<One>::new();
        norm.set_frozen(is_frozen);
        let (_, grads) = value_and_grad(&norm, |norm| {
            for unrelated in [&batch(1000.), &own] {
                elsewhere(|| norm.forward(unrelated).eval()).unwrap();
            }
            let work = || {
                let loss = norm.forward(&own).sum_all();
                loss.eval().map(|()| loss).unwrap()
            };
            if on_a_worker { elsewhere(work) } else { work() }
        });
        Sgd::new(0.).step(&mut norm, grads)?;
        // A tenth of the way from 0 to 20, and from 1 to the unbiased variance of 2.
        assert_values(&norm.running_mean.tensor(), &[2.]);
        assert_values(&norm.running_var.tensor(), &[1.1]);
    }
    Ok(())
}

#[test]
fn a_job_that_rayon_runs_while_the_closure_waits_moves_no_statistics() -> Result<()> {
    let batch = |mean: f32| Tensor::new([[mean - 1.], [mean + 1.]]);
    let mut norm = BatchNorm::<One>::new();
    let grads = with_threads(1, || {
        rayon::scope(|scope| {
            scope.spawn(|_| drop(norm.forward(&batch(1000.))));
            let loss = |norm: &BatchNorm<One>| {
                assert_eq!(rayon::yield_now(), Some(rayon::Yield::Executed));
                norm.forward(&batch(20.)).sum_all()
            };
            value_and_grad(&norm, loss).1
        })
    });
    Sgd::new(0.).step(&mut norm, grads)?;
    assert_values(&norm.running_mean.tensor(), &[2.]);
    Ok(())
}

#[test]
fn a_worker_may_update_a_buffer_that_its_output_only_reads() -> Result<()> {
    let mut mean = Buffer::new(Tensor::new(0f32));
    let center = |x: &Tensor<shape![2]>| {
        mean.blend(&x.mean_all(), 0.5);
        (x - mean.tensor()).sum_all()
    };
    let [own, unrelated] = [[3., 5.], [900., 1100.]].map(Tensor::new);
    let (_, grads) = value_and_grad(&mean, |_| {
        elsewhere(|| center(&unrelated));
        elsewhere(|| center(&own))
    });
    Sgd::new(0.).step(&mut mean, grads)?;
    assert_values(&mean.tensor(), &[2.]);
    Ok(())
}

#[test]
fn a_trace_follows_the_weights_and_masks_that_a_worker_used() -> Result<()> {
    let mut layer = Dense::from_params(Param::new(Tensor::new([[2f32]])), None);
    let dropout = Dropout::new(0.5, &mut Rng::new(0));
    let x = Tensor::new([[1f32]; 64]);
    let mut plain = trace(&x, |x| elsewhere(|| layer.forward(x).sum_all()))?;
    let mut masked = trace(&x, |x| elsewhere(|| dropout.forward(x)))?;
    layer.weight.set(&Tensor::new([[5.]]))?;
    assert_values(&plain.call(&x)?, &[320.]);
    assert_ne!(bits(&masked.call(&x)?), bits(&masked.call(&x)?));

    let computed = || {
        let scale = layer.weight.tensor().detach().exp();
        scale.eval().map(|()| scale).unwrap()
    };
    assert!(matches!(trace(&x, |x| x * elsewhere(computed)), Err(Error::NoValue { .. })));
    let moved = || on(Device::reference(), &layer.weight.tensor());
    assert!(matches!(trace(&x, |_| elsewhere(moved)), Err(Error::NoValue { .. })));
    Ok(())
}

#[test]
fn a_step_follows_weights_that_a_worker_has_evaluated() -> Result<()> {
    let w = Param::new(Tensor::new(2f32));
    let evaluated = || {
        let weights = w.tensor();
        weights.eval().map(|()| weights).unwrap()
    };
    let mut step =
        shapewise::nn::DecodeStep::new(|_: &mut Tensor<()>, x: &Tensor<()>| x * elsewhere(evaluated));
    let (mut state, x) = (Tensor::new(0f32), Tensor::new(3f32));
    assert_values(&step.call(&mut state, &x)?, &[6.]);
    w.tie().set(&Tensor::new(5.))?;
    assert_values(&step.call(&mut state, &x)?, &[15.]);
    Ok(())
}

#[test]
fn a_trace_fixes_weights_that_were_read_before_it() -> Result<()> {
    let mut w = Param::new(Tensor::new(2f32));
    let earlier = w.tensor();
    let mut traced = trace(Tensor::new(1f32), |x| x * w.tensor() + &earlier)?;
    w.set(&Tensor::new(10.))?;
    assert_values(&traced.call(Tensor::new(1.))?, &[12.]);
    Ok(())
}

#[test]
fn a_gradient_that_a_worker_cuts_is_an_error() -> Result<()> {
    type Scalar = Tensor<shape![]>;
    let x = Tensor::new(1f32);
    let traced = Mutex::new(trace(&x, |x| x * 2.)?);
    let capturing = |x: &Scalar| {
        let captured = x.clone();
        CustomOp::composite("times", move |y: &Scalar| y * &captured).gradient(|_, _, dy| dy.clone()).call(x)
    };
    let cases: [(&str, &(dyn Fn(&Scalar) -> Scalar + Sync)); 3] = [
        ("`to_device` has no gradient", &|x| on(Device::cpu(), &on(Device::reference(), x))),
        ("a traced function has no gradient", &|x| traced.lock().unwrap().call(x).unwrap()),
        ("a custom op's use of a tensor", &capturing),
    ];
    for (message, cut) in cases {
        assert_contains(&error_message(grad(&x, |x| x + elsewhere(|| cut(x))).eval()), &[message]);
        assert_values(&grad(&x, |x| x + elsewhere(|| cut(x).detach())), &[1.]);
    }
    Ok(())
}

#[test]
fn a_teacher_can_be_traced_and_moved_while_another_thread_trains_it() -> Result<()> {
    let teacher = Param::new(Tensor::new(2f32));
    let x = Tensor::new(1f32);
    let mut traced = trace(&x, |x| x * teacher.tensor())?;
    value_and_grad(&teacher, |teacher| {
        assert_values(&elsewhere(|| grad(&x, |y| y * traced.call(&x).unwrap())), &[2.]);
        assert_values(&elsewhere(|| grad(&x, |y| y * on(Device::cpu(), &teacher.tensor()))), &[2.]);
        teacher.tensor()
    });
    Ok(())
}

const THREADS: usize = 4;

/// Lets one thread run at a time, in an order that the seed alone decides.
struct Baton {
    /// Whose turn it is, the threads that are not done, and what chooses among them.
    state: Mutex<(usize, Vec<usize>, Rng)>,
    passed: Condvar,
}

impl Baton {
    fn wait(&self, thread: usize) {
        drop(self.passed.wait_while(self.state.lock().unwrap(), |state| state.0 != thread));
    }

    fn pass(&self, leaving: Option<usize>) {
        let (turn, running, rng) = &mut *self.state.lock().unwrap();
        running.retain(|&thread| Some(thread) != leaving);
        if !running.is_empty() {
            *turn = running[rng.below(running.len())];
        }
        self.passed.notify_all();
    }
}

/// Passes the baton on even if its thread panics.
struct Turns<'a>(&'a Baton, usize);

impl Drop for Turns<'_> {
    fn drop(&mut self) {
        self.0.pass(Some(self.1));
    }
}

#[derive(Module, Clone)]
struct Net {
    first: Linear<4, 4>,
    norm: BatchNorm<Const<4>>,
    second: Linear<4, 4>,
}

type Rows = Tensor<shape![6, 4]>;
type Pause<'a> = &'a (dyn Fn() + Sync);

impl Net {
    fn forward(&self, x: &Rows, pause: Pause) -> Rows {
        let hidden = self.first.forward(x);
        pause();
        let hidden = self.norm.forward(&hidden).tanh();
        pause();
        self.second.forward(&hidden)
    }

    fn state(&self) -> Vec<u32> {
        [
            weights(self).concat(),
            bits(&self.norm.running_mean.tensor()),
            bits(&self.norm.running_var.tensor()),
        ]
        .concat()
    }
}

/// One piece of work on `net`, which the seed chooses: its result, and any gradients for a step.
fn job(net: &Net, seed: u64, pause: Pause) -> (Vec<u32>, Option<Grads>) {
    let rng = &mut Rng::new(seed);
    let x: Rows = normal(&[6, 4], rng).typed().unwrap();
    let all = |grads: &Grads| {
        net.parameters().iter().flat_map(|(_, param)| bits(&grads.get(param).unwrap())).collect()
    };
    let of_model = |loss: &dyn Fn() -> Tensor<()>| {
        let (_, grads) = value_and_grad(net, |_| loss());
        pause();
        (all(&grads), Some(grads))
    };
    match rng.below(7) {
        0 => (bits(&net.forward(&x, pause)), None),
        1 => {
            let earlier = net.second.weight.tensor();
            pause();
            of_model(&|| net.forward(&x, pause).matmul(&earlier).square().mean_all())
        }
        2 => of_model(&|| {
            let y = elsewhere(|| net.forward(&x, pause));
            y.eval().unwrap();
            pause();
            y.square().mean_all()
        }),
        3 => of_model(&|| grad(&x, |x| net.forward(x, pause).square().sum_all()).square().mean_all()),
        4 => {
            let mut traced = trace(&x, |x| elsewhere(|| net.forward(x, pause))).unwrap();
            pause();
            (bits(&traced.call(&x * 2.).unwrap()), None)
        }
        5 => {
            let mut head = Linear::<4, 1>::new(rng);
            let (_, grads) = value_and_grad(&head, |head| head.forward(&net.forward(&x, pause)).mean_all());
            AdamW::new(0.1).step(&mut head, grads).unwrap();
            (weights(&head).concat(), None)
        }
        _ => {
            let mut copy = net.clone();
            let (_, grads) =
                value_and_grad(&copy, |copy| (copy.forward(&x, pause) * net.forward(&x, pause)).mean_all());
            Sgd::new(0.1).step(&mut copy, grads).unwrap();
            (copy.state(), None)
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Order {
    Alone,
    Seeded,
    Racing,
}

/// Rounds of jobs on one model. After each, the model takes a step with all their gradients.
fn rounds(seed: u64, order: Order) -> Vec<Vec<u32>> {
    let rng = &mut Rng::new(seed);
    let mut net = Net { first: Linear::new(rng), norm: BatchNorm::new(), second: Linear::new(rng) };
    let mut results = Vec::new();
    for _ in 0..4 {
        let seeds: [[u64; 2]; THREADS] = std::array::from_fn(|_| [rng.next_u64(), rng.next_u64()]);
        let baton =
            Baton { state: Mutex::new((0, (0..THREADS).collect(), rng.clone())), passed: Condvar::new() };
        let work = |thread: usize| {
            let Order::Seeded = order else { return seeds[thread].map(|seed| job(&net, seed, &|| ())) };
            baton.wait(thread);
            let _turns = Turns(&baton, thread);
            let pause = || {
                baton.pass(None);
                baton.wait(thread);
            };
            seeds[thread].map(|seed| job(&net, seed, &pause))
        };
        let done: [_; THREADS] = match order {
            Order::Alone => std::array::from_fn(work),
            _ => std::thread::scope(|scope| {
                std::array::from_fn(|thread| scope.spawn(move || work(thread)))
                    .map(|thread| thread.join().unwrap())
            }),
        };
        let (values, grads): (Vec<_>, Vec<_>) = done.into_iter().flatten().unzip();
        results.extend(values);
        let sum =
            grads.into_iter().flatten().reduce(|mut sum, grads| sum.accumulate(grads).map(|()| sum).unwrap());
        sum.into_iter().for_each(|sum| Sgd::new(0.01).step(&mut net, sum).unwrap());
        results.push(net.state());
    }
    results
}

#[test]
fn interleaved_work_on_one_model_gives_the_bits_that_it_gives_alone() {
    for seed in 0..4 {
        let alone = rounds(seed, Order::Alone);
        for order in [Order::Seeded, Order::Racing] {
            let difference =
                rounds(seed, order).iter().zip(&alone).position(|(got, expected)| got != expected);
            assert_eq!(difference, None, "seed {seed}, {order:?}");
        }
    }
}
