//! Products of bf16 with sums in f32, on whichever unit of the CPU does that faster than f32.
//!
//! All units multiply two neighbours along the depth at once. So a packed operand is a matrix of words that each hold
//! such a pair, and is handled as one of f32 with half the depth. It is padded with zeros to whole blocks.

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod amx;
mod matmul;
mod pack;
mod vectors;

use half::bf16;
pub(super) use matmul::Matmul;

use super::operands::{Matrix, Product, Sliced};
use super::simd::with_simd;
use super::{InstructionSet, Isa};
use crate::error::{Error, Result};

/// The rows, the columns and the depth of what a micro-kernel takes at once. A panel has this many columns.
pub(super) const BLOCK: usize = 32;

/// The words that a padded depth takes.
pub(super) fn words(depth: usize) -> usize {
    depth.next_multiple_of(BLOCK) / 2
}

/// Proof that the CPU can multiply bf16 in a certain way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::backend) struct Unit(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Kind {
    Amx,
    Avx512,
    Neon,
    /// It widens each pair, and is only for comparison.
    Portable,
}

impl Kind {
    const ALL: [Self; 4] = [Self::Amx, Self::Avx512, Self::Neon, Self::Portable];

    fn is_available(self, isa: Isa) -> bool {
        match (self, isa.set()) {
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            (Self::Amx, InstructionSet::Avx512) => Self::Avx512.is_available(isa) && amx::is_available(),
            #[cfg(target_arch = "x86_64")]
            (Self::Avx512, InstructionSet::Avx512) => is_x86_feature_detected!("avx512bf16"),
            #[cfg(target_arch = "aarch64")]
            (Self::Neon, InstructionSet::Neon) => std::arch::is_aarch64_feature_detected!("bf16"),
            (kind, _) => kind == Self::Portable,
        }
    }

    /// Intel's and Apple's vector instructions for bf16 do no more in a cycle than those for f32.
    fn beats_f32(self) -> bool {
        match self {
            Self::Amx => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() != *b"Genu",
            Self::Neon => !cfg!(target_vendor = "apple"),
            _ => false,
        }
    }
}

impl Unit {
    /// The one that the environment names, else the best that is faster than f32.
    pub fn best(isa: Isa) -> Result<Option<Self>> {
        let Some(name) = std::env::var_os("SHAPEWISE_BF16").filter(|name| !name.is_empty()) else {
            return Ok(Self::all(isa).find(|unit| unit.0.beats_f32()));
        };
        let is_named = |kind: &Kind| name.eq_ignore_ascii_case(format!("{kind:?}"));
        match Kind::ALL.into_iter().find(is_named) {
            None if name.eq_ignore_ascii_case("none") => Ok(None),
            None => Err(Error::device(format!(
                "SHAPEWISE_BF16 is {name:?}; set it to amx, avx512, neon, portable or none"
            ))),
            Some(kind) if kind.is_available(isa) => Ok(Some(Self(kind))),
            Some(_) => Err(Error::device(format!(
                "SHAPEWISE_BF16 is {name:?}, which this CPU cannot use with the instruction set {}",
                isa.set()
            ))),
        }
    }

    /// The best comes first.
    fn all(isa: Isa) -> impl Iterator<Item = Self> {
        Kind::ALL.into_iter().filter(move |kind| kind.is_available(isa)).map(Self)
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            Kind::Amx => "bf16 on AMX",
            Kind::Avx512 => "bf16 on AVX-512",
            Kind::Neon => "bf16 on NEON",
            Kind::Portable => "bf16, widened",
        }
    }
}

/// The kernels of one unit. They require what `matmul::Kernels` do.
#[derive(Clone, Copy)]
pub(super) struct Kernels {
    unit: Unit,
    /// Within `session`. Its sizes count as rounded up to whole blocks, and its depth is in words. Rows of `a` are contiguous,
    /// and not sliced.
    pub multiply: unsafe fn(&Product<f32>),
    /// `(matrix, rows, depth, words)`, which are padded along both axes.
    pub pack_left: unsafe fn(Matrix<bf16>, usize, usize, Matrix<f32>),
    /// `(matrix, depth, cols, panels)`, likewise.
    pub pack_right: unsafe fn(Matrix<bf16>, usize, usize, Sliced<f32>),
    /// `(from, to, len)`
    pub narrow: unsafe fn(*const f32, *mut bf16, usize),
}

impl Kernels {
    pub fn new(unit: Unit, isa: Isa) -> Self {
        let widening = with_simd!(isa, S => Self {
            unit,
            multiply: vectors::multiply::<S>,
            pack_left: pack::left::<S>,
            pack_right: pack::right::<S>,
            narrow: pack::narrow::<S>,
        });
        match unit.0 {
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            Kind::Amx => Self { multiply: amx::multiply, narrow: vectors::x86::narrow, ..widening },
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => {
                Self { multiply: vectors::x86::multiply, narrow: vectors::x86::narrow, ..widening }
            }
            #[cfg(target_arch = "aarch64")]
            Kind::Neon => Self { multiply: vectors::arm::multiply, ..widening },
            _ => widening,
        }
    }

    pub fn unit(&self) -> Unit {
        self.unit
    }

    /// Runs `work` with the unit ready on this thread.
    pub fn session(&self, work: impl FnOnce()) {
        #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
        // SAFETY: a `Unit` is one that is available.
        let _tiles = (self.unit.0 == Kind::Amx).then(|| unsafe { amx::Tiles::configure() });
        work();
    }
}
