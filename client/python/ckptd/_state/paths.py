"""How a place in a nested state becomes the name of a tensor or blob."""

import re
from collections.abc import Collection

Key = str | int

RESERVED = ".ckpt/"
PUSHED_LAYOUT = RESERVED + "layout.json"
RANK_TREE = RESERVED + "tree"
SHARED_TREES = RESERVED + "trees/"

_SPECIAL = re.compile("[%/\ud800-\udfff]")


def _percent(text: str) -> str:
    return "".join(f"%{byte:02X}" for byte in text.encode(errors="surrogatepass"))


def segment(key: Key, siblings: Collection[Key] = ()) -> str:
    """One key's part of a path. No two keys of a container get the same."""
    if isinstance(key, int):
        return str(key)
    text = _SPECIAL.sub(lambda match: _percent(match[0]), key)
    if text == RESERVED[:-1] or (text.isascii() and _is_among(text, siblings)):
        return _percent(text[0]) + text[1:]
    return text or "%"


def _is_among(text: str, siblings: Collection[Key]) -> bool:
    """Whether an int key is written as `text`."""
    digits = text.removeprefix("-")
    return (
        digits.isdigit() and len(digits) < 4000 and text == str(int(text)) and int(text) in siblings
    )


def join(path: str, part: str) -> str:
    return f"{path}/{part}" if path else part
