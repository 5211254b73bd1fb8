"""Compile each Triton program for real cards, without a card, and print what it needs of them.

python benchmarks/without_gpu/compile_kernels.py [CARD ...] [--all-shapes] [--json]

The table's own functions are called on tensors without values, so the programs get the constants
and the specialisation of a real step. Each is called at several lengths, to count recompilations.
"""

import argparse
import collections
import json
import re
import subprocess
import tempfile
import types
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from meshloom.core.kernels.attention import Sequences
from meshloom.core.kernels.cuda import attention, experts, launch, pointwise

CARDS = {
    "sm75": (GPUTarget("cuda", 75, 32), 64 * 1024),
    "sm80": (GPUTarget("cuda", 80, 32), 163 * 1024),
    "sm89": (GPUTarget("cuda", 89, 32), 99 * 1024),
    "sm90": (GPUTarget("cuda", 90, 32), 227 * 1024),
    "sm120": (GPUTarget("cuda", 120, 32), 99 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * 1024),
}
"""Each with the most shared memory that one program may use, from the makers' manuals."""
HIDDEN, INNER, HEADS, KV_HEADS, HEAD_SIZE, VOCABULARY = 4096, 14336, 32, 8, 128, 128256
LENGTHS = (8192, 1533, 17, 2)


def attend(tokens, dtype, size=HEAD_SIZE, extras=False):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)

    sequences = Sequences(
        [np.arange(tokens - 1), np.array([0, tokens - 1])],
        [0, 1],
        lambda values: torch.empty(values.shape, dtype=torch.int64, device="meta"),
    )
    states = (empty(tokens, heads, size) for heads in (HEADS, KV_HEADS, KV_HEADS))
    settings = (128, 50.0, empty(HEADS)) if extras else (None, None, None)
    output = attention.attend(*states, sequences, None, *settings)
    output.backward(torch.empty_like(output))


def llama_8b(tokens, dtype, with_products=True):
    """The experts are eight of its MLP, as in Mixtral."""

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    inner, hidden = empty(tokens, INNER), empty(tokens, HIDDEN)
    pointwise.gate(inner, inner)
    pointwise.gate_backward(inner, inner, inner)
    tables = (empty(tokens, 1, HEAD_SIZE),) * 2
    for heads in (HEADS, KV_HEADS):
        for transposed in (False, True):
            pointwise.rotary(empty(tokens, heads, HEAD_SIZE), *tables, transposed)
    pointwise.loss(empty(tokens, VOCABULARY), empty(tokens, dtype=torch.int64), 1)
    if not with_products:
        return
    groups, down = types.SimpleNamespace(ends=empty(8, dtype=torch.int32)), empty(8, HIDDEN, INNER)
    experts.product(inner, down.mT, groups)
    experts.product(hidden, down, groups)
    experts.weight_gradient(hidden, inner, groups)
    attend(tokens, dtype)


def cases(card, all_shapes):
    if card == "sm75":  # its table has no program with a matrix product
        yield "8B", lambda tokens: llama_8b(tokens, torch.float16, with_products=False)
        return
    dtype = torch.bfloat16
    yield "8B", lambda tokens: llama_8b(tokens, dtype)
    if all_shapes:
        yield "8B, fp32", lambda tokens: llama_8b(tokens, torch.float32)
        for size in (64, 80, 256, 512):
            yield f"heads of {size}, cap, sinks", lambda n, size=size: attend(n, dtype, size, True)


def registers_and_spills(kernel):
    """The spills are in bytes for each thread."""
    if "amdgcn" in kernel.asm:
        used, spilled = (
            int(re.search(rf"\.{name}:\s+(\d+)", kernel.asm["amdgcn"])[1])
            for name in ("vgpr_count", "vgpr_spill_count")
        )
        return used, 4 * spilled
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name
        usage = subprocess.check_output(command, text=True)
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()))


def narrow_loads(kernel):
    """How many instructions load one 16-bit value, where a run of them should take one."""
    code = kernel.asm.get("ptx") or kernel.asm["amdgcn"]
    return len(re.findall(r"ld\.global\.b16|_load_ushort", code))


class Compiling:
    """Stands in for a program, and compiles what a launch would run."""

    def __init__(self, program, compiled):
        self.program, self.compiled = program, compiled

    def __getitem__(self, grid):
        def run(*arguments, **constants):
            given = (
                torch.empty(1, dtype=x.dtype) if isinstance(x, torch.Tensor) else x
                for x in arguments
            )
            self.compiled.add(self.program.warmup(*given, grid=grid, **constants))

        return run


def compile_for(card, all_shapes):
    target, limit = CARDS[card]
    driver = mock.Mock(get_current_target=lambda: target, get_current_device=lambda: card)
    triton.runtime.driver.set_active(driver)
    find = launch.find
    for case, run in cases(card, all_shapes):
        found = collections.defaultdict(set)
        with mock.patch.object(
            launch, "find", lambda name, found=found: Compiling(find(name), found[name])
        ):
            run(LENGTHS[0])
            at_first = {name: len(kernels) for name, kernels in found.items()}
            for tokens in LENGTHS[1:]:
                run(tokens)
        for name, kernels in found.items():
            registers, spills = map(max, zip(*map(registers_and_spills, kernels), strict=True))
            yield {
                "card": card,
                "case": case,
                "program": name,
                "shared": max(kernel.metadata.shared for kernel in kernels),
                "limit": limit,
                "registers": registers,
                "spills": spills,
                "narrow loads": max(map(narrow_loads, kernels)),
                "recompilations": len(kernels) - at_first[name],
            }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cards", nargs="*", metavar="CARD", help=", ".join(CARDS))
    parser.add_argument("--all-shapes", action="store_true")
    parser.add_argument("--json", action="store_true")
    chosen = parser.parse_args()
    rows = [row for card in chosen.cards or CARDS for row in compile_for(card, chosen.all_shapes)]
    if chosen.json:
        print(json.dumps(rows))
        return
    for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
