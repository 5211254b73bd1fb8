"""The example family with one mistake each, of the kinds that authors make."""

import dataclasses
import itertools
from functools import partial
from typing import ClassVar

import torch
from torch.nn.functional import linear

from meshloom.core import api
from meshloom.example.family import Family
from meshloom.example.model import Mlp, causal_attention
from meshloom.hf.families.idefics3 import Idefics3
from meshloom.hf.families.qwen3 import Qwen3Moe


class Sound(Family):
    tiny: ClassVar = {**Family.tiny, "num_hidden_layers": 2}
    mlp: ClassVar = Mlp

    def configure(self, stored, overrides, tokenizer):
        return super().configure(stored, overrides, tokenizer) | {"model_type": type(self).__name__}

    def build(self, config):
        model = super().build(config)
        for block in model.blocks:
            block.mlp.__class__ = self.mlp
        return model


class MisnamedNorm(Sound):
    anatomy: ClassVar = dataclasses.replace(Family.anatomy, norm="final_norm")


class WrongVocabulary(Sound):
    def dimensions(self, config):
        return dataclasses.replace(super().dimensions(config), vocabulary=300)


class DriftingConfig(Sound):
    def configure(self, stored, overrides, tokenizer):
        config = super().configure(stored, overrides, tokenizer)
        return config | {"intermediate_size": 2 * config["intermediate_size"]}


class OwnAttention(Sound):
    def forward(self, model, batch):
        return model.hidden_states(batch.input_ids, batch.position_ids, causal_attention)


class SeesTheFuture(Sound):
    def forward(self, model, batch):
        examples = super().forward(model, batch).split(batch.lengths, dim=1)
        return torch.cat([hidden + hidden[:, -1:] for hidden in examples], dim=1)


class ForgetfulDecoder(Sound):
    def decoder(self, model):
        return lambda ids: model.hidden_states(
            ids, torch.arange(ids.shape[1])[None], causal_attention
        )


class WrongBuffer(Sound):
    def buffers(self, model):
        return {name: values / 2 for name, values in super().buffers(model).items()}


class WrongDeviation(Sound):
    def init(self, config, name, shape):
        init = super().init(config, name, shape)
        return api.Init("uniform", init.value) if len(shape) > 1 else init


class WrongConstant(Sound):
    def init(self, config, name, shape):
        return super().init(config, name, shape) if len(shape) > 1 else api.Init("constant", 0)


class UntiedOnMeta(Sound):
    def build(self, config):
        return super().build(config | {"tie_word_embeddings": not torch.empty(0).is_meta})


class _Counting(Mlp):
    calls = 0

    def forward(self, hidden):
        self.calls += 1
        return super().forward(hidden * (1 + self.calls / 100))


class HiddenState(Sound):
    mlp: ClassVar = _Counting


class NotItsLibrary(Sound):
    def forward(self, model, batch):
        attend = partial(batch.attend, scale=1.0, dropout=0.0)
        return model.hidden_states(batch.input_ids, batch.position_ids, attend)


class UnknownModelType(Sound):
    def configure(self, stored, overrides, tokenizer):
        return super().configure(stored, overrides, tokenizer) | {"model_type": "other"}


class _Bypassing(Mlp):
    def forward(self, hidden):
        weight = next(p for p in self.up_proj.parameters() if not p.requires_grad)
        return self.down_proj(self.gate_proj(hidden) * linear(hidden, weight))


class BypassedLayer(Sound):
    anatomy: ClassVar = dataclasses.replace(Family.anatomy, lora_targets=("q_proj", "up_proj"))
    mlp: ClassVar = _Bypassing


class _NoSilu(Mlp):
    def forward(self, hidden):
        return self.down_proj(self.gate_proj(hidden).relu() * self.up_proj(hidden))


class FalseShortcut(Sound):
    mlp: ClassVar = _NoSilu

    def shortcuts(self, model):
        return api.Shortcuts(gated_mlps={_NoSilu: ("gate_proj", "up_proj", "down_proj")})


class BlindTower(Idefics3):
    def see(self, model, config, pictures, like):
        return super().see(model, config, pictures, like) * 0


class _Hungry(Mlp):
    def forward(self, hidden):
        return super().forward(hidden.repeat(32, 1, 1).tanh().mean(0, keepdim=True))


class Hungry(Sound):
    mlp: ClassVar = _Hungry


class _Centring(Mlp):
    def forward(self, hidden):
        return super().forward(hidden - hidden.mean(1, keepdim=True))


class BatchStatistics(Sound):
    mlp: ClassVar = _Centring


class SplitAsIfFused(Sound):
    anatomy: ClassVar = dataclasses.replace(
        Family.anatomy, splits={**Family.anatomy.splits, **api.columns("attention.q_proj", fused=2)}
    )


class SplitTheWrongWay(Sound):
    anatomy: ClassVar = dataclasses.replace(
        Family.anatomy, splits={**Family.anatomy.splits, **api.columns("attention.o_proj")}
    )


class SkipsTheBlocks(Sound):
    def forward(self, model, batch):
        return super().forward(model, batch) + model.embed_tokens(batch.input_ids)


class OwnPositions(Sound):
    def forward(self, model, batch):
        """Counts from 0 on each rank, and so restarts in the middle of an example."""
        starts = [0, *(batch.position_ids[0] == 0).nonzero().flatten().tolist()]
        ends = itertools.pairwise([*starts, batch.input_ids.shape[1]])
        positions = torch.cat([torch.arange(stop - start) for start, stop in ends])[None]
        attend = partial(batch.attend, scale=None, dropout=0.0)
        return model.hidden_states(batch.input_ids, positions, attend)


class MiscountedExperts(Qwen3Moe):
    anatomy: ClassVar = dataclasses.replace(
        Qwen3Moe.anatomy, experts=dataclasses.replace(Qwen3Moe.anatomy.experts, count="hidden_dim")
    )


class NothingToSplit(Sound):
    """No mistake: it declares less, and its config lacks one of the usual keys."""

    anatomy: ClassVar = dataclasses.replace(Family.anatomy, splits={})

    def configure(self, stored, overrides, tokenizer):
        config = super().configure(stored, overrides, tokenizer)
        del config["num_hidden_layers"]
        return config
