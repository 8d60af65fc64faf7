"""Convolution, pooling and resizing."""

from onnx_nodes.builder import needs, translates


def window(x, kernel_shape, auto_pad="NOTSET", pads=None, strides=None, dilations=None):
    """The number of spatial axes, and the fields that place the windows."""
    rank = len(kernel_shape)
    needs(rank <= 2, "a window over three axes")
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    if auto_pad.startswith("SAME"):
        axes = zip(x.shape[2:], kernel_shape, strides, dilations, strict=True)
        totals = [max((-(-n // s) - 1) * s + (k - 1) * d + 1 - n, 0) for n, k, s, d in axes]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        pads = less + more if auto_pad == "SAME_UPPER" else more + less
    return rank, dict(input=x, stride=strides, padding=pads, dilation=dilations)


@translates("Conv")
def conv(g, x, weight, bias=None, group=None, kernel_shape=None, **attributes):
    rank, fields = window(x, weight.shape[2:], **attributes)
    return g.step(f"conv{rank}d", weight=weight, bias=bias, groups=group, **fields)


@translates("MaxPool", "AveragePool")
def pool(g, x, kernel_shape, ceil_mode=0, count_include_pad=0, storage_order=0, **attributes):
    needs(g.output_count == 1, "pooling that gives its indices")
    rank, fields = window(x, kernel_shape, **attributes)
    fields |= dict(kernel_size=kernel_shape, ceil_mode=bool(ceil_mode))
    if g.op_type == "MaxPool":
        return g.step(f"max_pool{rank}d", **fields)
    return g.step(f"avg_pool{rank}d", exclude_padding=not count_include_pad, **fields)


@translates("GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool")
def global_pool(g, x, p=None):
    over = dict(input=x, axes=list(range(2, len(x.shape))), keepdims=True)
    if g.op_type == "GlobalLpPool":
        return g.vector_norm(p=p, **over)
    return g.step("max" if g.op_type == "GlobalMaxPool" else "mean", **over)


@translates("Upsample")
def upsample(g, x, scales, mode):
    return g.resize(input=x, scale_factor=scales.tolist()[2:], mode=f"RESIZE_MODE_{mode.upper()}")


@translates("Resize")
def resize(
    g, x, roi=None, scales=None, sizes=None, mode="nearest", axes=(0, 1, 2, 3), **attributes
):
    places = attributes.pop("coordinate_transformation_mode", "half_pixel")
    antialias = bool(attributes.pop("antialias", 0))
    needs(places in ("half_pixel", "align_corners"), "a resize with other sample positions")
    needs(not attributes, "a resize with another filter, rounding or aspect rule")
    wanted = dict(zip(axes, (scales or sizes).tolist(), strict=True))
    mode = {"nearest": "NEAREST_EXACT", "linear": "BILINEAR", "cubic": "BICUBIC"}[mode]
    return g.resize(
        input=x,
        mode=f"RESIZE_MODE_{mode}",
        align_corners=places == "align_corners",
        antialias=antialias,
        **{"scale_factor" if scales else "size": [wanted[2], wanted[3]]},
    )
