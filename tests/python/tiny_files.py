"""A tiny tokenizer and plain PNG files, with the right answers, for tests that need no library."""

import json
import struct
import zlib

import numpy as np

SPECIAL = ["[UNK]", "[CLS]", "[SEP]", "[PAD]"]
WORDS = ["the", "ferry", "leaves", "at", "six", "één", "山", "a", "b", "c"]
VOCABULARY = SPECIAL + WORDS
UNK, CLS, SEP, PAD = range(4)


def tokenizer_json(words=WORDS, pad_side="Right"):
    """A tokenizer.json that splits at spaces, and adds special tokens as BERT's does."""

    def template(*parts):
        return [
            {"SpecialToken" if name in SPECIAL else "Sequence": {"id": name, "type_id": type_id}}
            for name, type_id in parts
        ]

    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    single = [("[CLS]", 0), ("A", 0), ("[SEP]", 0)]
    content = {
        "version": "1.0",
        "truncation": None,
        "padding": {
            "strategy": "BatchLongest",
            "direction": pad_side,
            "pad_to_multiple_of": None,
            "pad_id": PAD,
            "pad_type_id": 0,
            "pad_token": "[PAD]",
        },
        "added_tokens": [
            {"id": index, "content": token, "special": True, **flags}
            for index, token in enumerate(SPECIAL)
        ],
        "normalizer": None,
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": template(*single),
            "pair": template(*single, ("B", 1), ("[SEP]", 1)),
            "special_tokens": {
                token: {"id": token, "ids": [SPECIAL.index(token)], "tokens": [token]}
                for token in ("[CLS]", "[SEP]")
            },
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": False},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {token: index for index, token in enumerate(SPECIAL + words)},
        },
    }
    return json.dumps(content)


def write_tokenizer(folder, **options):
    path = folder / "tokenizer.json"
    path.write_text(tokenizer_json(**options))
    return path


def ids_of(text):
    return [VOCABULARY.index(word) if word in VOCABULARY else UNK for word in text.split()]


def encoded(texts, pairs=None, max_length=None, width=None, special=True):
    """The ids, the attention mask and the type ids that the tokenizer gives for lists of texts."""
    rows = []
    for index, text in enumerate(texts):
        first = ids_of(text)
        second = [] if pairs is None else ids_of(pairs[index])
        added = special * (2 if pairs is None else 3)
        first_is_longer = len(first) > len(second)
        while max_length is not None and len(first) + len(second) + added > max_length:
            # In a tie, the text that was longer at the start keeps its token.
            is_tie = len(first) == len(second)
            cuts_first = not first_is_longer if is_tie else len(first) > len(second)
            (first if cuts_first else second).pop()
        if special:
            first = [CLS, *first, SEP]
            second += [] if pairs is None else [SEP]
        rows.append([(token, 1, 0) for token in first] + [(token, 1, 1) for token in second])
    width = width or max(map(len, rows), default=0)
    padded = [row + [(PAD, 0, 0)] * (width - len(row)) for row in rows]
    return tuple(np.array(padded, np.int64).reshape(len(rows), width, 3).transpose(2, 0, 1))


def pixels(height, width, seed=0):
    return np.random.default_rng([seed, height, width]).integers(0, 256, (height, width, 3), "u1")


def png(rgb, claimed_size=None):
    """The file of u8[height, width, 3]. Its header may claim another height and width."""

    def chunk(kind, content):
        checksum = zlib.crc32(kind + content)
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", checksum)

    height, width = claimed_size or rgb.shape[:2]
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rgb))
    chunks = [chunk(b"IHDR", header), chunk(b"IDAT", rows), chunk(b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def resized_size(own, size, fit, resize_to=()):
    """The height and the width that a picture has before it is cropped or padded to `size`."""
    height, width = own
    if fit == "stretch" or len(resize_to) == 2:
        return tuple(resize_to or size)
    if resize_to:
        return tuple(side * resize_to[0] // min(own) for side in own)
    is_taller = height * size[1] > width * size[0]
    if fit == "crop":
        if is_taller:
            return height * size[1] // width, size[1]
        return size[0], width * size[0] // height
    if is_taller:
        return size[0], max(1, (2 * width * size[0] + height) // (2 * height))
    return max(1, (2 * height * size[1] + width) // (2 * width)), size[1]


def centred(rgb, size, fill=0):
    """Crops or pads each axis about its centre. An odd row or column is the last."""
    for axis, length in enumerate(size):
        extra = rgb.shape[axis] - length
        if extra >= 0:
            rgb = rgb.take(range(extra // 2, extra // 2 + length), axis)
        else:
            widths = [(0, 0)] * 3
            widths[axis] = (-extra // 2, -extra - -extra // 2)
            rgb = np.pad(rgb, widths, constant_values=fill)
    return rgb
