//! The sizes of one core's caches, from which kernels take their block sizes.

use std::sync::LazyLock;

pub(super) struct Caches {
    pub first: usize,
    pub second: usize,
}

pub(super) static CACHES: LazyLock<Caches> = LazyLock::new(|| Caches {
    // Virtual machines report odd sizes at times.
    first: data_cache(1).unwrap_or(32 << 10).clamp(32 << 10, 64 << 10),
    second: data_cache(2).unwrap_or(512 << 10).clamp(256 << 10, 2 << 20),
});

/// Intel describes its caches in leaf 4 of `cpuid`, and AMD, in the same form, in leaf 0x8000001d.
#[cfg(target_arch = "x86_64")]
fn data_cache(level: u32) -> Option<usize> {
    use std::arch::x86_64::{__cpuid, __cpuid_count};
    const DATA: u32 = 1;
    const UNIFIED: u32 = 3;
    let leaves = [4, 0x8000_001d].into_iter().filter(|&leaf| __cpuid(leaf & 0x8000_0000).eax >= leaf);
    let mut caches = leaves.flat_map(|leaf| (0..8).map(move |index| __cpuid_count(leaf, index)));
    let cache =
        caches.find(|cache| matches!(cache.eax & 0x1f, DATA | UNIFIED) && (cache.eax >> 5) & 7 == level)?;
    let ways_partitions_line_sets =
        [cache.ebx >> 22, (cache.ebx >> 12) & 0x3ff, cache.ebx & 0xfff, cache.ecx];
    Some(
        ways_partitions_line_sets
            .iter()
            .fold(1, |bytes: usize, &less_one| bytes.saturating_mul(less_one as usize + 1)),
    )
}

/// Linux lists the caches in sysfs. Elsewhere the files are missing, and the defaults serve.
#[cfg(not(target_arch = "x86_64"))]
fn data_cache(level: u32) -> Option<usize> {
    (0..8).find_map(|index| {
        let read = |name| {
            std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{index}/{name}")).ok()
        };
        let wanted = read("level")?.trim().parse() == Ok(level) && read("type")?.trim() != "Instruction";
        Some(read("size").filter(|_| wanted)?.trim().strip_suffix('K')?.parse::<usize>().ok()? << 10)
    })
}
