//! Keeps the latest plans of FFTs, whose twiddle factors take longer to compute than a transform does.
//!
//! rustfft's planner would keep every plan for ever. It also builds on the plans that it has, so the last bits of a result
//! would depend on what had been transformed before. Each plan therefore comes from a new planner.

use std::any::Any;
use std::sync::{Mutex, PoisonError};

const MAX_PLANS: usize = 64;
/// The sum of their lengths, beyond which only the latest few are kept.
const MAX_POINTS: usize = 1 << 22;
/// Enough for a transform along two axes, and its inverse.
const MIN_PLANS: usize = 4;

struct Entry {
    len: usize,
    inverse: bool,
    /// Its type tells the element type, and whether it is for real values.
    plan: Box<dyn Any + Send>,
}

/// The most recently used comes last.
static PLANS: Mutex<Vec<Entry>> = Mutex::new(Vec::new());

/// The other tasks of a batch wait while one makes the plan, since all need it.
pub(crate) fn cached<P: Clone + Send + 'static>(len: usize, inverse: bool, make: impl FnOnce() -> P) -> P {
    let mut plans = PLANS.lock().unwrap_or_else(PoisonError::into_inner);
    let fits = |entry: &Entry| (entry.len, entry.inverse) == (len, inverse) && entry.plan.is::<P>();
    let entry = match plans.iter().rposition(fits) {
        Some(at) => plans.remove(at),
        None => Entry { len, inverse, plan: Box::new(make()) },
    };
    let plan = entry.plan.downcast_ref::<P>().expect("it was chosen by its type").clone();
    plans.push(entry);
    let points = |plans: &[Entry]| plans.iter().map(|entry| entry.len).sum::<usize>();
    while plans.len() > MAX_PLANS || (plans.len() > MIN_PLANS && points(&plans) > MAX_POINTS) {
        plans.remove(0);
    }
    plan
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_is_made_once_until_others_crowd_it_out() {
        assert_eq!(cached(7, false, || "first"), "first");
        assert_eq!(cached(7, false, || "again"), "first");
        assert_eq!(cached(7, true, || "inverse"), "inverse");
        assert_eq!(cached(7, false, || 1.0), 1.0);
        for len in 100..100 + MAX_PLANS {
            cached(len, false, || "other");
        }
        assert_eq!(cached(7, false, || "after many"), "after many");
        for len in MAX_POINTS..MAX_POINTS + MIN_PLANS {
            cached(len, false, || "long");
        }
        assert_eq!(cached(MAX_POINTS, false, || "again"), "long");
        assert_eq!(cached(7, false, || "after long ones"), "after long ones");
    }
}
