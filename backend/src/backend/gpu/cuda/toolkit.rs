//! Which CUDA's libraries to load. `cudarc` takes the first name that it finds, whatever the driver and the GPU are.

use std::ops::RangeInclusive;

use libloading::Library;

use crate::backend::gpu::foreign;
use crate::error::{Error, Result};

pub(super) const OLDEST_CUDA: i32 = 12;
/// The oldest compute capabilities that CUDA 12 and 13 compile for.
const OLDEST_GPU_OF_12: i32 = 50;
const OLDEST_GPU_OF_13: i32 = 75;

#[derive(Clone, Copy)]
pub(super) enum Part {
    Nvrtc,
    CublasLt,
}

impl Part {
    fn name(self) -> &'static str {
        match self {
            Self::Nvrtc => "NVRTC",
            Self::CublasLt => "cuBLASLt",
        }
    }

    fn file(self, major: i32, is_windows: bool) -> String {
        match (self, is_windows) {
            (Self::Nvrtc, true) => format!("nvrtc64_{major}0_0.dll"),
            (Self::Nvrtc, false) => format!("libnvrtc.so.{major}"),
            (Self::CublasLt, true) => format!("cublasLt64_{major}.dll"),
            (Self::CublasLt, false) => format!("libcublasLt.so.{major}"),
        }
    }

    /// The name that a toolkit links to its own version.
    fn plain_file(self, is_windows: bool) -> String {
        let stem = if matches!(self, Self::Nvrtc) { "nvrtc" } else { "cublasLt" };
        if is_windows { format!("{stem}.dll") } else { format!("lib{stem}.so") }
    }
}

/// What the libraries have to suit.
#[derive(Clone, Copy)]
pub(in crate::backend::gpu) struct Machine {
    /// The major version of CUDA that the driver is for.
    pub driver: i32,
    /// The GPU's compute capability, such as 90 for sm_90.
    pub capability: i32,
}

impl Machine {
    /// The major versions of CUDA that work on it.
    pub(super) fn versions(self) -> RangeInclusive<i32> {
        OLDEST_CUDA..=if self.capability < OLDEST_GPU_OF_13 { OLDEST_CUDA } else { self.driver }
    }

    /// In the order in which to try them. Those of the wrong versions come last, to say what is wrong.
    fn files(self, part: Part, is_windows: bool) -> Vec<String> {
        let too_new = self.versions().end() + 1..=self.driver + 1;
        let majors = self.versions().rev().chain(too_new).chain([OLDEST_CUDA - 1]);
        [part.plain_file(is_windows)]
            .into_iter()
            .chain(majors.map(|major| part.file(major, is_windows)))
            .collect()
    }

    /// The first library whose major version suits, as `major_of` reads it.
    pub(super) fn load(
        self,
        part: Part,
        mut major_of: impl FnMut(&'static Library) -> Result<i32>,
    ) -> Result<&'static Library> {
        if self.capability < OLDEST_GPU_OF_12 {
            return Err(Error::device(format!(
                "this GPU (sm_{}) is too old for CUDA {OLDEST_CUDA}; choose the device `cpu`",
                self.capability
            )));
        }
        let mut unsuited = None;
        for file in self.files(part, cfg!(windows)) {
            let Some(library) = foreign::library([file]) else { continue };
            let major = major_of(library)?;
            if self.versions().contains(&major) {
                return Ok(library);
            }
            unsuited.get_or_insert(major);
        }
        Err(Error::device(self.explain(part.name(), unsuited)))
    }

    fn explain(self, name: &str, found: Option<i32>) -> String {
        let Self { driver, capability } = self;
        let newest = *self.versions().end();
        match found {
            None => {
                let versions: Vec<String> = self.versions().map(|major| major.to_string()).collect();
                format!(
                    "{name} was not found; install the CUDA toolkit, {}, and put its libraries on the library path",
                    versions.join(" or ")
                )
            }
            Some(major) if major > newest && capability < OLDEST_GPU_OF_13 => format!(
                "{name} is of CUDA {major}, which no longer supports this GPU (sm_{capability}); install CUDA {newest}, \
                 and put its libraries on the library path"
            ),
            Some(major) => format!(
                "{name} is of CUDA {major}, and the driver of CUDA {driver}; put that of CUDA {newest} on the library path"
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_is_asked_first_for_the_libraries_that_suit() {
        let first =
            |part, driver, capability| Machine { driver, capability }.files(part, true).swap_remove(1);
        assert_eq!(first(Part::Nvrtc, 12, 90), "nvrtc64_120_0.dll");
        assert_eq!(first(Part::Nvrtc, 13, 90), "nvrtc64_130_0.dll");
        assert_eq!(first(Part::Nvrtc, 13, 61), "nvrtc64_120_0.dll");
        assert_eq!(first(Part::CublasLt, 12, 90), "cublasLt64_12.dll");
        // A newer driver runs an older toolkit.
        assert_eq!(Machine { driver: 13, capability: 90 }.files(Part::Nvrtc, true)[2], "nvrtc64_120_0.dll");
    }
}
