//! AMD's run-time compiler.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::null;

use super::rocm::Rocm;
use crate::backend::gpu::driver::{Compiler, Owned};
use crate::backend::gpu::foreign::{Handle, c_strings, compile_error, fetched, functions, succeeded};
use crate::error::Result;

functions! {
    struct Functions {
        CreateProgram(*mut Handle, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char);
        DestroyProgram(*mut Handle);
        CompileProgram(Handle, c_int, *const *const c_char);
        GetProgramLogSize(Handle, *mut usize);
        GetProgramLog(Handle, *mut c_char);
        GetCodeSize(Handle, *mut usize);
        GetCode(Handle, *mut c_char);
    }
}

functions! {
    struct Runtime {
        RuntimeGetVersion(*mut c_int);
    }
}

fn check(status: c_int) -> Result<()> {
    succeeded("hipRTC", status)
}

pub(in crate::backend::gpu) struct Hiprtc {
    functions: Functions,
    /// That of the runtime, since hipRTC's own is the same in every release.
    version: c_int,
    options: Vec<String>,
}

impl Hiprtc {
    pub fn new(architecture: &str) -> Result<Self> {
        let rocm = Rocm::find()?;
        let hiprtc = rocm.hiprtc()?;
        let mut version = 0;
        // SAFETY: these are the signatures of HIP's headers, and the call writes only the version.
        let functions = unsafe {
            // It fails where there is no GPU, and there nothing is run.
            (Runtime::load(rocm.runtime, "hip")?.RuntimeGetVersion)(&raw mut version);
            Functions::load(hiprtc, "hiprtc")?
        };
        // Without contraction, fusion does not change an elementwise result.
        let options = ["-std=c++17", "-O3", "-ffp-contract=off", &format!("--offload-arch={architecture}")];
        Ok(Self { functions, version, options: options.map(String::from).into() })
    }
}

impl Compiler for Hiprtc {
    fn identity(&self) -> String {
        format!("hipRTC {} {}", self.version, self.options.join(" "))
    }

    fn compile(&self, source: &CStr) -> Result<Vec<u8>> {
        let f = self.functions;
        let (_owned, options) = c_strings(&self.options);
        // SAFETY: the strings outlive the calls, and `fetched` makes room for what is written.
        unsafe {
            let program = Owned::new(
                |to| {
                    check((f.CreateProgram)(to, source.as_ptr(), c"kernels.hip".as_ptr(), 0, null(), null()))
                },
                move |mut program| (f.DestroyProgram)(&raw mut program),
            )?;
            let raw = program.raw;
            match (f.CompileProgram)(raw, options.len() as c_int, options.as_ptr()) {
                0 => fetched(|to| check((f.GetCodeSize)(raw, to)), |to| check((f.GetCode)(raw, to))),
                failure => {
                    let log = fetched(
                        |to| check((f.GetProgramLogSize)(raw, to)),
                        |to| check((f.GetProgramLog)(raw, to)),
                    )?;
                    Err(compile_error("hipRTC", failure, &log))
                }
            }
        }
    }
}
