// The instructions of tensor cores. Needs sm_80. An emulator brings its own.
//
// With g = lane / 4 and t = lane % 4 * 2, a register holds two neighbours, the first in its low half.

#if __CUDA_ARCH__ >= 800

// c += a b for 16 x 16 times 16 x 8. a[0..4] = A[g][t], A[g + 8][t], A[g][t + 8], A[g + 8][t + 8];
// b0, b1 = B[t][g], B[t + 8][g]; c[0..4] = C[g][t], C[g][t + 1], C[g + 8][t], C[g + 8][t + 1].
DEVICE void mma(f32 (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Four 8 x 8 matrices; lane 8 m + r points at row r of matrix m. to[m] = M[g][t], M[g][t + 1], or transposed, M[t][g], M[t + 1][g].
template <bool TRANSPOSED> DEVICE void load_matrices(u32 (&to)[4], const void* row) {
    const u32 at = (u32)__cvta_generic_to_shared(row);
    if (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(at));
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(at));
}

// Starts to copy 16 aligned bytes to shared memory, or zeros. They are there only after `await_copies`.
DEVICE void copy_later(void* to, const void* from, bool exists) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"((u32)__cvta_generic_to_shared(to)), "l"(from), "r"(exists ? 16 : 0) : "memory");
}

DEVICE void await_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

DEVICE u32 pack(f32 low, f32 high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE f32 power_of_2(f32 x) {
    f32 power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

#endif
