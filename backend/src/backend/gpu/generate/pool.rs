//! Pooling and its gradient, with a thread for each element of the result.

use super::Generator;
use super::elements::constant;
use super::windows::pixels;
use crate::ir::plan::Call;
use crate::ir::{DType, Pool, Scalar, Slidings, winners};

impl Generator<'_> {
    pub(super) fn pool(&mut self, call: &Call, pool: Pool, slidings: &Slidings) {
        let each_tap = format!(
            "for (I tap = 0; tap < {}; tap++) {{\n{}",
            slidings.taps(),
            self.pixel_under(slidings, "pixel", "tap")
        );
        let mut body = format!("auto x = {};\n", self.matrix(&pixels(&call.inputs[0])));
        body += &match pool {
            Pool::Average => {
                format!(
                    "f32 result = 0.0f;\n{each_tap}if (is_inside) result += x(at, channel);\n}}\nresult /= {};\n",
                    slidings.taps()
                )
            }
            Pool::Max => format!(
                "f32 result = {};\n{each_tap}if (is_inside) result = larger(result, x(at, channel));\n}}\n",
                constant(Scalar::Float(f64::NEG_INFINITY), DType::F32),
            ),
        };
        if let Some(to) = call.outputs.get(1) {
            body += &format!(
                "u32 won = 0;\n{each_tap}if (is_inside && (x(at, channel) == result || x(at, channel) != x(at, channel)))\n\
                 won += {}u | 1u << tap;\n}}\n{} = won;\n",
                winners::ONE,
                self.element(&pixels(to), "item"),
            );
        }
        self.for_each_element(call, &body);
    }

    pub(super) fn pool_gradient(&mut self, call: &Call, pool: Pool, slidings: &Slidings) {
        let taps = slidings.taps();
        let mut body = format!("auto dy = {};\nf32 result = 0.0f;\n", self.matrix(&pixels(&call.inputs[0])));
        body += &format!(
            "for (I tap = 0; tap < {taps}; tap++) {{\n{}",
            self.window_over(slidings, "pixel", "tap")
        );
        body += &match pool {
            Pool::Average => format!("if (is_inside) result += dy(at, channel);\n}}\nresult /= {taps};\n"),
            Pool::Max => format!(
                "const u32 won = is_inside ? {}(at, channel) : 0;\nif (won >> tap & 1) result += dy(at, channel) / (f32)(won / {}u);\n}}\n",
                self.matrix(&pixels(&call.inputs[1])),
                winners::ONE,
            ),
        };
        self.for_each_element(call, &body);
    }

    /// `body` computes the `result` for a `channel` of a `pixel`.
    fn for_each_element(&mut self, call: &Call, body: &str) {
        let to = pixels(&call.outputs[0]);
        let channels = to.layout.shape[1];
        let body = format!(
            "const I batch = 0, pixel = item / {channels}, channel = item % {channels};\n{body}{} = result;",
            self.element(&to, "item"),
        );
        self.launch_each(to.layout.len(), &body);
    }
}
