"""Texts and pairs that tokenizers tend to get wrong, to compare with Python's `tokenizers`."""

# ruff: noqa: RUF001

PLAIN = [
    "The ferry leaves at a quarter past six.",
    "How do I get a refund for a damaged parcel?",
    "She said, \"It's not that I can't; I'd just rather we didn't.\"",
    "I'M SURE THEY'LL SAY WE'VE WON, 'tis 'sposed to be ''s and '''ll",
    "Antidisestablishmentarianism and pneumonoultramicroscopicsilicovolcanoconiosis",
    "3.14159 + 1,000,000 = 1000003.14159 on 2031-12-31 at 23:59:60, or ½ of x² and Ⅻ",
    "https://example.com/a_b/c-d?e=f&g=%20h#i someone@example.org",
    "def area(r):\n\tif r < 0:\n\t\traise ValueError(r)\n\n    return 3.14 * r ** 2  \r\n",
    "camelCaseName snake_case_name kebab-case-name ##hash ## # ▁marked ▁▁ Ġspace",
    "do not . ? ! , ' n't 'm 's 've 're",
]

SPACES = [
    "",
    " ",
    "   ",
    "\n",
    "\r\n\r\n",
    "\t \t",
    " leading",
    "trailing ",
    "  both  ends  ",
    "a \n b\n\n  c \r\n\td",
    "no\u00a0break\u2009thin\u3000wide\u2028line\u2029paragraph\u0085next\u1680ogham",
    "zero\u200bwidth\u200cnon\u200djoiner\u2060word\ufeffmark\u00adsoft",
]

CONTROLS = [
    "\0",
    "before\0after",
    "\0\0 \0a\0",
    "".join(map(chr, range(0x20))),
    "".join(map(chr, range(0x7F, 0xA1))),
    "bell\a escape\x1b[31m red\x1b[0m delete\x7f",
    "replacement \ufffd private \ue000 \U000f0000 unassigned \u0378 last \uffff \U0010ffff",
    "\u202eright to left\u202c \u200e\u200f",
]

SCRIPTS = [
    "Größere Straßen führen über die Brücke, ẞ.",
    "L'été dernier, Noël a goûté des crêpes à Besançon.",
    "İstanbul'da ılık bir ILIK İğne",
    "Tôi muốn một tách cà phê sữa đá.",
    "Ο ΟΔΥΣΣΕΥΣ έφτασε στην Ιθάκη, ΐ ς.",
    "Поезд отправляется в шесть часов, ёж и йод.",
    "הרכבת יוצאת בשֵׁשׁ בבוקר",
    "يغادر القطارُ في الساعة ٦ صباحًا ﷺ ﻻ",
    "रेलगाड़ी छह बजे स्टेशन से निकलती है। क्षत्रिय",
    "ரயில் ஆறு மணிக்குப் புறப்படும்",
    "ট্রেন ছয়টায় ছাড়ে",
    "รถไฟออกตอนหกโมงเช้า น้ำ",
    "列车早上六点出发。請勿遲到！𠀀𪚥",
    "電車は朝６時に出発します。ｶﾞｲﾄﾞ・パン",
    "기차는 여섯 시에 출발합니다 ㅋㅋ ㄱㅏ \u1112\u1161\u11ab",
    "ባቡሩ ስድስት ሰዓት ላይ ይነሳል",
    "მატარებელი ექვსზე գնացքը",
    "mixed中文andрусскийandعربي123",
]

MARKS = [
    "caf\u00e9 cafe\u0301",
    "\u0301 starts with an accent",
    "a\u0323\u0307 a\u0307\u0323 q\u0301\0\u0323",
    "Z" + "\u0351\u036b\u0343\u0321\u032b" * 8 + "algo",
    "ﬁnal ﬄ ǅ Ω Å ™ ㎏ ㈱ ① ｆｕｌｌ 𝐛𝐨𝐥𝐝 … ¨ ´",
]

EMOJI = [
    "🙂",
    "good👍🏽job 🎉🎉🎉",
    "👩\u200d👩\u200d👧\u200d👦 family",
    "🇳🇿🇧🇷🇯 flags",
    "❤\ufe0f ❤ 1\ufe0f\u20e3 ©\ufe0f 🫠",
]

SPECIAL_TOKENS = [
    "[CLS] already wrapped [SEP]",
    "The capital is [MASK].",
    "[PAD][UNK][MASK][mask] [ MASK ] [[SEP]]",
    "<s>already wrapped</s>",
    "The capital is <mask>.",
    "a  <mask>  b\n<mask><mask> <MASK>",
    "<pad> <unk><unk>? </s></s> <<s>> <s",
    "one<|endoftext|>two <|endoftext|> <|endoftext",
    "<|im_start|>user\nHello<|im_end|>\n",
    "The <extra_id_0> walks in <extra_id_1><extra_id_10> <extra_id_100>",
    "＜s＞ ＜unk＞ ［MASK］",
]

LONG = [
    "a" * 100,
    "a" * 101,
    "é" * 101,
    "z" * 5000,
    " " * 5000 + "end",
    "start" + "\n" * 5000,
    "!" * 3000,
    "7" * 3000,
    "山川" * 1500,
    "🙂" * 1200,
    " ".join(PLAIN) * 12,
    "".join(SCRIPTS + EMOJI + MARKS + SPECIAL_TOKENS) * 3,
]

TEXTS = PLAIN + SPACES + CONTROLS + SCRIPTS + MARKS + EMOJI + SPECIAL_TOKENS + LONG

PAIRS = [
    ("", ""),
    ("", "only the second"),
    ("only the first", ""),
    (" ", "\n"),
    ("[SEP]", "</s>"),
    # Truncation gives an odd token to the longer text, and to the second in a tie.
    ("one " * 40, "two " * 40),
    ("one " * 41, "two " * 40),
    ("one " * 40, "two " * 41),
    ("one " * 3001, "two " * 3000),
    # The text with more bytes has fewer tokens.
    ("information " * 300, "a " * 400),
    ("a " * 400, "information " * 300),
    ("short", "long " * 600),
    ("long " * 600, "short"),
    *zip(TEXTS, TEXTS[7:] + TEXTS[:7], strict=True),
]
