//! Where a tensor's elements lie in a buffer, and the views that only change that.

use smallvec::SmallVec;

/// Grouped attention and volumes have five axes.
pub type Dims = SmallVec<[usize; 5]>;
pub type Strides = SmallVec<[isize; 5]>;

/// The number of elements. It saturates; evaluation refuses a tensor that large.
pub fn count(shape: &[usize]) -> usize {
    shape.iter().fold(1, |total, &size| total.saturating_mul(size))
}

/// The permutation that undoes `order`.
pub fn inverse_permutation(order: &[usize]) -> Dims {
    let mut inverse = Dims::from_slice(order);
    order.iter().enumerate().for_each(|(position, &axis)| inverse[axis] = position);
    inverse
}

/// A way of reading a tensor that copies nothing. The result's shape is kept beside it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum View {
    Reshape,
    Permute(SmallVec<[u8; 8]>),
    Expand,
    /// Every `step`-th element of `axis`. The start is a run-time argument.
    Slice {
        axis: usize,
        step: isize,
    },
    /// A run of `axis` from a start that is part of the plan.
    Narrow {
        axis: usize,
        start: usize,
    },
    /// Windows along `axis`, `step` apart. A new last axis runs through each, `dilation` at a time.
    Unfold {
        axis: usize,
        step: usize,
        dilation: usize,
    },
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub shape: Dims,
    pub strides: Strides,
    pub offset: isize,
}

/// By hand, since a `SmallVec` clones its items one by one.
impl Clone for Layout {
    fn clone(&self) -> Self {
        Self {
            shape: Dims::from_slice(&self.shape),
            strides: Strides::from_slice(&self.strides),
            offset: self.offset,
        }
    }
}

impl Layout {
    /// Row-major, without gaps.
    pub fn dense(shape: &[usize]) -> Self {
        let mut strides: Strides = smallvec::smallvec![0; shape.len()];
        let mut stride = 1isize;
        for (slot, &size) in strides.iter_mut().zip(shape).rev() {
            *slot = stride;
            stride = stride.wrapping_mul(size as isize);
        }
        Self { shape: Dims::from_slice(shape), strides, offset: 0 }
    }

    pub fn from_axes(axes: impl IntoIterator<Item = (usize, isize)>, offset: isize) -> Self {
        let (shape, strides) = axes.into_iter().unzip();
        Self { shape, strides, offset }
    }

    pub fn len(&self) -> usize {
        count(&self.shape)
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The size and stride of each axis.
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> + ExactSizeIterator {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// Whether element `i` in row-major order lies at `offset + i`.
    pub fn is_contiguous(&self) -> bool {
        let mut axes = self.axes().rev().filter(|&(size, _)| size != 1);
        let after = |run: isize, (size, stride): (usize, isize)| {
            (stride == run).then(|| run.wrapping_mul(size as isize))
        };
        axes.try_fold(1, after).is_some() || self.len() == 0
    }

    pub fn is_broadcast(&self) -> bool {
        self.axes().any(|(size, stride)| size > 1 && stride == 0)
    }

    /// The same elements in the same order, in as few axes as possible.
    pub fn coalesced(&self) -> Self {
        let mut merged = Self { shape: Dims::new(), strides: Strides::new(), offset: self.offset };
        for (size, stride) in self.axes().filter(|&(size, _)| size != 1) {
            match (merged.shape.last_mut(), merged.strides.last_mut()) {
                (Some(outer), Some(step)) if *step == stride.wrapping_mul(size as isize) => {
                    (*outer, *step) = (outer.saturating_mul(size), stride);
                }
                _ => {
                    merged.shape.push(size);
                    merged.strides.push(stride);
                }
            }
        }
        merged
    }

    /// The size and stride of the last axis.
    pub fn innermost(&self) -> (usize, isize) {
        self.axes().next_back().unwrap_or((1, 0))
    }

    /// The axes before `axis`, at the same offset.
    pub fn leading(&self, axis: usize) -> Self {
        Self::from_axes(self.axes().take(axis), self.offset)
    }

    pub fn without(&self, axis: usize) -> Self {
        Self::from_axes(
            self.axes().enumerate().filter(|&(i, _)| i != axis).map(|(_, kept)| kept),
            self.offset,
        )
    }

    /// Splits into rows of `cols` elements: where each row starts, and where its elements lie from there.
    pub fn split_rows(&self, cols: usize) -> Option<(Self, Self)> {
        let mut outer = self.coalesced();
        let mut inner = SmallVec::<[(usize, isize); 4]>::new();
        let mut left = cols;
        while left > 1 {
            let size = outer.shape.pop()?;
            let stride = outer.strides.pop()?;
            let taken = size.min(left);
            if !size.is_multiple_of(taken) || !left.is_multiple_of(taken) {
                return None;
            }
            inner.push((taken, stride));
            if size > taken {
                outer.shape.push(size / taken);
                outer.strides.push(stride * taken as isize);
            }
            left /= taken;
        }
        Some((outer, Self::from_axes(inner.into_iter().rev(), 0)))
    }

    /// The lowest and highest address of a layout that is not empty.
    pub fn extent(&self) -> (isize, isize) {
        self.axes().fold((self.offset, self.offset), |(low, high), (size, stride)| {
            let span = (size as isize - 1) * stride;
            (low + span.min(0), high + span.max(0))
        })
    }

    /// The address of the `index`-th element in row-major order.
    #[inline]
    pub fn address(&self, mut index: usize) -> isize {
        let mut address = self.offset;
        for (size, stride) in self.axes().skip(1).rev() {
            address += (index % size) as isize * stride;
            index /= size;
        }
        address + index as isize * self.strides.first().copied().unwrap_or(0)
    }

    /// Calls `visit(address, stride, length)` on each run of the last axis among `len` elements from `start`.
    #[inline(always)]
    pub fn for_each_run(&self, start: usize, len: usize, mut visit: impl FnMut(isize, isize, usize)) {
        let (run, stride) = self.innermost();
        let (rows, row_stride) = self.axes().nth_back(1).unwrap_or((1, 0));
        let mut index = start;
        let end = start + len;
        while index < end {
            // Divisions are slow, so only each plane of the last two axes is located afresh.
            let mut col = index % run;
            let mut row = index / run % rows;
            let mut row_start = self.address(index - col);
            while row < rows && index < end {
                let length = (run - col).min(end - index);
                visit(row_start + col as isize * stride, stride, length);
                (index, col, row, row_start) = (index + length, 0, row + 1, row_start + row_stride);
            }
        }
    }

    /// NumPy's broadcast to `shape`.
    pub fn expand(&self, shape: &[usize]) -> Self {
        let mut strides: Strides = smallvec::smallvec![0; shape.len()];
        for (slot, (size, stride)) in strides[shape.len() - self.rank()..].iter_mut().zip(self.axes()) {
            *slot = if size == 1 { 0 } else { stride };
        }
        Self { shape: Dims::from_slice(shape), strides, offset: self.offset }
    }

    /// The layout of `view`, with a slice starting at 0. `None` for a reshape that needs a copy.
    pub fn view(&self, view: &View, shape: &[usize]) -> Option<Self> {
        let mut strides = Strides::from_slice(&self.strides);
        let mut offset = self.offset;
        match *view {
            View::Narrow { axis, start } => offset += start as isize * strides[axis],
            View::Reshape => strides = self.reshaped_strides(shape)?,
            View::Expand => return Some(self.expand(shape)),
            View::Permute(ref order) => {
                strides = order.iter().map(|&i| self.strides[usize::from(i)]).collect()
            }
            View::Slice { axis, step } => strides[axis] = strides[axis].wrapping_mul(step),
            View::Unfold { axis, step, dilation } => {
                strides.push(strides[axis].wrapping_mul(dilation as isize));
                strides[axis] = strides[axis].wrapping_mul(step as isize);
            }
        }
        Some(Self { shape: Dims::from_slice(shape), strides, offset })
    }

    /// Axis `i` of the result is axis `order[i]` of this layout.
    pub fn permuted(&self, order: &[usize]) -> Self {
        Self::from_axes(order.iter().map(|&axis| (self.shape[axis], self.strides[axis])), self.offset)
    }

    /// For each axis of `shape`, the axes that make it up. It is a reshape in which an axis may have several strides.
    pub fn split_into(&self, shape: &[usize]) -> Option<Vec<Self>> {
        let mut rest = self.clone();
        let mut parts = Vec::with_capacity(shape.len());
        for &size in shape.iter().rev() {
            let (outer, part) = rest.split_rows(size)?;
            parts.push(part);
            rest = outer;
        }
        parts.reverse();
        Some(parts)
    }

    /// Images `[batch, channels, positions..]` as a matrix with a contiguous row for each position, if they lie so.
    pub fn as_pixels(&self) -> Option<Self> {
        let channels = self.shape[1];
        let (pixels, pitch) = self.without(1).coalesced().innermost();
        let pitch = if pixels == 1 { channels as isize } else { pitch };
        let fits = pixels * channels == self.len() && pitch >= channels as isize;
        (fits && (channels == 1 || self.strides[1] == 1))
            .then(|| Self::from_axes([(pixels, pitch), (channels, 1)], self.offset))
    }

    fn reshaped_strides(&self, shape: &[usize]) -> Option<Strides> {
        let source = self.coalesced();
        let mut runs = source.axes().rev();
        let mut left = 1;
        let mut stride = 1;
        let mut strides: Strides = smallvec::smallvec![0; shape.len()];
        for (slot, &size) in strides.iter_mut().zip(shape).rev() {
            if left == 1 && size != 1 {
                (left, stride) = runs.next()?;
            }
            if !left.is_multiple_of(size) {
                return None;
            }
            *slot = stride;
            (left, stride) = (left / size, stride * size as isize);
        }
        Some(strides)
    }
}
