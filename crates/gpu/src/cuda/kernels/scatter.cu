// Sets or adds elements by index. A line's target positions are divided among `group` threads, each of which goes
// through the updates in order, so the result needs no atomics and does not depend on timing.

extern "C" __global__ void __launch_bounds__(THREADS) scatter(const __grid_constant__ Arguments p) {
    EACH_ELEMENT(thread, p.lines * p.group) {
        i64 line = thread / p.group, own = thread % p.group;
        i64 indices = p.indices.row(line), updates = p.updates.row(line), target = p.target.row(line);
        for (i64 j = 0; j < p.count; j++) {
            i64 index = checked(p, p.indices.get<i64>(indices, j));
            if (index < 0) return;
            if ((index & (p.group - 1)) != own) continue;
            T update = p.updates.get<T>(updates, j);
            p.target.put(target, index, p.adds ? add(p.target.get<T>(target, index), update) : update);
        }
    }
}
