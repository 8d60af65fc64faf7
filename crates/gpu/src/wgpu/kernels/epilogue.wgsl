// Scales a product's sum, adds its bias, and writes it.
fn finish(row: u32, column: u32, sum: {T}) {
    var y = sum;
    if scales_is_present { y = times_{T}(y, scales_get_{T}(scales_row(row), column)); }
    if bias_is_present { y = add_{T}(y, bias_get_{T}(bias_row(row), column)); }
    output_put_{T}(output_row(row), column, y);
}
