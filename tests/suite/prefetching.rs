//! Batches that other threads prepare.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier};

use rayon::prelude::*;
use shapewise::prelude::*;
use shapewise::train::Transformed;

use crate::common::*;

type Examples = (Tensor<shape![Batch, 4]>, Tensor<shape![Batch, 1]>);

fn noisy() -> Transformed<Examples, Examples> {
    let x = Tensor::<_>::normal_sized(sizes![Batch::size(23), 4], &mut Rng::new(0));
    let y = x.sum_keep::<1>();
    (x, y).transformed(|(x, y), rng| (&x + Tensor::normal_sized(x.sizes(), rng).tanh(), y))
}

/// Each of its examples is a batch, which the function makes from its number.
struct Calls<F>(usize, F);

impl<Y, F: Fn(usize) -> Result<Y>> Dataset for Calls<F> {
    type Batch = Y;

    fn count(&self) -> Result<usize> {
        Ok(self.0)
    }

    fn batch(&self, examples: &[usize], _: &mut Rng) -> Result<Y> {
        self.1(examples[0])
    }
}

fn numbers<F>(count: usize, workers: usize, fetch: F) -> Batches<Calls<F>>
where
    F: Fn(usize) -> Result<usize> + Send + Sync + 'static,
{
    Batches::new(Calls(count, fetch), 1).unwrap().prefetched_with(workers, |_| Ok(()))
}

#[test]
fn workers_change_neither_the_order_nor_a_bit() -> Result<()> {
    let plain = Batches::new(noisy(), 3)?.shuffled(5);
    let all = |batches: &Batches<_>, epoch, first| -> Vec<_> {
        batches
            .epoch_from(epoch, first)
            .map(Result::unwrap)
            .map(|(x, y): Examples| (bits(&x), bits(&y)))
            .collect()
    };
    assert_ne!(all(&plain, 0, 0), all(&plain, 1, 0));
    for workers in [0, 1, 3, usize::MAX] {
        let prefetched = plain.clone().prefetched(2).prefetched(workers);
        for (epoch, first) in [(0, 0), (1, 0), (1, 5), (1, 8), (1, 9)] {
            assert_eq!(all(&prefetched, epoch, first), all(&plain, epoch, 0)[first.min(8)..], "{workers}");
        }
        let mut epoch = prefetched.epoch(0);
        assert_eq!((epoch.len(), epoch.next().is_some(), epoch.len()), (8, true, 7));
    }
    Ok(())
}

#[test]
fn a_trainer_resumes_to_the_same_weights_with_other_workers() -> Result<()> {
    let train = |path: &std::path::Path, epochs, workers| {
        let batches = Batches::new(noisy(), 3)?.shuffled(5).prefetched(workers);
        let mut model = Linear::<4, 1>::new(&mut Rng::new(0));
        Trainer::new(&mut model, &mut Adam::new(0.1), &batches)
            .epochs(epochs)
            .checkpoint(path, 100)
            .verbosity(Verbosity::Silent)
            .fit_compiled(|model, (x, y)| mse_loss(&model.forward(x), y))?;
        Ok::<_, Error>(weights(&model))
    };
    let folder = folder("prefetched_trainer");
    let unbroken = train(&folder.join("unbroken"), 3, 0)?;
    assert_ne!(train(&folder.join("resumed"), 1, 3)?, unbroken);
    assert_eq!(train(&folder.join("resumed"), 3, 2)?, unbroken);
    Ok(())
}

#[test]
fn a_worker_evaluates_its_batch() -> Result<()> {
    let kernels = |workers| {
        let batches = Batches::new(noisy(), 8).unwrap().prefetched(workers);
        let ((), profile) =
            Profile::record(|| batches.epoch(0).for_each(|batch| eval(batch.unwrap()).unwrap()));
        profile.kernels().len()
    };
    assert!(kernels(0) > 0);
    assert_eq!(kernels(1), 0);
    Ok(())
}

#[test]
fn workers_run_at_once_and_ahead_of_the_caller() {
    // Nobody passes unless three batches are being fetched at once, the later ones while the caller asks for none.
    let (first, later) = (Barrier::new(3), Arc::new(Barrier::new(4)));
    let for_workers = later.clone();
    let batches = numbers(6, 3, move |number| {
        if number < 3 {
            first.wait()
        } else {
            for_workers.wait()
        };
        Ok(number)
    });
    let mut epoch = batches.epoch(0).map(Result::unwrap);
    assert_eq!(epoch.next(), Some(0));
    later.wait();
    assert_eq!(epoch.collect::<Vec<_>>(), [1, 2, 3, 4, 5]);
}

#[test]
fn errors_and_panics_arrive_in_their_places() {
    let batches = numbers(6, 3, |number| match number {
        1 => Err(Error::custom("no second")),
        3 => panic!("no fourth"),
        _ => Ok(number),
    });
    let mut epoch = batches.epoch(0);
    assert_eq!(epoch.next().unwrap().unwrap(), 0);
    assert_eq!(error_message(epoch.next().unwrap()), "no second");
    assert_eq!(epoch.next().unwrap().unwrap(), 2);
    assert_eq!(panic_message(|| epoch.next()), "no fourth");
    assert_eq!(epoch.map(Result::unwrap).collect::<Vec<_>>(), [4, 5]);
}

#[test]
fn workers_stay_close_and_stop_with_their_iterator() {
    let fetched = Arc::new(AtomicUsize::new(0));
    let counter = fetched.clone();
    let batches = numbers(usize::MAX, 3, move |_| Ok(counter.fetch_add(1, SeqCst)));
    let mut epoch = batches.epoch(0);
    for taken in 1..=50 {
        epoch.next().unwrap().unwrap();
        assert!(fetched.load(SeqCst) <= taken + 6);
    }
    drop(epoch);
    drop(batches);
    assert_eq!(Arc::strong_count(&fetched), 1, "a worker still holds the dataset");
}

#[test]
fn a_dataset_may_use_rayon_while_every_thread_of_the_pool_waits_for_it() {
    let batches = numbers(4, 2, |number| Ok((0..=100 * number).into_par_iter().sum()));
    let totals = rayon::broadcast(|_| batches.epoch(0).map(Result::unwrap).collect::<Vec<_>>());
    assert!(totals.iter().all(|totals| *totals == [0, 5050, 20100, 45150]));
}

#[test]
fn without_workers_a_dataset_may_borrow_and_need_not_be_send() -> Result<()> {
    let calls = Rc::new(Cell::new(0));
    let counted = Calls(3, |number| Ok(Rc::new(number + calls.replace(calls.get() + 1))));
    assert_eq!(
        Batches::new(counted, 1)?.epoch(0).map(|batch| *batch.unwrap()).collect::<Vec<_>>(),
        [0, 2, 4]
    );

    // The borrow ends with the last use, and not with the scope.
    let x = Tensor::<_>::ones_sized(sizes![Batch::size(5)]);
    let batches = Batches::new(&x, 2)?;
    assert_eq!(batches.epoch(0).count(), 3);
    drop(x);
    Ok(())
}
