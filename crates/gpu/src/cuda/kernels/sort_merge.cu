// Merges each line's runs in pairs, and keeps the first `kept` of each. An entry's new position is its old one plus
// the number of its partner run's entries that come before it. A missing partner is all fillers.

extern "C" __global__ void __launch_bounds__(THREADS) sort_merge(const __grid_constant__ Arguments p) {
    i64 pairs = pieces(p.count, 2);
    EACH_ELEMENT(i, p.lines * pairs * 2 * p.length) {
        i64 place = i % p.length, run = i / p.length % (2 * pairs), line = i / p.length / (2 * pairs);
        auto entry_of = [&](i64 run, i64 place) {
            return run < p.count ? ((const Entry*)p.runs.bytes)[(line * p.count + run) * p.length + place] : filler();
        };
        Entry entry = entry_of(run, place);
        i64 before = 0, after = p.length;
        while (before < after) {
            i64 middle = (before + after) / 2;
            Entry other = entry_of(run ^ 1, middle);
            if (run % 2 ? !(entry < other) : other < entry) before = middle + 1;
            else after = middle;
        }
        if (place + before < p.kept) ((Entry*)p.merged.bytes)[(line * pairs + run / 2) * p.kept + place + before] = entry;
    }
}
