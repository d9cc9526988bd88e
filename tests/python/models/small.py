"""Any of transformers' architectures, built small, with weights that MXFP4 holds exactly.

Quantising such a model loses nothing, so the model itself is the reference, and no part of Nibble
has a say in what is right. Weights that must not be quantised have other values, so that it shows.
"""

import contextlib
import copy
import dataclasses
import inspect
import re

import torch
import transformers
from tiny import errors

import nibble

Causal = transformers.AutoModelForCausalLM
TOKENS = torch.randint(3, 90, (2, 12), generator=torch.Generator().manual_seed(0))
MOST_PARAMETERS = 30e6
NEEDS_TOOLS = "no PEFT, lm-eval or accelerate: run by `make test-tools`"
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

# By a pattern for the whole name of a config's field. The first that matches is used.
SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?": 96,
    r"(\w+_)?(pad|bos|eos|decoder_start|sep|cls|mask|unk)_(token_id|index)": 1,
    r"hidden_size|d_model|n_embd|n_embed|dim|emb_dim|embed_dim|embedding_(size|dim)": 64,
    r"word_embed_proj_dim|hidden_dim|input_embedding_size|output_embedding_size|lru_width": 64,
    r"hidden_size_global|adapter_(in_dim|out_dim|input_size)": 64,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size|d_ff|dff|d_inner|n_inner|ff_size)\w*": 96,
    r"num_hidden_layers|n_layers?|num_layers|(num_)?(en|de)coder_layers|depth": 2,
    r"num_(attention|key_value)_heads|n_heads?|num_heads|(en|de)coder_attention_heads": 2,
    r"head_dim|d_kv|v_head_dim|kv_channels|global_head_dim|attention_head_dim": 32,
    r"qk_(nope|rope)_head_dim|rotary_dim": 16,
    r"(q|kv|o)_lora_rank|hidden_size_per_layer_input": 32,
    r"(moe_)?num_(local_|routed_)?experts|n_routed_experts": 4,
    r"num_experts_per_tok(en)?|top_k_experts|moe_top_?k|moe_k": 2,
    r"n_groups?|topk_group|num_expert_group|mamba_n_groups|first_k_dense_replace": 1,
    r"index_n_heads|o_groups|linear_num_(key|value)_heads|linear_num_heads|zero_expert_num": 2,
    r"index_head_dim|linear_(key_|value_)?head_dim": 32,
    r"mamba_(n|num)_heads": 8,
    r"mamba_(d_head|head_dim|d_state|chunk_size)|(ssm_)?state_size|chunk_size": 16,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
_HEAD = {"head_dim": 32}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 6, 4]}
_TOP_2 = {"num_experts_per_tok": 2}
CHANGES = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 96},
    "clip_vision_model": {"image_size": 28, "patch_size": 14},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64, "moe_num_experts": 4},
    },
    "deepseek_v2": _TOP_2,
    "deepseek_v4": {"num_key_value_heads": 1, "num_hidden_layers": 4},
    "dots1": _TOP_2 | {"n_routed_experts": 4, "n_shared_experts": 1},
    "dots3_note_text": {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2},
    "dots3_note_vision_encoder": {"mlp_layer_types": ["dense"] * 2},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": _HEAD,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 1},
    "lara_mini": {"num_hidden_layers": 3},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "lfm3": {"num_hidden_layers": 3},
    "llava": {"image_token_index": 95},
    "longcat_flash": {"head_dim": 16},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "ministral": _HEAD,
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"layers_block_type": ["mamba", "moe", "attention", "mlp"]},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 8, "attn_layer_period": 2, "attn_layer_offset": 1},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


def _is_size(value):
    values = value if isinstance(value, list | tuple) else [value]
    return bool(values) and all(type(item) is int for item in values)


def small_config(default, **changes):
    """`default` is a config with its defaults, which may have others inside it."""
    arguments = {}
    for field in dataclasses.fields(default):
        name, value = field.name, vars(default).get(field.name)
        size = next((SIZES[key] for key in SIZES if re.fullmatch(key, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            arguments[name] = small_config(value)
        elif size is not None and _is_size(value) and (value or name.startswith("first")):
            arguments[name] = size
    arguments |= CHANGES.get(default.model_type, {}) | changes
    config = type(default)(**arguments)
    for name in {"layer_types", "mlp_layer_types"} & vars(default).keys() - arguments.keys():
        kinds, own = list(dict.fromkeys(vars(default)[name] or ())), vars(config)[name] or ()
        if len(set(own)) < len(kinds) == len(own):  # so that a hybrid has each kind of block
            config = type(default)(**(arguments := arguments | {name: kinds}))
    return config


def kept_parameters(model):
    """The names of the matrices in embeddings, the head, routers and FP32 modules."""
    in_fp32 = *(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())
    names = {name for name, _ in model.named_parameters() for key in in_fp32 if key in name}
    for name, module in model.named_modules():
        is_router = re.search(r"(mlp|moe|ffn|feed_forward|mixer)\.gate$|\.router$", name)
        is_router = is_router or "Router" in type(module).__name__
        is_head = module is model.get_output_embeddings()
        if is_router or is_head or isinstance(module, torch.nn.Embedding):
            names |= {key for key, _ in module.named_parameters(name)}
    return {name for name in names if model.get_parameter(name).ndim == 2}


def build(kind, factory=Causal, **changes):
    """In FP32. No bias is zero and no norm is one, so that a lost tensor shows."""
    config = small_config(transformers.AutoConfig.for_model(kind), **changes)
    with torch.device("meta"):
        count = factory.from_config(copy.deepcopy(config)).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count} parameters")
    model = factory.from_config(config, dtype=torch.float32).requires_grad_(False).eval()
    kept = [id(model.get_parameter(name)) for name in kept_parameters(model)]
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not tensor.is_floating_point():
            continue
        if not isinstance(tensor, torch.nn.Parameter) or name.endswith("bias") or tensor.ndim < 2:
            tensor += 0.1 * torch.randn_like(tensor) * isinstance(tensor, torch.nn.Parameter)
        else:
            signs = torch.randint(2, tensor.shape) * 2 - 1
            scale = 2.0 ** -round((9 * max(tensor.shape[-1], 16)).bit_length() / 2)
            tensor.copy_(FP4[torch.randint(8, tensor.shape)] * signs * scale)
            tensor *= 1 + (id(tensor) in kept) * 0.1 * torch.randn_like(tensor)
        tensor.copy_(tensor.bfloat16())
    return model


def image_inputs(config):
    """For LLaVA: two images of four patches, each at the start of its prompt."""
    tokens = TOKENS.clone()
    tokens[:, :4] = config.image_token_id
    return {"input_ids": tokens, "pixel_values": torch.randn(2, 3, 28, 28)}


def packed_modules(model):
    kinds = nibble.nn.Linear | nibble.nn.MoE
    return {name: module for name, module in model.named_modules() if isinstance(module, kinds)}


def output_of(model, **inputs):
    inputs = {"input_ids": TOKENS} | inputs
    accepted = inspect.signature(model.forward).parameters
    if "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = TOKENS.flip(0)
    for key, tensor in inputs.items():
        inputs[key] = tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)
    with torch.no_grad():
        output = model(**inputs, **({"use_cache": False} if "use_cache" in accepted else {}))
    return output[0].float().cpu()


@contextlib.contextmanager
def _routing(model, change):
    """Calls `change` on the arguments of each block of experts."""
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith("experts"):
                hooks.enter_context(module.register_forward_pre_hook(change))
        yield


def outputs_routed_alike(leader, *followers, **inputs):
    """Where two experts nearly tie, a rounding can swap them. So the followers take the leader's
    choice of experts, which must be mostly their own.
    """
    routings, agreed = [], []
    with _routing(leader, lambda _, given: routings.append(given[1:])):
        outputs = [output_of(leader, **inputs)]

    def follow(_, own):
        theirs = [tensor.cpu() for tensor in next(remaining)]
        if len(theirs) != 2 or theirs[0].is_floating_point() or theirs[0].ndim != 2:
            return own
        same = (theirs[0].sort().values == own[1].sort().values).all(1, keepdim=True)
        agreed.append(same.float().mean())
        pairs = zip(own[1:], theirs, strict=True)
        return own[0], *(torch.where(same, mine, other.to(mine.dtype)) for mine, other in pairs)

    for model in followers:
        remaining = iter(routings)
        with _routing(model, follow):
            outputs.append(output_of(model, **inputs))
    assert not agreed or sum(agreed) / len(agreed) > 0.75, "the routing differs"
    return outputs


def assert_close(model, exact, rounded, **inputs):
    """Every output is about as near to the FP32 model's as transformers' own BF16 comes."""
    own = dict(model.named_parameters(remove_duplicate=False))
    for name in sorted(kept_parameters(exact)):
        is_kept = name in own and torch.equal(own[name].float().cpu(), exact.get_parameter(name))
        assert is_kept, f"{name} was quantised"
    got, want, theirs = outputs_routed_alike(model, exact, rounded, **inputs)
    assert errors(theirs, want).mean() < 0.04, "transformers' own BF16 is far off"
    for measure, factor in ((torch.max, 3), (torch.mean, 1.5)):
        ours, limit = measure(errors(got, want)), measure(errors(theirs, want))
        assert ours <= factor * limit, f"off by {ours:.4f}; transformers' BF16, by {limit:.4f}"


def saved(model, folder):
    """Saves it in BF16, and gives what transformers loads from that, in FP32 and in BF16."""
    copy.deepcopy(model).bfloat16().save_pretrained(folder)
    load = type(model).from_pretrained
    return load(folder, dtype=torch.float32), load(folder, dtype=torch.bfloat16)
