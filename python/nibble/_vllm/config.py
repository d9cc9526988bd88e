"""The quantisation config that vLLM asks for each layer's method."""

from typing import Any, Self

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig


class NibbleConfig(QuantizationConfig):
    """It holds no scheme, because Nibble's reader takes those from the checkpoint's own files."""

    def __init__(self) -> None:
        super().__init__()
        self.model = ""
        self.mappers: list[Any] = []
        self._chooser: Any = None

    def __getstate__(self) -> dict[str, Any]:
        """The chooser has the checkpoint open, so each process makes its own."""
        return vars(self) | {"_chooser": None}

    @classmethod
    def get_name(cls) -> str:
        return "nibble"

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 75

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls()

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return user_quant if user_quant == cls.get_name() else None

    @staticmethod
    def get_checkpoint_weight_mapper() -> Any:
        """Later versions of vLLM would drop GPTQ's g_idx, which Nibble reads."""
        from vllm.model_executor.models.utils import WeightsMapper

        return WeightsMapper()

    def maybe_update_config(self, model_name: str, *_: Any, **__: Any) -> None:
        self.model = model_name

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        if hf_to_vllm_mapper not in self.mappers:
            self.mappers.append(hf_to_vllm_mapper)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from .chooser import Chooser

        self._chooser = self._chooser or Chooser(self)
        return self._chooser.method_for(layer, prefix)
