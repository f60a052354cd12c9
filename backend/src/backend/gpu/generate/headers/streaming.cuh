// Products of up to 64 tokens with weights that are read once, on tensor cores. Needs sm_80.
//
// The weights are the left operand of `mma`, in strips of 16 rows, and the tokens are its 8 columns. The order along the depth is free if
// both operands agree on it. So of each run of 32, a lane takes the 8 values that are quickest to load, in its rows l / 4 and l / 4 + 8.

#if __CUDA_ARCH__ >= 800
// Not `ld.global.nc`, which the assembler may move below `await_previous`.
DEVICE void load_once(u32 (&to)[4], const void* from) {
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(from));
}
// Starts to copy 16 aligned bytes to shared memory, as part of the group that `end_group` closes.
DEVICE void copy_ahead(void* to, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"((u32)__cvta_generic_to_shared(to)), "l"(from) : "memory");
}
DEVICE void end_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int LEFT> DEVICE void await_groups() { asm volatile("cp.async.wait_group %0;" :: "n"(LEFT) : "memory"); }
// For two bf16 at once.
DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
    u32 r;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(c));
    return r;
}
#endif

// Eight floats as pairs of bf16, from their `sizeof(T) / 2` pieces of 16 bytes.
template <class T> DEVICE Words<4> as_pairs(const Words<4>* pieces) {
    Moving<T, 8> moving;
    EACH(i, moving.PIECES) moving.pieces[i] = pieces[i];
    Words<4> pairs;
    EACH(i, 4) pairs.at[i] = pack((f32)moving.pack.at[2 * i], (f32)moving.pack.at[2 * i + 1]);
    return pairs;
}
template <> DEVICE Words<4> as_pairs<bf16>(const Words<4>* pieces) { return pieces[0]; }

// Floats go straight to registers, `HELD` turns ahead. A turn is a run, of which a lane has 8 neighbours.
template <class T, int DEPTH, int STRIPS, int HELD> struct FloatWeights {
    static const int RUNS = 1, PIECES = sizeof(T) / 2, ROW_BYTES = DEPTH * sizeof(T);
    const u8* rows[STRIPS][2];
    Words<4> raw[HELD][STRIPS][2][PIECES];

    DEVICE void request(int held, int turn, bool exists, u8*) {
        if (!exists) return;
        EACH(s, STRIPS) EACH(h, 2) EACH(i, PIECES) load_once(raw[held][s][h][i].at, rows[s][h] + ((turn * 4 + LANE % 4) * PIECES + i) * 16);
    }
    template <int LEFT> DEVICE void await() {}
    DEVICE void release() {}
    DEVICE Words<4> pairs(int held, int, int s, int h, int, const u8*) const { return as_pairs<T>(raw[held][s][h]); }
    template <class X> static DEVICE Words<4> inputs(const X* run) { return as_pairs<X>((const Words<4>*)(run + threadIdx.x % 4 * 8)); }
};

// Blocks are aligned to 2 bytes at best, so a warp copies them to its `room` in shared memory, as they lie. A turn is 8 runs. A lane has 4
// neighbours in each half of a run, which formats of 4 bits keep in one word.
template <class F, int DEPTH, int STRIPS, int HELD> struct BlockWeights {
    static const int RUNS = 8, TURN_BYTES = 256 / F::VALUES * F::BYTES, ROW_BYTES = DEPTH / F::VALUES * F::BYTES;
    static const bool IS_ALIGNED = TURN_BYTES % 16 == 0 && ROW_BYTES % 16 == 0;
    // An odd pitch spreads the rows over the banks.
    static const int PIECES = (TURN_BYTES + (IS_ALIGNED ? 0 : 14 + F::BYTES % 2) + 15) / 16, PITCH = (PIECES | 1) * 16;
    const u8* rows[STRIPS][2];

    static DEVICE int place(int held, int s, int h) { return (((held * STRIPS + s) * 2 + h) * 8 + LANE / 4) * PITCH; }
    // How far a turn begins after a multiple of 16 bytes.
    DEVICE int skew(int turn, int s, int h) const { return IS_ALIGNED ? 0 : ((u32)(u64)rows[s][h] + turn * TURN_BYTES) & (14 + F::BYTES % 2); }

    DEVICE void request(int held, int turn, bool exists, u8* room) {
        if (exists) EACH(s, STRIPS) EACH(h, 2) EACH(i, (PIECES + 3) / 4) {
            const int piece = i * 4 + LANE % 4, from = turn * TURN_BYTES - skew(turn, s, h) + piece * 16;
            if (piece < PIECES && from < ROW_BYTES) copy_ahead(room + place(held, s, h) + piece * 16, rows[s][h] + from);
        }
        end_group();
    }
    template <int LEFT> DEVICE void await() {
        await_groups<LEFT>();
        __syncwarp();
    }
    DEVICE void release() { __syncwarp(); }

    DEVICE Words<4> pairs(int held, int turn, int s, int h, int run, const u8* room) const {
        const QuantBlock<true> block = {room + place(held, s, h), (u32)(skew(turn, s, h) + run * 32 / F::VALUES * F::BYTES)};
        Words<4> pairs;
        EACH(i, 2) {
            const Quants quants = F::quants(block, run * 32 % F::VALUES + i * 16 + threadIdx.x % 4 * 4);
            EACH(j, 2) pairs.at[2 * i + j] = pair_of(quants, j);
        }
        return pairs;
    }

    template <class X> static DEVICE Words<4> inputs(const X* run) {
        const int WORDS = sizeof(X);
        Words<4> pieces[WORDS / 2];
        EACH(i, 2) {
            const Words<WORDS> four = *(const Words<WORDS>*)(run + i * 16 + threadIdx.x % 4 * 4);
            EACH(w, WORDS) pieces[(i * WORDS + w) / 4].at[(i * WORDS + w) % 4] = four.at[w];
        }
        return as_pairs<X>(pieces);
    }

    // No conversion is needed: a small number in the low bits of a power of two is added to it.
    static DEVICE u32 pair_of(Quants quants, int which) {
        if constexpr (F::BITS < 8) {
            const u32 from_128 = __byte_perm(0x43434343u, quants.bytes, 0x0504u + which * 0x202u);
            const u32 centred = fma_pairs(from_128, 0x3f803f80u, (0xc300u + F::ZERO) * 0x10001u);
            return fma_pairs(centred, pack(quants.scale, quants.scale), F::ZERO == 0 ? pack(-quants.minimum, -quants.minimum) : 0x80008000u);
        } else {
            f32 values[2];
            EACH(e, 2) {
                const f32 centred = __uint_as_float(__byte_perm(0x4b000000u, quants.bytes, 0x3004u + 2 * which + e)) - (8388608.0f + F::ZERO);
                values[e] = fmaf(centred, quants.scale, -quants.minimum);
            }
            return pack(values[0], values[1]);
        }
    }
};

// One warp's part: `STRIPS` strips, and its share of the depth among `SHARERS` neighbouring warps.
template <class Weights, int TOKENS, int DEPTH, int STRIPS, int SHARERS, int HELD, int ROOM_BYTES> struct Stream {
    static const int RUNS = Weights::RUNS, TURNS = (DEPTH / 32 + RUNS - 1) / RUNS, OWN = (TURNS + SHARERS - 1) / SHARERS;
    static const int COLUMNS = (TOKENS + 7) / 8;
    // With few sums, each `mma` would wait for the one before it.
    static const int CHAINS = STRIPS * COLUMNS <= 2 ? 2 : 1;
    // Of the sums in a room, so that neither their writers nor their readers meet in a bank.
    static const int PITCH = 20;
    Weights weights;

    static DEVICE int first_turn() { return threadIdx.x / 32 % SHARERS * OWN; }
    static DEVICE bool has_turn(int own) { return own < OWN && (TURNS % SHARERS == 0 || first_turn() + own < TURNS); }
    static DEVICE u8* room(int warp) { return SHARED(u8, warp * ROOM_BYTES); }

    // `row(strip, r)` points to a row of weights. It may come before `await_previous`.
    template <class Row> DEVICE void begin(Row row) {
        EACH(s, STRIPS) EACH(h, 2) weights.rows[s][h] = row(s, h * 8 + LANE / 4);
        EACH(held, HELD) weights.request(held, first_turn() + held, has_turn(held), room(threadIdx.x / 32));
    }

    // `token(t)` points to a row of the input, and `then` runs before the block meets. All must call it, and can then ask for `total`.
    template <class Token, class Then> DEVICE void multiply(Token token, Then then) {
        u8* own_room = room(threadIdx.x / 32);
        f32 sums[CHAINS][STRIPS][COLUMNS][4] = {};
        if (OWN == HELD) weights.template await<0>();
        _Pragma("unroll 1") for (int round = 0; round < OWN; round += HELD) EACH(held, HELD) {
            const int own = round + held, turn = first_turn() + own;
            if (OWN > HELD) weights.template await<HELD - 1>();
            EACH(run, RUNS) {
                const int start = (turn * RUNS + run) * 32;
                if (!has_turn(own) || (DEPTH % (RUNS * 32) != 0 && start >= DEPTH)) continue;
                Words<4> left[STRIPS][2];
                EACH(s, STRIPS) EACH(h, 2) left[s][h] = weights.pairs(held, turn, s, h, run, own_room);
                EACH(c, COLUMNS) {
                    const Words<4> right = Weights::inputs(token(smaller(c * 8 + LANE / 4, TOKENS - 1)) + start);
                    EACH(s, STRIPS) EACH(i, 2) {
                        const u32 a[4] = {left[s][0].at[2 * i], left[s][1].at[2 * i], left[s][0].at[2 * i + 1], left[s][1].at[2 * i + 1]};
                        mma(sums[i % CHAINS][s][c], a, right.at[2 * i], right.at[2 * i + 1]);
                    }
                }
            }
            if (OWN == HELD) continue;
            weights.release();
            weights.request(held, turn + HELD, has_turn(own + HELD), own_room);
        }
        weights.release();
        EACH(s, STRIPS) EACH(c, COLUMNS) EACH(e, 4) {
            const int column = c * 8 + LANE % 4 * 2 + e % 2;
            const f32 sum = CHAINS == 1 ? sums[0][s][c][e] : sums[0][s][c][e] + sums[CHAINS - 1][s][c][e];
            if (column < TOKENS) ((f32*)own_room)[(s * TOKENS + column) * PITCH + e / 2 * 8 + LANE / 4] = sum;
        }
        then();
        __syncthreads();
    }

    // For the row `r` of a strip of the `group`-th sharers. They are added in their order, so the bits are the same on every run.
    static DEVICE f32 total(int group, int strip, int token, int r) {
        f32 sum = 0;
        EACH(w, SHARERS) sum += ((const f32*)room(group * SHARERS + w))[(strip * TOKENS + token) * PITCH + r];
        return sum;
    }
};

// The value of the lane whose number differs in the bits of `mask`, for any type. The whole warp must call it.
template <class T> DEVICE T exchanged(T value, int mask) {
    union {
        T value;
        u32 words[(sizeof(T) + 3) / 4];
    } moving = {value};
    EACH(i, sizeof(moving) / 4) moving.words[i] = EXCHANGE(moving.words[i], mask);
    return moving.value;
}

// The total of a token's `COUNT` partial sums, by a team of threads. Its loads are used late, so that they overlap other work.
template <int COUNT, int TEAM> struct PartialSums {
    static const int OWN = (COUNT + TEAM - 1) / TEAM, HELD = OWN < 8 ? OWN : 8;
    f32 held[HELD];

    DEVICE void request(const f32* all) {
        EACH(i, OWN) {
            const int at = i * TEAM + threadIdx.x % TEAM;
            const f32 part = at < COUNT ? all[at] : 0.0f;
            held[i % HELD] = i < HELD ? part : held[i % HELD] + part;
        }
    }
    DEVICE f32 total() const {
        f32 sum = 0;
        EACH(i, HELD) sum += held[i];
        return across<TEAM>(sum, [](f32 a, f32 b) { return a + b; });
    }
};
