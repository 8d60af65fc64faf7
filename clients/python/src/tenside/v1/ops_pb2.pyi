# mypy: ignore-errors
from tenside.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Rounding(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ROUNDING_UNSPECIFIED: _ClassVar[Rounding]
    ROUNDING_FLOOR: _ClassVar[Rounding]
    ROUNDING_CEIL: _ClassVar[Rounding]
    ROUNDING_NEAREST: _ClassVar[Rounding]
    ROUNDING_TRUNCATE: _ClassVar[Rounding]

class PadMode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PAD_MODE_UNSPECIFIED: _ClassVar[PadMode]
    PAD_MODE_CONSTANT: _ClassVar[PadMode]
    PAD_MODE_REFLECT: _ClassVar[PadMode]
    PAD_MODE_EDGE: _ClassVar[PadMode]
    PAD_MODE_WRAP: _ClassVar[PadMode]

class ScatterMode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SCATTER_MODE_UNSPECIFIED: _ClassVar[ScatterMode]
    SCATTER_MODE_SET: _ClassVar[ScatterMode]
    SCATTER_MODE_ADD: _ClassVar[ScatterMode]
    SCATTER_MODE_MULTIPLY: _ClassVar[ScatterMode]
    SCATTER_MODE_MAX: _ClassVar[ScatterMode]
    SCATTER_MODE_MIN: _ClassVar[ScatterMode]

class BagMode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    BAG_MODE_UNSPECIFIED: _ClassVar[BagMode]
    BAG_MODE_SUM: _ClassVar[BagMode]
    BAG_MODE_MEAN: _ClassVar[BagMode]
    BAG_MODE_MAX: _ClassVar[BagMode]

class Precision(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PRECISION_UNSPECIFIED: _ClassVar[Precision]
    PRECISION_FULL: _ClassVar[Precision]
    PRECISION_FAST: _ClassVar[Precision]

class RopeLayout(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ROPE_LAYOUT_UNSPECIFIED: _ClassVar[RopeLayout]
    ROPE_LAYOUT_INTERLEAVED: _ClassVar[RopeLayout]
    ROPE_LAYOUT_HALF_SPLIT: _ClassVar[RopeLayout]

class ResizeMode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    RESIZE_MODE_UNSPECIFIED: _ClassVar[ResizeMode]
    RESIZE_MODE_NEAREST: _ClassVar[ResizeMode]
    RESIZE_MODE_NEAREST_EXACT: _ClassVar[ResizeMode]
    RESIZE_MODE_BILINEAR: _ClassVar[ResizeMode]
    RESIZE_MODE_BICUBIC: _ClassVar[ResizeMode]

class ImageFit(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    IMAGE_FIT_UNSPECIFIED: _ClassVar[ImageFit]
    IMAGE_FIT_STRETCH: _ClassVar[ImageFit]
    IMAGE_FIT_CROP: _ClassVar[ImageFit]
    IMAGE_FIT_LETTERBOX: _ClassVar[ImageFit]

class ImageFilter(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    IMAGE_FILTER_UNSPECIFIED: _ClassVar[ImageFilter]
    IMAGE_FILTER_NEAREST: _ClassVar[ImageFilter]
    IMAGE_FILTER_BILINEAR: _ClassVar[ImageFilter]
    IMAGE_FILTER_BICUBIC: _ClassVar[ImageFilter]
    IMAGE_FILTER_LANCZOS: _ClassVar[ImageFilter]
ROUNDING_UNSPECIFIED: Rounding
ROUNDING_FLOOR: Rounding
ROUNDING_CEIL: Rounding
ROUNDING_NEAREST: Rounding
ROUNDING_TRUNCATE: Rounding
PAD_MODE_UNSPECIFIED: PadMode
PAD_MODE_CONSTANT: PadMode
PAD_MODE_REFLECT: PadMode
PAD_MODE_EDGE: PadMode
PAD_MODE_WRAP: PadMode
SCATTER_MODE_UNSPECIFIED: ScatterMode
SCATTER_MODE_SET: ScatterMode
SCATTER_MODE_ADD: ScatterMode
SCATTER_MODE_MULTIPLY: ScatterMode
SCATTER_MODE_MAX: ScatterMode
SCATTER_MODE_MIN: ScatterMode
BAG_MODE_UNSPECIFIED: BagMode
BAG_MODE_SUM: BagMode
BAG_MODE_MEAN: BagMode
BAG_MODE_MAX: BagMode
PRECISION_UNSPECIFIED: Precision
PRECISION_FULL: Precision
PRECISION_FAST: Precision
ROPE_LAYOUT_UNSPECIFIED: RopeLayout
ROPE_LAYOUT_INTERLEAVED: RopeLayout
ROPE_LAYOUT_HALF_SPLIT: RopeLayout
RESIZE_MODE_UNSPECIFIED: ResizeMode
RESIZE_MODE_NEAREST: ResizeMode
RESIZE_MODE_NEAREST_EXACT: ResizeMode
RESIZE_MODE_BILINEAR: ResizeMode
RESIZE_MODE_BICUBIC: ResizeMode
IMAGE_FIT_UNSPECIFIED: ImageFit
IMAGE_FIT_STRETCH: ImageFit
IMAGE_FIT_CROP: ImageFit
IMAGE_FIT_LETTERBOX: ImageFit
IMAGE_FILTER_UNSPECIFIED: ImageFilter
IMAGE_FILTER_NEAREST: ImageFilter
IMAGE_FILTER_BILINEAR: ImageFilter
IMAGE_FILTER_BICUBIC: ImageFilter
IMAGE_FILTER_LANCZOS: ImageFilter

class Create(_message.Message):
    __slots__ = ("dtype", "shape", "like", "data", "values", "int_values", "fill", "int_fill", "dynamic_shape", "string_values", "bytes_values")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    LIKE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    INT_VALUES_FIELD_NUMBER: _ClassVar[int]
    FILL_FIELD_NUMBER: _ClassVar[int]
    INT_FILL_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_SHAPE_FIELD_NUMBER: _ClassVar[int]
    STRING_VALUES_FIELD_NUMBER: _ClassVar[int]
    BYTES_VALUES_FIELD_NUMBER: _ClassVar[int]
    dtype: _tensor_pb2.Dtype
    shape: _containers.RepeatedScalarFieldContainer[int]
    like: str
    data: bytes
    values: _containers.RepeatedScalarFieldContainer[float]
    int_values: _containers.RepeatedScalarFieldContainer[int]
    fill: float
    int_fill: int
    dynamic_shape: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Size]
    string_values: _containers.RepeatedScalarFieldContainer[str]
    bytes_values: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, dtype: _Optional[_Union[_tensor_pb2.Dtype, str]] = ..., shape: _Optional[_Iterable[int]] = ..., like: _Optional[str] = ..., data: _Optional[bytes] = ..., values: _Optional[_Iterable[float]] = ..., int_values: _Optional[_Iterable[int]] = ..., fill: _Optional[float] = ..., int_fill: _Optional[int] = ..., dynamic_shape: _Optional[_Iterable[_Union[_tensor_pb2.Size, _Mapping]]] = ..., string_values: _Optional[_Iterable[str]] = ..., bytes_values: _Optional[_Iterable[bytes]] = ...) -> None: ...

class AxisOf(_message.Message):
    __slots__ = ("input", "axis")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    input: str
    axis: int
    def __init__(self, input: _Optional[str] = ..., axis: _Optional[int] = ...) -> None: ...

class ToSize(_message.Message):
    __slots__ = ("input", "rounding")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    ROUNDING_FIELD_NUMBER: _ClassVar[int]
    input: str
    rounding: Rounding
    def __init__(self, input: _Optional[str] = ..., rounding: _Optional[_Union[Rounding, str]] = ...) -> None: ...

class Arange(_message.Message):
    __slots__ = ("dtype", "start", "int_start", "dynamic_start", "stop", "int_stop", "length", "dynamic_stop", "step", "int_step")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    INT_START_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    INT_STOP_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_STOP_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    INT_STEP_FIELD_NUMBER: _ClassVar[int]
    dtype: _tensor_pb2.Dtype
    start: float
    int_start: int
    dynamic_start: str
    stop: float
    int_stop: int
    length: AxisOf
    dynamic_stop: str
    step: float
    int_step: int
    def __init__(self, dtype: _Optional[_Union[_tensor_pb2.Dtype, str]] = ..., start: _Optional[float] = ..., int_start: _Optional[int] = ..., dynamic_start: _Optional[str] = ..., stop: _Optional[float] = ..., int_stop: _Optional[int] = ..., length: _Optional[_Union[AxisOf, _Mapping]] = ..., dynamic_stop: _Optional[str] = ..., step: _Optional[float] = ..., int_step: _Optional[int] = ...) -> None: ...

class Linspace(_message.Message):
    __slots__ = ("dtype", "start", "stop", "count", "exclude_stop", "dynamic_count")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_STOP_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_COUNT_FIELD_NUMBER: _ClassVar[int]
    dtype: _tensor_pb2.Dtype
    start: float
    stop: float
    count: int
    exclude_stop: bool
    dynamic_count: str
    def __init__(self, dtype: _Optional[_Union[_tensor_pb2.Dtype, str]] = ..., start: _Optional[float] = ..., stop: _Optional[float] = ..., count: _Optional[int] = ..., exclude_stop: bool = ..., dynamic_count: _Optional[str] = ...) -> None: ...

class Eye(_message.Message):
    __slots__ = ("dtype", "rows", "columns", "diagonal", "dynamic_rows", "dynamic_columns")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    DIAGONAL_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_ROWS_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    dtype: _tensor_pb2.Dtype
    rows: int
    columns: int
    diagonal: int
    dynamic_rows: str
    dynamic_columns: str
    def __init__(self, dtype: _Optional[_Union[_tensor_pb2.Dtype, str]] = ..., rows: _Optional[int] = ..., columns: _Optional[int] = ..., diagonal: _Optional[int] = ..., dynamic_rows: _Optional[str] = ..., dynamic_columns: _Optional[str] = ...) -> None: ...

class RandomUniform(_message.Message):
    __slots__ = ("dtype", "shape", "seed", "low", "high", "dynamic_shape")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_SHAPE_FIELD_NUMBER: _ClassVar[int]
    dtype: _tensor_pb2.Dtype
    shape: _containers.RepeatedScalarFieldContainer[int]
    seed: int
    low: float
    high: float
    dynamic_shape: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Size]
    def __init__(self, dtype: _Optional[_Union[_tensor_pb2.Dtype, str]] = ..., shape: _Optional[_Iterable[int]] = ..., seed: _Optional[int] = ..., low: _Optional[float] = ..., high: _Optional[float] = ..., dynamic_shape: _Optional[_Iterable[_Union[_tensor_pb2.Size, _Mapping]]] = ...) -> None: ...

class RandomNormal(_message.Message):
    __slots__ = ("dtype", "shape", "seed", "mean", "std", "dynamic_shape")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    STD_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_SHAPE_FIELD_NUMBER: _ClassVar[int]
    dtype: _tensor_pb2.Dtype
    shape: _containers.RepeatedScalarFieldContainer[int]
    seed: int
    mean: float
    std: float
    dynamic_shape: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Size]
    def __init__(self, dtype: _Optional[_Union[_tensor_pb2.Dtype, str]] = ..., shape: _Optional[_Iterable[int]] = ..., seed: _Optional[int] = ..., mean: _Optional[float] = ..., std: _Optional[float] = ..., dynamic_shape: _Optional[_Iterable[_Union[_tensor_pb2.Size, _Mapping]]] = ...) -> None: ...

class Transpose(_message.Message):
    __slots__ = ("input", "axes")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    AXES_FIELD_NUMBER: _ClassVar[int]
    input: str
    axes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, input: _Optional[str] = ..., axes: _Optional[_Iterable[int]] = ...) -> None: ...

class Range(_message.Message):
    __slots__ = ("axis", "start", "stop", "step", "dynamic_start", "dynamic_stop", "dynamic_step")
    AXIS_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_START_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_STOP_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_STEP_FIELD_NUMBER: _ClassVar[int]
    axis: int
    start: int
    stop: int
    step: int
    dynamic_start: str
    dynamic_stop: str
    dynamic_step: str
    def __init__(self, axis: _Optional[int] = ..., start: _Optional[int] = ..., stop: _Optional[int] = ..., step: _Optional[int] = ..., dynamic_start: _Optional[str] = ..., dynamic_stop: _Optional[str] = ..., dynamic_step: _Optional[str] = ...) -> None: ...

class Slice(_message.Message):
    __slots__ = ("input", "ranges")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    RANGES_FIELD_NUMBER: _ClassVar[int]
    input: str
    ranges: _containers.RepeatedCompositeFieldContainer[Range]
    def __init__(self, input: _Optional[str] = ..., ranges: _Optional[_Iterable[_Union[Range, _Mapping]]] = ...) -> None: ...

class BroadcastTo(_message.Message):
    __slots__ = ("input", "shape", "like", "dynamic_shape")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    LIKE_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_SHAPE_FIELD_NUMBER: _ClassVar[int]
    input: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    like: str
    dynamic_shape: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Size]
    def __init__(self, input: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., like: _Optional[str] = ..., dynamic_shape: _Optional[_Iterable[_Union[_tensor_pb2.Size, _Mapping]]] = ...) -> None: ...

class Squeeze(_message.Message):
    __slots__ = ("input", "axes")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    AXES_FIELD_NUMBER: _ClassVar[int]
    input: str
    axes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, input: _Optional[str] = ..., axes: _Optional[_Iterable[int]] = ...) -> None: ...

class ExpandDims(_message.Message):
    __slots__ = ("input", "axes")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    AXES_FIELD_NUMBER: _ClassVar[int]
    input: str
    axes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, input: _Optional[str] = ..., axes: _Optional[_Iterable[int]] = ...) -> None: ...

class Split(_message.Message):
    __slots__ = ("input", "axis", "sizes", "dynamic_sizes")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_SIZES_FIELD_NUMBER: _ClassVar[int]
    input: str
    axis: int
    sizes: _containers.RepeatedScalarFieldContainer[int]
    dynamic_sizes: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Size]
    def __init__(self, input: _Optional[str] = ..., axis: _Optional[int] = ..., sizes: _Optional[_Iterable[int]] = ..., dynamic_sizes: _Optional[_Iterable[_Union[_tensor_pb2.Size, _Mapping]]] = ...) -> None: ...

class AsStrided(_message.Message):
    __slots__ = ("input", "shape", "strides", "offset", "dynamic_shape")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    STRIDES_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_SHAPE_FIELD_NUMBER: _ClassVar[int]
    input: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    strides: _containers.RepeatedScalarFieldContainer[int]
    offset: int
    dynamic_shape: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Size]
    def __init__(self, input: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., strides: _Optional[_Iterable[int]] = ..., offset: _Optional[int] = ..., dynamic_shape: _Optional[_Iterable[_Union[_tensor_pb2.Size, _Mapping]]] = ...) -> None: ...

class Bitcast(_message.Message):
    __slots__ = ("input", "dtype")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    input: str
    dtype: _tensor_pb2.Dtype
    def __init__(self, input: _Optional[str] = ..., dtype: _Optional[_Union[_tensor_pb2.Dtype, str]] = ...) -> None: ...

class Reshape(_message.Message):
    __slots__ = ("input", "shape", "like", "dynamic_shape")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    LIKE_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_SHAPE_FIELD_NUMBER: _ClassVar[int]
    input: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    like: str
    dynamic_shape: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Size]
    def __init__(self, input: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., like: _Optional[str] = ..., dynamic_shape: _Optional[_Iterable[_Union[_tensor_pb2.Size, _Mapping]]] = ...) -> None: ...

class Flatten(_message.Message):
    __slots__ = ("input", "start_axis", "end_axis")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    START_AXIS_FIELD_NUMBER: _ClassVar[int]
    END_AXIS_FIELD_NUMBER: _ClassVar[int]
    input: str
    start_axis: int
    end_axis: int
    def __init__(self, input: _Optional[str] = ..., start_axis: _Optional[int] = ..., end_axis: _Optional[int] = ...) -> None: ...

class Unflatten(_message.Message):
    __slots__ = ("input", "axis", "sizes", "dynamic_sizes")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_SIZES_FIELD_NUMBER: _ClassVar[int]
    input: str
    axis: int
    sizes: _containers.RepeatedScalarFieldContainer[int]
    dynamic_sizes: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Size]
    def __init__(self, input: _Optional[str] = ..., axis: _Optional[int] = ..., sizes: _Optional[_Iterable[int]] = ..., dynamic_sizes: _Optional[_Iterable[_Union[_tensor_pb2.Size, _Mapping]]] = ...) -> None: ...

class ToDtype(_message.Message):
    __slots__ = ("input", "dtype", "like", "saturate")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    LIKE_FIELD_NUMBER: _ClassVar[int]
    SATURATE_FIELD_NUMBER: _ClassVar[int]
    input: str
    dtype: _tensor_pb2.Dtype
    like: str
    saturate: bool
    def __init__(self, input: _Optional[str] = ..., dtype: _Optional[_Union[_tensor_pb2.Dtype, str]] = ..., like: _Optional[str] = ..., saturate: bool = ...) -> None: ...

class ToDevice(_message.Message):
    __slots__ = ("input", "device")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    input: str
    device: str
    def __init__(self, input: _Optional[str] = ..., device: _Optional[str] = ...) -> None: ...

class Join(_message.Message):
    __slots__ = ("inputs", "axis")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedScalarFieldContainer[str]
    axis: int
    def __init__(self, inputs: _Optional[_Iterable[str]] = ..., axis: _Optional[int] = ...) -> None: ...

class Border(_message.Message):
    __slots__ = ("axis", "before", "after", "dynamic_before", "dynamic_after")
    AXIS_FIELD_NUMBER: _ClassVar[int]
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_BEFORE_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_AFTER_FIELD_NUMBER: _ClassVar[int]
    axis: int
    before: int
    after: int
    dynamic_before: str
    dynamic_after: str
    def __init__(self, axis: _Optional[int] = ..., before: _Optional[int] = ..., after: _Optional[int] = ..., dynamic_before: _Optional[str] = ..., dynamic_after: _Optional[str] = ...) -> None: ...

class Pad(_message.Message):
    __slots__ = ("input", "borders", "mode", "fill", "int_fill")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    BORDERS_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    FILL_FIELD_NUMBER: _ClassVar[int]
    INT_FILL_FIELD_NUMBER: _ClassVar[int]
    input: str
    borders: _containers.RepeatedCompositeFieldContainer[Border]
    mode: PadMode
    fill: float
    int_fill: int
    def __init__(self, input: _Optional[str] = ..., borders: _Optional[_Iterable[_Union[Border, _Mapping]]] = ..., mode: _Optional[_Union[PadMode, str]] = ..., fill: _Optional[float] = ..., int_fill: _Optional[int] = ...) -> None: ...

class Tile(_message.Message):
    __slots__ = ("input", "repetitions", "dynamic_repetitions")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    REPETITIONS_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_REPETITIONS_FIELD_NUMBER: _ClassVar[int]
    input: str
    repetitions: _containers.RepeatedScalarFieldContainer[int]
    dynamic_repetitions: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Size]
    def __init__(self, input: _Optional[str] = ..., repetitions: _Optional[_Iterable[int]] = ..., dynamic_repetitions: _Optional[_Iterable[_Union[_tensor_pb2.Size, _Mapping]]] = ...) -> None: ...

class Triangle(_message.Message):
    __slots__ = ("input", "diagonal")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    DIAGONAL_FIELD_NUMBER: _ClassVar[int]
    input: str
    diagonal: int
    def __init__(self, input: _Optional[str] = ..., diagonal: _Optional[int] = ...) -> None: ...

class Take(_message.Message):
    __slots__ = ("input", "indices", "axis", "dtype")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    input: str
    indices: str
    axis: int
    dtype: _tensor_pb2.Dtype
    def __init__(self, input: _Optional[str] = ..., indices: _Optional[str] = ..., axis: _Optional[int] = ..., dtype: _Optional[_Union[_tensor_pb2.Dtype, str]] = ...) -> None: ...

class TakeAlongAxis(_message.Message):
    __slots__ = ("input", "indices", "axis")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    input: str
    indices: str
    axis: int
    def __init__(self, input: _Optional[str] = ..., indices: _Optional[str] = ..., axis: _Optional[int] = ...) -> None: ...

class Scatter(_message.Message):
    __slots__ = ("input", "indices", "updates", "axis", "mode")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    input: str
    indices: str
    updates: str
    axis: int
    mode: ScatterMode
    def __init__(self, input: _Optional[str] = ..., indices: _Optional[str] = ..., updates: _Optional[str] = ..., axis: _Optional[int] = ..., mode: _Optional[_Union[ScatterMode, str]] = ...) -> None: ...

class SliceUpdate(_message.Message):
    __slots__ = ("input", "update", "ranges")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    RANGES_FIELD_NUMBER: _ClassVar[int]
    input: str
    update: str
    ranges: _containers.RepeatedCompositeFieldContainer[Range]
    def __init__(self, input: _Optional[str] = ..., update: _Optional[str] = ..., ranges: _Optional[_Iterable[_Union[Range, _Mapping]]] = ...) -> None: ...

class EmbeddingBag(_message.Message):
    __slots__ = ("table", "indices", "offsets", "weights", "mode", "padding_index")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    PADDING_INDEX_FIELD_NUMBER: _ClassVar[int]
    table: str
    indices: str
    offsets: str
    weights: str
    mode: BagMode
    padding_index: int
    def __init__(self, table: _Optional[str] = ..., indices: _Optional[str] = ..., offsets: _Optional[str] = ..., weights: _Optional[str] = ..., mode: _Optional[_Union[BagMode, str]] = ..., padding_index: _Optional[int] = ...) -> None: ...

class Unary(_message.Message):
    __slots__ = ("input",)
    INPUT_FIELD_NUMBER: _ClassVar[int]
    input: str
    def __init__(self, input: _Optional[str] = ...) -> None: ...

class Binary(_message.Message):
    __slots__ = ("a", "a_value", "a_int_value", "b", "b_value", "b_int_value")
    A_FIELD_NUMBER: _ClassVar[int]
    A_VALUE_FIELD_NUMBER: _ClassVar[int]
    A_INT_VALUE_FIELD_NUMBER: _ClassVar[int]
    B_FIELD_NUMBER: _ClassVar[int]
    B_VALUE_FIELD_NUMBER: _ClassVar[int]
    B_INT_VALUE_FIELD_NUMBER: _ClassVar[int]
    a: str
    a_value: float
    a_int_value: int
    b: str
    b_value: float
    b_int_value: int
    def __init__(self, a: _Optional[str] = ..., a_value: _Optional[float] = ..., a_int_value: _Optional[int] = ..., b: _Optional[str] = ..., b_value: _Optional[float] = ..., b_int_value: _Optional[int] = ...) -> None: ...

class Where(_message.Message):
    __slots__ = ("condition", "a", "a_value", "a_int_value", "b", "b_value", "b_int_value")
    CONDITION_FIELD_NUMBER: _ClassVar[int]
    A_FIELD_NUMBER: _ClassVar[int]
    A_VALUE_FIELD_NUMBER: _ClassVar[int]
    A_INT_VALUE_FIELD_NUMBER: _ClassVar[int]
    B_FIELD_NUMBER: _ClassVar[int]
    B_VALUE_FIELD_NUMBER: _ClassVar[int]
    B_INT_VALUE_FIELD_NUMBER: _ClassVar[int]
    condition: str
    a: str
    a_value: float
    a_int_value: int
    b: str
    b_value: float
    b_int_value: int
    def __init__(self, condition: _Optional[str] = ..., a: _Optional[str] = ..., a_value: _Optional[float] = ..., a_int_value: _Optional[int] = ..., b: _Optional[str] = ..., b_value: _Optional[float] = ..., b_int_value: _Optional[int] = ...) -> None: ...

class Clip(_message.Message):
    __slots__ = ("input", "min", "min_value", "min_int_value", "max", "max_value", "max_int_value")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    MIN_FIELD_NUMBER: _ClassVar[int]
    MIN_VALUE_FIELD_NUMBER: _ClassVar[int]
    MIN_INT_VALUE_FIELD_NUMBER: _ClassVar[int]
    MAX_FIELD_NUMBER: _ClassVar[int]
    MAX_VALUE_FIELD_NUMBER: _ClassVar[int]
    MAX_INT_VALUE_FIELD_NUMBER: _ClassVar[int]
    input: str
    min: str
    min_value: float
    min_int_value: int
    max: str
    max_value: float
    max_int_value: int
    def __init__(self, input: _Optional[str] = ..., min: _Optional[str] = ..., min_value: _Optional[float] = ..., min_int_value: _Optional[int] = ..., max: _Optional[str] = ..., max_value: _Optional[float] = ..., max_int_value: _Optional[int] = ...) -> None: ...

class LeakyRelu(_message.Message):
    __slots__ = ("input", "negative_slope")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    NEGATIVE_SLOPE_FIELD_NUMBER: _ClassVar[int]
    input: str
    negative_slope: float
    def __init__(self, input: _Optional[str] = ..., negative_slope: _Optional[float] = ...) -> None: ...

class Elu(_message.Message):
    __slots__ = ("input", "alpha")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    input: str
    alpha: float
    def __init__(self, input: _Optional[str] = ..., alpha: _Optional[float] = ...) -> None: ...

class Gelu(_message.Message):
    __slots__ = ("input", "approximate")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    APPROXIMATE_FIELD_NUMBER: _ClassVar[int]
    input: str
    approximate: bool
    def __init__(self, input: _Optional[str] = ..., approximate: bool = ...) -> None: ...

class Reduce(_message.Message):
    __slots__ = ("input", "axes", "keepdims")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    AXES_FIELD_NUMBER: _ClassVar[int]
    KEEPDIMS_FIELD_NUMBER: _ClassVar[int]
    input: str
    axes: _containers.RepeatedScalarFieldContainer[int]
    keepdims: bool
    def __init__(self, input: _Optional[str] = ..., axes: _Optional[_Iterable[int]] = ..., keepdims: bool = ...) -> None: ...

class Variance(_message.Message):
    __slots__ = ("input", "axes", "keepdims", "correction")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    AXES_FIELD_NUMBER: _ClassVar[int]
    KEEPDIMS_FIELD_NUMBER: _ClassVar[int]
    CORRECTION_FIELD_NUMBER: _ClassVar[int]
    input: str
    axes: _containers.RepeatedScalarFieldContainer[int]
    keepdims: bool
    correction: float
    def __init__(self, input: _Optional[str] = ..., axes: _Optional[_Iterable[int]] = ..., keepdims: bool = ..., correction: _Optional[float] = ...) -> None: ...

class VectorNorm(_message.Message):
    __slots__ = ("input", "axes", "keepdims", "p")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    AXES_FIELD_NUMBER: _ClassVar[int]
    KEEPDIMS_FIELD_NUMBER: _ClassVar[int]
    P_FIELD_NUMBER: _ClassVar[int]
    input: str
    axes: _containers.RepeatedScalarFieldContainer[int]
    keepdims: bool
    p: float
    def __init__(self, input: _Optional[str] = ..., axes: _Optional[_Iterable[int]] = ..., keepdims: bool = ..., p: _Optional[float] = ...) -> None: ...

class ArgReduce(_message.Message):
    __slots__ = ("input", "axis", "keepdims")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    KEEPDIMS_FIELD_NUMBER: _ClassVar[int]
    input: str
    axis: int
    keepdims: bool
    def __init__(self, input: _Optional[str] = ..., axis: _Optional[int] = ..., keepdims: bool = ...) -> None: ...

class CumulativeSum(_message.Message):
    __slots__ = ("input", "axis")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    input: str
    axis: int
    def __init__(self, input: _Optional[str] = ..., axis: _Optional[int] = ...) -> None: ...

class CumulativeProd(_message.Message):
    __slots__ = ("input", "axis")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    input: str
    axis: int
    def __init__(self, input: _Optional[str] = ..., axis: _Optional[int] = ...) -> None: ...

class TopK(_message.Message):
    __slots__ = ("input", "k", "axis", "smallest", "mask", "dynamic_k")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    SMALLEST_FIELD_NUMBER: _ClassVar[int]
    MASK_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_K_FIELD_NUMBER: _ClassVar[int]
    input: str
    k: int
    axis: int
    smallest: bool
    mask: str
    dynamic_k: str
    def __init__(self, input: _Optional[str] = ..., k: _Optional[int] = ..., axis: _Optional[int] = ..., smallest: bool = ..., mask: _Optional[str] = ..., dynamic_k: _Optional[str] = ...) -> None: ...

class Sort(_message.Message):
    __slots__ = ("input", "axis", "descending")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    DESCENDING_FIELD_NUMBER: _ClassVar[int]
    input: str
    axis: int
    descending: bool
    def __init__(self, input: _Optional[str] = ..., axis: _Optional[int] = ..., descending: bool = ...) -> None: ...

class Searchsorted(_message.Message):
    __slots__ = ("sorted", "values", "right")
    SORTED_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    RIGHT_FIELD_NUMBER: _ClassVar[int]
    sorted: str
    values: str
    right: bool
    def __init__(self, sorted: _Optional[str] = ..., values: _Optional[str] = ..., right: bool = ...) -> None: ...

class Isin(_message.Message):
    __slots__ = ("input", "members")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    input: str
    members: str
    def __init__(self, input: _Optional[str] = ..., members: _Optional[str] = ...) -> None: ...

class Nms(_message.Message):
    __slots__ = ("boxes", "scores", "iou_threshold", "score_threshold", "max_count", "classes")
    BOXES_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    IOU_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    SCORE_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    MAX_COUNT_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    boxes: str
    scores: str
    iou_threshold: float
    score_threshold: float
    max_count: int
    classes: str
    def __init__(self, boxes: _Optional[str] = ..., scores: _Optional[str] = ..., iou_threshold: _Optional[float] = ..., score_threshold: _Optional[float] = ..., max_count: _Optional[int] = ..., classes: _Optional[str] = ...) -> None: ...

class Matmul(_message.Message):
    __slots__ = ("a", "b", "transpose_a", "transpose_b", "bias", "b_scales", "dtype", "precision")
    A_FIELD_NUMBER: _ClassVar[int]
    B_FIELD_NUMBER: _ClassVar[int]
    TRANSPOSE_A_FIELD_NUMBER: _ClassVar[int]
    TRANSPOSE_B_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    B_SCALES_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    a: str
    b: str
    transpose_a: bool
    transpose_b: bool
    bias: str
    b_scales: str
    dtype: _tensor_pb2.Dtype
    precision: Precision
    def __init__(self, a: _Optional[str] = ..., b: _Optional[str] = ..., transpose_a: bool = ..., transpose_b: bool = ..., bias: _Optional[str] = ..., b_scales: _Optional[str] = ..., dtype: _Optional[_Union[_tensor_pb2.Dtype, str]] = ..., precision: _Optional[_Union[Precision, str]] = ...) -> None: ...

class QuantizeRows(_message.Message):
    __slots__ = ("input",)
    INPUT_FIELD_NUMBER: _ClassVar[int]
    input: str
    def __init__(self, input: _Optional[str] = ...) -> None: ...

class Softmax(_message.Message):
    __slots__ = ("input", "axis")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    input: str
    axis: int
    def __init__(self, input: _Optional[str] = ..., axis: _Optional[int] = ...) -> None: ...

class LayerNorm(_message.Message):
    __slots__ = ("input", "weight", "bias", "axis", "eps")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    input: str
    weight: str
    bias: str
    axis: int
    eps: float
    def __init__(self, input: _Optional[str] = ..., weight: _Optional[str] = ..., bias: _Optional[str] = ..., axis: _Optional[int] = ..., eps: _Optional[float] = ...) -> None: ...

class RmsNorm(_message.Message):
    __slots__ = ("input", "weight", "axis", "eps")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    input: str
    weight: str
    axis: int
    eps: float
    def __init__(self, input: _Optional[str] = ..., weight: _Optional[str] = ..., axis: _Optional[int] = ..., eps: _Optional[float] = ...) -> None: ...

class BatchNorm(_message.Message):
    __slots__ = ("input", "mean", "variance", "weight", "bias", "eps")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    VARIANCE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    input: str
    mean: str
    variance: str
    weight: str
    bias: str
    eps: float
    def __init__(self, input: _Optional[str] = ..., mean: _Optional[str] = ..., variance: _Optional[str] = ..., weight: _Optional[str] = ..., bias: _Optional[str] = ..., eps: _Optional[float] = ...) -> None: ...

class Normalize(_message.Message):
    __slots__ = ("input", "axis", "p", "eps")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    P_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    input: str
    axis: int
    p: float
    eps: float
    def __init__(self, input: _Optional[str] = ..., axis: _Optional[int] = ..., p: _Optional[float] = ..., eps: _Optional[float] = ...) -> None: ...

class Attention(_message.Message):
    __slots__ = ("query", "key", "value", "mask", "heads", "causal", "causal_offset", "scale")
    QUERY_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    MASK_FIELD_NUMBER: _ClassVar[int]
    HEADS_FIELD_NUMBER: _ClassVar[int]
    CAUSAL_FIELD_NUMBER: _ClassVar[int]
    CAUSAL_OFFSET_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    query: str
    key: str
    value: str
    mask: str
    heads: int
    causal: bool
    causal_offset: int
    scale: float
    def __init__(self, query: _Optional[str] = ..., key: _Optional[str] = ..., value: _Optional[str] = ..., mask: _Optional[str] = ..., heads: _Optional[int] = ..., causal: bool = ..., causal_offset: _Optional[int] = ..., scale: _Optional[float] = ...) -> None: ...

class Rope(_message.Message):
    __slots__ = ("input", "positions", "layout", "base", "frequencies")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    FREQUENCIES_FIELD_NUMBER: _ClassVar[int]
    input: str
    positions: str
    layout: RopeLayout
    base: float
    frequencies: str
    def __init__(self, input: _Optional[str] = ..., positions: _Optional[str] = ..., layout: _Optional[_Union[RopeLayout, str]] = ..., base: _Optional[float] = ..., frequencies: _Optional[str] = ...) -> None: ...

class LstmCell(_message.Message):
    __slots__ = ("gates", "cell")
    GATES_FIELD_NUMBER: _ClassVar[int]
    CELL_FIELD_NUMBER: _ClassVar[int]
    gates: str
    cell: str
    def __init__(self, gates: _Optional[str] = ..., cell: _Optional[str] = ...) -> None: ...

class Conv(_message.Message):
    __slots__ = ("input", "weight", "bias", "weight_scales", "stride", "padding", "dilation", "groups")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_SCALES_FIELD_NUMBER: _ClassVar[int]
    STRIDE_FIELD_NUMBER: _ClassVar[int]
    PADDING_FIELD_NUMBER: _ClassVar[int]
    DILATION_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    input: str
    weight: str
    bias: str
    weight_scales: str
    stride: _containers.RepeatedScalarFieldContainer[int]
    padding: _containers.RepeatedScalarFieldContainer[int]
    dilation: _containers.RepeatedScalarFieldContainer[int]
    groups: int
    def __init__(self, input: _Optional[str] = ..., weight: _Optional[str] = ..., bias: _Optional[str] = ..., weight_scales: _Optional[str] = ..., stride: _Optional[_Iterable[int]] = ..., padding: _Optional[_Iterable[int]] = ..., dilation: _Optional[_Iterable[int]] = ..., groups: _Optional[int] = ...) -> None: ...

class MaxPool(_message.Message):
    __slots__ = ("input", "kernel_size", "stride", "padding", "dilation", "ceil_mode")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    KERNEL_SIZE_FIELD_NUMBER: _ClassVar[int]
    STRIDE_FIELD_NUMBER: _ClassVar[int]
    PADDING_FIELD_NUMBER: _ClassVar[int]
    DILATION_FIELD_NUMBER: _ClassVar[int]
    CEIL_MODE_FIELD_NUMBER: _ClassVar[int]
    input: str
    kernel_size: _containers.RepeatedScalarFieldContainer[int]
    stride: _containers.RepeatedScalarFieldContainer[int]
    padding: _containers.RepeatedScalarFieldContainer[int]
    dilation: _containers.RepeatedScalarFieldContainer[int]
    ceil_mode: bool
    def __init__(self, input: _Optional[str] = ..., kernel_size: _Optional[_Iterable[int]] = ..., stride: _Optional[_Iterable[int]] = ..., padding: _Optional[_Iterable[int]] = ..., dilation: _Optional[_Iterable[int]] = ..., ceil_mode: bool = ...) -> None: ...

class AvgPool(_message.Message):
    __slots__ = ("input", "kernel_size", "stride", "padding", "dilation", "ceil_mode", "exclude_padding")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    KERNEL_SIZE_FIELD_NUMBER: _ClassVar[int]
    STRIDE_FIELD_NUMBER: _ClassVar[int]
    PADDING_FIELD_NUMBER: _ClassVar[int]
    DILATION_FIELD_NUMBER: _ClassVar[int]
    CEIL_MODE_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_PADDING_FIELD_NUMBER: _ClassVar[int]
    input: str
    kernel_size: _containers.RepeatedScalarFieldContainer[int]
    stride: _containers.RepeatedScalarFieldContainer[int]
    padding: _containers.RepeatedScalarFieldContainer[int]
    dilation: _containers.RepeatedScalarFieldContainer[int]
    ceil_mode: bool
    exclude_padding: bool
    def __init__(self, input: _Optional[str] = ..., kernel_size: _Optional[_Iterable[int]] = ..., stride: _Optional[_Iterable[int]] = ..., padding: _Optional[_Iterable[int]] = ..., dilation: _Optional[_Iterable[int]] = ..., ceil_mode: bool = ..., exclude_padding: bool = ...) -> None: ...

class Resize(_message.Message):
    __slots__ = ("input", "size", "scale_factor", "mode", "align_corners", "antialias", "dynamic_size")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SCALE_FACTOR_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    ALIGN_CORNERS_FIELD_NUMBER: _ClassVar[int]
    ANTIALIAS_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_SIZE_FIELD_NUMBER: _ClassVar[int]
    input: str
    size: _containers.RepeatedScalarFieldContainer[int]
    scale_factor: _containers.RepeatedScalarFieldContainer[float]
    mode: ResizeMode
    align_corners: bool
    antialias: bool
    dynamic_size: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Size]
    def __init__(self, input: _Optional[str] = ..., size: _Optional[_Iterable[int]] = ..., scale_factor: _Optional[_Iterable[float]] = ..., mode: _Optional[_Union[ResizeMode, str]] = ..., align_corners: bool = ..., antialias: bool = ..., dynamic_size: _Optional[_Iterable[_Union[_tensor_pb2.Size, _Mapping]]] = ...) -> None: ...

class Tokenize(_message.Message):
    __slots__ = ("tokenizer", "texts", "pairs", "max_length", "dynamic_max_length", "pad_to_max_length", "omit_special_tokens")
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    PAIRS_FIELD_NUMBER: _ClassVar[int]
    MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
    PAD_TO_MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
    OMIT_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokenizer: str
    texts: str
    pairs: str
    max_length: int
    dynamic_max_length: str
    pad_to_max_length: bool
    omit_special_tokens: bool
    def __init__(self, tokenizer: _Optional[str] = ..., texts: _Optional[str] = ..., pairs: _Optional[str] = ..., max_length: _Optional[int] = ..., dynamic_max_length: _Optional[str] = ..., pad_to_max_length: bool = ..., omit_special_tokens: bool = ...) -> None: ...

class Detokenize(_message.Message):
    __slots__ = ("tokenizer", "ids", "keep_special_tokens")
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    KEEP_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokenizer: str
    ids: str
    keep_special_tokens: bool
    def __init__(self, tokenizer: _Optional[str] = ..., ids: _Optional[str] = ..., keep_special_tokens: bool = ...) -> None: ...

class DecodeImages(_message.Message):
    __slots__ = ("input", "size", "dynamic_size", "fit", "resize_to", "filter", "fill")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_SIZE_FIELD_NUMBER: _ClassVar[int]
    FIT_FIELD_NUMBER: _ClassVar[int]
    RESIZE_TO_FIELD_NUMBER: _ClassVar[int]
    FILTER_FIELD_NUMBER: _ClassVar[int]
    FILL_FIELD_NUMBER: _ClassVar[int]
    input: str
    size: _containers.RepeatedScalarFieldContainer[int]
    dynamic_size: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Size]
    fit: ImageFit
    resize_to: _containers.RepeatedScalarFieldContainer[int]
    filter: ImageFilter
    fill: int
    def __init__(self, input: _Optional[str] = ..., size: _Optional[_Iterable[int]] = ..., dynamic_size: _Optional[_Iterable[_Union[_tensor_pb2.Size, _Mapping]]] = ..., fit: _Optional[_Union[ImageFit, str]] = ..., resize_to: _Optional[_Iterable[int]] = ..., filter: _Optional[_Union[ImageFilter, str]] = ..., fill: _Optional[int] = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("program", "arguments", "results")
    class ArgumentsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PROGRAM_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    program: str
    arguments: _containers.ScalarMap[str, str]
    results: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, program: _Optional[str] = ..., arguments: _Optional[_Mapping[str, str]] = ..., results: _Optional[_Iterable[str]] = ...) -> None: ...
