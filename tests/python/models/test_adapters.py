"""LoRA on packed layers, by PEFT."""

import pytest
import small
import torch

import nibble

peft = pytest.importorskip("peft", reason=small.NEEDS_TOOLS)


def with_lora(model, targets="all-linear", **settings):
    """B is not zero, so that A has a gradient. The same call gives the same values."""
    config = peft.LoraConfig(r=4, target_modules=targets, task_type="CAUSAL_LM", **settings)
    adapted, generator = peft.get_peft_model(model, config), torch.Generator().manual_seed(0)
    for _, parameter in sorted(trained(adapted).items()):
        if parameter.ndim == 2:
            parameter.data.copy_(0.02 * torch.randn(parameter.shape, generator=generator))
    return adapted


def trained(model):
    return {name: value for name, value in model.named_parameters() if value.requires_grad}


def gradients(model, tokens=small.TOKENS):
    model.zero_grad()
    model(tokens.to(model.device), labels=tokens.to(model.device)).loss.backward()
    return {name: value.grad.float().cpu() for name, value in trained(model).items()}


def worst_gradient(got, want):
    """As a share of each tensor's norm."""
    assert got.keys() == want.keys()
    return max((got[name] - want[name]).norm() / want[name].norm() for name in want)


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}], ids=["lora", "dora"])
def test_gradients_match_the_dequantised_models(device, tmp_path, settings):
    exact, _ = small.saved(small.build("llama"), tmp_path)
    model = with_lora(nibble.from_pretrained(tmp_path, device, weights="mxfp4"), **settings)
    got, want = gradients(model), gradients(with_lora(exact, **settings))
    assert len(got) >= 28 and worst_gradient(got, want) < 0.06


def test_an_adapter_is_saved_and_loaded_in_each_way(tmp_path):
    references = small.saved(small.build("llama"), tmp_path / "base")

    def load(folder="base"):
        return nibble.from_pretrained(tmp_path / folder, weights="mxfp4")

    def error(model):
        return small.errors(small.output_of(model), small.output_of(exact)).max()

    targets, inside = ["q_proj", "down_proj"], load()
    model, exact, rounded = (with_lora(m, targets, lora_alpha=128) for m in (load(), *references))
    model.save_pretrained(tmp_path / "adapter")
    assert error(inside) > 10 * error(rounded)
    inside.load_adapter(tmp_path / "adapter")
    around = peft.PeftModel.from_pretrained(load(), tmp_path / "adapter")
    for adapted in (model, inside, around, load("adapter")):
        assert error(adapted) < 3 * error(rounded)
    for safe in (False, True):
        with pytest.raises(nibble.Error, match="cannot be written to or merged into"):
            model.merge_and_unload(safe_merge=safe)
    assert torch.equal(small.output_of(model.unload()), small.output_of(load()))


def test_the_usual_preparation_for_training(tmp_path):
    """It casts every other parameter to FP32, and the trainer then uses autocast."""
    exact, _ = small.saved(small.build("qwen2"), tmp_path)
    model = nibble.from_pretrained(tmp_path, weights="mxfp4")
    model = with_lora(peft.prepare_model_for_kbit_training(model)).train()
    model.gradient_checkpointing_enable()
    with torch.autocast("cpu", torch.bfloat16):
        got = gradients(model)
    assert worst_gradient(got, gradients(with_lora(exact))) < 0.06


def test_experts_have_gradients_only_when_they_are_not_fused(tmp_path):
    exact, _ = small.saved(small.build("mixtral", num_experts_per_tok=4), tmp_path)
    with pytest.raises(nibble.Error, match="MoE has no gradient"):
        gradients(with_lora(nibble.from_pretrained(tmp_path, weights="mxfp4"), ["v_proj"]))
    model = nibble.from_pretrained(tmp_path, weights="mxfp4", fuse_experts=False)
    got, want = (gradients(with_lora(each, ["v_proj"])) for each in (model, exact))
    assert worst_gradient(got, want) < 0.06
