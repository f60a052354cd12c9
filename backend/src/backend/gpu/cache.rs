//! Compiled kernels on disk, each a module of its own. A file holds a CRC-32 of the rest, the compiler's identity and the source, a zero byte,
//! and the binary. One that is damaged, or has another source, counts as absent.

use std::ffi::CString;
use std::hash::BuildHasher;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::{env, fs, iter, thread};

use super::driver::Compiler;
use super::lock;
use crate::error::Result;

/// As much as a main thread has, since compilers recurse deeply.
const STACK_BYTES: usize = 8 << 20;

fn folder() -> Option<PathBuf> {
    let path = |name: &str| env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
    let caches = || {
        path("XDG_CACHE_HOME").or(path("LOCALAPPDATA")).or(env::home_dir().map(|home| home.join(".cache")))
    };
    Some(path("SHAPEWISE_CACHE").or_else(|| Some(caches()?.join("shapewise")))?.join("kernels"))
}

pub(super) fn compiled(compiler: &dyn Compiler, source: &str) -> Result<Vec<u8>> {
    compiled_in(folder().as_deref(), compiler, source)
}

/// On all cores. Not on rayon's, whose threads might meanwhile take up a job that waits for this one's caller.
pub(super) fn all_compiled(compiler: &dyn Compiler, sources: &[String]) -> Result<Vec<Vec<u8>>> {
    let binaries: Vec<OnceLock<Result<Vec<u8>>>> = sources.iter().map(|_| OnceLock::new()).collect();
    let jobs = Mutex::new(sources.iter().zip(&binaries));
    let next = || lock(&jobs).next();
    let work = || iter::from_fn(next).for_each(|(source, binary)| _ = binary.set(compiled(compiler, source)));
    let threads = thread::available_parallelism().map_or(1, usize::from).min(sources.len());
    thread::scope(|scope| {
        // Where a thread cannot be had, the others do its share.
        (1..threads)
            .for_each(|_| _ = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work));
        work();
    });
    binaries.into_iter().filter_map(OnceLock::into_inner).collect()
}

fn compiled_in(folder: Option<&Path>, compiler: &dyn Compiler, source: &str) -> Result<Vec<u8>> {
    let key = format!("// {}\n{source}\0", compiler.identity());
    let path = folder.map(|folder| folder.join(format!("{:016x}", rustc_hash::FxBuildHasher.hash_one(&key))));
    if let Some(binary) = path.as_deref().and_then(|path| read(path, &key)) {
        return Ok(binary);
    }
    let binary = compiler.compile(&CString::new(source).expect("the source is text"))?;
    // Where it cannot be written, it is only compiled again next time.
    let _ = path.map(|path| write(&path, &[key.as_bytes(), &binary].concat()));
    Ok(binary)
}

fn read(path: &Path, key: &str) -> Option<Vec<u8>> {
    let file = fs::read(path).ok()?;
    let (&checksum, rest) = file.split_first_chunk()?;
    rest.strip_prefix(key.as_bytes())
        .filter(|_| crc32fast::hash(rest).to_le_bytes() == checksum)
        .map(Vec::from)
}

fn write(path: &Path, contents: &[u8]) -> std::io::Result<()> {
    static WRITES: AtomicU64 = AtomicU64::new(0);
    let draft = path.with_extension(format!("{}-{}", std::process::id(), WRITES.fetch_add(1, Relaxed)));
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let written = fs::write(&draft, [&crc32fast::hash(contents).to_le_bytes(), contents].concat());
    written.and_then(|()| fs::rename(&draft, path)).inspect_err(|_| _ = fs::remove_file(&draft))
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    /// Its binary is the number of its calls.
    struct Counting(&'static str, AtomicU64);

    impl Compiler for Counting {
        fn identity(&self) -> String {
            self.0.to_owned()
        }

        fn compile(&self, _: &CStr) -> Result<Vec<u8>> {
            Ok(vec![self.1.fetch_add(1, Relaxed) as u8 + 1])
        }
    }

    #[test]
    fn only_an_intact_file_of_the_same_source_and_compiler_is_used() {
        let folder = env::temp_dir().join(format!("shapewise-kernels-{}", std::process::id()));
        let old = Counting("old", 0.into());
        let new = Counting("new", 10.into());
        let get = |compiler, source| compiled_in(Some(&folder), compiler, source).unwrap()[0];
        assert_eq!([get(&old, "a"), get(&old, "b"), get(&new, "a"), get(&old, "a")], [1, 2, 11, 1]);
        for file in fs::read_dir(&folder).unwrap().flatten() {
            fs::write(file.path(), [fs::read(file.path()).unwrap(), vec![7]].concat()).unwrap();
        }
        assert_eq!([get(&old, "a"), get(&old, "a")], [3, 3]);
        fs::remove_dir_all(&folder).unwrap();
    }

    /// Compiles every kernel in the cache that a GPU of this capability could get. Those with the same headers share a module,
    /// since starting a compiler takes long.
    #[cfg(any(feature = "cuda", feature = "hip"))]
    fn compile_all_cached(folder: &Path, compiler: &dyn Compiler, capability: i32, fewest: usize) {
        use std::collections::{BTreeMap, BTreeSet};

        use rayon::prelude::*;

        use super::super::generate::OWN_PART;
        let mut by_headers = BTreeMap::<String, BTreeSet<String>>::new();
        for file in fs::read_dir(folder).unwrap().flatten() {
            let file = fs::read(file.path()).unwrap();
            let source = CStr::from_bytes_until_nul(&file[4..]).unwrap().to_str().unwrap();
            let Some((headers, own)) = source.split_once(OWN_PART) else { continue };
            let lacks = |needed: i32| capability < needed && headers.contains(&format!("Needs sm_{needed}."));
            if !lacks(80) && !lacks(90) {
                // The compiler's identity comes first.
                let headers = &headers[headers.find("#define").unwrap()..];
                by_headers.entry(headers.to_owned()).or_default().insert(own.to_owned());
            }
        }
        let count: usize = by_headers.values().map(BTreeSet::len).sum();
        assert!(count >= fewest, "only {count} kernels are cached; see `.ci/full`");
        let renamed = |(at, own): (usize, &String)| {
            format!("#define run_jobs run_jobs{at}\nnamespace of{at} {{\n{own}}}\n#undef run_jobs\n")
        };
        for (headers, kernels) in &by_headers {
            Vec::from_iter(kernels.iter().enumerate().map(renamed)).par_chunks(25).for_each(|some| {
                let source = CString::new(format!("{headers}\n{}", some.concat())).unwrap();
                assert!(compiler.compile(&source).unwrap().starts_with(b"\x7fELF"));
            });
        }
        println!("compiled {count} kernels with {}", compiler.identity());
    }

    #[cfg(feature = "cuda")]
    fn nvrtc(capability: i32) -> super::super::cuda::Nvrtc {
        use super::super::cuda::{Nvrtc, toolkit::Machine};
        Nvrtc::new(Machine { driver: 13, capability }).unwrap()
    }

    #[cfg(feature = "cuda")]
    #[test]
    #[ignore = "needs NVRTC, and the cache that the emulated tests fill"]
    fn the_real_nvrtc_compiles_every_kernel_for_sm_90() {
        compile_all_cached(&folder().unwrap(), &nvrtc(90), 90, 500);
    }

    #[cfg(feature = "cuda")]
    #[test]
    #[ignore = "needs NVRTC, and for each card the cache that dry runs of the workloads fill"]
    fn the_kernels_of_the_workloads_spill_no_register() {
        let caches = PathBuf::from(env::var_os("SHAPEWISE_CACHE").unwrap());
        for (card, capability) in [("t4", 75), ("a100", 80), ("h100", 90)] {
            let folder = caches.join(card).join("kernels");
            compile_all_cached(&folder, &nvrtc(capability).refusing_spills(), capability, 50);
        }
    }

    #[cfg(feature = "hip")]
    #[test]
    #[ignore = "needs hipRTC, and the cache that the emulated tests fill"]
    fn the_real_hiprtc_compiles_every_kernel_for_gfx90a() {
        compile_all_cached(&folder().unwrap(), &super::super::hip::Hiprtc::new("gfx90a").unwrap(), 0, 500);
    }
}
