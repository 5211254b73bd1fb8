"""A tiny model of each causal type that transformers has. As a script, it rewrites the manual's
table of them."""

import copy
import json
import re
import tempfile
from pathlib import Path
from typing import get_args

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from meshloom.core import api, summary
from meshloom.core.recipe.loading import parse_recipe
from meshloom.hf.generic import shrinking

TYPES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
FIRST_CLASS = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "qwen4_text", "gemma4_text"]
FIRST_CLASS += ["qwen4_moe_text"]
FIRST_CLASS += ["gpt_oss", "glm4_moe", "nemotron_h", "ministral3", "smollm3", "olmo3", "lfm2"]
FIRST_CLASS += ["gemma4_unified_text", "granitemoehybrid"]
VOCABULARY = 263
EXPERTS = {"num_experts_per_tok": 2, "n_routed_experts": 8, "n_shared_experts": 1}
ROTARY = {"rope_type": "default", "rope_theta": 1e4}
MIXED = ["linear_attention", "full_attention"] * 2
GEMMA = {"layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA |= {"per_layer_config": {"1": {"head_dim": 512}, "3": {"head_dim": 512}}}

# What a default config lacks to be a model at all, or to have the published model's kinds of block.
CHANGES = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROTARY}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": EXPERTS,
    "dots1": EXPERTS,
    "gemma4_text": {"num_hidden_layers": 4, "num_kv_shared_layers": 2, **GEMMA}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1}
    | {"num_hidden_layers": 4, "layer_types": GEMMA["layer_types"]},
    "gemma3n_text": {"activation_sparsity_pattern": [0.0] * 35},  # rounding flips its ReLU
    "granitemoehybrid": {"layer_types": MIXED},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "lfm2": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 8},
}
FEWER_LAYERS = 4


def configs_of(kind):
    """Tiny configs of a type, the smallest first. transformers may reject some."""
    own = transformers.CONFIG_MAPPING[kind]
    whole = json.loads(own().to_json_string())
    text = whole.get("text_config") or whole
    text |= copy.deepcopy(CHANGES.get(kind, {}))
    text |= {key: on for key, on in (("is_decoder", True), ("causal", True)) if key in text}
    text |= {"is_encoder_decoder": False} if "is_encoder_decoder" in text else {}
    small = shrinking.shrunken(whole)
    text = small.get("text_config") or small
    text |= {key: VOCABULARY for key in text if re.match("(decoder_|unpadded_)?vocab_size", key)}
    for layer in text.get("per_layer_config", {}).values():
        layer |= {"head_dim": 32} if "head_dim" in layer else {}
    text |= {"keep_window_size": 99} if kind == "doge" else {}  # equal tokens tie for its window
    text |= {key: 0.0 for key in text if key == "router_aux_loss_coef"}
    text |= {"output_router_logits": False} if "output_router_logits" in text else {}
    short = _with_fewer_layers(text)
    for part in (_narrow(short), short, text):
        values = part if text is small else small | {"text_config": part}
        yield lambda values=values: own(**json.loads(json.dumps(values), object_hook=_special))


def _special(value):
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _narrow(text):
    """Narrow heads too. Sums of fewer terms round less."""
    wide = text.get("hidden_size")
    narrow = {key: 32 if value == wide and "size" in key else value for key, value in text.items()}
    narrow |= {key: value for key, value in text.items() if "vocab" in key or "window" in key}
    if text.get("head_dim") and text["head_dim"] > 16 and not text.get("qk_rope_head_dim"):
        narrow["head_dim"] = 16
    if text.get("mamba_d_head"):
        narrow["mamba_d_head"] = 32 * text["mamba_expand"] // text["mamba_n_heads"]
    return narrow


def _with_fewer_layers(text):
    """Keep the layers up to the first of each kind."""
    counts = [key for key in ("num_hidden_layers", "n_layer", "num_layers") if text.get(key)]
    if not counts or text.get("num_kv_shared_layers"):
        return text
    layers = text[counts[0]]
    lists = {key: v for key, v in text.items() if isinstance(v, list) and len(v) == layers}
    firsts = [values.index(one) + 1 for values in lists.values() for one in values]
    kept = min(layers, max([FEWER_LAYERS, text.get("attn_layer_period") or 0, *firsts]))
    short = text | dict.fromkeys(counts, kept) | {key: v[:kept] for key, v in lists.items()}
    if each := text.get("per_layer_config"):
        short["per_layer_config"] = {at: own for at, own in each.items() if int(at) < kept}
    return short


def save(kind, folder):
    """Save a random model that transformers can run, and return False if there is none."""
    try:
        candidates = list(configs_of(kind))
    except Exception:
        return False
    for config in candidates:
        try:
            with torch.device("meta"):
                size = transformers.AutoModelForCausalLM.from_config(config()).num_parameters()
            if size > 2e8:
                continue
            torch.manual_seed(0)
            model = transformers.AutoModelForCausalLM.from_config(config(), dtype=torch.float32)
            for tensor in _varied(model):
                scale = max(tensor.shape[1:]) ** -0.5 / 4 if tensor.dim() > 1 else 0.05
                tensor += scale * torch.randn_like(tensor)
            for name, tensor in model.state_dict().items():
                if name.endswith("A_log"):  # a state that is gone after one token shows no leak
                    tensor.uniform_(-4, -1)
                if name.endswith("q_norm.weight") and kind.startswith(("gemma4", "gemma3n")):
                    tensor /= 4  # their attention has no other scale
            model.eval()(torch.arange(3, 40)[None], use_cache=False).logits.sum().backward()
            model.save_pretrained(folder)
            load(folder)
        except Exception:
            continue
        return True
    return False


def _varied(model):
    """Its parameters, and such buffers as a router's bias. A table of decays must stay causal."""
    vectors = [tensor for tensor in model.state_dict().values() if tensor.dim() < 2]
    matrices = [parameter.data for parameter in model.parameters() if parameter.dim() > 1]
    return filter(torch.is_floating_point, vectors + matrices)


def load(source):
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(source, **plain).eval()
    for module in model.modules():
        if "Sinusoidal" in type(module).__name__:  # loading forgets that the class freezes it
            module.requires_grad_(False)
    return model


def capabilities(source):
    """What `meshloom summary` says of a model: its capabilities, or why it is refused."""
    model = {"source": str(source), "tokenizer": "bytes"}
    try:
        return summary(parse_recipe({"model": model, "data": {"train": "none.jsonl"}})).capabilities
    except api.UserError as error:
        return str(error)


def row(kind, found):
    names = get_args(api.Capability)
    if isinstance(found, str):
        return f"| `{kind}` | no |{' |' * len(names)}"
    return f"| `{kind}` | yes |" + "".join(" yes |" if found[n] is True else " |" for n in names)


def write_the_manuals_table():
    page = Path(__file__).parents[1] / "docs" / "architectures.md"
    rows, outcomes = [], []
    for kind in sorted(TYPES):
        with tempfile.TemporaryDirectory() as folder:
            if save(kind, folder):
                outcomes.append(capabilities(folder))
                rows.append(row(kind, outcomes[-1]))
                print(kind, outcomes[-1], flush=True)
    trained = [found for found in outcomes if not isinstance(found, str)]
    counts = {
        "train, with every objective": len(trained),
        "pack": sum(found["packing"] is True for found in trained),
        "take both `tp` and `pp`": sum(found["tp"] is found["pp"] is True for found in trained),
    }
    names = ["`model_type`", "Trains", *(f"`{name}`" for name in get_args(api.Capability))]
    lines = [
        page.read_text().partition("\n## ")[0],
        f"## With transformers {transformers.__version__}\n",
        f"Of its {len(TYPES)} causal types, {len(rows)} run shrunk. Of those:\n",
        *(f"- {n} ({n / len(rows):.0%}) {what}." for what, n in counts.items()),
        f"\n| {' | '.join(names)} |\n{'|---' * len(names)}|",
        *rows,
    ]
    page.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    write_the_manuals_table()
