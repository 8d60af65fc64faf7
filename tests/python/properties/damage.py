"""Ways to damage a file. Most keep enough of it whole to get past the first checks."""

import io
import re
import zipfile

from properties.models import npz_file

NUMBERS = [0, 1, 2, 3, 9, 17, 32, 255] + [
    2**bits + nudge for bits in (16, 31, 32, 40, 59, 61, 63, 64) for nudge in (-1, 0)
]
WORDS = [b"", b"null", b"-1", b"1e999", b"[[[[", b"F4", b"BOOL", b"O", b"True", b"\\u0000", b".."]


def damage(rng, content):
    ways = [cut, flip, splice, overwrite_number, overwrite_number, rewrite_text, rewrite_text]
    if content.startswith(b"PK") and rng.random() < 0.3:
        return damage_member(rng, content)
    for _ in range(rng.choice([1, 1, 2, 4])):
        content = content and rng.choice(ways)(rng, content)
    return content


def cut(rng, content):
    return content[: rng.randrange(len(content))]


def flip(rng, content):
    at = rng.randrange(len(content))
    return content[:at] + bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :]


def splice(rng, content):
    """Drops a few bytes, or repeats them."""
    at = rng.randrange(len(content))
    return content[:at] + content[max(at + rng.randrange(-16, 17), 0) :]


def overwrite_number(rng, content):
    """Aims at what looks like a small little-endian count, size or offset."""
    places = [found.start() for found in re.finditer(rb"[^\0]\0", content)]
    at, width = rng.choice(places or [0]), rng.choice([2, 4, 8, 8])
    number = rng.choice(NUMBERS) % 256**width
    return content[:at] + number.to_bytes(width, "little") + content[at + width :]


def rewrite_text(rng, content):
    """Replaces a number or a word in a text header, and mends the header's length."""
    length = header_length_field(content)
    size = int.from_bytes(content[length], "little") if length.stop else len(content)
    text, rest = content[length.stop :][:size], content[length.stop :][size:]
    pattern = rng.choice([rb"(?<![\w.])\d+", rb"(?<![\w.])\d+", rb"\w+"])
    tokens = list(re.finditer(pattern, text))
    for token in reversed([token for token in tokens if rng.random() < 1.5 / len(tokens)]):
        new = b"%d" % rng.choice(NUMBERS) if token[0].isdigit() else rng.choice(WORDS)
        text = text[: token.start()] + new + text[token.end() :]
    mended = len(text).to_bytes(8, "little")[: length.stop - length.start]
    return content[: length.start] + mended + text + rest


def header_length_field(content):
    if content.startswith(b"\x93NUMPY"):
        return slice(8, 10 if content[6:7] == b"\x01" else 12)
    return slice(0, 8 if content[4:9] == b"\0\0\0\0{" else 0)


def damage_member(rng, content):
    """Leaves a sound archive, with the right checksums, around a damaged array."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name.removesuffix(".npy"): archive.read(name) for name in archive.namelist()}
        compression = archive.infolist()[0].compress_type
    name = rng.choice(list(members))
    return npz_file(members | {name: damage(rng, members[name])}, compression)
