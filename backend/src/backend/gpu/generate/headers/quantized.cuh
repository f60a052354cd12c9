// Reading quantized blocks. A format is a struct with the `VALUES` and the `BYTES` of a block, the `BITS` of a quant, its `ZERO`,
// and `quants(block, at)` for a multiple of 4. Only a format whose `ZERO` is 0 may have a minimum.

// Four neighbours, each of which stands for `(byte - ZERO) * scale - minimum`.
struct Quants {
    u32 bytes;
    f32 scale, minimum;
};

// A block that lies `start` bytes after `base`. With `BY_WORDS`, `base` is aligned to 4, and the word after the block may be read.
template <bool BY_WORDS> struct QuantBlock {
    const u8* base;
    u32 start;

    DEVICE u32 byte(u32 at) const { return base[start + at]; }
    DEVICE u32 pair(u32 at) const { return *(const unsigned short*)(base + start + at); }
    DEVICE f32 half(u32 at) const { return (f32)*(const f16*)(base + start + at); }
    DEVICE u32 word(u32 at) const {
        if (!BY_WORDS) return pair(at) | pair(at + 2) << 16;
        const u32* words = (const u32*)base + (start + at) / 4;
        return (u32)(((u64)words[1] << 32 | words[0]) >> (start + at) % 4 * 8);
    }
    // For a format whose blocks have an odd size, and so may begin anywhere.
    DEVICE u32 odd_word(u32 at) const { return BY_WORDS ? word(at) : byte(at) | byte(at + 1) << 8 | byte(at + 2) << 16 | byte(at + 3) << 24; }
};

// For each byte of `choices`, that one of the 16 bytes of a table.
DEVICE u32 looked_up(u32 choices, u32 first, u32 second, u32 third, u32 fourth) {
    const u32 selectors = __byte_perm(choices | choices >> 4, 0, 0x20) & 0x7777, is_late = (choices >> 3 & 0x01010101u) * 255;
    return (__byte_perm(first, second, selectors) & ~is_late) | (__byte_perm(third, fourth, selectors) & is_late);
}

template <class F> DEVICE f32 value_of(Quants quants, int which) {
    return (f32)((int)(quants.bytes >> 8 * which & 255) - F::ZERO) * quants.scale - quants.minimum;
}

// The `N` values from `position` on, where `N` is 1 or a multiple of 4 that divides `position`.
template <class F, int N, class I> DEVICE Pack<f32, N> decoded(const u8* blocks, I position) {
    const QuantBlock<false> block = {blocks + position / F::VALUES * F::BYTES, 0};
    const u32 at = position % F::VALUES;
    Pack<f32, N> values;
    EACH(e, N) values.at[e] = value_of<F>(F::quants(block, (at & ~3u) + (e & ~3)), N == 1 ? at % 4 : e % 4);
    return values;
}
