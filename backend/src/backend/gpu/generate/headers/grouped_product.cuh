// A tile of a product of bf16 on tensor cores, for matrices whose sizes only the run knows.
//
// Both operands stream through shared memory, a step of the depth at a time, and the next step is copied while one is multiplied.

// The rows and the columns of a block's tile, and the depth of a step.
const int PRODUCT_SIDE = 128, PRODUCT_STEP = 64;

// One step of an operand. It lies `[depth, side]` if `BY_DEPTH`, and otherwise `[side, depth]`.
template <bool BY_DEPTH> struct ProductStep {
    typedef WarpTiles<THREADS / 32, 1, BY_DEPTH ? PRODUCT_SIDE : PRODUCT_STEP> Tiles;
    typename Tiles::template Tile<BY_DEPTH ? PRODUCT_STEP : PRODUCT_SIDE> tile;

    template <class I> DEVICE void fetch(Rows<I> from, I k) {
        if (BY_DEPTH) Tiles::fetch(tile, from, k);
        else Tiles::fetch(tile, Rows<I>{from.start + k, from.pitch, from.count, (int)(from.width - k)}, (I)0);
    }

    // Four matrices of 8 x 8. Each lane names the corner of the one whose row it points at.
    DEVICE void load(u32 (&to)[4], int side, int k) {
        if (BY_DEPTH) load_matrices<true>(to, tile.at(k + LANE % 8, side));
        else load_matrices<false>(to, tile.at(side + LANE % 8, k));
    }
};

// Sets the first `rows` and `cols` of `to`, as far as they are within a tile, to `a b`. `cols` is even.
template <bool A_BY_DEPTH, bool B_BY_DEPTH, class I>
DEVICE void product_on_cores(Rows<I> a, Rows<I> b, I depth, f32* to, I pitch, I rows, I cols, u8* memory) {
    ProductStep<A_BY_DEPTH>* lefts = (ProductStep<A_BY_DEPTH>*)memory;
    ProductStep<B_BY_DEPTH>* rights = (ProductStep<B_BY_DEPTH>*)(lefts + 2);
    // A warp has 32 rows and 64 columns.
    const int top = (int)threadIdx.x / 64 * 32, first = (int)threadIdx.x / 32 % 2 * 64;
    const int odd = LANE / 8 % 2 * 8, late = LANE / 16 * 8;
    f32 sums[2][8][4] = {};
    if (depth > 0) {
        lefts[0].fetch(a, (I)0);
        rights[0].fetch(b, (I)0);
    }
    _Pragma("unroll 1") for (I done = 0; done < depth; done += PRODUCT_STEP) {
        const int turn = done / PRODUCT_STEP % 2;
        await_copies();
        if (done + PRODUCT_STEP < depth) {
            lefts[turn ^ 1].fetch(a, done + PRODUCT_STEP);
            rights[turn ^ 1].fetch(b, done + PRODUCT_STEP);
        }
        // Unrolled any further, it spills registers on sm_90.
        _Pragma("unroll 2") for (int k = 0; k < PRODUCT_STEP / 16; k++) {
            u32 left[2][4], right[4];
            EACH(s, 2) lefts[turn].load(left[s], top + s * 16 + odd, k * 16 + late);
            EACH(n, 4) {
                rights[turn].load(right, first + n * 16 + late, k * 16 + odd);
                EACH(s, 2) EACH(h, 2) mma(sums[s][2 * n + h], left[s], right[2 * h], right[2 * h + 1]);
            }
        }
    }
    EACH(s, 2) EACH(n, 8) EACH(h, 2) {
        const int row = top + s * 16 + h * 8 + LANE / 4, col = first + n * 8 + LANE % 4 * 2;
        if (row < rows && col < cols) store(to + row * pitch + col, Pack<f32, 2>{{sums[s][n][2 * h], sums[s][n][2 * h + 1]}});
    }
    // The block's next tile takes the same memory.
    __syncthreads();
}
