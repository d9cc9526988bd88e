"""The three parts: imports point down, with no cycles, and released names still import."""

import ast
import graphlib
import importlib
import pickle
from pathlib import Path

import pytest
import torch

import nibble
from test_binding import run_python

PACKAGE = Path(nibble.__file__).parent
PARTS = ["_binding", "_pytorch", "_transformers"]
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports_of(module):
    """Wherever they stand: in functions, under conditions, or as strings for importlib."""
    path = FILES[module]
    package = path.parent.relative_to(PACKAGE.parent).parts
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) + 1 - node.level] if node.level else ()
            base = ".".join(filter(None, (*above, node.module)))
            for name in (f"{base}.{alias.name}" for alias in node.names):
                name = nibble._modules.HOMES.get(name, name)
                yield name if name in FILES else base
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            if isinstance(node.args[0], ast.Constant):
                yield node.args[0].value
            else:
                assert module == "nibble._modules", f"{module} imports a computed name"


IMPORTS = {module: set(imports_of(module)) for module in FILES}


def modules_of(part):
    return [module for module in FILES if module.split(".")[1:2] == [part]]


def test_there_are_no_import_cycles():
    assert "nibble._binding.weights" in IMPORTS["nibble._binding.op"]
    graphlib.TopologicalSorter(IMPORTS).prepare()


@pytest.mark.parametrize("part", PARTS)
def test_a_part_imports_only_those_below_it(part):
    allowed = {module for below in PARTS[: PARTS.index(part) + 1] for module in modules_of(below)}
    used = {name for module in modules_of(part) for name in IMPORTS[module]}
    own = {name for name in used if name.split(".")[0] == "nibble"}
    assert own and own <= allowed


def test_the_vllm_plug_in_stands_beside_the_transformers_part():
    used = {name for module in modules_of("_vllm") for name in IMPORTS[module]}
    assert "nibble._binding.op" in used and used.isdisjoint(modules_of("_transformers"))
    users = {module for module in FILES if any(name.startswith("vllm") for name in IMPORTS[module])}
    assert users <= set(modules_of("_vllm"))


def test_other_libraries_stay_in_their_parts():
    def users(library, *parts):
        modules = (module for part in parts for module in modules_of(part))
        return [m for m in modules if any(name.split(".")[0] == library for name in IMPORTS[m])]

    assert users("torch", "_binding") == ["nibble._binding.tensors"]
    assert users("transformers", "_binding", "_pytorch") == []


def test_released_modules_import_without_pytorch():
    result = run_python("""
import sys
sys.modules["torch"] = None
from nibble.checkpoint import Model
import nibble.op, nibble.planning
from nibble import matrix
assert (Model, nibble.op.Op, matrix.Matrix) == (nibble.Model, nibble.Op, nibble.Matrix)
assert nibble.planning.plan is nibble.plan and nibble.norm.Norm is nibble.Norm
""")
    assert result.returncode == 0, result.stderr


def test_pickles_name_classes_as_the_release_did():
    for home, kind in {
        "nibble.nn": nibble.nn.Linear,
        "nibble.matrix": nibble.Matrix,
        "nibble.encoding": nibble.Encoding,
        "nibble.planning": nibble.Problem,
        "nibble.checkpoint": nibble.Layer,
        "nibble._library": nibble.Error,
    }.items():
        stored = pickle.dumps(kind, 0)
        assert stored.startswith(f"c{home}\n".encode()) and pickle.loads(stored) is kind


RELEASED = {
    "checkpoint": "Experts Layer LayerInfo Model PackedLayer load_layer pack_share",
    "encoding": "Encoding",
    "matrix": "Matrix STRIDE_FIELDS TYPE_BYTES block_arrays dequantize",
    "moe": "MoE",
    "nn": "Linear MoE",
    "norm": "Affine Norm NormPlan Normed",
    "op": "Op Prepared check_quantised_input first_array prepare set_input",
    "planning": "Options Plan Problem Support compile_bundle compile_moe_bundle compiler_version "
    "moe_struct options_struct packed_size plan plans record_plan supports",
    "pretrained": "from_pretrained",
    "quantizer": "Quantizer quantize",
    "sinkhorn": "Sinkhorn",
    "weights": "Weights pack",
}


@pytest.mark.parametrize("module", RELEASED)
def test_released_names_import_from_where_they_did(module):
    members = vars(importlib.import_module(f"nibble.{module}"))
    assert set(RELEASED[module].split()) <= members.keys()


def test_a_matrix_keeps_its_released_helpers():
    matrix = nibble.quantize(torch.ones(2, 32), "nvfp4", tensor_scale=torch.ones(1))
    like = matrix.maker()(scale := torch.ones(1))
    assert like.form is matrix.form and like.tensor_scales is scale and like.rows == 2
    like.point(args := nibble._abi.RunArgs())
    assert args.x.contents.data == like.data.data_ptr()
