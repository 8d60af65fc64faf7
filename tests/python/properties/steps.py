"""Draws steps from the protos' descriptors, so that a new op or attribute needs no line here."""

import math

from google.protobuf.descriptor import FieldDescriptor as Field
from properties.operands import (
    DTYPES,
    FLOATS,
    INTEGERS,
    NARROW,
    TEXTS,
    draw_dtype,
    draw_operand,
    draw_shape,
    related_shape,
)
from tenside.v1 import step_pb2
from wire import dtype_code, step

OPS = [field.name for field in step_pb2.Step.DESCRIPTOR.oneofs_by_name["op"].fields]

EXTREME_INTEGERS = [
    sign * (2**bits + nudge)
    for bits in (0, 4, 8, 16, 31, 32, 58, 59, 62)
    for nudge in (-1, 0, 1)
    for sign in (1, 1, -1)
] + [2**63 - 1, -(2**63)] * 8
EXTREME_FLOATS = [0.0, -0.0, -1.0, 5e-324, 1e-18, 1e9, 2.0**63, 1.7e308, -1.7e308]
EXTREME_FLOATS += [math.inf, -math.inf, math.nan]

# What makes a step likelier to be valid. Any other operand has the first one's dtype.
OPERAND_DTYPES = {"indices": INTEGERS, "condition": ["bool"], "mask": ["bool", "bool", "f32"]}
OPERAND_DTYPES |= {"offsets": INTEGERS, "classes": INTEGERS, "ids": INTEGERS}
WEIGHTS = {"b", "weight"}
VECTORS = {"bias", "mean", "variance", "b_scales", "weight_scales", "frequencies"}
OPTIONAL = {"like", "mask", "bias", "b_scales", "weight_scales", "data", "values", "int_values"}
OPTIONAL |= {"offsets", "weights", "classes", "pairs", "string_values", "bytes_values", "resize_to"}
OPTIONAL |= {"where"}
NEEDED = {"shape", "strides", "size", "kernel_size", "ranges", "borders", "k", "count", "rows"}
RANKS = {"conv1d": 3, "conv2d": 4, "attention": 4, "embedding_bag": 2, "nms": 2, "searchsorted": 1}
RANKS |= {"tokenize": 1, "decode_images": 1}
STRING_OPS = ("tokenize", "decode_image", "decode_images")
RESULTS = {"top_k": 2, "quantize_rows": 2, "lstm_cell": 2}
RESULTS |= {"table_search": 2, "table_upsert": 0, "table_delete": 0}
# The program that a `call` step runs, as RegisterProgram's fields.
CALLEE = dict(
    name="callee", parameters=["x"], steps=[step("add", "y", a="x", b="x")], results=["y"]
)
# The name of the tokenizer that steps use.
TOKENIZER = "tokenizer"
# The table that steps use, as CreateTable's fields.
VECTOR = dict(name="vector", dtype="DTYPE_F32", shape=[4], index="COLUMN_INDEX_BITS")
TABLE = dict(name="table", columns=[VECTOR])


def add_step(rng, request, op, values=None, dtype=None):
    """Adds a step to a RunRequest, after any that make its operands, and gives its outputs.

    `values` has the dtype and the shape of each name that it may use besides. `dtype`, if given, is
    that of its first operand.
    """
    made = step_pb2.Step()
    Drawer(rng, request, values or {}, op, dtype).fill(getattr(made, op))
    has_any_count = op in ("split", "unique", "tokenize", "decode_images") or rng.random() < 0.01
    count = rng.randrange(1, 4) if has_any_count else RESULTS.get(op, 1)
    made.outputs.extend(f"y{len(request.steps)}_{nth}" for nth in range(count))
    request.steps.append(made)
    return list(made.outputs)


class Drawer:
    """Fills one step's fields, mostly to suit the dtype and the shape of its first operand."""

    def __init__(self, rng, request, values, op, dtype):
        self.rng, self.request, self.values, self.op = rng, request, values, op
        self.first = rng.choice(list(values)[-3:]) if values else None
        rank = RANKS.get(op) if self.chance(0.9) else None
        self.dtype, self.shape = values.get(self.first) or (draw_dtype(rng), draw_shape(rng, rank))
        if op == "to_size" and not values and self.chance(0.8):
            self.shape = [1] * rng.randrange(3)
        if op.startswith("bitwise_") and not values and self.chance(0.8):
            self.dtype = rng.choice(INTEGERS)
        if op in STRING_OPS and not values and self.chance(0.9):
            self.dtype = "string"
        if op == "decode_image" and not values and self.chance(0.8):
            self.shape = [1] * rng.randrange(2)
        if op in ("table_get", "table_delete", "table_upsert") and not values and self.chance(0.8):
            self.dtype, self.shape = rng.choice(INTEGERS), [rng.randrange(5)]
        if op == "table_search" and not values and self.chance(0.8):
            self.dtype, self.shape = rng.choice(FLOATS), [*self.shape[:-1], 4]
        self.dtype, self.first_dtype = dtype or self.dtype, dtype
        if (
            self.shape
            and not values
            and op not in STRING_OPS
            and (self.dtype in NARROW or self.chance(0.15))
        ):
            self.shape[-1] = 256 if self.dtype.endswith("k") else rng.choice([32, 64])
        if op in ("nms", "det") and len(self.shape) > 1 and not values and self.chance(0.8):
            self.shape[-1] = 4 if op == "nms" else self.shape[-2]
        # All of a step's vectors have one length, which comes from the operand before them.
        self.operands, self.latest, self.vector = 0, self.shape, None
        self.wildness = rng.choice([0, 0, 0.1, 0.4])

    def chance(self, probability):
        return self.rng.random() < probability

    def is_wild(self):
        return self.chance(self.wildness)

    def fill(self, message):
        message.SetInParent()
        if message.DESCRIPTOR.name == "Call":
            message.program = "absent" if self.is_wild() else CALLEE["name"]
            message.arguments["z" if self.is_wild() else "x"] = self.operand("x")
            return
        if message.DESCRIPTOR.name == "TableUpsert":
            message.table = self.table()
            message.columns["key"] = self.operand("key")
            self.dtype, self.shape = self.rng.choice(FLOATS), [*self.shape[:1], 4]
            self.operands, self.first, self.first_dtype = 0, None, None
            message.columns[self.column() if self.is_wild() else "vector"] = self.operand("vector")
            return
        oneofs = message.DESCRIPTOR.oneofs
        chosen = [self.rng.choice(list(oneof.fields)) for oneof in oneofs]
        for field in message.DESCRIPTOR.fields:
            if (field.containing_oneof and field not in chosen) or not self.is_given(field):
                continue
            if field.name.startswith("dynamic_"):
                self.make_dynamic(message, field)
            elif field.message_type and field.is_repeated:
                for _ in range(self.rng.choice([1, 1, 2])):
                    self.fill(getattr(message, field.name).add())
            elif field.message_type:
                self.fill(getattr(message, field.name))
            elif field.is_repeated:
                getattr(message, field.name).extend(self.several(field))
            else:
                setattr(message, field.name, self.one(field))

    def table(self):
        return self.rng.choice(["", "absent", TOKENIZER]) if self.is_wild() else TABLE["name"]

    def column(self):
        return self.rng.choice(["", "absent"] if self.is_wild() else ["key", "vector", "vector"])

    def make_dynamic(self, message, field):
        """Moves the numbers of a field into its `dynamic_` twin."""
        twin = field.name.removeprefix("dynamic_")
        numbers = getattr(message, twin)
        if field.is_repeated:
            for number in numbers:
                size = {"name": self.size(number)} if self.chance(0.5) else {"value": number}
                getattr(message, field.name).add(**size)
        else:
            setattr(message, field.name, self.size(int(numbers)))
        if not self.is_wild():
            message.ClearField(twin)

    def size(self, number):
        """The name of a tensor that holds the number, or now and then of any tensor."""
        if self.chance(self.wildness / 2):
            return self.operand("size")
        name = f"size{len(self.request.steps)}"
        self.request.steps.append(step("create", name, dtype="i64", int_fill=number))
        return name

    def is_given(self, field):
        is_operand = field.full_name.endswith("Searchsorted.values")
        if (field.name in OPTIONAL and not is_operand) or field.name.startswith("dynamic_"):
            return self.chance(0.2)
        is_choice = field.containing_oneof and len(field.containing_oneof.fields) > 1
        if field.type in (Field.TYPE_STRING, Field.TYPE_ENUM) or is_choice:
            return not self.chance(self.wildness / 8)
        return self.chance(0.9 if field.name in NEEDED else 0.4)

    def several(self, field):
        rank = len(self.shape)
        if field.name == "shape" and not self.is_wild():
            forms = [related_shape(self.rng, self.shape), draw_shape(self.rng), self.shape[::-1]]
            return self.rng.choice([*forms, [2, *self.shape], [-1]])
        if field.name == "axes" and self.chance(0.5):
            return self.rng.sample(range(rank), self.rng.choice([rank, min(rank, 1)]))
        count = self.rng.choice([4, 17] if self.is_wild() else [1, 1, 1, 1, 1, 2, rank])
        return [self.one(field) for _ in range(count)]

    def one(self, field):
        rng = self.rng
        match field.type:
            case Field.TYPE_STRING if field.name == "device":
                return rng.choice(["", "abacus:-1"]) if self.is_wild() else "cpu"
            case Field.TYPE_STRING if field.name == "tokenizer":
                return rng.choice(["", "absent", CALLEE["name"]]) if self.is_wild() else TOKENIZER
            case Field.TYPE_STRING if field.name == "table" and self.op.startswith("table_"):
                return self.table()
            case Field.TYPE_STRING if field.name in ("column", "columns"):
                return self.column()
            case Field.TYPE_STRING if field.name == "string_values":
                return rng.choice(TEXTS).decode()
            case Field.TYPE_STRING:
                return self.operand(field.name)
            case Field.TYPE_BYTES:
                return rng.randbytes(rng.choice([1, 4, 8, 34]))
            case Field.TYPE_BOOL:
                return self.chance(0.5)
            case Field.TYPE_ENUM if self.chance(self.wildness / 4):
                return rng.choice([-1, 0, 1000])
            case Field.TYPE_ENUM if field.enum_type.name == "Dtype":
                return dtype_code(rng.choice([self.dtype, draw_dtype(rng), rng.choice(DTYPES)]))
            case Field.TYPE_ENUM:
                return rng.choice(field.enum_type.values[1:]).number
            case Field.TYPE_DOUBLE:
                return rng.choice(EXTREME_FLOATS if self.is_wild() else [0.5, 1.0, 2.0, 3.0])
            case Field.TYPE_UINT64:
                return self.integer(field.name) % 2**64
            case Field.TYPE_INT64:
                return self.integer(field.name)
        raise NotImplementedError(f"there is no way to draw {field.full_name}")

    def integer(self, name):
        if self.is_wild():
            return self.rng.choice(EXTREME_INTEGERS)
        if name.endswith(("axis", "axes")):
            return self.rng.randrange(-len(self.shape), max(len(self.shape), 1))
        if max(self.shape, default=0) >= 2**31 and self.chance(0.3):
            return self.rng.choice([2**31 - 1, max(self.shape)])
        return self.rng.choice([1, 1, 2] if self.chance(0.6) else [-1, 0, 3, 5, *self.shape[-2:]])

    def operand(self, name):
        rng, dtype, shape = self.rng, self.dtype, self.shape
        self.operands += 1
        if self.first and (self.operands == 1 or self.chance(0.3)):
            return self.first if self.operands == 1 else rng.choice(list(self.values))
        if self.operands > 1:
            shape = self.latest if name == "value" else related_shape(rng, shape, name)
        if self.chance(self.wildness / 4):
            shape = draw_shape(rng)
        if name in VECTORS or (name == "weight" and self.vector):
            latest = [*self.latest[:2], *self.latest[-1:]] or [1]
            self.vector = self.vector or [rng.choice(latest)]
            dtype, shape = rng.choice([dtype, *FLOATS]), self.vector
        if name in WEIGHTS and self.chance(0.25):
            dtype = rng.choice([*FLOATS, "i8", "i8", rng.choice(NARROW)])
        dtype = rng.choice(OPERAND_DTYPES.get(name, [dtype]))
        if self.chance(self.wildness / 4):
            dtype = draw_dtype(rng)
        if self.operands == 1:
            dtype = self.first_dtype or dtype
        self.latest = shape
        return draw_operand(rng, self.request, dtype, [min(size, 2**62) for size in shape], self.op)
