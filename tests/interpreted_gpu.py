"""The accelerator `interpreted_gpu`: a GPU's table of kernels on CPU tensors.

Triton's programs run under its interpreter, which `conftest.py` turns on.
"""

import functools

from meshloom.core.builtin.cpu import Cpu


@functools.cache
def _with_the_norms_backward():
    """Only a GPU has this operator. torch's own decomposition of it stands in."""
    import torch
    from torch._decomp import decomposition_table

    operator = torch.ops.aten._fused_rms_norm_backward.default
    library = torch.library.Library("aten", "IMPL")
    library.impl(operator, decomposition_table[operator], "CPU")
    return library  # the operator lasts as long as this does


class InterpretedGpu(Cpu):
    def kernels(self, device):
        from meshloom.core.kernels.cuda import table

        _with_the_norms_backward()
        return table.kernel_table(device, table.Card())
