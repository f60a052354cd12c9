//! Finds one installation of ROCm by its runtime, and takes the other libraries from it.

use std::path::PathBuf;

use libloading::Library;

use crate::backend::gpu::foreign;
use crate::error::{Error, Result};

pub(super) struct Rocm {
    pub runtime: &'static Library,
    major: u32,
    /// That of the runtime.
    folder: Option<PathBuf>,
}

impl Rocm {
    /// On the library path, or in ROCm's folder.
    pub fn find() -> Result<Self> {
        let root = std::env::var("ROCM_PATH").unwrap_or_else(|_| "/opt/rocm".to_owned());
        let of_version = |major| {
            let file = format!("libamdhip64.so.{major}");
            let runtime = foreign::library([file.clone(), format!("{root}/lib/{file}")])?;
            let folder =
                foreign::file_of(runtime, "hipGetDeviceCount").and_then(|file| Some(file.parent()?.into()));
            Some(Self { runtime, major, folder })
        };
        [7, 6].into_iter().find_map(of_version).ok_or_else(|| {
            Error::device(
                "libamdhip64 was not found; install ROCm 6 or 7, and set ROCM_PATH if it is not in /opt/rocm",
            )
        })
    }

    pub fn hiprtc(&self) -> Result<&'static Library> {
        self.library("hiprtc", &[self.major])
    }

    pub fn hipblas(&self) -> Result<&'static Library> {
        self.library("hipblas", &[if self.major == 6 { 2 } else { 3 }])
    }

    /// Its version does not tell which ROCm it belongs to, so it must bring no other runtime with it.
    pub fn hiptensor(&self) -> Option<&'static Library> {
        let library = self.library("hiptensor", &[0, 1, 2]).ok()?;
        let [ours, theirs] = [self.runtime, library].map(|it| foreign::file_of(it, "hipGetDeviceCount"));
        (theirs.is_none() || theirs == ours).then_some(library)
    }

    /// From beside the runtime, or else from the library path, since Spack and Nix give each library its own folder.
    fn library(&self, name: &str, versions: &[u32]) -> Result<&'static Library> {
        let files = || versions.iter().map(|version| format!("lib{name}.so.{version}"));
        let beside =
            self.folder.iter().flat_map(|folder| files().map(|file| folder.join(file).display().to_string()));
        foreign::library(beside.chain(files())).ok_or_else(|| {
            Error::device(format!(
                "lib{name} was not found beside the runtime, nor on the library path; install that of ROCm {}",
                self.major
            ))
        })
    }
}
