"""The accelerator `stand_in`, and what its tests run in fresh processes."""

import os
from typing import ClassVar

from meshloom.core import api
from meshloom.core.builtin.cpu import Cpu

SWITCH = "MESHLOOM_TEST_STAND_IN"


class StandIn(api.Accelerator):
    """Absent unless a test switches it on, or `auto` would choose it everywhere."""

    device_type: ClassVar[str] = "standin"
    backend: ClassVar[str] = "cpu:gloo,standin:gloo"
    micro_batch_tokens: ClassVar[int] = 64
    logits_per_slice: ClassVar[int] = 1 << 12

    def count(self):
        if not os.environ.get(SWITCH):
            return 0
        import stand_in_device

        stand_in_device.install()
        return 4

    def build(self, local_rank, local_world_size):
        import torch

        return torch.device(self.device_type, 0)

    def describe(self):
        return "a stand-in"

    def has_fast_bf16(self):
        return False

    def memory(self):
        return 1 << 33

    def peak_memory(self):
        return Cpu().peak_memory()  # its tensors are in the host's memory


def train(rank_info, recipe):
    """Return the number of operations that ran on the device."""
    import stand_in_device
    from meshloom.core.workflows import train as training

    os.environ[SWITCH] = "1"
    training._train(rank_info, recipe)
    return stand_in_device.OnDevice.operations


def train_with_a_fault(rank_info, recipe, fault):
    import torch

    from meshloom.core.model.local import LocalModel

    def with_a_stray_tensor(model, factor):
        model.trainable[-1].parameter.grad.mul_(torch.full((1,), factor))

    def with_a_cuda_call(model, factor):
        torch.cuda.empty_cache()

    LocalModel.scale_gradients = {"tensor": with_a_stray_tensor, "cuda": with_a_cuda_call}[fault]
    return train(rank_info, recipe)


def generate(rank_info, run):
    import meshloom.core
    import stand_in_device

    os.environ[SWITCH] = "1"
    return meshloom.core.generate(run, "a", max_new_tokens=8), stand_in_device.OnDevice.operations


def train_like_a_mac(rank_info, recipes, mended):
    """Train without float64 and streams, and with a generator of the device's own, as on MPS.

    Return the operators that ran on the device.
    """
    import torch

    import stand_in_device
    from meshloom.core.utils import torch_private
    from meshloom.lora.blocks import reference

    stand_in_device.install()
    module, compute, used = torch.standin, stand_in_device._compute, set()
    generator, seed = torch.Generator(), torch.manual_seed
    for name in ("Stream", "device", "_initialized"):
        vars(module).pop(name, None)
    module.get_rng_state = lambda device=None: generator.get_state()
    module.set_rng_state = lambda state, device=None: generator.set_state(state)
    torch.manual_seed = lambda value: (generator.manual_seed(value), seed(value))[1]
    if mended:
        torch_private.recompute_with_random_state_of(module)

    def limited(operation, *args, **kwargs):
        if operation.namespace == "aten":
            used.add(operation.name().removeprefix("aten::"))
        with torch.random.fork_rng(devices=()):
            torch.set_rng_state(generator.get_state())
            result = compute(operation, *args, **kwargs)
            generator.set_state(torch.get_rng_state())
        for tensor in torch_private.leaves((args, result)):
            if isinstance(tensor, stand_in_device.OnDevice) and tensor.dtype == torch.float64:
                raise TypeError(f"{operation} needs float64")
        return result

    stand_in_device._compute = limited
    for recipe in recipes:
        train(rank_info, recipe)
    for kind, size in reference.BLOCK_BYTES.items():  # the stand-in decodes on the host
        reference.decode(torch.zeros(2, size, dtype=torch.uint8).to("standin"), kind, torch.half)
    return used
