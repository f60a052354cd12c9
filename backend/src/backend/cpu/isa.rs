//! Finds out which instructions the CPU has, and runs code that is compiled for them.

use std::fmt;

use super::math::Scalars;
use crate::error::{Error, Result};

/// A family of SIMD instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum InstructionSet {
    /// Whatever every CPU of the compilation target has.
    Portable,
    /// NEON, on 64-bit Arm.
    Neon,
    /// AVX2 with FMA and F16C, on x86-64.
    Avx2,
    /// AVX-512 F, DQ, BW and VL, on x86-64.
    Avx512,
}

impl InstructionSet {
    /// All of them, from the least to the most capable.
    pub const ALL: &[Self] = &[Self::Portable, Self::Neon, Self::Avx2, Self::Avx512];

    /// Whether this CPU has it.
    pub fn is_available(self) -> bool {
        match self {
            Self::Portable => true,
            Self::Neon => cfg!(all(target_arch = "aarch64", target_feature = "neon")),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => {
                is_x86_feature_detected!("avx2")
                    && is_x86_feature_detected!("fma")
                    && is_x86_feature_detected!("f16c")
            }
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => {
                Self::Avx2.is_available()
                    && is_x86_feature_detected!("avx512f")
                    && is_x86_feature_detected!("avx512dq")
                    && is_x86_feature_detected!("avx512bw")
                    && is_x86_feature_detected!("avx512vl")
            }
            #[cfg(not(target_arch = "x86_64"))]
            Self::Avx2 | Self::Avx512 => false,
        }
    }

    fn from_environment() -> Result<Option<Self>> {
        let Some(name) = std::env::var_os("SHAPEWISE_ISA").filter(|name| !name.is_empty()) else {
            return Ok(None);
        };
        let named = Self::ALL.iter().find(|set| name.eq_ignore_ascii_case(set.to_string()));
        let unknown =
            || Error::device(format!("SHAPEWISE_ISA is {name:?}; set it to portable, neon, avx2 or avx512"));
        named.copied().map(Some).ok_or_else(unknown)
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// Proof that the CPU has an instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::backend) struct Isa(InstructionSet);

impl Isa {
    /// The one wanted, else the one that the environment names, else the best.
    pub fn new(wanted: Option<InstructionSet>) -> Result<Self> {
        let best = InstructionSet::ALL
            .iter()
            .copied()
            .rfind(|set| set.is_available())
            .unwrap_or(InstructionSet::Portable);
        let set = if wanted.is_some() { wanted } else { InstructionSet::from_environment()? }.unwrap_or(best);
        if !set.is_available() {
            return Err(Error::device(format!(
                "this CPU lacks the instruction set {set}; the best it has is {best}"
            )));
        }
        Ok(Self(set))
    }

    pub fn set(self) -> InstructionSet {
        self.0
    }

    /// Runs `work` compiled for this instruction set, so that its loops vectorize. Mark it `#[inline(always)]`.
    #[inline(always)]
    pub(in crate::backend) fn vectorize<R>(self, work: impl FnOnce(Scalars) -> R) -> R {
        match self.0 {
            // SAFETY: an `Isa` holds only a set that `is_available`.
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => unsafe {
                with_avx2(
                    #[inline(always)]
                    || work(Scalars { fma: true }),
                )
            },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 => unsafe {
                with_avx512(
                    #[inline(always)]
                    || work(Scalars { fma: true }),
                )
            },
            _ => work(Scalars { fma: cfg!(target_arch = "aarch64") }),
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma,f16c")]
pub(in crate::backend) fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
    work()
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma,f16c,avx512f,avx512dq,avx512bw,avx512vl")]
pub(in crate::backend) fn with_avx512<R>(work: impl FnOnce() -> R) -> R {
    work()
}
