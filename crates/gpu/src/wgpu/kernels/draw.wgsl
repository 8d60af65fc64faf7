// The same random numbers as the CPU backend's: Philox4x32-10, with the seed for its key and an element's index for
// its counter.

fn philox(counter: u32) -> vec4<u32> {
    var words = vec4(counter, 0u, 0u, 0u);
    var key = vec2(p.seed, u32(p.seed_i64 >> 32u));
    for (var done = 0; done < 10; done++) {
        let first = u64(words.x) * 0xD2511F53lu;
        let second = u64(words.z) * 0xCD9E8D57lu;
        words = vec4(u32(second >> 32u) ^ words.y ^ key.x, u32(second), u32(first >> 32u) ^ words.w ^ key.y, u32(first));
        key += vec2(0x9E3779B9u, 0xBB67AE85u);
    }
    return words;
}

// In units of 2^-52.
fn fraction_of(words: vec2<u32>) -> u64 { return joined(words.y, words.x) >> 12u; }
fn complement_of(words: vec2<u32>) -> f64 { return rounded(false, -52, (1lu << 52u) - fraction_of(words)); }

fn normal_value(words: vec4<u32>) -> f64 {
    let angle = {T}_of_f64(multiply_f64(rounded(false, -50, fraction_of(words.zw)), HALF_PI));
    let radius = sqrt_{T}(times_{T}(whole_{T}(-2), log_{T}({T}_of_f64(complement_of(words.xy)))));
    return multiply_add_f64(p.deviation_f64, f64_of_{T}(times_{T}(radius, cos_{T}(angle))), p.mean_f64);
}

fn uniform_value(words: vec4<u32>) -> f64 {
    let high = multiply_f64(p.high_f64, rounded(false, -52, fraction_of(words.xy)));
    return maximum_f64(minimum_f64(multiply_add_f64(p.low_f64, complement_of(words.xy), high), p.most_f64), p.least_f64);
}

fn run(block: u32) {
    let i = block * THREADS + thread;
    if i < p.count { output_set_f64(i, {DISTRIBUTION}_value(philox(i))); }
}
