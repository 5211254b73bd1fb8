"""A small decoder in plain torch. It knows nothing of meshloom."""

from collections.abc import Callable
from typing import Self

import torch
from pydantic import BaseModel, NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From queries, keys and values [batch, heads, tokens, size] to [batch, tokens, heads, size]."""


class Config(BaseModel):
    """The keys are those of a Hugging Face config.json, which the planner reads."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt = 128
    intermediate_size: PositiveInt = 384
    num_hidden_layers: PositiveInt = 4
    num_attention_heads: PositiveInt = 4
    tie_word_embeddings: bool = False
    initializer_range: NonNegativeFloat = 0.02

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.hidden_size % (2 * self.num_attention_heads):
            raise ValueError("hidden_size must be a multiple of twice num_attention_heads")
        return self


def causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2)


def rotary_frequencies(head_dim: int) -> Tensor:
    return torch.pow(10_000, -torch.arange(0, head_dim, 2) / head_dim)


def rotate(states: Tensor, angles: Tensor) -> Tensor:
    first, second = states.chunk(2, dim=-1)
    cos, sin = angles.cos().to(states.dtype), angles.sin().to(states.dtype)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.head_dim, size = config.head_dim, config.hidden_size
        self.q_proj = nn.Linear(size, size, bias=False)
        self.k_proj = nn.Linear(size, size, bias=False)
        self.v_proj = nn.Linear(size, size, bias=False)
        self.o_proj = nn.Linear(size, size, bias=False)

    def forward(self, hidden: Tensor, angles: Tensor, attend: Attend) -> Tensor:
        # The number of heads is left open: under tensor parallelism a rank has only some.
        query, key, value = (
            layer(hidden).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = attend(rotate(query, angles), rotate(key, angles), value)
        output: Tensor = self.o_proj(mixed.flatten(2))
        return output


class Mlp(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor = self.down_proj(silu(self.gate_proj(hidden)) * self.up_proj(hidden))
        return output


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(config.hidden_size, eps=1e-6)
        self.attention = Attention(config)
        self.mlp_norm = nn.RMSNorm(config.hidden_size, eps=1e-6)
        self.mlp = Mlp(config)

    def forward(self, hidden: Tensor, angles: Tensor, attend: Attend) -> Tensor:
        hidden = hidden + self.attention(self.attention_norm(hidden), angles, attend)
        output: Tensor = hidden + self.mlp(self.mlp_norm(hidden))
        return output


class Model(nn.Module):
    frequencies: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, eps=1e-6)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.register_buffer("frequencies", rotary_frequencies(config.head_dim), persistent=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.embed_tokens.weight
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=config.initializer_range)

    def hidden_states(self, input_ids: Tensor, position_ids: Tensor, attend: Attend) -> Tensor:
        angles = position_ids[:, None, :, None] * self.frequencies
        hidden = self.embed_tokens(input_ids)
        for block in self.blocks:
            hidden = block(hidden, angles, attend)
        output: Tensor = self.norm(hidden)
        return output

    def forward(self, input_ids: Tensor) -> Tensor:
        """From [batch, tokens] to the logits."""
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        logits: Tensor = self.lm_head(self.hidden_states(input_ids, positions, causal_attention))
        return logits
