// The same random numbers as the CPU backend's: Philox4x32-10, with the seed for its key and an element's index for
// its counter.

INLINE void philox(u64 seed, u32 (&words)[4]) {
    u32 low = seed, high = seed >> 32;
    for (int round = 0; round < 10; round++, low += 0x9E3779B9, high += 0xBB67AE85) {
        u64 first = words[0] * 0xD2511F53ull, second = words[2] * 0xCD9E8D57ull;
        words[0] = u32(second >> 32) ^ words[1] ^ low;
        words[2] = u32(first >> 32) ^ words[3] ^ high;
        words[1] = second;
        words[3] = first;
    }
}

INLINE f64 fraction(u32 high, u32 low) { return f64(u64(high) << 20 | low >> 12) * 0x1p-52; }

// The choices for DISTRIBUTION.
#define uniform 1
#define normal 2

extern "C" __global__ void __launch_bounds__(THREADS) draw(const __grid_constant__ Arguments p) {
    EACH_ELEMENT(i, p.count) {
        u32 words[4] = {u32(i), u32(i >> 32), 0, 0};
        philox(p.seed, words);
        f64 u = fraction(words[0], words[1]);
#if DISTRIBUTION == normal
        T angle = 6.283185307179586476925 * fraction(words[2], words[3]);
        p.output.put(i, p.mean + p.deviation * (sqrt(-2 * f64(log(T(1 - u)))) * cos(angle)));
#else
        p.output.put(i, fmax(fmin(p.low * (1 - u) + p.high * u, p.most), p.least));
#endif
    }
}
