from functools import partial

import transformers
from awq import AutoAWQForCausalLM
from awq.utils.packing_utils import dequantize_gemm
from common import TOKENS, linears, produce


def export(version, group, source, out):
    model = AutoAWQForCausalLM.from_pretrained(source, device_map="cpu")
    settings = {"zero_point": True, "q_group_size": group, "w_bit": 4, "version": version}
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    data = {"calib_data": TOKENS.tolist(), "max_calib_seq_len": 32}
    model.quantize(tokenizer, settings, apply_clip=False, **data)  # which needs 64 rows
    model.save_quantized(out)
    return version == "GEMM" and {
        name: dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, group).T
        for name, layer in linears(model.model).items()
    }


produce({"GEMM": partial(export, "GEMM", 64), "GEMV": partial(export, "GEMV", 128)})
