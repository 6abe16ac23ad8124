"""The package's ctypes declarations are those of ckpt.h."""

import ctypes
import runpy
import subprocess
from pathlib import Path

import pytest

from ckptd._native import abi
from support import CHECKOUT

GENERATOR = runpy.run_path(str(CHECKOUT / "tools/python_abi.py"))
HEADER = GENERATOR["HEADER"].read_text()
translate = GENERATOR["translate"]

# A mistake of each kind, and whether it changes a layout or a value.
CHANGES = {
    "field added": ("  int64_t must_resume;", "  int64_t must_resume;\n  int64_t more;", True),
    "field order": ("tensors;\n  uint64_t blobs;", "blobs;\n  uint64_t tensors;", True),
    "field size": ("int32_t pinned;", "int8_t pinned;", True),
    "field type": ("double seconds; ", "int64_t seconds; ", False),
    "enum value": ("CKPT_DURABLE = 2", "CKPT_DURABLE = 3", True),
    "flag": ("CKPT_VIEW_COPY 16u", "CKPT_VIEW_COPY 32u", True),
    "argument": ("ckpt_find(ckpt_run* run, int64_t", "ckpt_find(ckpt_run* run, int32_t", False),
    "result": ("int ckpt_save_reached", "int64_t ckpt_save_reached", False),
    "callback": ("uint64_t bytes_done, ", "", False),
}


def compiler_errors(header):
    """The compiler's own check of every size, offset and constant, which needs no generator."""
    claims = []
    for name, value in vars(abi).items():
        if isinstance(value, int):
            claims.append(f"CKPT_{name} == {value}")
        elif isinstance(value, type) and issubclass(value, ctypes.Structure) and name != "Sized":
            struct = "ckpt" + "".join(f"_{c.lower()}" if c.isupper() else c for c in name)
            claims.append(f"sizeof({struct}) == {ctypes.sizeof(value)}")
            for field, kind in value._fields_:
                claims.append(f"offsetof({struct}, {field}) == {getattr(value, field).offset}")
                claims.append(f"sizeof((({struct}*)0)->{field}) == {ctypes.sizeof(kind)}")
    source = header + "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    command = ["gcc", "-fsyntax-only", "-x", "c", "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True).stderr


def test_the_declarations_are_up_to_date():
    assert Path(abi.__file__).read_text() == translate(HEADER), "run python3 tools/python_abi.py"
    assert len(abi.FUNCTIONS) == HEADER.count("\nCKPT_API ")


def test_the_compiler_lays_the_structs_out_as_ctypes_does():
    assert compiler_errors(HEADER) == ""


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_header_is_noticed(change):
    old, new, compiler_notices = CHANGES[change]
    changed = HEADER.replace(old, new, 1)
    assert translate(changed) != translate(HEADER)
    assert ("static assertion failed" in compiler_errors(changed)) == compiler_notices


@pytest.mark.parametrize(
    "declaration",
    [
        "typedef union ckpt_either { int one; double other; } ckpt_either;",
        "typedef enum ckpt_counted { CKPT_FIRST, CKPT_SECOND } ckpt_counted;",
        "typedef struct ckpt_bits { int one : 1; } ckpt_bits;",
        "CKPT_API float ckpt_share(void);",
        "#define CKPT_LARGE (1 << 20)",
    ],
)
def test_the_generator_refuses_what_it_does_not_understand(declaration):
    with pytest.raises(ValueError, match="cannot translate"):
        translate(f"{HEADER}\n{declaration}\n")
