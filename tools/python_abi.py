"""Writes the Python package's ctypes declarations from ckpt.h. Run it after changing the header.

It knows only the C that the header uses, and refuses a declaration that it does not understand.
tests/python/library/test_abi.py fails while the written file is out of date.
"""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HEADER = ROOT / "client/include/ckpt/ckpt.h"
OUTPUT = ROOT / "client/python/ckptd/_native/abi.py"

LINE_LENGTH = 100
PREAMBLE = '''"""ckpt.h, for ctypes. Do not edit it: tools/python_abi.py writes it."""

import ctypes as c
from typing import Any, ClassVar


class Sized(c.Structure):
    """A struct that starts with its own size."""

    _fields_: ClassVar[Any] = (("struct_size", c.c_size_t),)

    def __init__(self, **fields: Any) -> None:
        super().__init__(struct_size=c.sizeof(self), **fields)
'''
BUILT_IN = {
    "void": "None",
    "void*": "c.c_void_p",
    "char*": "c.c_char_p",
    **{name: f"c.c_{name}" for name in ("int", "double", "size_t")},
    **{f"{u}int{bits}_t": f"c.c_{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)},
}
CALLBACK = r"(.+?) ?\(\*(\w+)\) ?\((.*)\)"


def class_name(name: str) -> str:
    return name.removeprefix("ckpt_").title().replace("_", "")


def wrap(opening: str, items: list[str], closing: str, indent: str = "") -> str:
    """On one line if that fits, as `ruff format` has it."""
    line = f"{indent}{opening}{', '.join(items)}{closing}"
    if len(line) <= LINE_LENGTH:
        return line
    return "\n".join([indent + opening, *(f"{indent}    {i}," for i in items), indent + closing])


def split_parameters(text: str) -> list[str]:
    return [] if text == "void" else re.split(r", (?![^(]*\))", text)


def statements(header: str) -> list[str]:
    """Each declaration and each #define of a value, on one line and with no comments."""
    text = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)
    text = re.sub(r"#ifdef __cplusplus.*?#endif", "", text, flags=re.DOTALL)
    text = re.sub(r"^#(include|ifndef|endif|define CKPT_(API|CKPT_H_)\b).*", "", text, flags=re.M)
    text = re.sub(r"^(#.*)", r"\1;", text, flags=re.MULTILINE)
    text = " ".join(re.sub(r"\bconst\b", "", text).split())
    return [one.strip() for one in re.split(r";(?![^{]*})", text) if one.strip()]


class Translator:
    def __init__(self) -> None:
        self._types = dict(BUILT_IN)  # From C's name to Python's.
        self._constants: list[str] = []
        self._definitions: list[str] = []
        self._functions: list[str] = []

    def add(self, statement: str) -> None:
        if found := re.fullmatch(r"#define CKPT_(\w+) \(?(-?(?:0|[1-9]\d*))u?\)?", statement):
            self._constants.append(f"{found[1]} = {found[2]}")
        elif found := re.fullmatch(r"typedef enum (\w+) {(.*)} \1", statement):
            self._add_enum(found[1], found[2])
        elif found := re.fullmatch(r"typedef struct (\w+) \1", statement):
            self._types[found[1] + "*"] = "c.c_void_p"  # A handle.
        elif found := re.fullmatch(r"typedef struct (\w+) {(.*)} \1", statement):
            self._add_struct(found[1], found[2])
        elif found := re.fullmatch("typedef " + CALLBACK, statement):
            self._types[found[2]] = self._add_callback(class_name(found[2]), found[1], found[3])
        elif found := re.fullmatch(r"CKPT_API (\S+) (\w+) ?\((.*)\)", statement):
            types = self._signature(found[1], found[3], found[2])
            self._functions.append(wrap(f'"{found[2]}": [', types, "],", "    "))
        else:
            raise ValueError(f"cannot translate: {statement}")

    def module(self) -> str:
        functions = [
            "# The result's type, and then the arguments' types.",
            "FUNCTIONS: dict[str, list[Any]] = {",
            *self._functions,
            "}\n",
        ]
        parts = ["\n".join(self._constants), *self._definitions, "\n".join(functions)]
        return "\n\n\n".join([PREAMBLE.rstrip(), *parts])

    def _add_enum(self, name: str, body: str) -> None:
        self._types[name] = "c.c_int"
        for member in filter(None, map(str.strip, body.split(","))):
            if not (found := re.fullmatch(r"CKPT_(\w+ = -?(0|[1-9]\d*))", member)):
                raise ValueError(f"cannot translate: {member}")
            self._constants.append(found[1])

    def _add_struct(self, name: str, body: str) -> None:
        fields = [self._declaration(one.strip(), name) for one in body.split(";")[:-1]]
        sized = fields[0] == ("struct_size", "c.c_size_t")
        lines = [f"class {class_name(name)}({'Sized' if sized else 'c.Structure'}):"]
        pairs = [f'("{field}", {kind}),' for field, kind in fields[sized:]]
        if len(pairs) == 1:
            lines.append(f"    _fields_ = ({pairs[0]})")
        else:
            lines += ["    _fields_ = (", *(f"        {pair}" for pair in pairs), "    )"]
        self._definitions.append("\n".join(lines))
        self._types[name] = class_name(name)

    def _add_callback(self, name: str, result: str, parameters: str) -> str:
        types = self._signature(result, parameters, name)
        self._definitions.append(wrap(f"{name} = c.CFUNCTYPE(", types, ")"))
        return name

    def _signature(self, result: str, parameters: str, owner: str) -> list[str]:
        arguments = [self._declaration(one.strip(), owner) for one in split_parameters(parameters)]
        return [self._type(result), *(kind for _, kind in arguments)]

    def _declaration(self, text: str, owner: str) -> tuple[str, str]:
        """The name and the type of a field or a parameter of `owner`."""
        if found := re.fullmatch(CALLBACK, text):
            name = class_name(f"{owner}_{found[2]}_fn")
            return found[2], self._add_callback(name, found[1], found[3])
        if found := re.fullmatch(r"(\S+) (\w+)(?:\[(\d+)\])?", text):
            return found[2], self._type(found[1]) + (f" * {found[3]}" if found[3] else "")
        raise ValueError(f"cannot translate: {text}")

    def _type(self, name: str) -> str:
        if name in self._types:
            return self._types[name]
        if name.endswith("*"):
            return f"c.POINTER({self._type(name[:-1])})"
        raise ValueError(f"cannot translate: the type {name}")


def translate(header: str) -> str:
    translator = Translator()
    for statement in statements(header):
        translator.add(statement)
    return translator.module()


if __name__ == "__main__":
    OUTPUT.write_text(translate(HEADER.read_text()))
