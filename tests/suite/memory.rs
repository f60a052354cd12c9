//! Running out of memory is an error. Each test runs in a process of its own, under a limit.

use std::sync::Arc;

use shapewise::models::LanguageModel;
use shapewise::models::session::SessionBatch;
use shapewise::prelude::*;

use crate::common::*;
use crate::sessions::{finish, greedy, session};

fn zeros(sizes: &[usize]) -> DynTensor {
    Tensor::from_vec(vec![0.; sizes.iter().product()], sizes).unwrap()
}

#[track_caller]
fn assert_out_of_memory<R>(result: Result<R>) {
    assert!(matches!(result, Err(Error::OutOfMemory { .. })));
}

/// Runs the calling test again, in a process with that limit.
fn in_a_gigabyte() -> Result<()> {
    // Each thread's stack and heap count against the limit too, and with `blas` a buffer of 128 MiB.
    let mut limited = child("ulimit -v 1000000", "".as_ref());
    limited.envs([("RAYON_NUM_THREADS", "2"), ("OPENBLAS_NUM_THREADS", "1"), ("MALLOC_ARENA_MAX", "1")]);
    let output = limited.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

#[test]
fn what_does_not_fit_is_an_error_and_what_needs_no_copy_fits() -> Result<()> {
    if child_path().is_none() {
        return in_a_gigabyte();
    }
    const MILLION: usize = 1_000_000;
    assert_eq!(zeros(&[60 * MILLION]).topk::<0, Const<2>>().1.to_vec()?, [0, 1]);
    // Only the memory for sorting them is too much.
    assert_out_of_memory(zeros(&[70 * MILLION]).sort::<0>().1.eval());
    assert_eq!(zeros(&[80 * MILLION]).cumsum::<0>().at::<0>(80 * MILLION - 1).item()?, 0.);
    assert_out_of_memory(zeros(&[140 * MILLION]).cumsum::<0>().eval());

    let keys = zeros(&[3 * MILLION / 2, 16]);
    assert_values(&zeros(&[3, 16]).attention(&keys, &keys).sum_all(), &[0.]);
    drop(keys);
    // Only the packed keys are too much.
    let wide = zeros(&[3, 4 * MILLION]);
    assert_out_of_memory(wide.attention(&wide, &wide).eval());

    let values = vec![0f32; 140 * MILLION];
    assert_out_of_memory(DynTensor::from_slice(&values, &[values.len()][..]));
    Ok(())
}

#[test]
fn a_cache_that_cannot_grow_gives_back_what_it_took_and_its_requests_go_on() -> Result<()> {
    if child_path().is_none() {
        return in_a_gigabyte();
    }
    let model: Arc<dyn LanguageModel> = crate::models::load("llama", Precision::F32).into();
    let wanted: Vec<u32> = session(&model, &[1, 2, 3]).generate(greedy(6)).collect::<Result<_>>()?;
    let mut batch = SessionBatch::new(model.clone());
    batch.join(session(&model, &[1, 2, 3]), greedy(6));
    batch.step()?;
    // From a size at which none of its tensors fits to one at which only the first layer's do.
    let mut failures = 0;
    for tokens in (22..=27).rev().map(|power| 1 << power) {
        failures += usize::from(matches!(batch.reserve(tokens), Err(Error::OutOfMemory { .. })));
    }
    assert_eq!(failures, 6);
    assert_eq!(zeros(&[150_000_000]).at::<0>(0).item()?, 0.);
    assert_eq!(finish(&mut batch)?[0].0.tokens()[3..], wanted);
    Ok(())
}
