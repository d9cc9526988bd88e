"""Today's headers and libraries against the kept headers of each release."""

import re
import shutil
import subprocess

import pytest
from headers import RELEASES, cc, enumerators, evaluate, preprocessed, structs
from program import BUILD, ROOT

BOTH_HEADERS = "#include <nibble.h>\n#include <nibble_io.h>\n"
LIBRARIES = "libnibble", "libnibble_io"

# No `size` says how large a caller's copy of these is, so they can never grow.
FIXED_STRUCTS = "nib_encoding", "nib_affine", "nib_view"


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def offset(struct, field):
    return f"offsetof({struct}, {field})"


def facts_of(text):
    """Expressions whose values are compiled into a program."""
    for struct, fields in structs(text, "nib_").items():
        yield f"_Alignof({struct})"
        if struct in FIXED_STRUCTS:
            yield f"sizeof({struct})"
        for field in fields:
            member = f"(({struct} *)0)->{field}"
            yield from (offset(struct, field), f"sizeof({member})")
            yield f"__builtin_classify_type({member})"
    yield from (name for name in enumerators(text) if name.startswith("NIB_"))


def breaks(scratch, old, new):
    """What a program that was compiled with the headers in `old` would find changed in `new`."""
    old_text, new_text = (preprocessed(BOTH_HEADERS, "-I", folder) for folder in (old, new))
    old_structs, new_structs = structs(old_text, "nib_"), structs(new_text, "nib_")
    facts, sizes = list(facts_of(old_text)), [f"sizeof({struct})" for struct in old_structs]
    added = [
        (struct, field)
        for struct, fields in old_structs.items()
        for field in new_structs[struct]
        if field not in fields and not re.match("reserved|padding|unused", field)
    ]
    was = evaluate(scratch, BOTH_HEADERS, facts + sizes, "-I", old)
    now = evaluate(scratch, BOTH_HEADERS, facts + [offset(*pair) for pair in added], "-I", new)
    changed = [f"{it} was {was[it]}, and is {now[it]}" for it in facts if was[it] != now[it]]
    return changed + [
        f"{struct}.{field} lies in bytes that older programs leave unset"
        for struct, field in added
        if now[offset(struct, field)] < was[f"sizeof({struct})"]
    ]


def test_structs_and_enums_only_grow(tmp_path, release):
    assert breaks(tmp_path, release / "include", ROOT / "include") == []


@pytest.mark.parametrize(
    ("before", "after", "complaint"),
    [
        ("} nib_moe_desc;", "bool late; } nib_moe_desc;", "nib_moe_desc.late lies in"),
        ("bool vmad;", "bool vmad, late;", "nib_options.late lies in"),
        ("} nib_experts_info;", "int64_t late; } nib_experts_info;", None),
        ("} nib_view;", "int64_t late; } nib_view;", "sizeof(nib_view) was 48, and is 56"),
        ("int64_t n, k;", "int64_t k, n;", "offsetof(nib_layer_info, k) was"),
        ("float input_scale;", "int input_scale;", "input_scale) was"),
        ("NIB_MASKED = 3", "NIB_MASKED = 4", "NIB_MASKED was 3, and is 4"),
    ],
)
def test_a_break_is_noticed(tmp_path, before, after, complaint):
    old = RELEASES[0] / "include"
    for header in old.iterdir():
        (tmp_path / header.name).write_text(header.read_text().replace(before, after))
    found = breaks(tmp_path, old, tmp_path)
    assert complaint in "\n".join(found) if complaint else not found


def readelf(option, library):
    return subprocess.check_output(["readelf", "--wide", option, BUILD / library], text=True)


@pytest.mark.parametrize("library", LIBRARIES)
def test_functions_keep_their_types_and_their_library(release, library):
    header = f"{library.removeprefix('lib')}.h"
    text = (release / "include" / header).read_text()
    functions = re.findall(r"^NIB_API ([^(]*?(nib_\w+)\(.*?;)", text, re.MULTILINE | re.DOTALL)
    callbacks = re.findall(r"^typedef \w+ \(\*.*?;", text, re.MULTILINE | re.DOTALL)
    assert len(functions) == text.count("\nNIB_API ")
    exported = re.findall(r"FUNC +GLOBAL +\w+ +\d+ (\w+)", readelf("--dyn-syms", f"{library}.so"))
    assert {name for _, name in functions} <= set(exported)
    # C allows a second declaration only if it has the same type as the first.
    lines = [f"#include <{header}>", *(f"typedef __typeof__({n}) has_{n};" for _, n in functions)]
    lines += [*callbacks, *(declaration for declaration, _ in functions)]
    cc("\n".join(lines), "-fsyntax-only", "-Werror", "-I", ROOT / "include")


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_library_has_its_old_name_and_a_versioned_one(library):
    assert f"soname: [{library}.so.0]" in readelf("--dynamic", f"{library}.so")
    for folder in (BUILD, *BUILD.glob("model")):
        assert (folder / f"{library}.so").resolve() == folder / f"{library}.so.0"


@pytest.mark.full
def test_abidiff_finds_only_additions(tmp_path, release):
    if not shutil.which("abidiff"):
        pytest.skip("no abidiff")
    subprocess.run([ROOT / "tests/compat/describe-abi", ROOT, tmp_path], check=True)
    for library in LIBRARIES:
        rules = "--suppressions", ROOT / "tests/compat/additions.abignore"
        pair = release / f"{library}.abi", tmp_path / f"{library}.abi"
        words = "abidiff", "--no-added-syms", "--ignore-soname", "--no-architecture", *rules, *pair
        done = subprocess.run(words, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
