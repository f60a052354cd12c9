//! What the drivers share in calling foreign libraries.

use std::ffi::{CStr, CString, c_char, c_int, c_void};

use libloading::Library;

use super::Address;
use crate::error::{Error, Result};
use crate::ir::DType;

/// What the vendors recommend for their matrix products on the largest GPUs.
pub(super) const WORKSPACE_BYTES: usize = 32 << 20;

pub(super) type Handle = *mut c_void;

/// A struct of a library's functions, which all return a status, and `load`, which finds each under `prefix`.
/// With `like`, the build checks each one's arguments against the bindings of that module and prefix.
macro_rules! functions {
    (struct $name:ident like $bindings:ident::$prefix:ident { $($function:ident($($argument:ty),*);)* }) => {
        functions! { struct $name { $($function($($argument),*);)* } }

        const _: () = paste::paste! {{
            $(let _: unsafe fn($($argument),*) -> _ = $bindings::[<$prefix $function>];)*
        }};
    };
    (struct $name:ident { $($function:ident($($argument:ty),*);)* }) => {
        #[allow(non_snake_case, reason = "they are named as in C")]
        #[derive(Clone, Copy)]
        struct $name {
            $($function: unsafe extern "C" fn($($argument),*) -> std::ffi::c_int,)*
        }

        impl $name {
            /// # Safety
            /// The library has these signatures.
            unsafe fn load(library: &'static libloading::Library, prefix: &str) -> $crate::error::Result<Self> {
                // SAFETY: the caller's.
                unsafe {
                    Ok(Self {
                        $($function: $crate::backend::gpu::foreign::symbol(library, &format!("{prefix}{}", stringify!($function)))?,)*
                    })
                }
            }
        }
    };
}
pub(super) use functions;

/// The first of `paths` that loads. It is never unloaded.
pub(super) fn library(paths: impl IntoIterator<Item = String>) -> Option<&'static Library> {
    // SAFETY: these are the vendors' libraries, which the user has asked for by choosing the device.
    paths
        .into_iter()
        .find_map(|path| unsafe { Library::new(path) }.ok())
        .map(|library| &*Box::leak(Box::new(library)))
}

/// # Safety
/// It has the type `T`.
pub(super) unsafe fn symbol<T: Copy>(library: &'static Library, name: &str) -> Result<T> {
    // SAFETY: the caller's.
    let found = unsafe { library.get::<T>(name) };
    found
        .map(|symbol| *symbol)
        .map_err(|_| Error::device(format!("its library lacks `{name}`; install a newer one")))
}

/// The file that a function comes from, which may be one that `library` depends on.
#[cfg(feature = "hip")]
#[cfg_attr(not(target_os = "linux"), allow(unused_variables, reason = "HIP runs on Linux alone"))]
pub(super) fn file_of(library: &'static Library, function: &str) -> Option<std::path::PathBuf> {
    // SAFETY: the function is never called. `Dl_info` is four pointers, of which the first is to the file's name.
    #[cfg(target_os = "linux")]
    return unsafe {
        unsafe extern "C" {
            fn dladdr(address: Handle, info: *mut [*const c_char; 4]) -> c_int;
        }
        let mut info = [std::ptr::null(); 4];
        let is_found = dladdr(symbol(library, function).ok()?, &raw mut info) != 0 && !info[0].is_null();
        is_found.then(|| CStr::from_ptr(info[0]).to_string_lossy().into_owned().into())
    };
    #[cfg(not(target_os = "linux"))]
    None
}

/// For the libraries in which 0 is success.
pub(super) fn succeeded(library: &str, status: c_int) -> Result<()> {
    if status == 0 {
        Ok(())
    } else {
        Err(Error::device(format!(
            "{library} failed with the status {status}; check its installation, and with `device_check` whether it fails on an empty GPU too"
        )))
    }
}

pub(super) fn check_number(number: usize, count: c_int, listing: &str) -> Result<c_int> {
    let present = match count {
        0 => "there is no such GPU".to_owned(),
        1 => "there is one such GPU, with the number 0".to_owned(),
        _ => format!("there are {count} such GPUs, numbered from 0"),
    };
    let found = c_int::try_from(number).ok().filter(|&number| number < count);
    found.ok_or_else(|| Error::device(format!("{present}; `{listing}` lists them")))
}

/// Only the GPU may follow it.
pub(super) fn pointer(address: Address) -> Handle {
    std::ptr::without_provenance_mut(address as usize)
}

/// 1 or 0 as a product's result type, which is how the libraries take their factors.
pub(super) fn factor(is_one: bool, dtype: DType) -> *const c_void {
    static SINGLE: [f32; 2] = [0.0, 1.0];
    static DOUBLE: [f64; 2] = [0.0, 1.0];
    let at = usize::from(is_one);
    if dtype == DType::F64 { (&raw const DOUBLE[at]).cast() } else { (&raw const SINGLE[at]).cast() }
}

/// The number that both vendors give a type of floats.
pub(super) fn type_number(dtype: DType) -> c_int {
    match dtype {
        DType::F32 => 0,
        DType::F64 => 1,
        DType::F16 => 2,
        DType::BF16 => 14,
        other => unreachable!("no library multiplies {other}"),
    }
}

pub(super) fn c_strings(options: &[String]) -> (Vec<CString>, Vec<*const c_char>) {
    let owned: Vec<CString> = options.iter().filter_map(|option| CString::new(&option[..]).ok()).collect();
    let pointers = owned.iter().map(|option| option.as_ptr()).collect();
    (owned, pointers)
}

/// What a compiler writes, given the call that tells its length and the one that fetches it.
pub(super) fn fetched(
    length: impl FnOnce(*mut usize) -> Result<()>,
    fetch: impl FnOnce(*mut c_char) -> Result<()>,
) -> Result<Vec<u8>> {
    let mut len = 0;
    length(&raw mut len)?;
    let mut bytes = vec![0u8; len + 1];
    fetch(bytes.as_mut_ptr().cast())?;
    bytes.truncate(len);
    Ok(bytes)
}

pub(super) fn compile_error(compiler: &str, status: impl std::fmt::Display, log: &[u8]) -> Error {
    let log = String::from_utf8_lossy(CStr::from_bytes_until_nul(log).map_or(log, CStr::to_bytes));
    // A message shows only so many lines, which warnings must not use up.
    let first_error = log.lines().position(|line| line.contains("error")).unwrap_or(0);
    Error::device(format!(
        "{compiler} could not compile a kernel ({status}); check that it is complete, and as new as the GPU:\n{}",
        log.lines().skip(first_error).collect::<Vec<_>>().join("\n")
    ))
}
