//! Running out of memory is an error. Each test runs in a process of its own, under a limit.

use shapewise::prelude::*;

use crate::common::*;

fn zeros(sizes: &[usize]) -> DynTensor {
    Tensor::from_vec(vec![0.; sizes.iter().product()], sizes).unwrap()
}

#[track_caller]
fn assert_out_of_memory<R>(result: Result<R>) {
    assert!(matches!(result, Err(Error::OutOfMemory { .. })));
}

#[test]
fn what_does_not_fit_is_an_error_and_what_needs_no_copy_fits() -> Result<()> {
    if child_path().is_none() {
        // Each thread's stack and heap count against the limit too.
        let mut limited = child("ulimit -v 1000000", "".as_ref());
        let output = limited.env("RAYON_NUM_THREADS", "2").env("MALLOC_ARENA_MAX", "1").output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        return Ok(());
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
