// The product of two tiles by one block, for matmul, convolution and attention. Each thread has four rows
// by four columns of the result, and a row's threads are sixteen neighbours.

constexpr int STEP = 64 / sizeof(T);
static_assert(TILE == 64 && THREADS == 256);

struct alignas(16) Stage {
    T left[STEP][TILE + 4], right[STEP][TILE + 4];
};

INLINE int own_row(int nth) { return threadIdx.x / 16 * 4 + nth; }
INLINE int own_column(int nth) { return threadIdx.x % 16 * 4 + nth; }

// An operand as lines along the depth. `element(line, d)` is called only within bounds.
template <class Element> struct Side {
    int lines;
    // Whether neighbouring threads should read along a line, rather than across lines.
    bool along;
    Element element;

    INLINE void stage(T (&to)[STEP][TILE + 4], i64 first, i64 depth) const {
#pragma unroll
        for (int nth = 0; nth < STEP * TILE / THREADS; nth++) {
            int i = nth * THREADS + threadIdx.x, line = along ? i / STEP : i % TILE, d = along ? i % STEP : i / TILE;
            to[d][line] = line < lines && first + d < depth ? element(line, first + d) : 0;
        }
    }
};

template <class Element> INLINE Side<Element> side(i64 lines_left, bool along, Element element) {
    return {int(min(lines_left, i64(TILE))), along, element};
}

// Every thread of the block must call this. It ends with a barrier, unless the depth is 0.
template <class Left, class Right> INLINE void add_product(T (&sums)[4][4], Stage& stage, Left left, Right right, i64 depth) {
    for (i64 first = 0; first < depth; first += STEP) {
        left.stage(stage.left, first, depth);
        right.stage(stage.right, first, depth);
        __syncthreads();
        if (own_row(0) < left.lines && own_column(0) < right.lines) {
#pragma unroll
            for (int d = 0; d < STEP; d++)
#pragma unroll
                for (int i = 0; i < 4; i++)
#pragma unroll
                    for (int j = 0; j < 4; j++) sums[i][j] = multiply_add(stage.left[d][own_row(i)], stage.right[d][own_column(j)], sums[i][j]);
        }
        __syncthreads();
    }
}

template <class Visit> INLINE void each_sum(T (&sums)[4][4], i64 rows_left, i64 columns_left, Visit visit) {
#pragma unroll
    for (int i = 0; i < 4; i++)
#pragma unroll
        for (int j = 0; j < 4; j++)
            if (own_row(i) < rows_left && own_column(j) < columns_left) visit(own_row(i), own_column(j), sums[i][j]);
}
