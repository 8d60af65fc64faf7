"""Reductions, running sums and ordering."""

from onnx_nodes.builder import needs, translates


def log_sum_exp(g, x, **over):
    total = g.sum(input=g.exp(input=g.to_dtype(input=x, dtype="f64")), **over)
    return g.to_dtype(input=g.log(input=total), like=x)


REDUCTIONS = {
    "ReduceL1": lambda g, x, **over: g.vector_norm(input=x, p=1, **over),
    "ReduceL2": lambda g, x, **over: g.vector_norm(input=x, **over),
    "ReduceLogSum": lambda g, x, **over: g.log(input=g.sum(input=x, **over)),
    "ReduceLogSumExp": log_sum_exp,
    "ReduceMax": lambda g, x, **over: g.max(input=x, **over),
    "ReduceMean": lambda g, x, **over: g.mean(input=x, **over),
    "ReduceMin": lambda g, x, **over: g.min(input=x, **over),
    "ReduceProd": lambda g, x, **over: g.prod(input=x, **over),
    "ReduceSum": lambda g, x, **over: g.sum(input=x, **over),
    "ReduceSumSquare": lambda g, x, **over: g.sum(input=g.multiply(a=x, b=x), **over),
}


@translates(*REDUCTIONS)
def reduce(g, x, axes=None, keepdims=1, noop_with_empty_axes=0):
    axes = axes.tolist() if axes else []
    if noop_with_empty_axes and not axes:
        return REDUCTIONS[g.op_type](g, g.expand_dims(input=x, axes=[0]), axes=[0])
    return REDUCTIONS[g.op_type](g, x, axes=axes, keepdims=bool(keepdims))


def flip(g, x, axis):
    return g.slice(input=x, ranges=[dict(axis=axis, step=-1)])


@translates("ArgMax", "ArgMin")
def extreme_index(g, x, axis=0, keepdims=1, select_last_index=0):
    searched = flip(g, x, axis) if select_last_index else x
    index = g.step(g.op_type.lower(), input=searched, axis=axis, keepdims=bool(keepdims))
    return g.subtract(a_int_value=x.shape[axis] - 1, b=index) if select_last_index else index


@translates("CumSum")
def cumulative_sum(g, x, axis, exclusive=0, reverse=0):
    axis = axis.array.item()
    sums = g.cumulative_sum(input=flip(g, x, axis) if reverse else x, axis=axis)
    sums = g.to_dtype(input=flip(g, sums, axis) if reverse else sums, like=x)
    return g.subtract(a=sums, b=x) if exclusive else sums


@translates("TopK")
def top_k(g, x, k, axis=None, largest=1, sorted=1):
    needs(sorted, "an order that is left open")
    return g.top_k(2, input=x, k=k.array.item(), axis=axis, smallest=not largest)
