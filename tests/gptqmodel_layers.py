"""Write gptqmodel_layers.safetensors: layers that GPTQModel packed, and its weights for them.

GPTQModel is no dependency of the tests. With it installed (7.3.4 wrote the file), run this script.
Each layer's `quantization_config` is in the file's metadata, and its weight is `NAME.expected`.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import torch
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear, dequantize_gemm
from gptqmodel.utils import model as conversions
from safetensors.torch import save_file

INPUTS, OUTPUTS = 64, 32


def layer(config):
    """Zero points cover their whole range, so those of the first format borrow."""
    bits, shuffled, is_awq = config["bits"], config["desc_act"], config["quant_method"] == "awq"
    size = INPUTS if config["group_size"] < 0 else config["group_size"]
    groups = ((torch.randperm(INPUTS) if shuffled else torch.arange(INPUTS)) // size).int()
    scales = (torch.rand(OUTPUTS, INPUTS // size) + 0.5).half().float()
    zeros = torch.randint(2**bits, scales.shape).float()
    zeros[3] = 0
    codes = torch.randint(2**bits, (OUTPUTS, INPUTS))
    linear = torch.nn.Linear(INPUTS, OUTPUTS, bias=False)
    linear.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
    kind = AwqTorchLinear if is_awq else TorchLinear
    packed = kind(bits, config["group_size"], False, shuffled, INPUTS, OUTPUTS)
    (packed.pack if is_awq else packed.pack_original)(linear, scales, zeros, groups)
    if is_first := config.get("checkpoint_format") == "gptq":
        settings = SimpleNamespace(bits=bits, pack_dtype=torch.int32)
        conversions.convert_gptq_v2_to_v1_format_module(packed, settings)
    stored = {key: tensor.clone() for key, tensor in packed.state_dict().items()}
    if is_first:
        conversions.convert_gptq_v1_to_v2_format_module(packed, bits, torch.int32)
    packed.scales = packed.scales.float()
    if is_awq:
        weight = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, bits, size)
    else:
        weight = super(TorchLinear, packed).dequantize_weight()
    assert weight.T.equal(linear.weight)
    return stored | {"expected": weight.T}


def config(method, bits, group_size, desc_act=False, **others):
    sizes = {"bits": bits, "group_size": group_size}
    return {"quant_method": method, **sizes, "desc_act": desc_act, **others}


if __name__ == "__main__":
    torch.manual_seed(0)
    configs = {
        "gptq2": config("gptq", 2, 32, checkpoint_format="gptq"),
        "gptq3": config("gptq", 3, 32, checkpoint_format="gptq"),
        "gptq4_act_order": config("gptq", 4, 16, desc_act=True, checkpoint_format="gptq"),
        "gptq4_v2": config("gptq", 4, 32, checkpoint_format="gptq_v2"),
        "gptq8_by_row": config("gptq", 8, -1, checkpoint_format="gptq"),
        "awq": config("awq", 4, 16, version="GEMM", zero_point=True),
    }
    tensors = {
        f"{name}.{key}": tensor.contiguous()
        for name, settings in configs.items()
        for key, tensor in layer(settings).items()
    }
    metadata = {name: json.dumps(settings) for name, settings in configs.items()}
    save_file(tensors, Path(__file__).with_suffix(".safetensors"), metadata)
