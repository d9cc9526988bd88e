"""The plug-in behind `vllm serve MODEL --quantization nibble`; see docs/vllm.md.

vLLM reads the files and routes each tensor to a layer. Nibble's reader says what the tensors mean.

    checkpoint's headers -> catalog: which layers are Nibble's, and the tensors that each awaits
    vLLM's loader -> inbox -> Nibble's reader -> this rank's share -> packer -> packed memory

A reload takes the same path, and so packs into the same memory.
"""


def register() -> None:
    """Every vLLM process calls this, with or without the flag, so it imports only the config."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from .config import NibbleConfig

    register_quantization_config("nibble")(NibbleConfig)
