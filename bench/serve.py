"""The serve suite: a step of a whole model in vLLM, with Nibble and as vLLM runs it by default.

`weights` names the model. `m` is a batch that is decoded, or the tokens of one prompt.
"""

import argparse
import functools
import os
import random
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import _checkout  # noqa: F401
import serve_models
from cases import save
from targets import verdict
from workers import Failure, in_new_process

PEER = "vllm"
FOLDER = Path(__file__).resolve().parents[1] / "build/serve"
LARGEST_BATCH, STEPS, SECONDS = 32, 256, 1800
# Between two engines' log-probabilities, as a share of their spread. Unrelated ones give 1.1.
LARGEST_GAP = 0.25


class Series(NamedTuple):
    model: str
    acts: str
    targets: dict[int, float]  # the least of peer time / Nibble time, by m


SERIES = [
    Series("gpt-oss-20b", "bf16", {1: 1.40, 32: 1.20, 4096: 1.25}),
    Series("gpt-oss-20b", "mxfp8", {4096: 1.55}),
    Series("llama-3-8b-int4", "bf16", {1: 1.50, 32: 1.30, 4096: 1.15}),
    Series("qwen3-30b-fp8", "fp8_g128", {1: 1.10, 32: 1.05, 4096: 1.10}),
]


class Measurement(NamedTuple):
    us: dict[int, float]
    log_probs: list[float]
    facts: dict[str, Any]


def describe(model: Any) -> dict[str, Any]:
    """In the worker. A baseline counts only with the kernels that it chose."""
    kernels = set()
    for module in model.modules():
        method = getattr(module, "quant_method", None)
        experts = getattr(getattr(method, "moe_kernel", None), "fused_experts", None)
        own = (getattr(method, name, None) for name in ("kernel", "fp8_linear", "scheme"))
        if names := [type(part).__name__ for part in (method, experts, *own) if part is not None]:
            kernels.add("/".join(names))
    sizes = {
        p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in model.parameters()
    }
    return {"kernels": sorted(kernels), "parameter_bytes": sum(sizes.values())}


def start(folder: Path, acts: str | None, longest: int, device: str) -> Any:
    """With no `acts`, as vLLM runs it by default."""
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")
    import vllm

    from nibble._vllm import register

    register()  # a checkout has no entry point
    nibble = {"quantization": "nibble", "additional_config": {"nibble": {"acts": acts}}}
    return vllm.LLM(
        str(folder),
        skip_tokenizer_init=True,
        max_model_len=longest + 2 * STEPS,
        max_num_batched_tokens=longest + 2 * STEPS,
        max_num_seqs=LARGEST_BATCH,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=8 << 30 if device == "cuda" else 64 << 20,
        enforce_eager=device != "cuda",
        compilation_config={"cudagraph_capture_sizes": [1, LARGEST_BATCH]},
        **nibble if acts else {},
    )


def measure(model: str, acts: str | None, heights: list[int], device: str) -> Measurement:
    started = time.monotonic()
    engine = start(FOLDER / model, acts, max(heights), device)
    facts = {"start_s": round(time.monotonic() - started, 1), **engine.apply_model(describe)[0]}
    from vllm import SamplingParams

    tokens, vocabulary = random.Random(0), range(serve_models.MODELS[model]["vocab_size"])

    def generate(batch: int, length: int, new: int, **options: Any) -> tuple[float, Any]:
        prompts = [{"prompt_token_ids": tokens.choices(vocabulary, k=length)} for _ in range(batch)]
        options |= {"temperature": 0, "ignore_eos": True, "detokenize": False}
        began = time.perf_counter()
        outputs = engine.generate(
            prompts, SamplingParams(max_tokens=new, **options), use_tqdm=False
        )
        return (time.perf_counter() - began) * 1e6, outputs

    def median(batch: int, length: int, new: int) -> float:
        generate(batch, length, min(new, 8))
        return statistics.median(generate(batch, length, new)[0] for _ in range(5))

    [first] = generate(1, 128, 1, prompt_logprobs=0)[1]
    steps = zip(first.prompt_token_ids[1:], first.prompt_logprobs[1:], strict=True)
    log_probs = [step[token].logprob for token, step in steps]
    us = {
        m: median(1, m, 1)
        if m > LARGEST_BATCH
        else (median(m, 32, 8 + STEPS) - median(m, 32, 8)) / STEPS
        for m in heights
    }
    return Measurement(us, log_probs, facts)


def rows_of(
    series: Series, heights: list[int], own: Measurement, peer: Measurement | None
) -> Iterator[dict[str, Any]]:
    hidden = serve_models.MODELS[series.model]["hidden_size"]
    for m in heights:
        row = {"suite": "serve", "weights": series.model, "acts": series.acts, "m": m}
        peers = {PEER: peer.us[m]} if peer else {}
        engines = {"nibble": own.facts} | ({PEER: peer.facts} if peer else {})
        yield row | {"n": hidden, "k": hidden, "us": own.us[m], "peers": peers, "engines": engines}


def disagreement(own: Measurement, peer: Measurement) -> str | None:
    pairs = zip(own.log_probs, peer.log_probs, strict=True)
    gap = statistics.mean(abs(a - b) for a, b in pairs) / statistics.stdev(peer.log_probs)
    return None if gap <= LARGEST_GAP else f"its log-probabilities are {gap:.2f} from {PEER}'s"


def run_suite(arguments: argparse.Namespace, report: dict[str, Any]) -> int:
    """Adds to the report, and returns the exit status. Each engine has a process of its own."""

    def in_engine(model: str, acts: str | None, heights: list[int]) -> Measurement | None:
        result = in_new_process(lambda: measure(model, acts, heights, arguments.device), SECONDS)
        return fail(model, acts or PEER, result.reason) if isinstance(result, Failure) else result

    def fail(model: str, acts: str, reason: str) -> Any:
        report["failures"].append(
            {"suite": "serve", "weights": model, "acts": acts, "reason": reason}
        )
        print(f"FAILED {model} {acts}: {reason}", flush=True)

    chosen = [
        series
        for series in SERIES
        if series.model in (arguments.weights or [series.model])
        if series.acts in (arguments.acts or [series.acts])
    ]
    if not chosen:
        raise SystemExit("the filters leave no case")
    for model in dict.fromkeys(series.model for series in chosen):
        write = functools.partial(
            serve_models.write, serve_models.MODELS[model], FOLDER / model, arguments.device
        )
        if isinstance(written := in_new_process(write, SECONDS), Failure):
            raise SystemExit(f"cannot write {FOLDER / model}: {written.reason}")
        own_series = [series for series in chosen if series.model == model]
        every_m = arguments.m or sorted({m for series in own_series for m in series.targets})
        peer = in_engine(model, None, every_m) if PEER in arguments.peers else None
        for series in own_series:
            heights = arguments.m or list(series.targets)
            own = in_engine(model, series.acts, heights)
            if own and peer and (reason := disagreement(own, peer)):
                own = fail(model, series.acts, reason)
            for row in rows_of(series, heights, own, peer) if own else ():
                report["rows"].append(row)
                print(line_of(row, series.targets.get(row["m"])), flush=True)
            save(report, arguments.json)
    return bool(report["failures"])


def line_of(row: dict[str, Any], target: float | None) -> str:
    line = f"serve {row['weights']} x {row['acts']} m={row['m']}: {row['us']:.0f}"
    if PEER in row["peers"]:
        ratio = row["peers"][PEER] / row["us"]
        line += f" | {PEER} {row['peers'][PEER]:.0f} {ratio:.2f}x"
        line += f"; {target:.2f} {verdict(ratio >= target)}" if target else ""
    return line
