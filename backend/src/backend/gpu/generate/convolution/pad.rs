//! The copy of a first layer's images or filters with their padding.

use std::fmt::Write;

use crate::backend::gpu::generate::Generator;
use crate::ir::count;
use crate::ir::plan::Call;

impl Generator<'_> {
    /// A thread for each pixel of the copy.
    pub(in crate::backend::gpu::generate) fn pad_images(&mut self, call: &Call, before: &[usize]) {
        let (from, to) = (&call.inputs[0], &call.outputs[0]);
        let (channels, sizes) = (to.layout.shape[1], &to.layout.shape[2..]);
        let mut later = count(sizes);
        let mut body =
            format!("I at = (I)((U)item / {later}u) * {};\nbool is_inside = true;\n", from.layout.strides[0]);
        for (axis, (size, stride)) in from.layout.axes().skip(2).enumerate() {
            later /= sizes[axis];
            let _ = writeln!(
                body,
                "const I own{axis} = (I)((U)item / {later}u % {}u) - {};\n\
                 is_inside &= (U)own{axis} < {size}u;\nif (is_inside) at += own{axis} * {stride};",
                sizes[axis], before[axis]
            );
        }
        let _ = write!(
            body,
            "Pack<bf16, {channels}> values = {{}};\nif (is_inside) EACH(e, {}) values.at[e] = {}[at + (I)e * {}];\n\
             store({} + item * {channels}, values);",
            from.layout.shape[1],
            self.pointer(from),
            from.layout.strides[1],
            self.pointer(to),
        );
        self.launch_each(to.layout.len() / channels, &body);
    }
}
