// Products of bf16 with one thin side, as in a low-rank adapter. Needs sm_80.
//
// They only stream their one large matrix, so it goes between memory and the tensor cores' registers with no staging, 16 bytes
// a lane. A lane's elements then stand in another order than `mma` names them in, and the thin operand is read in that order too.
// Thin operands are functions of a row and a column, which give 0 outside of the matrix.

#define THIN_WARPS (THREADS / 32)

DEVICE u32 side_by_side(bf16 low, bf16 high) { return low.bits | (u32)high.bits << 16; }

DEVICE Words<4> vector_or_zeros(const bf16* from, bool exists) {
    Words<4> vector = {};
    if (exists) vector = *(const Words<4>*)from;
    return vector;
}

// The total of what the warps have left `len` apart, in their order.
DEVICE f32 total_of_warps(const f32* parts, int len) {
    f32 total = parts[0];
    EACH(warp, THIN_WARPS - 1) total += parts[(warp + 1) * len];
    return total;
}

// 16 rows times 8 TILES columns. The warps share the depth, and leave their sums in `parts` as [warp][row][col].
// `right(k, col)` gives the eight elements of a column from `k` on. A lane has AHEAD steps in flight.
template <int TILES, int AHEAD, class I, class Right>
DEVICE void multiply_to_thin(f32* parts, const bf16* left, I stride, I rows, I depth, Right right) {
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    f32 sums[TILES][4] = {};
    _Pragma("unroll 1") for (I start = 0; start < depth; start += AHEAD * THIN_WARPS * 32) {
        Words<4> a[AHEAD][2], b[AHEAD][TILES];
        EACH(step, AHEAD) {
            const I k = start + (step * THIN_WARPS + warp) * 32 + t * 8;
            EACH(half, 2) a[step][half] = vector_or_zeros(left + (g + half * 8) * stride + k, k < depth && g + half * 8 < rows);
            EACH(tile, TILES) b[step][tile] = right(k, (I)(tile * 8 + g));
        }
        EACH(step, AHEAD) EACH(half, 2) {
            const u32 *upper = a[step][0].at + 2 * half, *lower = a[step][1].at + 2 * half;
            const u32 fragment[4] = {upper[0], lower[0], upper[1], lower[1]};
            EACH(tile, TILES) mma(sums[tile], fragment, b[step][tile].at[2 * half], b[step][tile].at[2 * half + 1]);
        }
    }
    EACH(tile, TILES) EACH(e, 4) parts[((warp * 16 + g + e / 2 * 8) * TILES + tile) * 8 + t * 2 + e % 2] = sums[tile][e];
}

// The transpose of 64 columns of `wide`, from the row `first` up to `end`, times those rows of 8 TILES columns of `thin`.
// The warps share the rows, and leave their sums in `parts` as [warp][column of `wide`][column of `thin`].
template <int TILES, int AHEAD, class I, class Thin>
DEVICE void multiply_transposed(f32* parts, const bf16* wide, I stride, I cols, I first, I end, Thin thin) {
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    f32 sums[4][TILES][4] = {};
    _Pragma("unroll 1") for (I start = first; start < end; start += AHEAD * THIN_WARPS * 16) {
        Words<4> a[AHEAD][4];
        u32 b[AHEAD][TILES][2];
        EACH(step, AHEAD) {
            const I k = start + (step * THIN_WARPS + warp) * 16 + t * 4;
            EACH(e, 4) a[step][e] = vector_or_zeros(wide + (k + e) * stride + g * 8, k + e < end && g * 8 < cols);
            EACH(tile, TILES) EACH(half, 2) {
                b[step][tile][half] = side_by_side(thin(k + 2 * half, (I)(tile * 8 + g)), thin(k + 2 * half + 1, (I)(tile * 8 + g)));
            }
        }
        // A word has two columns of one row, and `mma` wants two rows of one column.
        EACH(step, AHEAD) EACH(word, 4) {
            u32 fragment[4];
            EACH(half, 2) {
                const u32 upper = a[step][2 * half].at[word], lower = a[step][2 * half + 1].at[word];
                fragment[2 * half] = (upper & 0xffffu) | lower << 16;
                fragment[2 * half + 1] = upper >> 16 | (lower & 0xffff0000u);
            }
            EACH(tile, TILES) mma(sums[word][tile], fragment, b[step][tile][0], b[step][tile][1]);
        }
    }
    EACH(word, 4) EACH(tile, TILES) EACH(half, 2) {
        const Pack<f32, 2> two = {{sums[word][tile][2 * half], sums[word][tile][2 * half + 1]}};
        store(parts + ((warp * 64 + g * 8 + word * 2 + half) * TILES + tile) * 8 + t * 2, two);
    }
}

// A warp writes 16 STRIPS rows and 64 columns of a product whose depth is at most 16 STEPS, as far as `rows` and `cols` go.
template <int STEPS, int STRIPS, class I, class Left, class Right>
DEVICE void multiply_from_thin(bf16* to, I stride, I rows, I cols, Left left, Right right) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    u32 a[STRIPS][STEPS][4], b[2][4][STEPS][2];
    EACH(step, STEPS) EACH(half, 2) {
        const I k = step * 16 + half * 8 + t * 2;
        EACH(strip, STRIPS) EACH(lower, 2) {
            const I row = strip * 16 + lower * 8 + g;
            a[strip][step][half * 2 + lower] = side_by_side(left(row, k), left(row, k + 1));
        }
        // Four tiles take turns on pairs of columns, so that a lane ends up with eight neighbours.
        EACH(side, 2) EACH(tile, 4) {
            const I col = side * 32 + g / 2 * 8 + tile * 2 + g % 2;
            b[side][tile][step][half] = side_by_side(right(k, col), right(k + 1, col));
        }
    }
    EACH(strip, STRIPS) EACH(side, 2) {
        Words<4> rounded[2];
        EACH(tile, 4) {
            f32 sums[4] = {};
            EACH(step, STEPS) mma(sums, a[strip][step], b[side][tile][step][0], b[side][tile][step][1]);
            EACH(lower, 2) rounded[lower].at[tile] = pack(sums[2 * lower], sums[2 * lower + 1]);
        }
        EACH(lower, 2) {
            const I row = strip * 16 + lower * 8 + g, col = side * 32 + t * 8;
            if (row < rows && col < cols) *(Words<4>*)(to + row * stride + col) = rounded[lower];
        }
    }
}
