// The arithmetic of a matmul: operands are widened into panels, and multiplied a tile at a time.

#include <cstring>
#include <vector>

#include "problem.h"

namespace stand_in {
namespace {

// Drops the low bits of a float, rounding to the nearest and ties to even.
uint32_t round_off(float value, int dropped) {
    uint32_t bits = __builtin_bit_cast(uint32_t, value), unit = 1u << dropped;
    if (value != value) return 0x7fffffff & -unit;
    return (bits + unit / 2 - 1 + (bits >> dropped & 1)) & -unit;
}

struct Bfloat16 {
    uint16_t bits;

    explicit Bfloat16(float value) : bits(round_off(value, 16) >> 16) {}
    operator float() const { return __builtin_bit_cast(float, uint32_t(bits) << 16); }
};

// A float in memory, of which only ten bits of fraction are read.
struct Tf32 {
    float value;

    operator float() const { return __builtin_bit_cast(float, round_off(value, 13)); }
};

// One matrix of A or B, as lines along which the sum runs: the rows of op(A), or columns of op(B).
template <class Input>
struct Lines {
    const Input* data;
    size_t count, depth, line_stride, depth_stride;

    Lines(const void* start, const Layout& layout, int batch, bool are_columns)
        : data(static_cast<const Input*>(start) + batch * layout.batch_stride),
          count(are_columns ? layout.columns : layout.rows),
          depth(are_columns ? layout.rows : layout.columns),
          line_stride(are_columns ? layout.leading : 1),
          depth_stride(are_columns ? 1 : layout.leading) {}

    // Interleaves WIDTH lines, with zeros for any past the last.
    template <size_t WIDTH, class Real>
    void pack(size_t first, Real* panel) const {
        size_t width = std::min(WIDTH, count - first);
        if (width < WIDTH) std::fill_n(panel, WIDTH * depth, Real(0));
        for (size_t k = 0; k < depth; k++)
            for (size_t line = 0; line < width; line++)
                panel[k * WIDTH + line] =
                    Real(data[(first + line) * line_stride + k * depth_stride]);
    }
};

template <class Real>
struct Tile {
    typedef Real Vector __attribute__((vector_size(32)));
    static constexpr size_t LANES = 32 / sizeof(Real), ROWS = 2 * LANES, COLUMNS = 4;
    // Summing in runs keeps the error of a long sum near that of a GPU's split one.
    static constexpr size_t RUN = 256;

    Vector sums[COLUMNS][2] = {};

    Tile(const Real* a, const Real* b, size_t depth) {
        for (size_t start = 0; start < depth; start += RUN) {
            Vector run[COLUMNS][2] = {};
            for (size_t k = start; k < std::min(depth, start + RUN); k++) {
                Vector halves[2];
                memcpy(&halves[0], a + k * ROWS, sizeof(Vector));
                memcpy(&halves[1], a + k * ROWS + LANES, sizeof(Vector));
#pragma GCC unroll 8
                for (size_t i = 0; i < 2 * COLUMNS; i++)
                    run[i / 2][i % 2] += halves[i % 2] * b[k * COLUMNS + i / 2];
            }
#pragma GCC unroll 8
            for (size_t i = 0; i < 2 * COLUMNS; i++) sums[i / 2][i % 2] += run[i / 2][i % 2];
        }
    }

    Real at(size_t row, size_t column) const { return sums[column][row / LANES][row % LANES]; }
};

template <class Real, class Output>
void store(const Product& product, int batch, size_t top, size_t left, const Tile<Real>& tile) {
    auto c = static_cast<const Output*>(product.c_data);
    auto d = static_cast<Output*>(product.d_data);
    auto bias = static_cast<const Output*>(product.operation.bias);
    for (size_t column = left; column < std::min(left + tile.COLUMNS, product.d.columns); column++)
        for (size_t row = top; row < std::min(top + tile.ROWS, product.d.rows); row++) {
            auto index = [&](const Layout& layout) {
                return batch * layout.batch_stride + column * layout.leading + row;
            };
            Real value = Real(product.alpha) * tile.at(row - top, column - left);
            if (product.beta != 0) value += Real(product.beta) * Real(c[index(product.c)]);
            if (bias) value += Real(bias[row]);
            d[index(product.d)] = Output(value);
        }
}

template <class Real, class Input, class Output>
void multiply_as(const Product& product) {
    constexpr size_t ROWS = Tile<Real>::ROWS, COLUMNS = Tile<Real>::COLUMNS;
    constexpr size_t BAND = 64 * COLUMNS;  // how much of B is packed at once
    std::vector<Real> a_panel, b_panels;
    for (int batch = 0; batch < product.d.batches; batch++) {
        Lines<Input> a(product.a_data, product.a, batch, product.operation.transpose_a);
        Lines<Input> b(product.b_data, product.b, batch, !product.operation.transpose_b);
        a_panel.resize(ROWS * a.depth);
        b_panels.resize(std::min(BAND, b.count + COLUMNS - 1) * b.depth);
        for (size_t band = 0; band < b.count; band += BAND) {
            size_t end = std::min(band + BAND, b.count);
            auto b_panel = [&](size_t left) { return &b_panels[(left - band) * b.depth]; };
            for (size_t left = band; left < end; left += COLUMNS)
                b.template pack<COLUMNS>(left, b_panel(left));
            for (size_t top = 0; top < a.count; top += ROWS) {
                a.template pack<ROWS>(top, a_panel.data());
                for (size_t left = band; left < end; left += COLUMNS)
                    store<Real, Output>(product, batch, top, left,
                                        Tile<Real>(a_panel.data(), b_panel(left), a.depth));
            }
        }
    }
}

template <class Narrow>
void multiply_narrow(const Product& product) {
    if (product.d.type == CUDA_R_32F) return multiply_as<float, Narrow, float>(product);
    multiply_as<float, Narrow, Narrow>(product);
}

}  // namespace

void multiply(const Product& product) {
    if (product.a.type == CUDA_R_16F) return multiply_narrow<_Float16>(product);
    if (product.a.type == CUDA_R_16BF) return multiply_narrow<Bfloat16>(product);
    if (product.a.type == CUDA_R_64F) return multiply_as<double, double, double>(product);
    if (product.operation.compute == CUBLAS_COMPUTE_32F_FAST_TF32)
        return multiply_as<float, Tf32, float>(product);
    multiply_as<float, float, float>(product);
}

}  // namespace stand_in
