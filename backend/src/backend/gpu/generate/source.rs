//! Puts the source of a launch together: the headers that it needs, a function for each kind of job, and the kernel.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::fmt::Write;

use super::launches::Job;
use super::{THREADS, TILE, WIDEST};
use crate::ir::PAGE;

/// As many as fit the 4 kB that a kernel's arguments may take.
pub(in crate::backend::gpu) const PARAMETERS_A_LAUNCH: usize = 496;
/// As the prelude's `KERNEL` has it.
pub(in crate::backend::gpu) const KERNEL_NAME: &CStr = c"run_jobs";
/// It ends the headers.
pub(in crate::backend::gpu) const OWN_PART: &str = "\n// The jobs of this launch.\n";

/// Device functions that some jobs call. One that needs more than every GPU has says so in the words of `Needs sm_80.`
pub(super) struct Header {
    pub text: &'static str,
    pub uses: &'static [&'static Header],
}

pub(super) const TILES: Header = Header { text: include_str!("headers/tiles.cuh"), uses: &[] };
pub(super) const TENSOR_CORES: Header = Header { text: include_str!("headers/tensor_cores.cuh"), uses: &[] };

/// With each of `headers` once, where it first comes.
fn with_headers<'a>(headers: impl IntoIterator<Item = &'a str>) -> String {
    let constants = [
        ("THREADS", THREADS),
        ("PARAMETERS_A_LAUNCH", PARAMETERS_A_LAUNCH),
        ("TILE", TILE),
        ("WIDEST", WIDEST),
        ("PAGE", PAGE),
    ];
    let mut source = constants.map(|(name, value)| format!("#define {name} {value}\n")).concat();
    source += include_str!("headers/prelude.cuh");
    let mut included = Vec::new();
    for header in headers {
        if !included.contains(&header) {
            included.push(header);
        }
    }
    source + &included.concat()
}

/// A module with the kernel `set_parameters`.
pub(in crate::backend::gpu) fn parameter_setter() -> String {
    with_headers([include_str!("headers/parameters.cuh")])
}

/// Where a job is in its launch.
struct JobPosition {
    body: usize,
    first_parameter: usize,
    first_block: u32,
    blocks: u32,
}

/// The `main` jobs share the grid, and its last block then does the `tail`. Their parameters follow each other, and after
/// those comes a counter if there is a tail.
pub(super) fn of(main: &[Job], tail: &[Job]) -> String {
    let headers = main.iter().chain(tail).flat_map(|job| &job.headers).copied();
    let mut source = with_headers(headers) + OWN_PART;
    let mut bodies = Vec::<&str>::new();
    let mut places = Vec::new();
    let (mut first_parameter, mut first_block) = (0, 0);
    for job in main.iter().chain(tail) {
        let body = bodies.iter().position(|&known| known == job.body).unwrap_or_else(|| {
            let _ = write!(
                source,
                "DEVICE void job{}(const u64* parameters, bool is_tail, u32 first_block, u32 block_step) {}",
                bodies.len(),
                job.body
            );
            bodies.push(&job.body);
            bodies.len() - 1
        });
        places.push(JobPosition { body, first_parameter, first_block, blocks: job.grid.blocks });
        first_parameter += job.parameters.len();
        first_block += job.grid.blocks;
    }
    let (of_main, of_tail) = places.split_at(main.len());
    let resident = main.iter().map(|job| job.resident).fold(usize::MAX, usize::min);
    let _ = writeln!(
        source,
        "KERNEL({}, {resident}) {{\nlet_next_begin();\nu32 body, own, first, blocks;\n{}",
        main[0].grid.threads,
        search(of_main)
    );
    for body in BTreeSet::from_iter(of_main.iter().map(|place| place.body)) {
        let _ = writeln!(
            source,
            "if (body == {body}) job{body}(parameters + own, false, blockIdx.x - first, blocks);"
        );
    }
    if !tail.is_empty() {
        let _ = writeln!(source, "if (!is_last_block(parameters + {first_parameter}, gridDim.x)) return;");
    }
    for JobPosition { body, first_parameter, .. } in of_tail {
        let _ = writeln!(source, "job{body}(parameters + {first_parameter}, true, 0, 1);\n__syncthreads();");
    }
    source + "}\n"
}

/// A statement that finds the place of this block. As comparisons with constants, it reads no memory.
fn search(places: &[JobPosition]) -> String {
    if let [JobPosition { body, first_parameter, first_block, blocks }] = places {
        return format!("body = {body}, own = {first_parameter}, first = {first_block}, blocks = {blocks};");
    }
    let (low, high) = places.split_at(places.len() / 2);
    format!("if (blockIdx.x < {}) {{ {} }}\nelse {{ {} }}", high[0].first_block, search(low), search(high))
}
