//! The rope of a GGUF file, as transformers' `rope_parameters`.

use serde_json::{Value, json};

use super::Gguf;
use crate::DType;
use crate::error::{Error, Result};
use crate::models::limits;

/// llama.cpp's converter writes these for YaRN, and they mean what they did in the config.
const YARN_FIELDS: [[&str; 2]; 3] = [
    ["rope.scaling.yarn_beta_fast", "beta_fast"],
    ["rope.scaling.yarn_beta_slow", "beta_slow"],
    ["rope.scaling.yarn_truncate", "truncate"],
];

impl Gguf {
    pub(super) fn rope(&self, head_dim: u64, context: Option<u64>) -> Result<Value> {
        let kind = self.own("rope.scaling.type")?.unwrap_or_else(|| "linear".to_owned());
        let factor = self.own::<f64>("rope.scaling.factor")?.or(self.own("rope.scale_linear")?);
        let factor = factor.filter(|&factor| factor != 0.0 && kind != "none").unwrap_or(1.0);
        // It multiplies a rope of any kind. `yarn_attn_factor` counts for none of our architectures.
        let gain = self.own("rope.scaling.attn_factor")?.unwrap_or(1.0);
        let original = self.own("rope.scaling.original_context_length")?.filter(|&len| len > 0).or(context);
        let turned = self.own("rope.dimension_count")?.unwrap_or(head_dim);

        // Llama 3's scaling is stored as a divisor for each frequency, which is how LongRoPE states its own.
        let fixed = self.divisors("rope_freqs.weight")?;
        let short = fixed.clone().or(self.divisors("rope_factors_short.weight")?);
        let long = fixed.or(self.divisors("rope_factors_long.weight")?);
        let has_divisors = short.is_some() || long.is_some();
        let mut rope = match &kind[..] {
            "yarn" if has_divisors => {
                return Err(Error::unsupported(
                    self.error("YaRN beside a divisor for each frequency is not implemented"),
                ));
            }
            "yarn" => {
                let gain = gain * (1.0 + 0.1 * libm::log(factor.max(1.0)));
                let mut rope = Value::from(self.fields(&YARN_FIELDS)?);
                rope["rope_type"] = "yarn".into();
                rope["factor"] = factor.into();
                rope["attention_factor"] = gain.into();
                rope
            }
            "none" | "linear" | "longrope" if has_divisors || gain != 1.0 => {
                let pairs = turned.min(limits::HEAD_DIM as u64) as usize / 2;
                let [short, long] = [short, long].map(|divisors| {
                    let divisors = divisors.unwrap_or_else(|| vec![1.0; pairs]);
                    Vec::from_iter(divisors.into_iter().map(|divisor| f64::from(divisor) * factor))
                });
                json!({"rope_type": "longrope", "short_factor": short, "long_factor": long, "attention_factor": gain})
            }
            "none" | "linear" | "longrope" if factor == 1.0 => json!({"rope_type": "default"}),
            "none" | "linear" | "longrope" => json!({"rope_type": "linear", "factor": factor}),
            other => json!({"rope_type": other}),
        };
        rope["rope_theta"] = self.own("rope.freq_base")?.unwrap_or(1e4).into();
        if rope["rope_type"] == "yarn" || rope["rope_type"] == "longrope" {
            rope["original_max_position_embeddings"] = original.into();
        }
        if turned != head_dim {
            // Half a feature more, since the share is rounded down when it is read.
            rope["partial_rotary_factor"] = ((turned as f64 + 0.5) / head_dim as f64).into();
        }
        Ok(rope)
    }

    fn divisors(&self, tensor: &str) -> Result<Option<Vec<f32>>> {
        let Some(entry) = self.file.entry(tensor) else { return Ok(None) };
        if !matches!(entry.sizes(), [0..=limits::HEAD_DIM]) {
            return Err(entry.error("must have one number for each frequency"));
        }
        Ok(Some(entry.read(DType::F32, false)?.array()?.to_vec::<f32>()?))
    }
}
