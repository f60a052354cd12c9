//! FFTs of rows. Tensors keep real and imaginary parts apart, and rustfft in pairs, so a row is converted while it is in cache.

use realfft::RealFftPlanner;
use rustfft::num_complex::Complex;
use rustfft::num_traits::Zero;
use rustfft::{FftDirection, FftNum, FftPlanner};

use crate::{Job, plans};

pub(crate) fn fft<T: FftNum>(mut job: Job<T>, inverse: bool) {
    let Job { cols: len, input, .. } = job;
    let direction = if inverse { FftDirection::Inverse } else { FftDirection::Forward };
    let plan = plans::cached(len, inverse, || FftPlanner::<T>::new().plan_fft(len, direction));
    let mut row = vec![Complex::zero(); len];
    let mut scratch = vec![Complex::zero(); plan.get_inplace_scratch_len()];
    for (item, result) in job.each_result() {
        interleave(input(0, item), input(1, item), &mut row);
        plan.process_with_scratch(&mut row, &mut scratch);
        separate(&row, result);
    }
}

pub(crate) fn rfft<T: FftNum>(mut job: Job<T>) {
    let Job { cols: len, input, .. } = job;
    let plan = plans::cached(len, false, || RealFftPlanner::<T>::new().plan_fft_forward(len));
    let mut row = plan.make_input_vec();
    let mut spectrum = plan.make_output_vec();
    let mut scratch = plan.make_scratch_vec();
    for (item, result) in job.each_result() {
        row.copy_from_slice(input(0, item));
        plan.process_with_scratch(&mut row, &mut spectrum, &mut scratch).expect("the lengths fit");
        separate(&spectrum, result);
    }
}

pub(crate) fn irfft<T: FftNum>(mut job: Job<T>, len: usize) {
    let Job { cols: bins, input, .. } = job;
    let plan = plans::cached(len, true, || RealFftPlanner::<T>::new().plan_fft_inverse(len));
    let mut spectrum = plan.make_input_vec();
    let mut scratch = plan.make_scratch_vec();
    for (item, result) in job.each_result() {
        interleave(input(0, item), input(1, item), &mut spectrum);
        spectrum[bins..].fill(Complex::zero());
        // These bins are their own mirror images, so no real signal has an imaginary part there.
        spectrum[0].im = T::zero();
        if len.is_multiple_of(2) {
            spectrum[len / 2].im = T::zero();
        }
        plan.process_with_scratch(&mut spectrum, result, &mut scratch).expect("the lengths fit");
    }
}

fn interleave<T: Copy>(re: &[T], im: &[T], pairs: &mut [Complex<T>]) {
    for ((pair, &re), &im) in pairs.iter_mut().zip(re).zip(im) {
        *pair = Complex { re, im };
    }
}

fn separate<T: Copy>(pairs: &[Complex<T>], parts: &mut [T]) {
    let (re, im) = parts.split_at_mut(pairs.len());
    for ((pair, re), im) in pairs.iter().zip(re).zip(im) {
        *re = pair.re;
        *im = pair.im;
    }
}
