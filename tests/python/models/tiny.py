"""Tiny checkpoints, each beside the FP32 transformers model that holds the same values."""

import contextlib
import copy
import json
from dataclasses import dataclass

import torch
import transformers
from writers import random_exponents, random_fp4, save_model

VOCABULARY = 96
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
PROMPT = torch.randint(VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(0))


@dataclass
class Tiny:
    reference: torch.nn.Module
    tensors: dict[str, torch.Tensor]
    settings: dict | None = None

    @staticmethod
    def of(kind, **settings):
        """Unquantised. No bias is zero and no norm is one, so that a lost tensor shows."""
        config = transformers.AutoConfig.for_model(kind, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False).eval()
        for name, parameter in model.named_parameters():
            size = 0.3 if parameter.ndim == 1 or "bias" in name else parameter.shape[-1] ** -0.5
            is_scale = parameter.ndim == 1 and name.endswith("weight")
            parameter.copy_((torch.randn_like(parameter) * size + is_scale).bfloat16())
        stored = dict(model.named_parameters()) | {
            name: buffer for name, buffer in model.state_dict().items() if "bias" in name
        }
        return Tiny(model, {name: tensor.bfloat16() for name, tensor in stored.items()})

    def store(self, name, stored):
        self.tensors.pop(f"{name}.weight", None)
        self.tensors |= stored.named(name)
        self.settings = stored.settings or self.settings
        return stored.values

    def with_layers(self, writer_for):
        """`writer_for` takes a layer's name, and gives None to leave it as it is."""
        for name, module in self.reference.model.layers.named_modules(prefix="model.layers"):
            if type(module) is torch.nn.Linear and (writer := writer_for(name)):
                module.weight.copy_(self.store(name, writer(*module.weight.shape)))
        for name, block in self.reference.model.layers.named_children():
            # Large weights would saturate attention, and then one rounding changes everything.
            norm = block.input_layernorm.weight
            norm /= 2 ** block.self_attn.q_proj.weight.norm(dim=1).mean().log2().round()
            self.tensors[f"model.layers.{name}.input_layernorm.weight"] = norm.bfloat16()
        return self

    def with_experts_apart(self, writer, block="mlp", names=("gate_proj", "up_proj", "down_proj")):
        for index, layer in enumerate(self.reference.model.layers):
            own, stored = f"model.layers.{index}.mlp", f"model.layers.{index}.{block}"
            self.tensors[f"{stored}.gate.weight"] = self.tensors.pop(f"{own}.gate.weight")
            del (
                self.tensors[f"{own}.experts.gate_up_proj"],
                self.tensors[f"{own}.experts.down_proj"],
            )
            experts = layer.mlp.experts
            for e, (both, down) in enumerate(
                zip(experts.gate_up_proj, experts.down_proj, strict=True)
            ):
                for name, weight in zip(names, (*both.chunk(2), down), strict=True):
                    weight.copy_(self.store(f"{stored}.experts.{e}.{name}", writer(*weight.shape)))
        return self

    def save(self, folder, shards=2):
        save_model(folder, self.tensors, shards=shards)
        config = self.reference.config.to_dict() | {"dtype": "bfloat16"}
        if self.settings:
            config["quantization_config"] = self.settings
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        return folder


def llama(writer=None, **changes):
    tiny = Tiny.of("llama", **SIZES | {"attention_bias": True, "mlp_bias": True} | changes)
    return tiny.with_layers(lambda _: writer)


def gpt_oss(packed=True):
    """As in GPT-OSS-20B, the experts' width is an odd multiple of 64."""
    changes = {"intermediate_size": 192, "num_local_experts": 8, "sliding_window": 4}
    tiny = Tiny.of("gpt_oss", **SIZES | changes)
    for name, stack in tiny.reference.named_parameters():
        if packed and name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, k, n = stack.shape
            blocks, elements = random_fp4(experts, n, k // 32, 32)
            codes, scales = random_exponents(experts, n, k // 32)
            stack.copy_((elements * scales[..., None] / 4).flatten(2).mT)
            del tiny.tensors[name]
            tiny.tensors |= {f"{name}_blocks": blocks, f"{name}_scales": codes - 2}
            tiny.settings = {"quant_method": "mxfp4"}
    return tiny


def logits_of(model, prompt=PROMPT):
    with torch.no_grad():
        return model(prompt.to(model.device)).logits.float().cpu()


def errors(got, want):
    """Of each logit, as a share of its token's RMS."""
    return (got - want).abs() / want.square().mean(-1, keepdim=True).sqrt()


def _experts(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def logits_and_routings(model, prompt=PROMPT):
    routings = []
    with contextlib.ExitStack() as hooks:
        for module in _experts(model):
            record = module.register_forward_pre_hook(lambda _, given: routings.append(given[1:]))
            hooks.enter_context(record)
        return logits_of(model, prompt), routings


def logits_routed_by(routings, model, prompt=PROMPT):
    """Where two experts nearly tie, a rounding can swap them. So `model` takes another model's
    routings, which must be nearly its own.
    """
    given = iter(routings)

    def reroute(_, inputs):
        ids, weights = (tensor.to(model.device) for tensor in next(given))
        assert (ids[:, :, None] == inputs[1][:, None]).any(2).float().mean() > 0.9
        return inputs[0], ids, weights.to(inputs[2].dtype)

    with contextlib.ExitStack() as hooks:
        for module in _experts(model):
            hooks.enter_context(module.register_forward_pre_hook(reroute))
        return logits_of(model, prompt)


def assert_matches(model, reference, prompt=PROMPT):
    """Every logit is about as near to the FP32 model's as PyTorch's own BF16 comes."""
    got, routings = logits_and_routings(model, prompt)
    want = logits_routed_by(routings, reference, prompt)
    rounded = logits_routed_by(routings, copy.deepcopy(reference).bfloat16(), prompt)
    assert errors(got, want).max() <= 2 * errors(rounded, want).max() < 0.5
