// Hopper's products of a warpgroup, which is four warps. Needs sm_90. An emulator brings its own.
//
// They run beside the threads that started them, and read their operands from panels in shared memory. A panel has rows of 64
// elements from a multiple of 1024 bytes on, and the 16 bytes number i of row r lie at i ^ r % 8.

// Names the matrix at `start` in a panel, whose groups of 8 rows are 1024 bytes apart. Adding n moves it on by 16 n bytes.
DEVICE u64 descriptor_of(const void* start) { return (u32)__cvta_generic_to_shared(start) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62; }

#if __CUDA_ARCH__ >= 900

// The block's shared memory, aligned for panels.
extern __shared__ __align__(1024) u8 aligned_shared_memory[];
DEVICE void* panel_memory() { return aligned_shared_memory; }

// As `await_copies`. Without the fence, a product may read older bytes.
DEVICE void await_panels() {
    asm volatile("cp.async.wait_all; fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
}

#define WGMMA(n, adds, operands) \
    "{ .reg .pred adds; setp.ne.b32 adds, " adds ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 " operands "; }"
#define FIRST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FIRST_32 FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SUMS_4(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define SUMS_16(n) SUMS_4(n), SUMS_4(n + 1), SUMS_4(n + 2), SUMS_4(n + 3)

// Starts c = a B, or if it `adds` c += a B, for 64 x 16 times 16 x N, where N is 32 or 64. Each warp has 16 rows, and its `a` and
// `c[n]` are as for `mma`. B[k][n] is the element k of row n of `b`; or transposed, the element n of row k.
// Until it is awaited, nothing may touch a, b or c, but further products may add to c.
template <int N, bool TRANSPOSED> DEVICE void multiply_later(f32 (*c)[4], const u32 (&a)[4], u64 b, bool adds) {
    if constexpr (N == 64)
        asm volatile(WGMMA(64, "%37", "{" FIRST_32 "}, {%32,%33,%34,%35}, %36, adds, 1, 1, %38") : SUMS_16(0), SUMS_16(4)
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((int)adds), "n"((int)TRANSPOSED));
    else
        asm volatile(WGMMA(32, "%21", "{" FIRST_16 "}, {%16,%17,%18,%19}, %20, adds, 1, 1, %22") : SUMS_16(0)
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((int)adds), "n"((int)TRANSPOSED));
}

// Likewise, where A[m][k] is the element k of row m of `a`.
template <int N, bool TRANSPOSED> DEVICE void multiply_later(f32 (*c)[4], u64 a, u64 b, bool adds) {
    if constexpr (N == 64)
        asm volatile(WGMMA(64, "%34", "{" FIRST_32 "}, %32, %33, adds, 1, 1, 0, %35") : SUMS_16(0), SUMS_16(4)
                     : "l"(a), "l"(b), "r"((int)adds), "n"((int)TRANSPOSED));
    else
        asm volatile(WGMMA(32, "%18", "{" FIRST_16 "}, %16, %17, adds, 1, 1, 0, %19") : SUMS_16(0)
                     : "l"(a), "l"(b), "r"((int)adds), "n"((int)TRANSPOSED));
}

// Products are started in groups, between these two. Their registers must have been written before the first.
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the latest `PENDING` groups.
template <int PENDING> DEVICE void await_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory"); }

// Keeps the compiler from moving a register's use across the three above.
DEVICE void pin(f32& x) { asm volatile("" : "+f"(x) :: "memory"); }
DEVICE void pin(u32& x) { asm volatile("" : "+r"(x) :: "memory"); }

#endif

template <class T, int N> DEVICE void pin(T (&all)[N]) { EACH(i, N) pin(all[i]); }
