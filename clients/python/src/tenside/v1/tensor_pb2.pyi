# mypy: ignore-errors
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Dtype(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DTYPE_UNSPECIFIED: _ClassVar[Dtype]
    DTYPE_BOOL: _ClassVar[Dtype]
    DTYPE_U8: _ClassVar[Dtype]
    DTYPE_U16: _ClassVar[Dtype]
    DTYPE_U32: _ClassVar[Dtype]
    DTYPE_U64: _ClassVar[Dtype]
    DTYPE_I8: _ClassVar[Dtype]
    DTYPE_I16: _ClassVar[Dtype]
    DTYPE_I32: _ClassVar[Dtype]
    DTYPE_I64: _ClassVar[Dtype]
    DTYPE_F16: _ClassVar[Dtype]
    DTYPE_BF16: _ClassVar[Dtype]
    DTYPE_F32: _ClassVar[Dtype]
    DTYPE_F64: _ClassVar[Dtype]
    DTYPE_F8E4M3FN: _ClassVar[Dtype]
    DTYPE_F8E5M2: _ClassVar[Dtype]
    DTYPE_F4E2M1FN: _ClassVar[Dtype]
    DTYPE_Q4_0: _ClassVar[Dtype]
    DTYPE_Q4_1: _ClassVar[Dtype]
    DTYPE_Q5_0: _ClassVar[Dtype]
    DTYPE_Q5_1: _ClassVar[Dtype]
    DTYPE_Q8_0: _ClassVar[Dtype]
    DTYPE_Q8_1: _ClassVar[Dtype]
    DTYPE_Q2_K: _ClassVar[Dtype]
    DTYPE_Q3_K: _ClassVar[Dtype]
    DTYPE_Q4_K: _ClassVar[Dtype]
    DTYPE_Q5_K: _ClassVar[Dtype]
    DTYPE_Q6_K: _ClassVar[Dtype]
    DTYPE_Q8_K: _ClassVar[Dtype]
    DTYPE_STRING: _ClassVar[Dtype]
DTYPE_UNSPECIFIED: Dtype
DTYPE_BOOL: Dtype
DTYPE_U8: Dtype
DTYPE_U16: Dtype
DTYPE_U32: Dtype
DTYPE_U64: Dtype
DTYPE_I8: Dtype
DTYPE_I16: Dtype
DTYPE_I32: Dtype
DTYPE_I64: Dtype
DTYPE_F16: Dtype
DTYPE_BF16: Dtype
DTYPE_F32: Dtype
DTYPE_F64: Dtype
DTYPE_F8E4M3FN: Dtype
DTYPE_F8E5M2: Dtype
DTYPE_F4E2M1FN: Dtype
DTYPE_Q4_0: Dtype
DTYPE_Q4_1: Dtype
DTYPE_Q5_0: Dtype
DTYPE_Q5_1: Dtype
DTYPE_Q8_0: Dtype
DTYPE_Q8_1: Dtype
DTYPE_Q2_K: Dtype
DTYPE_Q3_K: Dtype
DTYPE_Q4_K: Dtype
DTYPE_Q5_K: Dtype
DTYPE_Q6_K: Dtype
DTYPE_Q8_K: Dtype
DTYPE_STRING: Dtype

class TensorData(_message.Message):
    __slots__ = ("dtype", "shape", "data", "values", "int_values", "string_values", "bytes_values")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    INT_VALUES_FIELD_NUMBER: _ClassVar[int]
    STRING_VALUES_FIELD_NUMBER: _ClassVar[int]
    BYTES_VALUES_FIELD_NUMBER: _ClassVar[int]
    dtype: Dtype
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    values: _containers.RepeatedScalarFieldContainer[float]
    int_values: _containers.RepeatedScalarFieldContainer[int]
    string_values: _containers.RepeatedScalarFieldContainer[str]
    bytes_values: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, dtype: _Optional[_Union[Dtype, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., values: _Optional[_Iterable[float]] = ..., int_values: _Optional[_Iterable[int]] = ..., string_values: _Optional[_Iterable[str]] = ..., bytes_values: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Size(_message.Message):
    __slots__ = ("value", "name")
    VALUE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    value: int
    name: str
    def __init__(self, value: _Optional[int] = ..., name: _Optional[str] = ...) -> None: ...

class TensorType(_message.Message):
    __slots__ = ("dtype", "shape", "any_shape")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    ANY_SHAPE_FIELD_NUMBER: _ClassVar[int]
    dtype: Dtype
    shape: _containers.RepeatedCompositeFieldContainer[Size]
    any_shape: bool
    def __init__(self, dtype: _Optional[_Union[Dtype, str]] = ..., shape: _Optional[_Iterable[_Union[Size, _Mapping]]] = ..., any_shape: bool = ...) -> None: ...

class TensorHandle(_message.Message):
    __slots__ = ("name", "version", "dtype", "shape", "strides", "offset", "contiguous", "device", "size_bytes", "storage_bytes", "mapped")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    STRIDES_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    CONTIGUOUS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    STORAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAPPED_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    dtype: Dtype
    shape: _containers.RepeatedScalarFieldContainer[int]
    strides: _containers.RepeatedScalarFieldContainer[int]
    offset: int
    contiguous: bool
    device: str
    size_bytes: int
    storage_bytes: int
    mapped: bool
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., dtype: _Optional[_Union[Dtype, str]] = ..., shape: _Optional[_Iterable[int]] = ..., strides: _Optional[_Iterable[int]] = ..., offset: _Optional[int] = ..., contiguous: bool = ..., device: _Optional[str] = ..., size_bytes: _Optional[int] = ..., storage_bytes: _Optional[int] = ..., mapped: bool = ...) -> None: ...
