"""Modules in memory, and the weight that a packed layer shows."""

import copy

import pytest
import small
import torch

import nibble
from nibble.testing.reference import decode


class Block(torch.nn.Module):
    """With what a diffusion transformer has: a shared layer, an FP32 one, and a narrow one."""

    def __init__(self):
        super().__init__()
        self.patch = torch.nn.Linear(12, 64)
        self.encoder = torch.nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)
        self.first = self.again = torch.nn.Linear(64, 64)
        self.final = torch.nn.Linear(64, 8)

    def forward(self, x):
        x = self.encoder(self.patch(x))
        x = self.again(self.first(x.to(self.first.weight.dtype)))
        return self.final(x.to(self.final.weight.dtype))


def test_one_call_quantises_a_module(device):
    block = Block().bfloat16().eval().requires_grad_(False)
    block.final.float()
    reference = copy.deepcopy(block).float()
    with pytest.warns(match="patch stays 16-bit: K = 12"):
        assert nibble.quantize_module(block.to(device), "mxfp4") is block
    assert list(small.packed_modules(block)) == ["encoder.linear1", "encoder.linear2", "first"]
    assert block.again is block.first and not block.first.training
    for name in small.packed_modules(block):
        weight = reference.get_submodule(name).weight
        weight.copy_(decode(nibble.quantize(weight, "mxfp4")))
    x = torch.randn(2, 5, 12).bfloat16()
    assert small.errors(block(x.to(device)).cpu(), reference(x.float())).max() < 0.05


def test_a_failure_changes_nothing():
    layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    with pytest.raises(nibble.Error, match="Sequential is torch.float32; cast it first"):
        nibble.quantize_module(layers, "nvfp4")
    layers.bfloat16()[1].weight.data[3, 3] = torch.nan
    with pytest.raises(nibble.Error, match="1: a weight is nan"):
        nibble.quantize_module(layers, "nvfp4")
    with pytest.raises(nibble.Error, match="exclude has '2'"):
        nibble.quantize_module(layers, "nvfp4", exclude="2")
    assert not small.packed_modules(layers)


def test_a_transformers_model_in_memory_is_saved_and_loaded(device, tmp_path):
    references = small.saved(small.build("mixtral"), tmp_path / "plain")
    model = nibble.quantize_module(copy.deepcopy(references[1]).to(device), "mxfp4", max_m=32)
    assert len(small.packed_modules(model)) == 10
    assert model.num_parameters() == references[0].num_parameters()
    model.save_pretrained(tmp_path / "saved")
    for packed in (model, nibble.from_pretrained(tmp_path / "saved")):
        small.assert_close(packed, *references)


def test_the_weight_reads_as_its_values_and_refuses_writes(device):
    plain = torch.nn.Linear(64, 8, dtype=torch.bfloat16, device=device)
    layer = nibble.quantize_module(plain, "mxfp8")
    want = decode(nibble.quantize(plain.weight.detach().cpu(), "mxfp8")).to(plain.weight)
    weight = layer.weight
    assert (weight.shape, weight.dtype, weight.device) == (want.shape, want.dtype, want.device)
    assert torch.equal(weight.T.T, want) and torch.equal(weight.data[2], want[2])
    assert weight.tolist() == want.tolist() and layer.half().weight.dtype == torch.float16
    with torch.inference_mode():
        assert torch.equal(weight.detach().T[1:].float().T, want[:, 1:].float())
        assert torch.equal(torch.cat(weight.split(3)), want)
    for write in (
        lambda: weight.data.add_(1),
        lambda: weight.__setitem__(0, 1),
        lambda: weight[0].zero_(),
        lambda: weight.T.mul_(2),
        lambda: torch.add(want, 1, out=weight),
        lambda: torch._foreach_zero_([weight]),
        lambda: setattr(weight, "data", want),
        lambda: setattr(layer, "weight", torch.nn.Parameter(want)),
        layer.reset_parameters,
    ):
        with pytest.raises(nibble.Error, match="cannot be written"):
            write()


def test_a_model_that_multiplies_by_a_layers_weight_itself(tmp_path):
    references = small.saved(small.build("mamba", time_step_rank=32), tmp_path)
    model = nibble.from_pretrained(tmp_path, weights="mxfp4")
    assert "backbone.layers.0.mixer.dt_proj" in small.packed_modules(model)
    small.assert_close(model, *references)
