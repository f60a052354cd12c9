//! Finds how far to go along a direction: to where the loss has fallen enough, and its slope has flattened enough.
//! Those are the strong Wolfe conditions.

use super::{Point, Real, dot};
use crate::error::Result;

/// The share of the fall that the first slope promises, which the loss must make.
const FALL: f64 = 1e-4;
/// The share of the first slope that may be left.
const FLATTENING: f64 = 0.9;
const MAX_EVALUATIONS: usize = 25;

/// The loss and its slope at some length along the direction.
#[derive(Clone, Copy)]
struct Sample {
    length: f64,
    loss: f64,
    slope: f64,
}

/// A point that meets the conditions, or else the lowest that has fallen enough, if any has.
pub(super) fn search<T: Real>(
    start: &Point<T>,
    direction: &[T],
    mut length: f64,
    at: &mut dyn FnMut(f64) -> Result<Point<T>>,
) -> Result<Option<Point<T>>> {
    let sample = |length: f64, point: &Point<T>| Sample {
        length,
        loss: point.loss,
        slope: dot(&point.gradient, direction),
    };
    let first = sample(0.0, start);
    let mut lowest = first;
    let mut best = None;
    // Once it is known, a minimum lies between it and `lowest`.
    let mut bound: Option<Sample> = None;
    for _ in 0..MAX_EVALUATIONS {
        let point = at(length)?;
        let tried = sample(length, &point);
        if !point.is_finite()
            || tried.loss > first.loss + FALL * length * first.slope
            || tried.loss >= lowest.loss
        {
            bound = Some(tried);
        } else if tried.slope.abs() <= -FLATTENING * first.slope {
            return Ok(Some(point));
        } else {
            if tried.slope * (tried.length - lowest.length) >= 0.0 {
                bound = Some(lowest);
            }
            lowest = tried;
            best = Some(point);
        }
        length = bound.map_or(4.0 * length, |bound| between(lowest, bound));
    }
    Ok(best)
}

/// The minimum of the cubic through both, kept away from the ends so that the interval shrinks.
fn between(a: Sample, b: Sample) -> f64 {
    let width = b.length - a.length;
    let bend = a.slope + b.slope - 3.0 * (b.loss - a.loss) / width;
    let root = (bend * bend - a.slope * b.slope).sqrt().copysign(width);
    let share = 1.0 - (b.slope + root - bend) / (b.slope - a.slope + 2.0 * root);
    a.length + width * if share.is_finite() { share.clamp(0.1, 0.9) } else { 0.5 }
}
