// The LSTM and the GRU. A pass is what one hidden unit of one row of the batch does at each of its turns: `fetch` reads what
// does not depend on the turns before, and `advance` takes that and the unit's products with the recurrent weights.

// As in the cells' definition.
DEVICE f32 logistic(f32 x) { return fmaf(tanhf(0.5f * x), 0.5f, 0.5f); }

// Its turns are the states 0 to `STEPS`. The first is given, and each other one comes from the step before it.
template <bool IS_LSTM, int STEPS, int BATCH, int HIDDEN, class I> struct Forward {
    static const int TURNS = STEPS + 1, UNITS = HIDDEN, GATES = IS_LSTM ? 4 : 3, PARTS = IS_LSTM ? 2 : 1;
    // A unit gives so many values to the next turn's product, and takes so many of its results.
    static const int GIVEN = 1, TAKEN = GATES;

    const u8* is_active;
    const f32 *inputs, *bias, *first;
    // `gates` is null if nothing reads them.
    f32 *states, *gates;

    struct Fetched {
        f32 inputs[GATES], bias[4];
        u32 is_active;
    };

    // What the turn before `turn` has left, for a kernel that does a single turn.
    DEVICE void resume(I turn, I row, int unit, f32 (&state)[PARTS]) const {
        EACH(p, PARTS) state[p] = states[(((turn - 1) * BATCH + row) * PARTS + p) * HIDDEN + unit];
    }

    DEVICE void suspend(I, int, const f32 (&)[PARTS]) const {}

    DEVICE void begin(I row, int unit, f32 (&state)[PARTS], f32 (&given)[GIVEN]) const {
        EACH(p, PARTS) {
            const I at = (row * PARTS + p) * HIDDEN + unit;
            states[at] = state[p] = first[at];
        }
        given[0] = state[0];
    }

    DEVICE Fetched fetch(I turn, I row, int unit) const {
        const I step = (turn - 1) * BATCH + row;
        Fetched fetched;
        EACH(g, GATES) fetched.inputs[g] = inputs[(step * GATES + g) * HIDDEN + unit];
        EACH(g, 4) fetched.bias[g] = bias[g * HIDDEN + unit];
        fetched.is_active = is_active[step];
        return fetched;
    }

    DEVICE void advance(I turn, I row, int unit, const Fetched& fetched, const f32 (&products)[TAKEN], f32 (&state)[PARTS],
                        f32 (&given)[GIVEN]) const {
        f32 kept[4], next[PARTS];
        if constexpr (IS_LSTM) {
            EACH(g, 4) {
                const f32 sum = products[g] + fetched.inputs[g] + fetched.bias[g];
                kept[g] = g == 2 ? tanhf(sum) : logistic(sum);
            }
            next[1] = kept[1] * state[1] + kept[0] * kept[2];
            next[0] = kept[3] * tanhf(next[1]);
        } else {
            EACH(g, 2) kept[g] = logistic(products[g] + fetched.inputs[g] + fetched.bias[g]);
            kept[2] = products[2] + fetched.bias[2];
            kept[3] = tanhf(kept[0] * kept[2] + fetched.inputs[2] + fetched.bias[3]);
            next[0] = (state[0] - kept[3]) * kept[1] + kept[3];
        }
        EACH(p, PARTS) {
            if (fetched.is_active) state[p] = next[p];
            states[((turn * BATCH + row) * PARTS + p) * HIDDEN + unit] = state[p];
        }
        if (gates) EACH(g, 4) gates[(((turn - 1) * BATCH + row) * 4 + g) * HIDDEN + unit] = kept[g];
        given[0] = state[0];
    }
};

// Its turns are the states from `STEPS` down to 0. Each completes the gradient of its state, and takes that back through the
// step before. What is carried on lacks only the product of the gates' gradients with the weights.
template <bool IS_LSTM, int STEPS, int BATCH, int HIDDEN, class I> struct Backward {
    static const int TURNS = STEPS + 1, UNITS = HIDDEN, GATES = IS_LSTM ? 4 : 3, PARTS = IS_LSTM ? 2 : 1;
    static const int GIVEN = GATES, TAKEN = 1;

    const u8* is_active;
    const f32 *states, *gates, *d_states;
    f32 *d_gates, *d_first;

    struct Fetched {
        // `before` and `after` are the last part of the state around the step.
        f32 d_state[PARTS], gates[4], before, after;
        u32 is_active;
    };

    DEVICE void resume(I, I row, int unit, f32 (&carried)[PARTS]) const {
        EACH(p, PARTS) carried[p] = d_first[(row * PARTS + p) * HIDDEN + unit];
    }

    DEVICE void suspend(I row, int unit, const f32 (&carried)[PARTS]) const {
        EACH(p, PARTS) d_first[(row * PARTS + p) * HIDDEN + unit] = carried[p];
    }

    DEVICE void begin(I row, int unit, f32 (&carried)[PARTS], f32 (&given)[GIVEN]) const {
        const f32 no_products[TAKEN] = {};
        EACH(p, PARTS) carried[p] = 0.0f;
        advance(0, row, unit, fetch(0, row, unit), no_products, carried, given);
    }

    DEVICE Fetched fetch(I turn, I row, int unit) const {
        // No step leads to the first state, so its turn reads the step after it, and ignores that.
        const I state = (STEPS - turn) * BATCH + row, step = turn == STEPS ? row : state - BATCH;
        Fetched fetched;
        EACH(p, PARTS) fetched.d_state[p] = d_states[(state * PARTS + p) * HIDDEN + unit];
        EACH(g, 4) fetched.gates[g] = gates[(step * 4 + g) * HIDDEN + unit];
        fetched.before = states[(step * PARTS + PARTS - 1) * HIDDEN + unit];
        fetched.after = states[(state * PARTS + PARTS - 1) * HIDDEN + unit];
        fetched.is_active = is_active[step];
        return fetched;
    }

    DEVICE void advance(I turn, I row, int unit, const Fetched& fetched, const f32 (&products)[TAKEN], f32 (&carried)[PARTS],
                        f32 (&given)[GIVEN]) const {
        carried[0] += products[0];
        EACH(p, PARTS) carried[p] += fetched.d_state[p];
        f32 d[4], next[PARTS];
        if constexpr (IS_LSTM) {
            const f32 i = fetched.gates[0], f = fetched.gates[1], g = fetched.gates[2], o = fetched.gates[3];
            const f32 squashed = tanhf(fetched.after);
            const f32 d_memory = carried[1] + carried[0] * o * (1.0f - squashed * squashed);
            d[0] = d_memory * g * (i * (1.0f - i));
            d[1] = d_memory * fetched.before * (f * (1.0f - f));
            d[2] = d_memory * i * (1.0f - g * g);
            d[3] = carried[0] * squashed * (o * (1.0f - o));
            next[0] = 0.0f;
            next[1] = d_memory * f;
        } else {
            const f32 r = fetched.gates[0], z = fetched.gates[1], from_state = fetched.gates[2], n = fetched.gates[3];
            d[3] = carried[0] * (1.0f - z) * (1.0f - n * n);
            d[0] = d[3] * from_state * (r * (1.0f - r));
            d[1] = carried[0] * (fetched.before - n) * (z * (1.0f - z));
            d[2] = d[3] * r;
            next[0] = carried[0] * z;
        }
        const bool is_step = turn < STEPS, is_taken = is_step && fetched.is_active;
        EACH(p, PARTS) if (is_taken) carried[p] = next[p];
        EACH(g, 4) d[g] = is_taken ? d[g] : 0.0f;
        if (is_step) EACH(g, 4) d_gates[(((STEPS - 1 - turn) * BATCH + row) * 4 + g) * HIDDEN + unit] = d[g];
        EACH(g, GIVEN) given[g] = d[g];
    }
};

// One turn of one unit. After the first, `products` has a row of them for each row of the batch.
template <class Pass, class I> DEVICE void single_turn(const Pass& pass, I turn, I row, int unit, const f32* products) {
    f32 state[Pass::PARTS], given[Pass::GIVEN], own[Pass::TAKEN];
    if (turn == 0) pass.begin(row, unit, state, given);
    else {
        pass.resume(turn, row, unit, state);
        EACH(g, Pass::TAKEN) own[g] = products[(row * Pass::TAKEN + g) * Pass::UNITS + unit];
        pass.advance(turn, row, unit, pass.fetch(turn, row, unit), own, state, given);
    }
    pass.suspend(row, unit, state);
}

// All turns of a row, by one block. `matrix` has a row for each value that the units give, and a column for each that they take.
//
// Its rows are cut into `SLICES` slices of `DEPTH`, and a thread holds four columns of a slice for the whole time: the first
// `HELD` rows in registers, and the others in `stored`. `vector` has an element for each row of each slice, and `sums` has each
// slice's share of the products.
template <int SLICES, int DEPTH, int HELD, class Pass, class I>
DEVICE void all_turns(const Pass& pass, I row, const f32* matrix, f32* vector, f32* sums, f32* stored) {
    const int UNITS = Pass::UNITS, ROWS = Pass::GIVEN * UNITS, COLS = Pass::TAKEN * UNITS, TEAM = (COLS + 3) / 4;
    const int thread = threadIdx.x, slice = thread / TEAM, first_col = thread % TEAM, unit = thread;
    const bool multiplies = thread < SLICES * TEAM, has_unit = unit < UNITS;

    auto weights_at = [&](int k) {
        Pack<f32, 4> weights;
        EACH(j, 4) {
            const int at = slice * DEPTH + k, col = first_col + j * TEAM;
            weights.at[j] = at < ROWS && col < COLS ? matrix[at * COLS + col] : 0.0f;
        }
        return weights;
    };
    auto stored_at = [&](int k) { return stored + ((k - HELD) * SLICES * TEAM + thread) * 4; };
    if (multiplies) {
        _Pragma("unroll 4") for (int k = HELD; k < DEPTH; k++) store<4>(stored_at(k), weights_at(k));
    }
    Pack<f32, 4> held[HELD];
    EACH(k, HELD) held[k] = weights_at(k);
    for (int at = ROWS + thread; at < SLICES * DEPTH; at += THREADS) vector[at] = 0.0f;

    f32 state[Pass::PARTS], given[Pass::GIVEN];
    if (has_unit) pass.begin(row, unit, state, given);
    _Pragma("unroll 1") for (I turn = 1; turn < Pass::TURNS; turn++) {
        // These loads arrive while the block multiplies.
        typename Pass::Fetched fetched;
        if (has_unit) {
            EACH(g, Pass::GIVEN) vector[g * UNITS + unit] = given[g];
            fetched = pass.fetch(turn, row, unit);
        }
        __syncthreads();
        if (multiplies) {
            f32 own[4] = {};
            EACH(quad, DEPTH / 4) {
                const Pack<f32, 4> values = load<4>(vector + slice * DEPTH + 4 * quad);
                EACH(e, 4) {
                    const int k = 4 * quad + e;
                    const Pack<f32, 4> weights = k < HELD ? held[k % HELD] : load<4>(stored_at(k));
                    EACH(j, 4) own[j] = fmaf(values.at[e], weights.at[j], own[j]);
                }
            }
            EACH(j, 4) sums[(slice * 4 + j) * TEAM + first_col] = own[j];
        }
        __syncthreads();
        if (has_unit) {
            f32 products[Pass::TAKEN];
            EACH(g, Pass::TAKEN) {
                products[g] = sums[g * UNITS + unit];
                EACH(other, SLICES - 1) products[g] += sums[(other + 1) * 4 * TEAM + g * UNITS + unit];
            }
            pass.advance(turn, row, unit, fetched, products, state, given);
        }
    }
    if (has_unit) pass.suspend(row, unit, state);
}
