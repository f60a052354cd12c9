//! NVIDIA's run-time compiler. It compiles to machine code, which an older driver of the same CUDA can load too.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::null;

use cudarc::nvrtc::sys::{self, nvrtcProgram as Program};

use super::toolkit::{Machine, Part};
use crate::backend::gpu::driver::{Compiler, Owned};
use crate::backend::gpu::foreign::{c_strings, compile_error, fetched, functions, succeeded};
use crate::error::Result;

functions! {
    struct Functions like sys::nvrtc {
        Version(*mut c_int, *mut c_int);
        CreateProgram(*mut Program, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char);
        DestroyProgram(*mut Program);
        CompileProgram(Program, c_int, *const *const c_char);
        GetProgramLogSize(Program, *mut usize);
        GetProgramLog(Program, *mut c_char);
        GetCUBINSize(Program, *mut usize);
        GetCUBIN(Program, *mut c_char);
    }
}

fn check(status: c_int) -> Result<()> {
    succeeded("NVRTC", status)
}

pub(in crate::backend::gpu) struct Nvrtc {
    functions: Functions,
    version: (i32, i32),
    options: Vec<String>,
}

impl Nvrtc {
    pub fn new(machine: Machine) -> Result<Self> {
        let mut version = (0, 0);
        // SAFETY: it is NVRTC, and the call writes only the version.
        let functions = unsafe {
            let library = machine.load(Part::Nvrtc, |library| {
                check((Functions::load(library, "nvrtc")?.Version)(&raw mut version.0, &raw mut version.1))?;
                Ok(version.0)
            })?;
            Functions::load(library, "nvrtc")?
        };
        // The suffix allows `wgmma`.
        let suffix = if machine.capability == 90 { "a" } else { "" };
        let architecture = format!("--gpu-architecture=sm_{}{suffix}", machine.capability);
        // Without contraction, fusion does not change an elementwise result.
        let options = ["--std=c++17", "--fmad=false", &architecture];
        Ok(Self { functions, version, options: options.map(String::from).into() })
    }

    #[cfg(test)]
    pub fn refusing_spills(mut self) -> Self {
        self.options.extend(
            ["--ptxas-options=--warn-on-spills", "--ptxas-options=--warning-as-error"].map(String::from),
        );
        self
    }
}

impl Compiler for Nvrtc {
    fn identity(&self) -> String {
        format!("NVRTC {}.{} {}", self.version.0, self.version.1, self.options.join(" "))
    }

    fn compile(&self, source: &CStr) -> Result<Vec<u8>> {
        let f = self.functions;
        let (_owned, options) = c_strings(&self.options);
        // SAFETY: the strings outlive the calls, and `fetched` makes room for what is written.
        unsafe {
            let program = Owned::new(
                |to| check((f.CreateProgram)(to, source.as_ptr(), c"kernels.cu".as_ptr(), 0, null(), null())),
                move |mut program| (f.DestroyProgram)(&raw mut program),
            )?;
            let raw = program.raw;
            match (f.CompileProgram)(raw, options.len() as c_int, options.as_ptr()) {
                0 => fetched(|to| check((f.GetCUBINSize)(raw, to)), |to| check((f.GetCUBIN)(raw, to))),
                failure => {
                    let log = fetched(
                        |to| check((f.GetProgramLogSize)(raw, to)),
                        |to| check((f.GetProgramLog)(raw, to)),
                    )?;
                    Err(compile_error("NVRTC", format_args!("status {failure}"), &log))
                }
            }
        }
    }
}
