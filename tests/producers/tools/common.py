"""What the scripts in this folder share. Each runs in its tool's own environment:

    python by_TOOL.py OUT [SCHEME ...]

It writes OUT/SCHEME/, an export of a tiny random Llama. OUT/SCHEME.safetensors holds the
tool's own dequantised weights, by layer name, unless Nibble is only to refuse the export.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

VOCABULARY = 64
TOKENS = torch.randint(VOCABULARY, (8, 32), generator=torch.Generator().manual_seed(0))


def source_model(folder, scheme):
    """k_proj is kept small, for the fixtures. Some schemes need it taller."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=1,
        num_attention_heads=8,
        num_key_value_heads=4 if "block" in scheme.lower() or scheme == "AWQ" else 1,
        max_position_embeddings=64,
        pad_token_id=0,
    )
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for layer in linears(model).values():
        layer.weight *= 4 ** torch.rand(len(layer.weight), 1) * 2 ** torch.rand(layer.in_features)
        layer.weight[5, :128].abs_()  # which makes an asymmetric zero point of 0
    model.bfloat16().save_pretrained(folder)
    words = models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w3")
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), **special)
    tokenizer.save_pretrained(folder)


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).eval()


def linears(model):
    """The block's layers by name, whatever their class has become."""
    return {name: layer for name, layer in model.named_modules() if name.endswith("_proj")}


def applied_weights(model, dtype):
    """What each layer multiplies by, found by running it."""
    with torch.no_grad():
        return {
            name: layer(torch.eye(512 if "down" in name else 256, dtype=dtype)).T
            for name, layer in linears(model).items()
        }


def produce(schemes):
    """Each scheme takes the source and output folders, and returns the weights or None."""
    out = Path(sys.argv[1]).resolve()
    for name in sys.argv[2:] or schemes:
        shutil.rmtree(out / name, ignore_errors=True)
        (out / f"{name}.safetensors").unlink(missing_ok=True)
        with tempfile.TemporaryDirectory() as source:
            source_model(source, name)
            weights = schemes[name](source, str(out / name))
        if weights:
            copies = {layer: w.detach().contiguous().clone() for layer, w in weights.items()}
            save_file(copies, out / f"{name}.safetensors")
