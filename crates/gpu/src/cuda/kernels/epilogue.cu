// Scales a product's sum, adds its bias, and writes it.

INLINE void finish(const Arguments& p, i64 row, i64 column, T sum) {
    if (p.scales.present()) sum = multiply(sum, p.scales.get<T>(p.scales.row(row), column));
    if (p.bias.present()) sum = add(sum, p.bias.get<T>(p.bias.row(row), column));
    p.output.put(p.output.row(row), column, sum);
}
