"""The bytes of a quantised base against bf16, for the layers that are quantised.

    python benchmarks/lora_quantized.py [MODEL]

It loads the model as a run would, and counts the memory of its parameters. The peer is
bitsandbytes' own layer without nested scales. The exit status is 1 if nf4 takes above 30%.
"""

import argparse
import sys

import torch
from bitsandbytes.functional import quantize_4bit

from meshloom.core import api
from meshloom.core.setup import model_loading
from meshloom.core.setup.run_setup import set_up_run

TARGET = 0.30


def held_bytes(source: str, *keys: str) -> dict[str, int]:
    words = [f"model.source={source}", "lora.rank=8", "train.precision=bf16-mixed", *keys]
    plan = set_up_run(api.load_recipe(words, needs_data=False), 1)
    model = model_loading.empty_model(plan, 0, torch.device("cpu"))
    model.load(model_loading.choose_weights(plan, None)[0])
    return {s.weight.name: s.parameter.untyped_storage().nbytes() for s in model.params}


def peer_bytes(values: int) -> int:
    codes, state = quantize_4bit(torch.zeros(values), quant_type="nf4")
    return codes.nbytes + state.absmax.nbytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    source = parser.parse_args().model
    held = {"bf16": held_bytes(source)}
    held |= {kind: held_bytes(source, f"lora.quantize={kind}") for kind in ("int8", "nf4")}
    layers = [name for name, size in held["bf16"].items() if size != held["nf4"][name]]
    sizes = {kind: sum(each[name] for name in layers) for kind, each in held.items()}
    sizes["bitsandbytes' nf4"] = sum(peer_bytes(held["bf16"][name] // 2) for name in layers)
    print(f"{len(layers)} quantised layers")
    for kind, size in sizes.items():
        print(f"{kind:18} {size / 2**20:8.1f} MiB {size / sizes['bf16']:7.1%}")
    for kind, each in held.items():
        print(f"whole model, {kind:5} {sum(each.values()) / 2**20:8.1f} MiB")
    sys.exit(int(sizes["nf4"] > TARGET * sizes["bf16"]))


if __name__ == "__main__":
    main()
