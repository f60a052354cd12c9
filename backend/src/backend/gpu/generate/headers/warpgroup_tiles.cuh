// The products of `WarpTiles` by `wgmma`. `WARPS` is a multiple of 4, `D` of 64, and a tile's rows of 32.

template <int WARPS, int STRIPS, int D> struct WarpgroupTiles : Strips<WARPS, STRIPS, D> {
    typedef Strips<WARPS, STRIPS, D> Base;
    static const bool IS_ASYNCHRONOUS = true;

    template <int N> struct alignas(1024) Tile {
        static const int ROWS = N;
        bf16 panels[D / 64][N][64];
        DEVICE bf16* at(u32 row, u32 col) { return &panels[col / 64][row][col % 64 ^ row % 8 * 8]; }
        // Of the matrix that starts there, in a row that is a multiple of 8.
        DEVICE u64 descriptor(int row, int col) const { return descriptor_of(panels) + ((col / 64 * N + row) * 8 + col % 64 / 8); }
    };

    static DEVICE void* memory() { return panel_memory(); }
    static DEVICE void await_tiles() { await_panels(); }

    // Waits for all but the latest `PENDING` calls of `against` and `mix`, whose `results` may then be used.
    template <int PENDING, class... Results> static DEVICE void await(Results&... results) {
        await_products<PENDING>();
        (pin(results), ...);
    }

    static DEVICE auto& left_operand(u32 (&owned)[STRIPS][D / 16][4], int s, int k) { return owned[s][k]; }
    static DEVICE u64 left_operand(Tile<Base::OWNED>& owned, int s, int k) {
        return owned.descriptor(s * WARPS * 16, k * 16) + (WARPS > 4 ? threadIdx.x / 128 * 64 * 8 : 0);
    }

    template <int N, class Owned> static DEVICE void against(f32 (&sums)[STRIPS][N / 8][4], Owned& owned, Tile<N>& tile) {
        const int COLS = N % 64 == 0 ? 64 : 32;
        begin_products();
        EACH(s, STRIPS) EACH(n, N / COLS) EACH(k, D / 16) {
            multiply_later<COLS, false>(&sums[s][n * COLS / 8], left_operand(owned, s, k), tile.descriptor(n * COLS, k * 16), k > 0);
        }
        commit_products();
    }

    template <int N> static DEVICE void mix(f32 (&sums)[STRIPS][D / 8][4], u32 (&weights)[STRIPS][N / 16][4], Tile<N>& tile) {
        pin(weights);
        pin(sums);
        begin_products();
        EACH(s, STRIPS) EACH(k, N / 16) EACH(n, D / 64) {
            multiply_later<64, true>(&sums[s][n * 8], weights[s][k], tile.descriptor(k * 16, n * 64), true);
        }
        commit_products();
    }
};
