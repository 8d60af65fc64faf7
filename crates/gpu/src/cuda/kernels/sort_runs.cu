// A block finds the best `kept` entries of one segment, in order. Once it has that many, only an entry
// that beats the last of them goes into its buffer, so a long segment is mostly just read.

// Sorts the buffer and fills it up to `least` entries. Every thread of the block must call this.
INLINE void bitonic_sort(Entry* entries, int count, int least) {
    int size = 1;
    while (size < count) size *= 2;
    for (int i = count + threadIdx.x; i < max(size, least); i += THREADS) entries[i] = filler();
    __syncthreads();
    for (int run = 2; run <= size; run *= 2) {
        for (int distance = run / 2; distance > 0; distance /= 2) {
            for (int pair = threadIdx.x; pair < size / 2; pair += THREADS) {
                int low = 2 * pair - (pair & (distance - 1));
                Entry a = entries[low], b = entries[low + distance];
                if ((b < a) == ((low & run) == 0)) entries[low] = b, entries[low + distance] = a;
            }
            __syncthreads();
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) sort_runs(const __grid_constant__ Arguments p) {
    constexpr int ROUND = CAPACITY / 2;
    __shared__ Entry entries[CAPACITY];
    __shared__ int filled;
    EACH_TURN(turn, p.lines * p.segments) {
        i64 line = turn / p.segments, start = turn % p.segments * p.span, end = min(p.length, start + p.span);
        i64 row = p.input.row(line), mask = p.mask.row(line);
        Entry bar = filler();
        if (threadIdx.x == 0) filled = 0;
        __syncthreads();
        for (i64 first = start; first < end; first += ROUND) {
            T values[ROUND / THREADS];
#pragma unroll
            for (int nth = 0; nth < ROUND / THREADS; nth++) values[nth] = p.input.get<T>(row, min(first + nth * THREADS + threadIdx.x, end - 1));
#pragma unroll
            for (int nth = 0; nth < ROUND / THREADS; nth++) {
                Entry entry = {p.descending ? ~key_of(values[nth]) : key_of(values[nth]), first + nth * THREADS + threadIdx.x};
                if (entry.index < end && entry < bar && (!p.mask.present() || p.mask.get<i64>(mask, entry.index)))
                    entries[atomicAdd(&filled, 1)] = entry;
            }
            __syncthreads();
            int count = filled;
            __syncthreads();
            bool is_last = first + ROUND >= end;
            if (count <= ROUND && !is_last) continue;
            if (threadIdx.x == 0) filled = p.kept;
            bitonic_sort(entries, count, p.kept);
            bar = entries[p.kept - 1];
        }
        for (int i = threadIdx.x; i < p.kept; i += THREADS) ((Entry*)p.runs.bytes)[turn * p.kept + i] = entries[i];
        __syncthreads();
    }
}
