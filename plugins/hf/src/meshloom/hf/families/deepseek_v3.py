"""DeepSeek-V3, and the models that share its class, such as DeepSeek-R1."""

import dataclasses
from typing import ClassVar

from transformers import DeepseekV3ForCausalLM, PreTrainedModel

from meshloom.core.api import Anatomy, Config, Dimensions, KeyMap, ModelFamily, columns, rows
from meshloom.hf.families.qwen3 import Qwen3Moe


class DeepseekV3(Qwen3Moe):
    model_class: ClassVar[type[PreTrainedModel]] = DeepseekV3ForCausalLM
    # The projections into the latent spaces serve all heads, and stay whole.
    anatomy: ClassVar[Anatomy] = dataclasses.replace(
        Qwen3Moe.anatomy,
        splits={
            **Qwen3Moe.anatomy.splits,
            **columns("self_attn.q_b_proj", "self_attn.kv_b_proj"),
            **columns("mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"),
            **rows("mlp.shared_experts.down_proj"),
        },
        lora_targets=("self_attn.q{*}_proj", "kv_a_proj_with_mqa", "kv_b_proj"),
        stored_buffers=("gate.e_score_correction_bias",),
    )
    keys: ClassVar[KeyMap] = dataclasses.replace(Qwen3Moe.keys, obsolete=("rotary_emb.inv_freq",))
    tiny: ClassVar[Config] = {
        "hidden_size": 32,
        "intermediate_size": 45,
        "moe_intermediate_size": 13,
        "num_hidden_layers": 4,
        "first_k_dense_replace": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "q_lora_rank": 12,
        "kv_lora_rank": 10,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 4,
        "v_head_dim": 6,
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "num_experts_per_tok": 2,
        "router_aux_loss_coef": 0.1,
    }

    def dimensions(self, config: Config) -> Dimensions:
        return dataclasses.replace(super().dimensions(config), sigmoid_router=True)

    def specialised(self, config: Config) -> ModelFamily:
        """Checkpoints hold blocks that predict further tokens, after the model's own."""
        first, count = config["num_hidden_layers"], config.get("num_nextn_predict_layers", 1)
        further = tuple(rf"^model\.layers\.{first + n}\." for n in range(count))
        return self.declaring(keys=dataclasses.replace(self.keys, carried=further))
