//! The sizes of one core's caches, and the table of block sizes for each.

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

/// The blocks of a product, in elements.
#[derive(Clone, Copy)]
pub(super) struct BlockSizes {
    /// That of one pass, at which a strip of the left operand stays in the first-level cache.
    pub depth: usize,
    /// The most of the right operand that a pass meets, which stays in the second.
    block: usize,
}

/// By the least size of a cache: the bytes of a strip's row, and those of a block. A larger block gains nothing, and
/// crowds the product out.
const ROW_BYTES: [(usize, usize); 3] = [(64 << 10, 2048), (48 << 10, 1536), (0, 1024)];
const BLOCK_BYTES: [(usize, usize); 3] = [(1 << 20, 448 << 10), (512 << 10, 256 << 10), (0, 128 << 10)];

impl BlockSizes {
    pub fn of<T>() -> Self {
        let look_up = |table: &[(usize, usize)], cache: usize| {
            table.iter().find(|&&(least, _)| cache >= least).expect("the last row takes any").1
                / size_of::<T>()
        };
        Self { depth: look_up(&ROW_BYTES, CACHES.first), block: look_up(&BLOCK_BYTES, CACHES.second) }
    }

    /// The most columns of a block of this depth.
    pub fn cols_at(self, depth: usize) -> usize {
        (self.block / depth).min(1024)
    }
}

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
