"""Tiny quantised folders in the published layouts, and what transformers makes of them."""

import copy
import json

import bitsandbytes
import torch
import transformers
from safetensors.torch import load_file, save_file

import support

FP8 = torch.float8_e4m3fn


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def write(folder, tensors, config):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({k: t.contiguous() for k, t in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def load(folder, dtype=torch.float32, **options):
    """On a CPU, transformers dequantises FP8 as it loads. For MXFP4 it would fetch kernels."""
    stored = getattr(transformers.AutoConfig.from_pretrained(folder), "quantization_config", {})
    if stored.get("quant_method") == "mxfp4":
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, device_map="cpu", experts_implementation="eager", **options
    )
    for layer in model.modules():
        if isinstance(layer, bitsandbytes.nn.Linear4bit):
            layer.support_avx512bf16_for_cpu = False  # that kernel computes in bf16
    return model.eval()


def bnb(plain, folder, kind="nf4", double=True, dtype=torch.float32, **settings):
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=double, **settings
    )
    load(plain, dtype, quantization_config=config).save_pretrained(folder)
    return folder


def dequantize_4bit(codes, state):
    """As one row: with AVX-512, bitsandbytes 0.50 misplaces a block that runs into the next."""
    flat = copy.copy(state)
    flat.shape = torch.Size([1, state.shape.numel()])
    return bitsandbytes.functional.dequantize_4bit(codes, flat).view(state.shape)


def mxfp4(folder):
    """gpt-oss, whose config names no dtype, with experts of random codes."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 8}
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.0}
    config = transformers.GptOssConfig(
        vocab_size=support.VOCABULARY, initializer_range=0.1, **sizes, **heads, **experts
    )
    tensors = {
        k: t.bfloat16() for k, t in transformers.GptOssForCausalLM(config).state_dict().items()
    }
    for key in [key for key in tensors if key.endswith("_proj")]:
        count, inputs, outputs = tensors.pop(key).shape
        grid = count, outputs, inputs // 32
        tensors[f"{key}_blocks"] = torch.randint(256, (*grid, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(120, 124, grid, dtype=torch.uint8)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    return write(folder, tensors, config.to_diff_dict() | {"quantization_config": settings})


def fp8(plain, folder, block=(16, 16), exponents=False):
    """As DeepSeek-V3, or without `block` as Ministral 3. `o_proj` stays as it is."""
    tensors, generator = tensors_of(plain), torch.Generator().manual_seed(0)
    for key, weight in list(tensors.items()):
        if "_proj" not in key or "o_proj" in key or weight.dim() != 2:
            continue
        grid = [-(-size // side) for size, side in zip(weight.shape, block or (), strict=False)]
        scales = (1 + 3 * torch.rand(grid, generator=generator)) / 400
        tensors[key] = (weight * 160).to(FP8)
        tensors[f"{key}_scale_inv"] = scales.to(torch.float8_e8m0fnu) if exponents else scales
        if not block:
            tensors[key.replace(".weight", ".activation_scale")] = torch.tensor(0.1)
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
    settings |= {"activation_scheme": "dynamic" if block else "static"}
    settings |= {"scale_fmt": "ue8m0"} if exponents else {}
    return write(folder, tensors, config_of(plain) | {"quantization_config": settings})


def compressed(plain, folder, *groups):
    """The library's own quantisation and compression, with scales from each block's extremes."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = load(plain)
    schemes = {f"group_{at}": {"targets": ["Linear"], **group} for at, group in enumerate(groups)}
    apply_quantization_config(model, QuantizationConfig(config_groups=schemes, ignore=["lm_head"]))
    for layer in model.modules():
        if not hasattr(layer, "weight_scale"):
            continue
        args, weight, overall = layer.quantization_scheme.weights, layer.weight.data, None
        if hasattr(layer, "weight_global_scale"):
            overall = layer.weight_global_scale.data = generate_gparam(*weight.aminmax())
        grid = (1, 1, *layer.weight_scale.shape)[-2:]
        block = args.block_structure or [a // b for a, b in zip(weight.shape, grid, strict=True)]
        low, high = (
            sign * torch.max_pool2d(sign * weight[None], block, ceil_mode=True)[0]
            for sign in (-1, 1)
        )
        scales, zeros = calculate_qparams(low, high, args, overall)
        layer.weight_scale.data = scales.view_as(layer.weight_scale)
        layer.weight_zero_point.data = zeros.view_as(layer.weight_zero_point)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder
