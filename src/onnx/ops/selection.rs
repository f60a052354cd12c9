//! Operators whose results have sizes that depend on values. They evaluate their inputs, and choose on the host.

use std::cmp::Ordering;

use super::Outputs;
use super::checked::{all, one, pick, require};
use crate::backend::Array;
use crate::error::Result;
use crate::graph::{Node, evaluate};
use crate::ir::{DType, Element as _, Scalar, count, with_element};
use crate::memory::{try_collect, try_zeros};
use crate::onnx::call::{Call, position};

fn from_numbers(numbers: Vec<i64>, shape: &[usize]) -> Node {
    Node::from_array(Array::from_vec(numbers, shape), None)
}

/// Where a box begins and ends along each of two axes.
#[derive(Clone, Copy)]
struct Bounds([[f32; 2]; 2]);

impl Bounds {
    fn new([a, b, c, d]: [f32; 4], is_centered: bool) -> Self {
        Self(match is_centered {
            true => [[a - c / 2.0, a + c / 2.0], [b - d / 2.0, b + d / 2.0]],
            false => [[a.min(c), a.max(c)], [b.min(d), b.max(d)]],
        })
    }

    fn area(self) -> f32 {
        self.0.iter().map(|[start, end]| (end - start).max(0.0)).product()
    }

    /// The intersection over the union.
    fn overlap(self, other: Self) -> f32 {
        let along =
            |axis: usize| [self.0[axis][0].max(other.0[axis][0]), self.0[axis][1].min(other.0[axis][1])];
        let shared = Self([along(0), along(1)]).area();
        if shared > 0.0 { shared / (self.area() + other.area() - shared) } else { 0.0 }
    }
}

pub(super) fn non_max_suppression(call: &Call) -> Result<Outputs> {
    let ((boxes, [batch, len, corners]), (scores, [scored, classes, scored_len])) =
        (call.ranked(0)?, call.ranked(1)?);
    require(
        corners == 4 && [batch, len] == [scored, scored_len],
        format_args!("boxes of the shape {:?} do not fit scores of {:?}", boxes.shape(), scores.shape()),
    )?;
    let most = usize::try_from(call.one_int(2, Some(0))?).unwrap_or(0);
    let threshold = |at| Ok::<_, crate::Error>(call.float_input(at)?.map(|values| values[0] as f32));
    let (most_overlap, least_score) = (threshold(3)?.unwrap_or(0.0), threshold(4)?);
    require((0.0..=1.0).contains(&most_overlap), "`iou_threshold` must be from 0 to 1")?;
    let is_centered = call.flag("center_point_box", false)?;
    let [boxes, scores] = [boxes, scores].map(|x| x.cast(DType::F32));
    evaluate(&[&boxes, &scores])?;
    let (boxes, scores) = (boxes.array()?, scores.array()?);
    let boxes =
        try_collect(boxes.dense()?.as_chunks().0.iter().map(|&numbers| Bounds::new(numbers, is_centered)))?;

    let mut selected = Vec::new();
    for (row, scores) in scores.dense::<f32>()?.chunks(len.max(1)).enumerate() {
        let (image, class) = (row / classes, row % classes);
        let boxes = &boxes[image * len..][..len];
        let mut candidates: Vec<usize> =
            (0..len).filter(|&at| least_score.is_none_or(|least| scores[at] > least)).collect();
        candidates.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let mut kept: Vec<Bounds> = Vec::new();
        for at in candidates {
            if kept.len() == most {
                break;
            }
            if !kept.iter().any(|other| other.overlap(boxes[at]) > most_overlap) {
                kept.push(boxes[at]);
                selected.extend([image, class, at].map(|number| number as i64));
            }
        }
    }
    let rows = selected.len() / 3;
    one(from_numbers(selected, &[rows, 3]))
}

/// By their first values that differ. NaN comes last, and equals itself.
fn compare(a: &[Scalar], b: &[Scalar]) -> Ordering {
    let order = |(a, b): (&Scalar, &Scalar)| {
        a.partial_cmp(b).unwrap_or(a.to_f64().is_nan().cmp(&b.to_f64().is_nan()))
    };
    a.iter().zip(b).map(order).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
}

pub(super) fn unique(call: &Call) -> Result<Outputs> {
    let x = call.node(0)?;
    let (x, axis) = match call.int("axis")? {
        Some(axis) => (x.clone(), position(axis, x.rank())?),
        None => (x.reshape(&[x.len()]), 0),
    };
    let (before, from) = x.shape().split_at(axis);
    let (len, width) = (from[0], count(before) * count(&from[1..]));
    require(len <= u32::MAX as usize, "it is not implemented for 2^32 values and more")?;
    let slices = x.reshape(&[count(before), len, count(&from[1..])]).transpose(0, 1).array()?;
    let values: Vec<Scalar> = with_element!(x.dtype(), T => try_collect(slices.dense::<T>()?.iter().map(|value| value.to_scalar()))?);
    let slice = |at: u32| &values[at as usize * width..][..width];

    let mut order = try_collect(0..len as u32)?;
    order.sort_unstable_by(|&a, &b| compare(slice(a), slice(b)).then(a.cmp(&b)));
    let mut groups: Vec<&[u32]> = order.chunk_by(|&a, &b| compare(slice(a), slice(b)).is_eq()).collect();
    if !call.flag("sorted", true)? {
        groups.sort_unstable_by_key(|group| group[0]);
    }
    let mut inverse = try_zeros(len)?;
    for (number, group) in (0..).zip(&groups) {
        group.iter().for_each(|&at| inverse[at as usize] = number);
    }
    let for_each_group = |number: fn(&[u32]) -> i64| {
        from_numbers(groups.iter().map(|group| number(group)).collect(), &[groups.len()])
    };
    all([
        pick(&x, axis, groups.iter().map(|group| group[0]).collect()),
        for_each_group(|group| group[0].into()),
        from_numbers(inverse, &[len]),
        for_each_group(|group| group.len() as i64),
    ])
}
