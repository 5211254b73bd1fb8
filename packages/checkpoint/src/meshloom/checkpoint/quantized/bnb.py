"""bitsandbytes' nf4 and fp4: 4-bit codes into a table, with a scale for each block of values."""

import math
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor

from meshloom.checkpoint.files import StoredTensor
from meshloom.checkpoint.quantized.method import (
    FLOATS,
    Dequantized,
    Method,
    PackedTensors,
    blocks_in,
    covering,
    first_fault,
)
from meshloom.core import api

_STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")
_MAX_STATE_BYTES = 4096


class _QuantState(BaseModel):
    """The JSON that each weight has beside it, as a tensor of bytes."""

    shape: Annotated[tuple[api.Count, ...], Field(min_length=2)]
    blocksize: Literal[32, 64, 128, 256, 512, 1024, 2048, 4096]
    nested_blocksize: api.Count | None = None
    nested_offset: float | None = None


class BitsAndBytes(Method):
    """Each weight describes itself, so the config's other keys decide nothing."""

    keeps_orientation: ClassVar[bool] = False

    def dequantize(self, packed: PackedTensors) -> dict[str, Dequantized]:
        return {key: _weight(packed, key) for key in packed.stems(*_STATES, ".absmax")}


def _weight(packed: PackedTensors, key: str) -> Dequantized:
    state = _state(packed, key)
    size = math.prod(state.shape)
    codes = packed.take(key, (torch.uint8, torch.int8, *FLOATS), (None, 1))  # any `quant_storage`
    assert codes.dtype
    if (found := codes.shape[0] * codes.dtype.itemsize) != (needed := blocks_in(size, 2)):
        raise packed.damaged(f"{key} has {found} bytes, and {list(state.shape)} needs {needed}")
    table = packed.take(f"{key}.quant_map", FLOATS, (16,))
    scales = _scales(packed, key, state, blocks_in(size, state.blocksize))
    return _Weight(state, packed.name(key), codes, table, scales)


def _state(packed: PackedTensors, key: str) -> _QuantState:
    name = next((key + end for end in _STATES if key + end in packed.rest), f"{key}.quant_state")
    stored = packed.take(name, [torch.uint8], (None,))
    data = stored.read((slice(0, min(stored.shape[0], _MAX_STATE_BYTES)),))
    try:
        return _QuantState.model_validate_json(bytes(data.tolist()))
    except ValidationError as error:
        raise packed.damaged(f"{name} is not valid ({first_fault(error)})") from None


def _scales(packed: PackedTensors, key: str, state: _QuantState, blocks: int) -> api.LazyTensor:
    """With double quantisation the scales are 8-bit codes, in blocks with scales of their own."""
    nested, offset = state.nested_blocksize, state.nested_offset
    if nested is None or offset is None:
        return packed.take(f"{key}.absmax", FLOATS, (blocks,))
    codes = packed.take(f"{key}.absmax", [torch.uint8], (blocks,))
    table = packed.take(f"{key}.nested_quant_map", FLOATS, (256,))
    scales = packed.take(f"{key}.nested_absmax", FLOATS, (blocks_in(blocks, nested),))

    def read(box: api.Box) -> Tensor:
        values = table.whole().float()[codes.read(box).int()]
        places = torch.arange(box[0].start, box[0].stop, device=values.device) // nested
        return values * scales.whole().float()[places] + offset

    return api.Computed((blocks,), read)


class _Weight(Dequantized, api.BlockQuantized):
    """A weight that also gives its codes, which QLoRA keeps."""

    def __init__(
        self,
        state: _QuantState,
        name: str,
        codes: StoredTensor,
        table: api.LazyTensor,
        scales: api.LazyTensor,
    ) -> None:
        super().__init__(state.shape, self._values, name)
        self.block_size = state.blocksize
        self._row, self._codes, self._table, self._scales = state.shape[1:], codes, table, scales

    def levels(self) -> Tensor:
        return self._table.whole().float()

    def blocks(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        assert self._codes.dtype
        width = self.block_size // 2
        words = width // self._codes.dtype.itemsize
        box = slice(start * words, min(stop * words, self._codes.shape[0])), slice(0, 1)
        codes = self._codes.read(box).flatten().view(torch.uint8)
        if missing := -len(codes) % width:
            zero = int(self.levels().abs().argmin())
            codes = torch.nn.functional.pad(codes, (0, missing), value=zero * 0x11)
        scales = self._scales.read((slice(start, stop),)).float()
        return codes.view(-1, width), self.finite(scales)

    def _values(self, box: api.Box) -> Tensor:
        """Blocks run on from one row into the next."""
        rows, *rest = box
        row = math.prod(self._row)
        blocks, within = covering(slice(rows.start * row, rows.stop * row), self.block_size)
        codes, scales = self.blocks(blocks.start, blocks.stop)
        each = torch.stack([codes >> 4, codes & 15], dim=-1).flatten(1).int()
        values = self.levels()[each] * scales.unsqueeze(1)
        return values.flatten()[within].view(-1, *self._row)[:, *rest]
