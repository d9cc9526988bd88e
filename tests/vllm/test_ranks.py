"""Two ranks, against the FP32 model that holds the same values."""

import os

import checkpoints
import pytest
import torch
from engines import Failure, log_probs, run, run_ranks, start

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")

TENSOR = {"tensor_parallel_size": 2}
EXPERT = TENSOR | {"enable_expert_parallel": True}
DATA = {"data_parallel_size": 2}
NARROW = {"num_attention_heads": 2, "intermediate_size": 384}  # shares of 64 and 192


def multiplications(model):
    """(experts, N, K) by name, and the classes of any modular kernels."""
    found = {}
    for name, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        if op := getattr(method, "_op", None):
            problem = (op.down if hasattr(op, "down") else op.weights).problem
            found[name.removeprefix("model.layers.0.")] = problem.experts, problem.n, problem.k
        if kernel := getattr(method, "moe_kernel", None):
            found["kernel"] = type(kernel.fused_experts).__module__
    return found


def score_and_look(folder, prompts, **options):
    llm = start(folder, **options)
    if options.get("data_parallel_size"):  # each rank serves requests of its own
        prompts = prompts[int(os.environ["RANK"])]
    return log_probs(llm, prompts), llm.apply_model(multiplications)[0]


def check(model, folder, **options):
    """Returns each rank's multiplications."""
    prompts = checkpoints.prompts_for(model)
    is_split = "data_parallel_size" in options
    shares = [prompts[:1], prompts[1:]] if is_split else [prompts, prompts]
    options.setdefault("nibble", {"acts": "bf16"})
    ranks = run_ranks(
        score_and_look, model.save(folder), shares if is_split else prompts, **options
    )
    for rank, share in zip(ranks, shares, strict=True):
        checkpoints.assert_matches(rank.result[0], model, share)
    return [rank.result[1] for rank in ranks]


@pytest.mark.parametrize("kind", ["modelopt_nvfp4", "compressed_mxfp8", "gptq_symmetric", "awq"])
def test_dense_layers_are_split(tmp_path, kind):
    """The one KV head is on both ranks."""
    for rank in check(checkpoints.llama(kind, num_key_value_heads=1), tmp_path, **TENSOR):
        assert rank["self_attn.qkv_proj"] == (1, 128 + 2 * 64, 256)
        assert rank["mlp.down_proj"] == (1, 256, 256)


@pytest.mark.parametrize("kind", ["deepseek_v3", "gptq_symmetric"])
def test_a_cut_inside_a_scale_block_needs_no_padding(tmp_path, kind):
    for rank in check(checkpoints.llama(kind, **NARROW), tmp_path, **TENSOR):
        assert rank["mlp.gate_up_proj"] == (1, 2 * 192, 256)
        assert rank["self_attn.o_proj"] == (1, 256, 64)


def test_a_quantised_head_is_split(tmp_path):
    ranks = check(checkpoints.mixed(), tmp_path, **TENSOR)
    assert [rank["lm_head"] for rank in ranks] == [(1, 64, 256), (1, 32, 256)]


@pytest.mark.parametrize(
    "kind, width, shares",
    [
        ("modelopt_nvfp4", 256, [128, 128]),
        ("deepseek_v3", 384, [128, 256]),
        ("deepseek_v3", 128, [64, 64]),
    ],
)
def test_each_expert_is_split(tmp_path, kind, width, shares):
    ranks = check(checkpoints.qwen(kind, moe_intermediate_size=width), tmp_path, **TENSOR)
    assert [rank["mlp.experts.routed_experts"] for rank in ranks] == [(4, 256, k) for k in shares]


def test_gpt_oss_experts_are_split_with_no_padding(tmp_path):
    ranks = check(checkpoints.gpt_oss(), tmp_path, **TENSOR)
    assert [rank["mlp.experts.routed_experts"] for rank in ranks] == [(4, 256, 64), (4, 256, 32)]


@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen", "glm"])
@pytest.mark.parametrize(
    "options", [EXPERT, DATA | {"enable_expert_parallel": True}], ids=["tensor", "data"]
)
def test_expert_parallelism(tmp_path, architecture, options):
    kinds = {"gpt_oss": [], "qwen": ["compressed_int4"], "glm": ["deepseek_v3"]}[architecture]
    for rank in check(getattr(checkpoints, architecture)(*kinds), tmp_path, **options):
        assert rank["mlp.experts.routed_experts"][0] == 2
        is_modular = rank.get("kernel") == "nibble._vllm.modular"
        assert is_modular == ("data_parallel_size" in options)


def test_data_parallelism_without_expert_parallelism(tmp_path):
    for rank in check(checkpoints.qwen("awq"), tmp_path, **DATA):
        assert rank["mlp.experts.routed_experts"] == (4, 256, 128)


def score_in_stages(folder, prompts):
    llm = start(folder, pipeline_parallel_size=2, distributed_executor_backend="mp")
    return log_probs(llm, prompts), llm.apply_model(multiplications)


def test_pipeline_parallelism(tmp_path):
    """Here vLLM starts the ranks itself, as `vllm serve` does."""
    model = checkpoints.qwen("gptq_act_order")
    prompts = checkpoints.prompts_for(model)
    result, (first, second) = run(score_in_stages, model.save(tmp_path), prompts).result
    checkpoints.assert_matches(result, model, prompts)
    assert len(first) == len(second) == 3 and first.keys().isdisjoint(second)


def test_act_order_is_refused_where_columns_are_split(tmp_path):
    with pytest.raises(Failure, match=r"_proj: its scale groups .*\(act-order\)"):
        check(checkpoints.llama("gptq_act_order"), tmp_path, **TENSOR)
