"""Generates picture files of every kind that the server decodes, and what Pillow makes of them.

Each list holds `(name, bytes, largest allowed difference)`, where the difference is from `upright`.
"""

import io
import struct
import zlib
from importlib.util import find_spec
from pathlib import Path

import numpy as np

ORIENTATION_TAG = 0x0112
# Each pass's first column, first row, and steps between columns and between rows.
ADAM7 = [
    (0, 0, 8, 8),
    (4, 0, 8, 8),
    (0, 4, 4, 8),
    (2, 0, 4, 4),
    (0, 2, 2, 4),
    (1, 0, 2, 2),
    (0, 1, 1, 2),
]
# Widths and heights, on both sides of a block's edge.
SIZES = [(1, 1), (2, 3), (4, 4), (5, 17), (16, 16), (33, 2), (67, 45), (130, 98)]


def upright(file):
    """The picture as Pillow gives it: upright and in RGB."""
    from PIL import Image, ImageOps

    return ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")


def picture_files():
    """Every generated file that must decode."""
    return jpeg_files() + png_files() + webp_files() + orientation_files()


def drawing(width=67, height=45, mode="RGB", seed=0):
    """Gradients, hard edges and noise, with no symmetry."""
    from PIL import Image

    random = np.random.default_rng([seed, width, height])
    y, x = np.mgrid[:height, :width]
    channels = [
        x * 255 // width,
        y * 255 // height,
        (x // 5 + y // 7) % 2 * 255,
        (x + 2 * y) * 5 % 256,
    ]
    pixels = np.stack(channels, axis=-1) + random.integers(-30, 30, (height, width, 4))
    pixels = pixels.clip(0, 255).astype(np.uint8).tobytes()
    if mode == "CMYK":
        return Image.frombytes(mode, (width, height), pixels)
    picture = Image.frombytes("RGBA", (width, height), pixels)
    return picture if mode == "RGBA" else picture.convert(mode)


def saved(picture, file_format, **options):
    file = io.BytesIO()
    picture.save(file, file_format, **options)
    return file.getvalue()


def jpeg_files():
    files = {}
    for width, height in SIZES:
        for coding, options in {"baseline": {}, "progressive": {"progressive": True}}.items():
            kind = f"{coding} {width}x{height}"
            for sampling in ["4:4:4", "4:2:2", "4:2:0"]:
                files[f"{sampling} {kind}"] = saved(
                    drawing(width, height), "JPEG", subsampling=sampling, **options
                )
            for name, factors in {"4:4:0": (1, 2), "4:1:1": (4, 1), "1x4": (1, 4)}.items():
                files[f"{name} {kind}"] = jpeg_with_sampling(width, height, *factors, **options)
            files[f"grey {kind}"] = saved(drawing(width, height, "L"), "JPEG", **options)
            files[f"RGB {kind}"] = saved(drawing(width, height), "JPEG", keep_rgb=True, **options)
            for sampling in ["4:4:4", "4:2:0"]:
                cmyk = saved(
                    drawing(width, height, "CMYK"), "JPEG", subsampling=sampling, **options
                )
                files[f"CMYK {sampling} {kind}"] = cmyk
                # This byte of Adobe's segment says what the components mean.
                files[f"YCCK {sampling} {kind}"] = patched(cmyk, cmyk.index(b"Adobe") + 11, b"\2")
            files[f"restarts {kind}"] = saved(
                drawing(width, height), "JPEG", restart_marker_blocks=3, **options
            )
    for quality in [1, 50, 100]:
        files[f"quality {quality}"] = saved(drawing(), "JPEG", quality=quality, optimize=True)
    plain = saved(drawing(), "JPEG")
    tables = plain.index(b"\xff\xdb")
    files["grey with sampling factors"] = saved(drawing(mode="L"), "JPEG", subsampling="4:2:0")
    files["16-bit tables"] = saved(drawing(), "JPEG", qtables=[[8] * 32 + [300] * 32] * 2)
    files["CMYK without Adobe's segment"] = saved(drawing(mode="CMYK"), "JPEG").replace(
        b"Adobe", b"Other"
    )
    files["colour profile"] = saved(drawing(), "JPEG", icc_profile=bytes(200_000))
    files["comment"] = saved(drawing(), "JPEG", comment=b"\xff\xd9\xff\xc0")
    files["trailing bytes"] = plain + b"\xff\xd8 and a video" * 10
    files["stray bytes between segments"] = plain[:tables] + b"stray\0\0\0" + plain[tables:]
    files["fill bytes between segments"] = plain[:tables] + b"\xff" * 9 + plain[tables:]
    files["no Huffman tables"] = (
        plain[: plain.index(b"\xff\xc4")] + plain[plain.index(b"\xff\xda") :]
    )
    progressive = saved(drawing(), "JPEG", progressive=True)
    for coding, file in {"baseline": plain, "progressive": progressive}.items():
        files[f"padding before the end {coding}"] = file[:-2] + bytes(40) + file[-2:]
    files["MPO"] = saved(drawing(), "MPO", save_all=True, append_images=[drawing(20, 30)])
    return [(f"jpeg {name}", file, 0) for name, file in files.items()]


def jpeg_with_sampling(width, height, across, down, **options):
    """Pillow cannot write these factors, so this relabels a file with the same number of blocks."""
    columns = -(-width // (8 * across))
    rows = -(-height // (8 * down))
    sampling, unit_height = ("4:2:2", 8) if across * down == 2 else ("4:2:0", 16)
    if options.get("progressive"):
        # A scan of one component leaves out the blocks that only pad a unit, so there must be none.
        width = max(width, 8 * (columns * across - 1) + 1)
        height = max(height, 8 * (rows * down - 1) + 1)
    file = saved(drawing(16 * columns, unit_height * rows), "JPEG", subsampling=sampling, **options)
    frame = file.index(b"\xff\xc2" if options.get("progressive") else b"\xff\xc0")
    return patched(file, frame + 5, struct.pack(">HHBBB", height, width, 3, 1, across << 4 | down))


def patched(file, offset, replacement):
    return file[:offset] + replacement + file[offset + len(replacement) :]


def png_chunk(kind, content):
    return (
        struct.pack(">I", len(content))
        + kind
        + content
        + struct.pack(">I", zlib.crc32(kind + content))
    )


def random_png(width, height, colour_type, bits, interlaced=False, before=b"", after=b""):
    """Random rows under random filters, with further chunks `before` and `after` them."""
    random = np.random.default_rng([width, height, colour_type, bits])
    samples = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[colour_type]
    rows = b""
    for left, top, x_step, y_step in ADAM7 if interlaced else [(0, 0, 1, 1)]:
        if columns := len(range(left, width, x_step)):
            for _ in range(top, height, y_step):
                rows += bytes([random.integers(5)]) + random.bytes(
                    -(-columns * samples * bits // 8)
                )
    data = zlib.compress(rows)
    return b"".join(
        [
            b"\x89PNG\r\n\x1a\n",
            png_chunk(
                b"IHDR", struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, interlaced)
            ),
            png_chunk(b"PLTE", random.bytes(3 * min(2**bits, 200))) if colour_type == 3 else b"",
            before,
            *(png_chunk(b"IDAT", data[at : at + 1000]) for at in range(0, len(data), 1000)),
            after,
            png_chunk(b"IEND", b""),
        ]
    )


def png_files():
    from PIL import Image

    kinds = {
        "grey": (0, [1, 2, 4, 8, 16]),
        "RGB": (2, [8, 16]),
        "palette": (3, [1, 2, 4, 8]),
        "grey and alpha": (4, [8, 16]),
        "RGBA": (6, [8, 16]),
    }
    files = {}
    for name, (colour_type, depths) in kinds.items():
        for bits in depths:
            for width, height in [(1, 1), (2, 3), (5, 17), (67, 45)]:
                kind = f"{name} {bits}-bit {width}x{height}"
                files[kind] = random_png(width, height, colour_type, bits)
                files[f"interlaced {kind}"] = random_png(
                    width, height, colour_type, bits, interlaced=True
                )
    for name, transparent in {
        "grey": b"\0\7",
        "RGB": b"\0\1\0\2\0\3",
        "palette": bytes(range(100)),
    }.items():
        files[f"tRNS {name}"] = random_png(
            67, 45, kinds[name][0], 8, before=png_chunk(b"tRNS", transparent)
        )
    for mode in ["1", "L", "LA", "P", "RGB", "RGBA"]:
        files[f"Pillow's {mode}"] = saved(drawing(mode=mode), "PNG")
    dark = np.arange(600, dtype=np.uint16).reshape(20, 30)
    files["grey 16-bit around 255"] = saved(Image.fromarray(dark), "PNG")
    files["gamma"] = random_png(67, 45, 2, 8, before=png_chunk(b"gAMA", struct.pack(">I", 100_000)))
    files["trailing bytes"] = files["gamma"] + b"more" * 10
    files["no IEND"] = files["gamma"][:-12]
    frames = {
        "save_all": True,
        "append_images": [drawing(mode="RGBA", seed=seed) for seed in (1, 2)],
    }
    files["animated"] = saved(drawing(mode="RGBA"), "PNG", blend=1, **frames)
    files["animated with a still"] = saved(
        drawing(mode="RGBA"), "PNG", default_image=True, **frames
    )
    return [(f"png {name}", file, 0) for name, file in files.items()]


def webp_files():
    files = {}
    for coding, options in {"lossy": {}, "lossless": {"lossless": True, "exact": True}}.items():
        for mode in ["RGB", "RGBA"]:
            for width, height in SIZES:
                files[f"{coding} {mode} {width}x{height}"] = saved(
                    drawing(width, height, mode), "WEBP", **options
                )
            frames = {"save_all": True, "append_images": [drawing(mode=mode, seed=1)]}
            files[f"animated {coding} {mode}"] = saved(
                drawing(mode=mode), "WEBP", **frames, **options
            )
        # The encoder crops a frame's transparent border.
        inset = drawing(mode="RGBA").crop((-10, -6, 80, 60))
        frames = {
            "save_all": True,
            "append_images": [drawing(*inset.size, "RGBA")],
            "background": (9, 99, 199, 255),
        }
        files[f"animated {coding} with a small first frame"] = saved(
            inset, "WEBP", **frames, **options
        )
    for quality in [0, 30, 100]:
        files[f"lossy quality {quality}"] = saved(drawing(130, 98), "WEBP", quality=quality)
    for colours in [2, 4, 16, 200]:
        files[f"lossless {colours} colours"] = saved(
            drawing().quantize(colours), "WEBP", lossless=True
        )
    files["trailing bytes"] = saved(drawing(), "WEBP") + b"more" * 10
    return [(f"webp {name}", file, 0) for name, file in files.items()]


def exif(code, order="<", value_type="H"):
    """EXIF with an orientation after another tag, as a SHORT ("H") or a LONG ("I")."""
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, 2)
    make = struct.pack(f"{order}HHI4s", 0x010F, 2, 4, b"abc")
    tag = struct.pack(
        f"{order}HHI{value_type}", ORIENTATION_TAG, {"H": 3, "I": 4}[value_type], 1, code
    )
    return b"Exif\0\0" + head + make + tag.ljust(12, b"\0") + bytes(4)


def orientation_files():
    attribute = b'<rdf:Description tiff:Orientation="6"/>'
    element = b"<rdf:Description><tiff:Orientation>7</tiff:Orientation></rdf:Description>"
    files = {}
    for file_format in ["JPEG", "PNG", "WEBP"]:
        name = f"{file_format.lower()} orientation"
        for code in range(10):
            for order, endian in {"<": "little", ">": "big"}.items():
                files[f"{name} {code} {endian}-endian"] = saved(
                    drawing(), file_format, exif=exif(code, order)
                )
        files[f"{name} as a LONG"] = saved(drawing(), file_format, exif=exif(8, ">", "I"))
    for file_format in ["JPEG", "WEBP"]:
        name = f"{file_format.lower()} orientation"
        files[f"{name} in an XMP attribute"] = saved(drawing(), file_format, xmp=attribute)
        files[f"{name} in an XMP element"] = saved(drawing(), file_format, xmp=element)
        files[f"{name} in EXIF and XMP"] = saved(
            drawing(), file_format, exif=exif(1), xmp=attribute
        )
    files["jpeg orientation in damaged EXIF"] = saved(drawing(), "JPEG", exif=b"Exif\0\0nonsense")
    profile = f"\nexif\n{len(exif(6)):8}\n{exif(6).hex()}\n".encode()
    chunks = {
        "eXIf": png_chunk(b"eXIf", exif(5)[6:]),
        "XMP": png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + attribute),
        "compressed XMP": png_chunk(
            b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(element)
        ),
        "a raw profile": png_chunk(b"tEXt", b"Raw profile type exif\0" + profile),
        "a compressed raw profile": png_chunk(
            b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(profile)
        ),
    }
    for name, chunk in chunks.items():
        files[f"png orientation in {name} before the rows"] = random_png(9, 5, 2, 8, before=chunk)
        files[f"png orientation in {name} after the rows"] = random_png(9, 5, 2, 8, after=chunk)
    return [(name, file, 0) for name, file in files.items()]


def photographs():
    """The sample photographs of matplotlib and scikit-learn, where those are installed."""
    folders = {"matplotlib": "mpl-data/sample_data", "sklearn": "datasets/images"}
    files = []
    for package, folder in folders.items():
        if spec := find_spec(package):
            for path in sorted((Path(spec.origin).parent / folder).iterdir()):
                if path.suffix in (".jpg", ".png"):
                    files.append((f"photograph {path.name}", path.read_bytes(), 0))
    return files
