"""The binding declares both public headers in ctypes. These fail for anything that it lacks."""

import ctypes
import re

import pytest
from headers import enumerators, evaluate, preprocessed
from program import ROOT

import nibble
from nibble._binding import abi, abi_io

SOURCE, FLAGS = '#include "nibble_io.h"', ("-I", ROOT / "include")
SCALARS = {
    "void": None,
    "bool": ctypes.c_bool,
    "_Bool": ctypes.c_bool,
    **{name: getattr(ctypes, f"c_{name}") for name in ("char", "float", "double", "size_t")},
    **{
        f"{sign}int{bits}_t": getattr(ctypes, f"c_{sign}int{bits}")
        for sign in ("", "u")
        for bits in (8, 16, 32, 64)
    },
}
STRUCTS = {
    "nib" + re.sub("([A-Z])", r"_\1", name).lower(): kind
    for module in (abi, abi_io)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and issubclass(kind, ctypes.Structure) and kind is not abi.Descriptor
}


class Headers:
    def __init__(self, scratch, source=SOURCE):
        self.source, self.scratch = source, scratch
        self.text = text = preprocessed(source, *FLAGS)
        self.structs = dict(re.findall(r"struct (nib_\w+) \{(.*?)\}", text))
        self.enums = {n: enumerators(e) for e, n in re.findall(r"(enum nib_(\w+) \{.*?\})", text)}
        self.callbacks = re.findall(r"\(\*(nib_\w+)\)", text)
        exported = r'visibility\("default"\)\)\) ([\w *]+?) ?(nib_\w+)\((.*?)\)(?:;| __attr)'
        self.functions = {
            name: rest for name, *rest in map(_name_first, re.findall(exported, text))
        }

    def values(self, expressions):
        return evaluate(self.scratch, self.source, expressions, *FLAGS)

    def agree(self, declaration, kind):
        """Of a C declaration with no array bound, and a ctypes type. `void *` is any address, but
        a pointer that has a type in Python must have the right one.
        """
        base, stars = re.sub(r"\bconst\b", "", declaration).split()[0], declaration.count("*")
        base = base.rstrip("*")
        for remaining in range(stars, 0, -1):
            if kind is ctypes.c_void_p or kind is ctypes.c_char_p:
                return kind is ctypes.c_void_p or (base, remaining) == ("char", 1)
            if not (kind and issubclass(kind, ctypes._Pointer)):
                return False
            kind = kind._type_
        if base.removeprefix("nib_") in self.enums:
            return kind is ctypes.c_int32
        if base in self.callbacks:
            return kind is ctypes.c_void_p
        return kind is (SCALARS | STRUCTS).get(base, "unknown")

    def fields(self, struct):
        """Each one's name, its declaration, and whether it is an array."""
        for line in filter(str.strip, self.structs[struct].split(";")):
            base, declarators = re.match(r" *((?:const )?\w+)(.*)", line).groups()
            for declarator in declarators.split(","):
                name = re.findall(r"\w+", declarator.partition("[")[0])[-1]
                yield name, f"{base} {declarator}", "[" in declarator

    def struct_faults(self):
        if missing := self.structs.keys() ^ STRUCTS.keys():
            return sorted(missing)
        faults, expected = [], {}
        for struct, kind in STRUCTS.items():
            ours = dict(f for base in kind.__mro__[::-1] for f in vars(base).get("_fields_", ()))
            expected[f"sizeof({struct})"] = ctypes.sizeof(kind)
            for name, declaration, is_array in self.fields(struct):
                field = ours.pop(name, None)
                if not field or not self.agree(declaration, field._type_ if is_array else field):
                    faults.append(f"{struct}.{name}")
                    continue
                expected[f"offsetof({struct}, {name})"] = getattr(kind, name).offset
                expected[f"sizeof((({struct} *)0)->{name})"] = getattr(kind, name).size
            faults += [f"{struct}.{name}" for name in ours]
        values = self.values(list(expected))
        return faults + [name for name in expected if values[name] != expected[name]]

    def function_faults(self):
        declared = {n: f for m in (abi, abi_io) for n, f in vars(m.lib).items() if "nib_" in n}
        faults = sorted(declared.keys() ^ self.functions.keys())
        for name in declared.keys() & self.functions.keys():
            (result, listed), function = self.functions[name], declared[name]
            theirs = [p for p in listed.split(",") if p.strip() not in ("void", "...")]
            if (
                function.argtypes is None
                or len(function.argtypes) != len(theirs)
                or not all(
                    map(self.agree, [result, *theirs], [function.restype, *function.argtypes])
                )
            ):
                faults.append(name)
        return faults

    def enum_faults(self):
        """A member is a constant of the binding's, or its name ends with its name in Python."""
        values = self.values([name for name in enumerators(self.text) if name.startswith("NIB_")])
        kinds = {member: kind for kind, members in self.enums.items() for member in members}
        constants, faults = vars(abi) | vars(abi_io), []
        for member, value in values.items():
            if constants.get(member.removeprefix("NIB_")) == value:
                continue
            if not (name := python_name(kinds.get(member), value)) or not member.endswith(
                f"_{name.upper()}"
            ):
                faults.append(member)
        counts = {kind: len(names) for kind, names in abi.ENUM_NAMES.items()}
        counts["status"] = len(nibble.Status)
        return faults + [kind for kind in counts if counts[kind] != len(self.enums[kind])]


def _name_first(parts):
    return parts[1], parts[0], parts[2]


def python_name(kind, value):
    """Python's None for an enum's zero has one of two names in C."""
    zero = "given" if kind == "gate" else "none"
    if kind == "status":
        return {status.value: status.name for status in nibble.Status}.get(value)
    if kind in abi.ENUM_NAMES:
        names = abi.ENUM_NAMES[kind]
        return value < len(names) and (names[value] or zero)
    if function := vars(abi.lib).get(f"nib_{kind}_name"):
        name = function(value)
        if name and abi.parse(kind, name.decode()) == value:
            return name.decode()
        return value == 0 and zero
    return None


def test_every_struct(tmp_path):
    assert Headers(tmp_path).struct_faults() == []


def test_every_function(tmp_path):
    headers = Headers(tmp_path)
    assert {"nib_run", "nib_set_error", "nib_model_open"} <= headers.functions.keys()
    assert headers.function_faults() == []


def test_every_enum(tmp_path):
    assert Headers(tmp_path).enum_faults() == []


def test_options_and_plans_have_every_field():
    def names(struct):
        return {name for name, _ in struct._fields_} - {"padding", "more_padding"}

    assert names(abi.Plan) == nibble.Plan.__annotations__.keys()
    callbacks = {"parallel_for", "parallel_context"}
    assert names(abi.Options) - callbacks == nibble.Options.__annotations__.keys()


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("bool weights_on_input;", "bool weights_on_input, other;", "nib_moe_desc.other"),
        ("float epsilon;", "int32_t epsilon;", "nib_norm_desc.epsilon"),
        ("int64_t rows, cols;", "int64_t cols, rows;", "offsetof(nib_matrix, rows)"),
        ("char route[16]", "char route[15]", "sizeof(((nib_plan *)0)->route)"),
        ("const nib_op *op, int64_t m,", "const nib_op *op, int32_t m,", "nib_op_plan"),
        ("const nib_run_args *args", "const nib_moe_args *args", "nib_run"),
        ("nib_model_close(", "nib_model_shut(", "nib_model_shut"),
        ("NIB_MMQ_D2S6 = 4,", "NIB_MMQ_D2S6 = 4, NIB_MMQ_NEW = 5,", "NIB_MMQ_NEW"),
        ("NIB_MAX_RANK = 8", "NIB_MAX_RANK = 9", "NIB_MAX_RANK"),
    ],
)
def test_a_changed_header_is_noticed(tmp_path, old, new, fault):
    source = "".join((ROOT / "include" / name).read_text() for name in ("nibble.h", "nibble_io.h"))
    headers = Headers(tmp_path, source.replace(old, new))
    kind = "enum" if "NIB_" in old else "struct" if "." in fault or "(" in fault else "function"
    assert fault in getattr(headers, f"{kind}_faults")()
