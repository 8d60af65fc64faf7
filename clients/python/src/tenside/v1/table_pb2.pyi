# mypy: ignore-errors
from tenside.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ColumnIndex(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    COLUMN_INDEX_UNSPECIFIED: _ClassVar[ColumnIndex]
    COLUMN_INDEX_BITS: _ClassVar[ColumnIndex]

class Metric(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    METRIC_UNSPECIFIED: _ClassVar[Metric]
    METRIC_DOT: _ClassVar[Metric]
    METRIC_COSINE: _ClassVar[Metric]
    METRIC_L2: _ClassVar[Metric]
COLUMN_INDEX_UNSPECIFIED: ColumnIndex
COLUMN_INDEX_BITS: ColumnIndex
METRIC_UNSPECIFIED: Metric
METRIC_DOT: Metric
METRIC_COSINE: Metric
METRIC_L2: Metric

class Column(_message.Message):
    __slots__ = ("name", "dtype", "shape", "index")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: _tensor_pb2.Dtype
    shape: _containers.RepeatedScalarFieldContainer[int]
    index: ColumnIndex
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[_Union[_tensor_pb2.Dtype, str]] = ..., shape: _Optional[_Iterable[int]] = ..., index: _Optional[_Union[ColumnIndex, str]] = ...) -> None: ...

class TableHandle(_message.Message):
    __slots__ = ("name", "version", "key_dtype", "columns", "row_count", "storage_bytes", "is_optimizing")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    KEY_DTYPE_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    ROW_COUNT_FIELD_NUMBER: _ClassVar[int]
    STORAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    IS_OPTIMIZING_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    key_dtype: _tensor_pb2.Dtype
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    row_count: int
    storage_bytes: int
    is_optimizing: bool
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., key_dtype: _Optional[_Union[_tensor_pb2.Dtype, str]] = ..., columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., row_count: _Optional[int] = ..., storage_bytes: _Optional[int] = ..., is_optimizing: bool = ...) -> None: ...

class TableColumn(_message.Message):
    __slots__ = ("table", "column", "start", "stop")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    table: str
    column: str
    start: int
    stop: int
    def __init__(self, table: _Optional[str] = ..., column: _Optional[str] = ..., start: _Optional[int] = ..., stop: _Optional[int] = ...) -> None: ...

class TableCount(_message.Message):
    __slots__ = ("table",)
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: str
    def __init__(self, table: _Optional[str] = ...) -> None: ...

class TableGet(_message.Message):
    __slots__ = ("table", "keys", "columns", "skip_missing")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    SKIP_MISSING_FIELD_NUMBER: _ClassVar[int]
    table: str
    keys: str
    columns: _containers.RepeatedScalarFieldContainer[str]
    skip_missing: bool
    def __init__(self, table: _Optional[str] = ..., keys: _Optional[str] = ..., columns: _Optional[_Iterable[str]] = ..., skip_missing: bool = ...) -> None: ...

class TableSearch(_message.Message):
    __slots__ = ("table", "column", "queries", "k", "dynamic_k", "metric", "where", "approximate")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_K_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    APPROXIMATE_FIELD_NUMBER: _ClassVar[int]
    table: str
    column: str
    queries: str
    k: int
    dynamic_k: str
    metric: Metric
    where: str
    approximate: bool
    def __init__(self, table: _Optional[str] = ..., column: _Optional[str] = ..., queries: _Optional[str] = ..., k: _Optional[int] = ..., dynamic_k: _Optional[str] = ..., metric: _Optional[_Union[Metric, str]] = ..., where: _Optional[str] = ..., approximate: bool = ...) -> None: ...

class TableUpsert(_message.Message):
    __slots__ = ("table", "columns")
    class ColumnsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TABLE_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    table: str
    columns: _containers.ScalarMap[str, str]
    def __init__(self, table: _Optional[str] = ..., columns: _Optional[_Mapping[str, str]] = ...) -> None: ...

class TableDelete(_message.Message):
    __slots__ = ("table", "keys")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    table: str
    keys: str
    def __init__(self, table: _Optional[str] = ..., keys: _Optional[str] = ...) -> None: ...

class RowFilter(_message.Message):
    __slots__ = ("column", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "any_of")
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    EQUAL_FIELD_NUMBER: _ClassVar[int]
    NOT_EQUAL_FIELD_NUMBER: _ClassVar[int]
    LESS_FIELD_NUMBER: _ClassVar[int]
    LESS_EQUAL_FIELD_NUMBER: _ClassVar[int]
    GREATER_FIELD_NUMBER: _ClassVar[int]
    GREATER_EQUAL_FIELD_NUMBER: _ClassVar[int]
    ANY_OF_FIELD_NUMBER: _ClassVar[int]
    column: str
    equal: _tensor_pb2.TensorData
    not_equal: _tensor_pb2.TensorData
    less: _tensor_pb2.TensorData
    less_equal: _tensor_pb2.TensorData
    greater: _tensor_pb2.TensorData
    greater_equal: _tensor_pb2.TensorData
    any_of: _tensor_pb2.TensorData
    def __init__(self, column: _Optional[str] = ..., equal: _Optional[_Union[_tensor_pb2.TensorData, _Mapping]] = ..., not_equal: _Optional[_Union[_tensor_pb2.TensorData, _Mapping]] = ..., less: _Optional[_Union[_tensor_pb2.TensorData, _Mapping]] = ..., less_equal: _Optional[_Union[_tensor_pb2.TensorData, _Mapping]] = ..., greater: _Optional[_Union[_tensor_pb2.TensorData, _Mapping]] = ..., greater_equal: _Optional[_Union[_tensor_pb2.TensorData, _Mapping]] = ..., any_of: _Optional[_Union[_tensor_pb2.TensorData, _Mapping]] = ...) -> None: ...

class CreateTableRequest(_message.Message):
    __slots__ = ("name", "key_dtype", "columns", "copy_of", "replace", "exist_ok", "if_version")
    class IfVersionEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    KEY_DTYPE_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    COPY_OF_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    EXIST_OK_FIELD_NUMBER: _ClassVar[int]
    IF_VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    key_dtype: _tensor_pb2.Dtype
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    copy_of: str
    replace: bool
    exist_ok: bool
    if_version: _containers.ScalarMap[str, int]
    def __init__(self, name: _Optional[str] = ..., key_dtype: _Optional[_Union[_tensor_pb2.Dtype, str]] = ..., columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., copy_of: _Optional[str] = ..., replace: bool = ..., exist_ok: bool = ..., if_version: _Optional[_Mapping[str, int]] = ...) -> None: ...

class CreateTableResponse(_message.Message):
    __slots__ = ("table",)
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: TableHandle
    def __init__(self, table: _Optional[_Union[TableHandle, _Mapping]] = ...) -> None: ...

class GetTableRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class GetTableResponse(_message.Message):
    __slots__ = ("table",)
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: TableHandle
    def __init__(self, table: _Optional[_Union[TableHandle, _Mapping]] = ...) -> None: ...

class UpsertRowsRequest(_message.Message):
    __slots__ = ("table", "columns", "if_version")
    class ColumnsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _tensor_pb2.TensorData
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_tensor_pb2.TensorData, _Mapping]] = ...) -> None: ...
    class IfVersionEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    TABLE_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    IF_VERSION_FIELD_NUMBER: _ClassVar[int]
    table: str
    columns: _containers.MessageMap[str, _tensor_pb2.TensorData]
    if_version: _containers.ScalarMap[str, int]
    def __init__(self, table: _Optional[str] = ..., columns: _Optional[_Mapping[str, _tensor_pb2.TensorData]] = ..., if_version: _Optional[_Mapping[str, int]] = ...) -> None: ...

class UpsertRowsResponse(_message.Message):
    __slots__ = ("table",)
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: TableHandle
    def __init__(self, table: _Optional[_Union[TableHandle, _Mapping]] = ...) -> None: ...

class DeleteRowsRequest(_message.Message):
    __slots__ = ("table", "keys", "if_version")
    class IfVersionEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    TABLE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    IF_VERSION_FIELD_NUMBER: _ClassVar[int]
    table: str
    keys: _tensor_pb2.TensorData
    if_version: _containers.ScalarMap[str, int]
    def __init__(self, table: _Optional[str] = ..., keys: _Optional[_Union[_tensor_pb2.TensorData, _Mapping]] = ..., if_version: _Optional[_Mapping[str, int]] = ...) -> None: ...

class DeleteRowsResponse(_message.Message):
    __slots__ = ("table",)
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: TableHandle
    def __init__(self, table: _Optional[_Union[TableHandle, _Mapping]] = ...) -> None: ...

class GetRowsRequest(_message.Message):
    __slots__ = ("table", "keys", "columns", "skip_missing", "as_values", "max_fetch_bytes")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    SKIP_MISSING_FIELD_NUMBER: _ClassVar[int]
    AS_VALUES_FIELD_NUMBER: _ClassVar[int]
    MAX_FETCH_BYTES_FIELD_NUMBER: _ClassVar[int]
    table: str
    keys: _tensor_pb2.TensorData
    columns: _containers.RepeatedScalarFieldContainer[str]
    skip_missing: bool
    as_values: bool
    max_fetch_bytes: int
    def __init__(self, table: _Optional[str] = ..., keys: _Optional[_Union[_tensor_pb2.TensorData, _Mapping]] = ..., columns: _Optional[_Iterable[str]] = ..., skip_missing: bool = ..., as_values: bool = ..., max_fetch_bytes: _Optional[int] = ...) -> None: ...

class GetRowsResponse(_message.Message):
    __slots__ = ("columns",)
    class ColumnsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _tensor_pb2.TensorData
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_tensor_pb2.TensorData, _Mapping]] = ...) -> None: ...
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.MessageMap[str, _tensor_pb2.TensorData]
    def __init__(self, columns: _Optional[_Mapping[str, _tensor_pb2.TensorData]] = ...) -> None: ...

class CountRowsRequest(_message.Message):
    __slots__ = ("table", "where")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    table: str
    where: _containers.RepeatedCompositeFieldContainer[RowFilter]
    def __init__(self, table: _Optional[str] = ..., where: _Optional[_Iterable[_Union[RowFilter, _Mapping]]] = ...) -> None: ...

class CountRowsResponse(_message.Message):
    __slots__ = ("count",)
    COUNT_FIELD_NUMBER: _ClassVar[int]
    count: int
    def __init__(self, count: _Optional[int] = ...) -> None: ...

class SearchRowsRequest(_message.Message):
    __slots__ = ("table", "column", "queries", "k", "metric", "where", "approximate", "columns", "as_values", "max_fetch_bytes")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    APPROXIMATE_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    AS_VALUES_FIELD_NUMBER: _ClassVar[int]
    MAX_FETCH_BYTES_FIELD_NUMBER: _ClassVar[int]
    table: str
    column: str
    queries: _tensor_pb2.TensorData
    k: int
    metric: Metric
    where: _containers.RepeatedCompositeFieldContainer[RowFilter]
    approximate: bool
    columns: _containers.RepeatedScalarFieldContainer[str]
    as_values: bool
    max_fetch_bytes: int
    def __init__(self, table: _Optional[str] = ..., column: _Optional[str] = ..., queries: _Optional[_Union[_tensor_pb2.TensorData, _Mapping]] = ..., k: _Optional[int] = ..., metric: _Optional[_Union[Metric, str]] = ..., where: _Optional[_Iterable[_Union[RowFilter, _Mapping]]] = ..., approximate: bool = ..., columns: _Optional[_Iterable[str]] = ..., as_values: bool = ..., max_fetch_bytes: _Optional[int] = ...) -> None: ...

class SearchRowsResponse(_message.Message):
    __slots__ = ("keys", "scores", "columns")
    class ColumnsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _tensor_pb2.TensorData
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_tensor_pb2.TensorData, _Mapping]] = ...) -> None: ...
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    keys: _tensor_pb2.TensorData
    scores: _tensor_pb2.TensorData
    columns: _containers.MessageMap[str, _tensor_pb2.TensorData]
    def __init__(self, keys: _Optional[_Union[_tensor_pb2.TensorData, _Mapping]] = ..., scores: _Optional[_Union[_tensor_pb2.TensorData, _Mapping]] = ..., columns: _Optional[_Mapping[str, _tensor_pb2.TensorData]] = ...) -> None: ...
