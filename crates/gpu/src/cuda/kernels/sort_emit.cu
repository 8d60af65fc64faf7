// Writes the indices in each line's final run, and copies the elements that they point to.

extern "C" __global__ void __launch_bounds__(THREADS) sort_emit(const __grid_constant__ Arguments p) {
    EACH_ELEMENT(i, p.lines * p.kept) {
        i64 line = i / p.kept, place = i % p.kept, index = ((const Entry*)p.runs.bytes)[i].index;
        if (p.indices.present()) p.indices.put(p.indices.row(line), place, index);
        if (!p.values.present()) continue;
        if (index < 0) p.values.put(p.values.row(line), place, p.worst);
        else p.value_bits.put(p.values.row(line), place, p.input_bits.get<i64>(p.input_bits.row(line), index));
    }
}
