"""Questions that need neither PyTorch nor a GPU: support, sizes, plans and kernel bundles."""

import ctypes
import dataclasses
import os
from dataclasses import dataclass
from typing import TypedDict, Unpack

from . import abi
from .encoding import Encoding
from .library import Error, Status, check, lib


@dataclass(frozen=True)
class Problem:
    """What weights are packed for: nib_weights_desc."""

    target: str
    weights: Encoding | str
    acts: Encoding | str
    n: int
    k: int
    experts: int = 1
    halves: str | None = None

    @property
    def struct(self) -> abi.WeightsDesc:
        return abi.WeightsDesc(
            target=abi.parse("target", self.target),
            weights=Encoding.of(self.weights).struct,
            acts=Encoding.of(self.acts).struct,
            experts=self.experts,
            n=self.n,
            k=self.k,
            halves=abi.parse("halves", self.halves),
        )


class Options(TypedDict, total=False):
    """The fields of nib_options, with enums by name."""

    out_type: str | None
    layout: str
    activation: str | None
    activation_alpha: float
    activation_limit: float
    adds_residual: bool
    takes_f32: bool
    rounding: str
    range: int
    batch_invariant: bool
    exact: bool
    pdl: bool
    no_native: bool
    max_m: int
    kernel: str | None
    block_m: int
    block_n: int
    block_k: int
    stages: int
    split_k: int
    cluster_n: int
    vmad: bool
    cpu_level: str | None
    cpu_threads: int


_ENUM_OPTIONS = {"out_type": "format"} | {
    name: name for name in ("layout", "activation", "rounding", "kernel", "cpu_level")
}


def options_struct(options: Options) -> abi.Options:
    for name in options:
        if name not in Options.__annotations__:
            raise Error(f"no option {name!r}; allowed: {', '.join(Options.__annotations__)}")
    enums = {name: abi.parse(kind, options.get(name)) for name, kind in _ENUM_OPTIONS.items()}
    return abi.Options(**{**options, **enums})


@dataclass(frozen=True)
class Plan:
    """The fields of nib_plan."""

    kernel: str
    route: str
    block_m: int
    block_n: int
    block_k: int
    stages: int
    split_k: int
    cluster_n: int
    threads: int
    ctas_per_sm: int
    smem_bytes: int
    tmem_columns: int
    range: int
    input_pass: bool
    fell_back: bool
    tuned: bool
    cpu_level: str
    estimated_us: float

    @staticmethod
    def from_struct(struct: abi.Plan) -> "Plan":
        values = {field.name: getattr(struct, field.name) for field in dataclasses.fields(Plan)}
        values.update({kind: abi.name_of(kind, values[kind]) for kind in ("kernel", "cpu_level")})
        values.update(route=struct.route.decode())
        return Plan(**values)

    def __str__(self) -> str:
        return (
            f"{self.kernel}/{self.route} {self.block_m}x{self.block_n}x{self.block_k}"
            f" stages={self.stages} split={self.split_k} cluster={self.cluster_n}"
        )

    @property
    def constraints(self) -> Options:
        """The options that ask for this kernel and tile."""
        return Options(
            kernel=self.kernel,
            block_m=self.block_m,
            block_n=self.block_n,
            block_k=self.block_k,
            stages=self.stages,
            split_k=self.split_k,
            cluster_n=self.cluster_n,
        )


@dataclass(frozen=True)
class Support:
    """True if supported; otherwise `reason` says why not."""

    reason: str | None

    def __bool__(self) -> bool:
        return self.reason is None


def supports(target: str, weights: str, acts: str, layout: str = "dense") -> Support:
    formats = abi.parse("format", weights), abi.parse("format", acts)
    try:
        check(lib.nib_supports(abi.parse("target", target), *formats, abi.parse("layout", layout)))
    except Error as error:
        if error.status != Status.UNSUPPORTED:
            raise
        return Support(str(error))
    return Support(None)


def packed_size(problem: Problem) -> int:
    size = ctypes.c_size_t()
    check(lib.nib_packed_size(problem.struct, size))
    return size.value


def plan(problem: Problem, m: int, **options: Unpack[Options]) -> Plan:
    """The plan for `m` rows on the target's reference GPU."""
    struct = abi.Plan()
    check(lib.nib_plan_for(problem.struct, options_struct(options), m, struct))
    return Plan.from_struct(struct)


def plans(problem: Problem, m: int, **options: Unpack[Options]) -> list[Plan]:
    """Every legal plan, best first."""
    query = problem.struct, options_struct(options), m
    count = ctypes.c_int32()
    check(lib.nib_plan_list(*query, abi.Plan(), 1, count))
    structs = (abi.Plan * count.value)(abi.Plan())
    check(lib.nib_plan_list(*query, structs, len(structs), count))
    return [Plan.from_struct(struct) for struct in structs]


def record_plan(problem: Problem, m: int, plan: Plan, **options: Unpack[Options]) -> None:
    """Makes one of `plans` the choice for about `m` rows on this model of GPU, from now on."""
    values = {**plan.constraints, "kernel": abi.parse("kernel", plan.kernel)}
    struct = abi.Plan(**values, route=plan.route.encode())
    check(lib.nib_plan_record(problem.struct, options_struct(options), m, struct))


def compile_bundle(
    problem: Problem,
    folder: str | os.PathLike[str],
    m: int | None = None,
    **options: Unpack[Options],
) -> int:
    """Writes the kernels for `m` rows, or for every M, into `folder`. Returns their number."""
    files = ctypes.c_int32()
    query = problem.struct, options_struct(options), -1 if m is None else m
    check(lib.nib_compile(*query, os.fsencode(folder), files))
    return files.value


def moe_struct(top_k: int, scoring: str | None, weights_on_input: bool) -> abi.MoeDesc:
    scoring_value = abi.parse("scoring", scoring)
    return abi.MoeDesc(top_k=top_k, scoring=scoring_value, weights_on_input=weights_on_input)


def compile_moe_bundle(
    gate_up: Problem,
    down: Problem,
    top_k: int,
    folder: str | os.PathLike[str],
    tokens: int | None = None,
    *,
    scoring: str = "softmax_after",
    weights_on_input: bool = False,
    **options: Unpack[Options],
) -> None:
    """Writes a whole layer's kernels for `tokens`, or for every size, into `folder`."""
    desc = moe_struct(top_k, scoring, weights_on_input)
    query = gate_up.struct, down.struct, desc, options_struct(options)
    check(lib.nib_moe_compile(*query, -1 if tokens is None else tokens, os.fsencode(folder)))


def compiler_version() -> tuple[int, int]:
    """NVRTC's major and minor version."""
    version = ctypes.c_int32()
    check(lib.nib_compiler_version(version))
    return version.value // 1000, version.value % 1000 // 10
