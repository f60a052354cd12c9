//! Which pixels a window's taps lead to. Pixels and windows are counted through all images, and taps in row-major order.

use std::fmt::Write;

use super::Generator;
use crate::ir::plan::Access;
use crate::ir::{Layout, Sliding, Slidings, count};

impl Generator<'_> {
    /// Statements that find the pixel `at` which the `tap` of a `window` reads, if that `is_inside`.
    pub(super) fn pixel_under(&mut self, slidings: &Slidings, window: &str, tap: &str) -> String {
        self.along_axes(slidings, [window, tap], |along| along.windows, |&Sliding { size, stride, padding, .. }| {
            format!("const I x = own * {stride} + offset - {padding};\nis_inside &= x >= 0 && x < {size};\nat = is_inside ? at * {size} + x : 0;")
        })
    }

    /// Statements that find the window `at` whose `tap` reads a `pixel`, if there `is_inside` such a one.
    pub(super) fn window_over(&mut self, slidings: &Slidings, pixel: &str, tap: &str) -> String {
        self.along_axes(slidings, [pixel, tap], |along| along.size, |&Sliding { stride, padding, windows, .. }| {
            format!(
                "const I x = own + {padding} - offset;\nis_inside &= x >= 0 && x % {stride} == 0 && x / {stride} < {windows};\n\
                 at = is_inside ? at * {windows} + x / {stride} : 0;"
            )
        })
    }

    /// For each axis, `step` is given the `own` position of `from` among its `size`, and the tap's `offset`.
    fn along_axes(
        &mut self,
        slidings: &Slidings,
        [from, tap]: [&str; 2],
        size: fn(&Sliding) -> usize,
        step: impl Fn(&Sliding) -> String,
    ) -> String {
        let mut later = count(&slidings.0.iter().map(size).collect::<Vec<_>>());
        let mut later_taps = slidings.taps();
        let mut text = format!("I at = (U)({from}) / {later}u;\nbool is_inside = true;\n");
        for along @ &Sliding { kernel, dilation, .. } in slidings.0.iter() {
            self.reach((along.padding + along.size + along.padding_after()).max(along.stride).max(dilation));
            later /= size(along);
            later_taps /= kernel;
            let _ = writeln!(
                text,
                "{{\nconst I own = (U)({from}) / {later}u % {}u, offset = (U)({tap}) / {later_taps}u % {kernel}u * {dilation};\n{}\n}}",
                size(along),
                step(along),
            );
        }
        text
    }
}

/// Images or filters as a matrix, with a row for each pixel.
pub(super) fn pixels(images: &Access) -> Access {
    images.with_layout(Layout::as_pixels(&images.layout).expect("lowering has put the channels last"))
}
