"""The cases in which ONNX's answer is not Tenside's, and why. Each must go on failing."""

REASONS = {
    "An extreme over an empty axis is refused, as in NumPy. ONNX gives the dtype's worst value.": [
        "reduce_max_empty_set",
        "reduce_max_empty_set_bool",
        "reduce_min_empty_set",
    ],
    "Halfway between two elements, PyTorch and Pillow take the later one, and ONNX the earlier.": [
        "resize_downsample_sizes_nearest",
        "resize_upsample_sizes_nearest",
        "resize_upsample_sizes_nearest_axes_2_3",
        "resize_upsample_sizes_nearest_axes_3_2",
    ],
    "PyTorch and Pillow cut an antialiasing filter off at the edge, and ONNX repeats the edge.": [
        "resize_downsample_scales_cubic_antialias",
        "resize_downsample_scales_linear_antialias",
        "resize_downsample_sizes_cubic_antialias",
        "resize_downsample_sizes_linear_antialias",
    ],
}

KNOWN_FAILURES = {f"test_{case}": reason for reason, cases in REASONS.items() for case in cases}
