//! What a program holds and compiles. These counts belong to the whole process, so the tests take turns.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use rayon::{ThreadPool, ThreadPoolBuilder};
use shapewise::models::session::{Request, Session, SessionBatch};
use shapewise::models::{LanguageModel, ModelFiles, Sampling, load_language_model};
use shapewise::nn::DecodeStep;
use shapewise::prelude::*;
use shapewise::train::TrainStep;
use shapewise::{InstructionSet, Profile};

struct Counting;

thread_local! {
    /// What this thread has allocated less what it has freed. The harness's other threads come and go as they please.
    static HEAP_BYTES: Cell<isize> = const { Cell::new(0) };
    /// The same without what it has freed.
    static REQUESTED_BYTES: Cell<usize> = const { Cell::new(0) };
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.set(HEAP_BYTES.get() + layout.size() as isize);
        REQUESTED_BYTES.set(REQUESTED_BYTES.get() + layout.size());
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_BYTES.set(HEAP_BYTES.get() - layout.size() as isize);
        // SAFETY: the caller's.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn held_bytes() -> usize {
    Profile::record(|| ()).1.peak_bytes
}

/// The most bytes that tensors and arenas hold during `work`, beyond what they held before.
///
/// It runs on two threads, since each has scratch memory of its own.
fn extra_bytes(work: impl FnOnce() -> Result<()> + Send) -> usize {
    static POOL: LazyLock<ThreadPool> =
        LazyLock::new(|| ThreadPoolBuilder::new().num_threads(2).build().unwrap());
    let before = held_bytes();
    let (result, profile) = POOL.install(|| Profile::record(work));
    result.unwrap();
    profile.peak_bytes - before
}

fn data<S: Shape>(sizes: Sizes<S>) -> Tensor<S> {
    let x = Tensor::uniform_sized(sizes, &mut Rng::new(0));
    x.eval().map(|()| x).unwrap()
}

#[test]
fn losses_that_are_read_and_dropped_leave_nothing_behind() {
    let _turn = turn();
    let w = Param::new(Tensor::<shape![1000]>::ones());
    let rounds = |count: usize| {
        (0..count).for_each(|_| assert_eq!(w.tensor().square().sum_all().item().unwrap(), 1000.));
        HEAP_BYTES.get()
    };
    value_and_grad(&w, |w| {
        let (early, late) = (rounds(100), rounds(9900));
        // A leak of one node a round would be megabytes.
        assert!(late <= early + 10_000, "{early} bytes grew to {late}");
        w.tensor().sum_all()
    });
}

#[test]
fn numbers_offsets_and_step_counts_compile_nothing_new() -> Result<()> {
    let _turn = turn();
    let (mut w, mut v) = (Param::new(Tensor::new([0f32])), Param::new(Tensor::new([0f32])));
    let (mut sgd, mut adam, table) = (Sgd::new(0.), AdamW::new(0.), data(sizes![200]));
    let dropout = Dropout::new(0.5, &mut Rng::new(0));
    for t in 1..=100 {
        let (result, profile) = Profile::record(|| {
            sgd.set_learning_rate(f64::from(t) / 1024.);
            adam.set_learning_rate(f64::from(t) / 1024.);
            let [for_w, for_v] = [&w, &v].map(|w| value_and_grad(w, |w| w.tensor().sum_all()).1);
            sgd.step(&mut w, for_w)?;
            adam.step(&mut v, for_v)?;
            grad(&table, |table| {
                dropout.forward(&(table.narrow::<0, Const<9>>(t as usize) * t as f32)).sum_all()
            })
            .eval()
        });
        result?;
        assert!(
            if t == 1 { profile.plans_compiled == 3 } else { t == 2 || profile.plans_compiled == 0 },
            "step {t}: {profile}"
        );
    }
    assert_eq!(w.tensor().item()?.to_bits(), (-5050f32 / 1024.).to_bits());
    Ok(())
}

#[test]
fn a_steady_training_step_allocates_no_tensor_and_keeps_no_more() -> Result<()> {
    let _turn = turn();
    let (rng, x) = (&mut Rng::new(0), data(sizes![4, 32, 48]));
    let (mut model, mut optimizer) =
        (Decoder::<Const<48>, Const<4>, Const<96>>::new(2, 0.1, rng), AdamW::new(1e-3).clip_norm(1.));
    let mut steps = |count: usize| {
        (0..count).try_for_each(|_| {
            let (_, grads) = value_and_grad(&model, |model| model.forward(&x).square().mean_all());
            optimizer.step(&mut model, grads)
        })
    };
    steps(5)?;
    let (early, late) = (Profile::record(|| steps(5)).1, Profile::record(|| steps(30)).1);
    assert_eq!((late.allocations, late.plans_compiled, late.peak_bytes), (0, 0, early.peak_bytes));
    Ok(())
}

#[test]
fn a_cache_is_written_in_place_and_narrow_weights_are_never_widened_whole() {
    let _turn = turn();
    let (mut cache, x) = (KvCache::new(100_000), data(sizes![1, 16]));
    cache.attend(&x, &x, &x).eval().unwrap();
    assert!(extra_bytes(|| cache.attend(&x, &x, &x).eval()) < 10_000);

    for precision in [Precision::BF16, Precision::Q8] {
        let mut layer = Dense::from_params(Param::new(data(sizes![2048, 1024])), None);
        layer.set_precision(precision).and_then(|()| layer.to_device(Device::cpu())).unwrap();
        let x = data(sizes![20, 1024]);
        assert!(extra_bytes(|| grad(&x, |x| layer.forward(x).square().sum_all()).eval()) < 1_000_000);
    }
}

#[test]
fn a_scan_and_its_gradient_never_hold_every_state() {
    let _turn = turn();
    dim!(Length);
    let (scan, length) = (SelectiveScan::<Const<32>, Const<32>>::new(), 4096);
    let x = data(sizes![Length::size(length), 32]);
    let bytes =
        extra_bytes(|| grad(&x, |x| scan.forward_cached(x, x, [x, x], &mut None).square().sum_all()).eval());
    assert!(bytes < length * 32 * 32 * 4 / 2, "{bytes}");
}

#[test]
fn a_step_updates_weights_and_moments_in_place() -> Result<()> {
    let _turn = turn();
    const BYTES: usize = 4_000_000;
    let (mut w, mut optimizer) = (Param::new(data(sizes![1000, 1000])), AdamW::new(1e-3));
    let mut step = |w: &mut Param<shape![1000, 1000]>| {
        let (_, grads) = value_and_grad(w, |w| w.tensor().sum::<0>().square().sum_all());
        optimizer.step(w, grads)
    };
    step(&mut w)?;
    assert!(extra_bytes(|| step(&mut w)) < BYTES / 2);
    let _still_needed = w.tensor();
    assert!((BYTES..2 * BYTES).contains(&extra_bytes(|| step(&mut w))));
    Ok(())
}

#[test]
fn a_running_average_of_weights_holds_no_history() {
    let _turn = turn();
    let mut average = Param::new(data(sizes![1000]));
    assert!(
        extra_bytes(
            || (0..100).try_for_each(|_| average.set(&(average.tensor() * 0.9 + data(sizes![1000]) * 0.1)))
        ) < 5 * 4000
    );
}

#[test]
fn buffers_are_reused_after_their_last_use() {
    let _turn = turn();
    const BYTES: usize = 4 * 2000 * 64;
    let (x, w) = (data(sizes![2000, 64]), data(sizes![64, 64]));
    let total = (0..30).fold(x.clone(), |x, _| x.matmul(&w).tanh()).sum_all();
    assert!(extra_bytes(|| total.eval()) < 3 * BYTES);
}

#[test]
fn recomputation_trades_time_for_memory() {
    let _turn = turn();
    let (x, w) = (data(sizes![2000, 64]), data(sizes![64, 64]));
    let peak = |again: bool| {
        let block = |x: &Tensor<shape![2000, 64]>, w: &Tensor<shape![64, 64]>| {
            (0..6).fold(x.clone(), |x, _| x.matmul(w).tanh())
        };
        let stack = |w: &_| {
            (0..6)
                .fold(x.clone(), |x, _| if again { recompute(|| block(&x, w)) } else { block(&x, w) })
                .sum_all()
        };
        extra_bytes(|| grad(&w, stack).eval())
    };
    let (kept, recomputed) = (peak(false), peak(true));
    assert!(recomputed * 2 < kept, "{recomputed} bytes against {kept}");
}

#[test]
fn attention_memory_grows_linearly_with_the_length() {
    let _turn = turn();
    dim!(Seq);
    let bytes = |length: usize| {
        let inputs = [(); 3].map(|()| data(sizes![2, Seq::size(length), 16]));
        extra_bytes(|| eval(grad(&inputs, |[q, k, v]| q.causal_attention(k, v).square().sum_all())))
    };
    let (short, long) = (bytes(512), bytes(5120));
    assert!(long <= 11 * short, "{short} bytes grew to {long}");
}

#[test]
fn attentions_scratch_is_counted_and_does_not_grow_with_the_keys() {
    let _turn = turn();
    dim!(Keys);
    let scratch = |keys: usize| {
        let q = data(sizes![64, 16]);
        let k = data(sizes![Keys::size(keys), 16]);
        let forward = extra_bytes(|| q.attention(&k, &k).eval());
        let backward = extra_bytes(|| grad(&q, |q| q.attention(&k, &k).sum_all()).eval());
        // Without the gradients of the keys and of the values.
        [forward, backward - 2 * size_of::<f32>() * k.len()]
    };
    let (few, many) = (scratch(10_000), scratch(40_000));
    assert_eq!(few, many);
    // At the least, the scores of one block of keys.
    assert!(few.iter().all(|bytes| (64 * 256 * 4..4_000_000).contains(bytes)), "{few:?}");
}

#[test]
fn releasing_memory_frees_the_scratch_too() -> Result<()> {
    let _turn = turn();
    let (q, k) = (data(sizes![64, 16]), data(sizes![500, 16]));
    // All of it is small enough to come from the heap, and one task runs on this thread.
    data(sizes![4, 4]).attention(&data(sizes![4, 4]), &data(sizes![4, 4])).eval()?;
    Device::cpu().release_memory();
    let before = HEAP_BYTES.get();
    q.attention(&k, &k).eval()?;
    let kept = HEAP_BYTES.get() - before;
    Device::cpu().release_memory();
    let left = HEAP_BYTES.get() - before;
    assert!(kept > 64 * 500 * 4 && left < 20_000, "{left} of {kept} bytes are left");
    Ok(())
}

#[test]
fn the_top_few_of_many_need_no_room_for_the_rest() {
    let _turn = turn();
    let x = data(sizes![1_000_000]);
    assert!(extra_bytes(|| eval(x.topk::<0, Const<5>>())) < 10_000);
}

/// How much more is held after 40 steps than after 10.
fn growth(mut step: impl FnMut()) -> usize {
    (0..10).for_each(|_| step());
    let early = held_bytes();
    (0..30).for_each(|_| step());
    held_bytes().saturating_sub(early)
}

#[test]
fn a_state_that_is_carried_from_step_to_step_keeps_no_old_weights() {
    let _turn = turn();
    for is_detached in [false, true] {
        let mut layer = Linear::<64, 64>::new(&mut Rng::new(0));
        let mut state = data(sizes![2, 64]);
        let step = || {
            let (_, grads) = value_and_grad(&layer, |layer| {
                state = layer.forward(&if is_detached { state.detach() } else { state.clone() }).tanh();
                let loss = state.square().mean_all();
                loss.item().map(|_| loss).unwrap()
            });
            Sgd::new(0.1).step(&mut layer, grads).unwrap();
        };
        assert_eq!(growth(step), 0);
    }
}

#[test]
fn losses_that_are_kept_hold_no_weights_while_another_thread_takes_a_gradient() {
    let _turn = turn();
    let mut layer = Linear::<64, 64>::new(&mut Rng::new(0));
    let x = data(sizes![2, 64]);
    let mut losses = Vec::new();
    let step = || {
        let (loss, grads) = value_and_grad(&layer, |layer| layer.forward(&x).square().mean_all());
        Sgd::new(0.1).step(&mut layer, grads).unwrap();
        losses.push(loss);
    };
    grad(Tensor::new(1f32), |x| {
        let growth = std::thread::scope(|scope| scope.spawn(|| growth(step)).join().unwrap());
        assert_eq!(growth, 30 * size_of::<f32>());
        x.clone()
    });
}

#[test]
fn two_huge_plans_take_turns_without_being_compiled_again() {
    let _turn = turn();
    // Views, which are the quickest to plan. Each graph is about as long as one of 40,000 layers.
    let run =
        |x: &Tensor<shape![2, 2]>, turns: usize| (0..turns).fold(x.clone(), |x, _| x.t()).eval().unwrap();
    let x = data(sizes![2, 2]);
    let compiled = || Profile::record(|| [270_000, 270_001].map(|turns| run(&x, turns))).1.plans_compiled;
    assert_eq!([compiled(), compiled()], [2, 0]);
}

#[test]
fn unchanged_weights_are_packed_once_and_released() -> Result<()> {
    let _turn = turn();
    const BYTES: usize = 128 * 128 * 9 * 4;
    let mut layer = Conv2d::<128, 128, 3>::new(&mut Rng::new(0));
    layer.to_device(Device::cpu())?;
    let x = data(sizes![1, 128, 4, 4]);
    let before = held_bytes();
    let mut kept = Vec::new();
    for _ in 0..3 {
        layer.forward(&x).eval()?;
        kept.push(held_bytes() - before);
    }
    Device::cpu().release_memory();
    kept.push(held_bytes() - before);
    // Weights that change with every step are never kept.
    for _ in 0..3 {
        let (_, grads) = value_and_grad(&layer, |layer| layer.forward(&x).square().mean_all());
        Sgd::new(0.1).step(&mut layer, grads)?;
    }
    kept.push(held_bytes() - before);
    assert_eq!(kept, [0, BYTES, BYTES, 0, 0]);
    Ok(())
}

#[test]
fn a_convolution_and_its_gradients_never_write_the_windows_out() {
    let _turn = turn();
    const BYTES: usize = 4 * 4 * 16 * 128 * 128;
    let inputs = (data(sizes![4, 16, 128, 128]), data(sizes![16, 16, 5, 5]));
    let bytes = extra_bytes(|| eval(grad(&inputs, |(x, w)| x.conv2d(w, Window::<1, 2>).square().sum_all())));
    // The windows would be 25 times the images.
    assert!(bytes < 4 * BYTES, "{bytes}");
}

/// For each of five calls, how often it asks the heap for memory. It runs on one thread, since that is where they are counted.
fn allocations(mut call: impl FnMut() -> Result<()>) -> [usize; 7] {
    [(); 7].map(|()| {
        let before = ALLOCATIONS.get();
        call().unwrap();
        ALLOCATIONS.get() - before
    })
}

#[test]
fn compiled_steps_allocate_nothing_after_their_second_call_and_between_checks() {
    let _turn = turn();
    ThreadPoolBuilder::new().num_threads(1).build().unwrap().install(|| {
        let rng = &mut Rng::new(0);
        let decoder = Decoder::<Const<24>, Const<3>, Const<40>>::new(2, 0.1, rng);
        let mut model = (Embedding::<Const<11>, Const<24>>::new(rng), decoder, Linear::<24, 11>::new(rng));
        let mut optimizer = AdamW::new(0.01).clip_norm(1.).schedule(Schedule::cosine(10, 0.));
        type Ids = Tensor<shape![4, 30], u32>;
        let mut step = TrainStep::new(&mut model, &mut optimizer, |(tokens, decoder, head), ids: &Ids| {
            cross_entropy(&head.forward(&decoder.forward(&tokens.forward(ids))), ids)
        });
        let ids = Ids::from_vec((0..120).map(|at| at % 11).collect(), [4, 30]).unwrap();
        let counts = allocations(|| step.call(&ids)?.item().map(drop));
        assert!(counts[0] > 0 && counts[2] == 0 && counts[4..] == [0; 3], "{counts:?}");

        let attention = CausalSelfAttention::<Const<24>, Const<3>>::new(rng);
        let mut step = DecodeStep::new(|cache: &mut KvCache, x: &Tensor<shape![1, 24]>| {
            attention.forward_cached(x, Some(cache))
        });
        let (mut cache, x) = (KvCache::new(8), data(sizes![1, 24]));
        step.call(&mut cache, &x).unwrap();
        let counts = allocations(|| step.call(&mut cache, &x).map(drop));
        assert!(counts[0] > 0 && counts[2] == 0 && counts[4..] == [0; 3], "{counts:?}");
    });
}

#[test]
fn a_compiled_step_keeps_the_results_of_one_set_of_sizes() -> Result<()> {
    let _turn = turn();
    dim!(Rows);
    type Input = Tensor<shape![Rows, 8]>;
    const LARGEST: usize = 40 * 10_000 * 4;
    let (mut model, mut optimizer) = (Linear::<8, 10_000>::new(&mut Rng::new(0)), Sgd::new(0.1));
    let frozen = model.clone();
    let mut train = TrainStep::with_results(&mut model, &mut optimizer, |model, x: &Input| {
        let logits = model.forward(x);
        (logits.square().mean_all(), logits)
    });
    let mut decode = DecodeStep::new(|_: &mut Option<KvCache>, x: &Input| frozen.forward(x));
    let mut held_after = |rows| {
        let x = data(sizes![Rows::size(rows), 8]);
        train.call(&x).and(train.gradients(&x)).and(decode.call(&mut None, &x))?;
        Device::cpu().release_memory();
        Ok::<_, Error>(held_bytes())
    };
    let first = held_after(40)?;
    for rows in 30..40 {
        let held = held_after(rows)?;
        assert!(held < first + LARGEST, "{held} bytes after {first}");
    }
    Ok(())
}

#[test]
fn a_step_holds_the_logits_of_a_large_vocabulary_once() {
    let _turn = turn();
    const BYTES: usize = 512 * 8192 * 4;
    let mut head = Linear::<16, 8192>::new(&mut Rng::new(0));
    head.to_device(Device::cpu()).unwrap();
    let x = data(sizes![512, 16]);
    let labels = Tensor::<shape![512], u32>::from_vec((0..512).collect(), [512]).unwrap();
    let bytes = extra_bytes(|| {
        let (loss, grads) = value_and_grad(&head, |head| cross_entropy(&head.forward(&x), &labels));
        Sgd::new(0.1).step(&mut head, grads).and_then(|()| loss.eval())
    });
    assert!(bytes < BYTES * 5 / 4, "{bytes}");
}

fn small_decoder() -> Result<Arc<dyn LanguageModel>> {
    let files = ModelFiles::open(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/models/qwen2"))?;
    load_language_model(&files, Precision::F32).map(Arc::from)
}

#[test]
fn a_step_does_not_touch_the_requests_that_wait() -> Result<()> {
    let _turn = turn();
    let model = small_decoder()?;
    let mut prompt = Session::new(model.clone());
    prompt.push(&[1])?;
    let bytes_of_a_step = |requests: usize| -> Result<usize> {
        let mut batch = SessionBatch::new(model.clone());
        for _ in 0..requests {
            batch.join(prompt.fork(), Request::new(5, Sampling::greedy()));
        }
        batch.step()?;
        let before = REQUESTED_BYTES.get();
        batch.step()?;
        Ok(REQUESTED_BYTES.get() - before)
    };
    let (few, many) = (bytes_of_a_step(300)?, bytes_of_a_step(20_300)?);
    assert!(many < few + 20_000, "{few} bytes, and {many} with 20,000 more requests");
    Ok(())
}

#[test]
fn two_hundred_requests_go_through_one_batch_with_flat_memory() -> Result<()> {
    let _turn = turn();
    let (model, rng) = (small_decoder()?, &mut Rng::new(0));
    // The prefix cache grows until it is full.
    let mut batch = SessionBatch::new(model.clone()).prefix_cache(256);
    batch.warm_up()?;
    let mut serve = |requests: usize| -> Result<(isize, usize)> {
        for _ in 0..requests {
            let mut session = Session::new(model.clone());
            session.push(&vec![1; 1 + rng.below(300)])?;
            let ticket = batch.join(session, Request::new(rng.below(30), Sampling::temperature(1.)));
            batch.step()?;
            if rng.below(4) == 0 {
                batch.leave(ticket);
            }
        }
        while !batch.is_empty() {
            batch.step()?;
        }
        Device::cpu().release_memory();
        Ok((HEAP_BYTES.get(), held_bytes()))
    };
    // On one thread, so that its count of the heap is whole.
    let alone = ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    let (early, late) = alone.install(|| -> Result<_> { Ok((serve(50)?, serve(200)?)) })?;
    // A page is 1,024 bytes, and a request has up to eleven.
    assert!(late.0 <= early.0 + 4000 && late.1 <= early.1, "{early:?} grew to {late:?}");
    Ok(())
}

#[test]
fn a_fork_shares_the_cache_of_its_prompt() -> Result<()> {
    let _turn = turn();
    let model = small_decoder()?;
    let mut prompt = Session::new(model.clone());
    prompt.push(&[1; 3200])?;
    prompt.scores()?;
    Device::cpu().release_memory();
    let before = held_bytes();
    let mut forks: Vec<Session> = (0..10).map(|_| prompt.fork()).collect();
    forks.iter_mut().try_for_each(|fork| fork.push(&[2]).and_then(|()| fork.scores().map(drop)))?;
    Device::cpu().release_memory();
    // The prompt has 100 of the cache's 128 pages, and each fork one of its own.
    assert!(held_bytes() - before < 2048, "{} bytes more", held_bytes() - before);

    // Their copies in the cache of a batch are shared too. A page is 1,024 bytes.
    let mut batch = SessionBatch::new(model);
    forks.into_iter().for_each(|fork| _ = batch.join(fork, Request::new(5, Sampling::greedy())));
    batch.step()?;
    batch.step()?;
    Device::cpu().release_memory();
    assert!(held_bytes() - before < 140 * 1024, "{} bytes more", held_bytes() - before);
    Ok(())
}

fn decoder(family: &str, context: usize) -> Result<Arc<dyn LanguageModel>> {
    let path = format!("{}/tests/fixtures/decoders/{family}/config.json", env!("CARGO_MANIFEST_DIR"));
    let config = shapewise::network::Config::open(path)?.set("max_position_embeddings", context);
    Ok(Arc::new(shapewise::models::decoder::CausalLm::new(&config, &mut Rng::new(0))?))
}

#[test]
fn a_sliding_window_frees_its_pages() -> Result<()> {
    let _turn = turn();
    let mut session = Session::new(decoder("mistral_window", 100_000)?);
    let mut held_after = |tokens: usize| {
        session.push(&vec![1; tokens]).and_then(|()| session.scores())?;
        Device::cpu().release_memory();
        Ok::<_, Error>(held_bytes())
    };
    // Kept, the later tokens would take 2.6 MB.
    let (early, late) = (held_after(2048)?, held_after(20_480)?);
    assert!(late <= early, "{early} grew to {late}");
    Ok(())
}

#[test]
fn a_step_writes_its_cache_in_place_though_a_mixture_of_experts_checks_indices_later() -> Result<()> {
    let _turn = turn();
    let model = decoder("qwen3_moe", 64)?;
    let mut batch = SessionBatch::new(model.clone());
    batch.reserve(1 << 20)?;
    let mut session = Session::new(model);
    session.push(&[1])?;
    batch.join(session, Request::new(9, Sampling::greedy()));
    batch.step()?;
    assert!(extra_bytes(|| batch.step().map(drop)) < 100_000);
    Ok(())
}

/// Runs the calling test again in a process of its own, where this gives false. No other test has left plans there.
fn has_passed_in_a_new_process() -> bool {
    const CHILD: &str = "SHAPEWISE_TEST_CHILD";
    if std::env::var_os(CHILD).is_some() {
        return false;
    }
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", std::thread::current().name().unwrap()]).env(CHILD, "1");
    let printed = String::from_utf8(child.output().unwrap().stdout).unwrap();
    assert!(printed.contains("1 passed"), "{printed}");
    true
}

/// Stacks 24 images, of which a random half is flipped. So hardly two batches have one plan.
fn augmented_batch(rng: &mut Rng) {
    dim!(Batch);
    let image = data(sizes![3, 8, 8]);
    let augmented = |_| {
        let padded = image.pad_reflect::<1, 2, 2>().pad_reflect::<2, 2, 2>();
        let cropped = padded.narrow::<1, Const<8>>(rng.below(5)).narrow::<2, Const<8>>(rng.below(5));
        if rng.below(2) == 0 { cropped.flip::<2>() } else { cropped }
    };
    Tensor::stack_all::<0, Batch>(&(0..24).map(augmented).collect::<Vec<_>>()).eval().unwrap();
}

#[test]
fn plans_that_never_come_again_take_bounded_memory_which_a_profile_counts() {
    if has_passed_in_a_new_process() {
        return;
    }
    let rng = &mut Rng::new(0);
    let before = HEAP_BYTES.get();
    (0..250).for_each(|_| augmented_batch(rng));
    let held = (HEAP_BYTES.get() - before) as usize;
    let counted = Profile::record(|| ()).1.plan_bytes;
    assert!(held < 20_000_000 && counted.abs_diff(held) < held / 5, "{held} bytes count as {counted}");
}

#[test]
fn a_tensor_that_grows_on_each_step_leaves_no_trail_of_old_sizes() -> Result<()> {
    let _turn = turn();
    Device::cpu().release_memory();
    let row = data(sizes![1, 256]).into_dyn();
    let mut past = row.clone();
    let (result, profile) = Profile::record(|| {
        (1..800).try_for_each(|_| {
            past = past.cat::<0, _>(&row);
            past.eval()
        })
    });
    result?;
    // All of them are small enough to come from the heap.
    let with_spares = HEAP_BYTES.get();
    Device::cpu().release_memory();
    let spare = (with_spares - HEAP_BYTES.get()) as usize;
    assert!(spare < 2 * past.len() * size_of::<f32>(), "{spare} bytes are spare");
    assert!(profile.allocations < 300, "{profile}");
    Ok(())
}

#[test]
fn packed_weights_add_less_than_a_fifth_to_a_large_model() -> Result<()> {
    let _turn = turn();
    let layer = |_| {
        let weights = Tensor::<shape![1024, 1024]>::from_vec(vec![0.; 1 << 20], [1024, 1024])?;
        Ok(Dense::from_params(Param::new(weights), None))
    };
    let mut layers = (0..64).map(layer).collect::<Result<Vec<_>>>()?;
    // With a named instruction set, no product goes to a BLAS.
    let device = InstructionSet::ALL.iter().find_map(|&set| Device::cpu_with(set).ok()).unwrap();
    layers.to_device(device)?;
    let x = data(sizes![5, 1024]).to_device(device)?;
    let before = held_bytes();
    for _ in 0..3 {
        layers.iter().fold(x.clone(), |x, layer| layer.forward(&x)).eval()?;
    }
    let packed = held_bytes() - before;
    assert!((1..(64 << 22) / 5).contains(&packed), "{packed}");
    Ok(())
}

#[cfg(all(feature = "onnx", target_os = "linux"))]
#[test]
fn opening_an_onnx_file_holds_its_weights_once() -> Result<()> {
    use std::io::Write;

    /// The start of a field of protobuf that has `len` bytes.
    fn field(number: u8, len: usize) -> Vec<u8> {
        let mut bytes = vec![number << 3 | 2];
        prost::encoding::encode_varint(len as u64, &mut bytes);
        bytes
    }
    fn most_resident_bytes() -> usize {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
        1024 * line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()
    }
    if has_passed_in_a_new_process() {
        return Ok(());
    }
    const TENSORS: u8 = 32;
    const BYTES: usize = 2 << 20;
    // An initializer up to its data: the one size 2^19, the type FLOAT, and a name.
    let start = |name: u8| {
        let start =
            [vec![0x08, 0x80, 0x80, 0x20, 0x10, 1], field(8, 1), vec![b'A' + name], field(9, BYTES)].concat();
        [field(5, start.len() + BYTES), start].concat()
    };
    let path = concat!(env!("CARGO_TARGET_TMPDIR"), "/weights_alone.onnx");
    let mut file = std::fs::File::create(path).unwrap();
    let opset = [field(8, 2), vec![0x10, 17]].concat();
    file.write_all(&[opset, field(7, usize::from(TENSORS) * (start(0).len() + BYTES))].concat()).unwrap();
    for name in 0..TENSORS {
        file.write_all(&[start(name), vec![0; BYTES]].concat()).unwrap();
    }
    let before = most_resident_bytes();
    shapewise::onnx::Model::open(path)?;
    let growth = most_resident_bytes() - before;
    std::fs::remove_file(path).unwrap();
    let weights = usize::from(TENSORS) * BYTES;
    assert!((weights / 2..weights * 3 / 2).contains(&growth), "{growth} bytes for {weights}");
    Ok(())
}
