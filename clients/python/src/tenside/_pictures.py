"""The ops that decode JPEG, PNG and WebP files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from tenside._arrays import as_operand_of
from tenside._creation import use_session
from tenside._dtypes import Dtype
from tenside._session import Session
from tenside._tensor import Operand, Size, Tensor, apply_multi_output_op, apply_op, single_rpc

File: TypeAlias = bytes | bytearray | memoryview


class DecodedImages(NamedTuple):
    """What `decode_images` returns. `sizes` has each picture's own upright height and width."""

    pixels: Tensor
    sizes: Tensor


@single_rpc
def decode_image(data: Operand | File, /, *, session: Session | None = None) -> Tensor:
    """The picture in a file's bytes, turned upright, as u8[height, width, 3].

    For local bytes, `session` is as for `zeros`.
    """
    use_session(session)
    return apply_op("decode_image", input=as_operand_of(data, Dtype.string))


def decode_images(
    files: Operand | File | Sequence[File],
    /,
    size: Size | Sequence[Size],
    *,
    fit: Literal["stretch", "crop", "letterbox"] = "stretch",
    resize_to: int | Sequence[int] | None = None,
    filter: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear",
    fill: int = 0,
    session: Session | None = None,
) -> DecodedImages:
    """Decodes a list of files, and brings them to one size: u8[pictures, height, width, 3].

    `size` is a height and a width, or one length for both. "crop" covers that size and keeps the
    centre. With `resize_to` it first resizes the shorter side to that length, or the picture to
    that height and width. "letterbox" fits the picture inside, and pads it with `fill`. The filters
    are Pillow's. For local bytes, `session` is as for `zeros`.
    """
    fields = {"size": size, "fit": fit, "resize_to": resize_to, "filter": filter, "fill": fill}
    return DecodedImages(
        *_decode_images(session, input=as_operand_of(files, Dtype.string), **fields)
    )


@single_rpc
def _decode_images(session: Session | None, **fields: object) -> tuple[Tensor, ...]:
    use_session(session)
    return apply_multi_output_op("decode_images", 2, **fields)
