// Picks each element from a table.

extern "C" __global__ void __launch_bounds__(THREADS) gather(const __grid_constant__ Arguments p) {
    EACH_ELEMENT(i, p.count) {
        i64 index = checked(p, p.indices.get<i64>(i));
        p.output.put(i, index < 0 ? 0 : p.table.get<i64>(p.table.offset + index * p.stride, i));
    }
}
