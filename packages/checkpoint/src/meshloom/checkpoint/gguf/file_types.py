"""The values of `--quantize`, each with the error that `--verify` lets its rounding cause.

An error is a share of the spread of the log-probabilities. An unrelated model's is 1 or more.
"""

OWN_TYPES = {"f32": 0.0, "f16": 0.05, "bf16": 0.1, "q8_0": 0.2}
THROUGH_LLAMA_QUANTIZE = {
    **dict.fromkeys(("q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0"), 0.5),
    **dict.fromkeys(("q4_k_m", "q4_k_s", "q4_1", "q4_0", "iq4_nl", "iq4_xs"), 0.75),
    **dict.fromkeys(("q3_k_l", "q3_k_m", "q3_k_s", "q2_k"), 1.0),
}
FILE_TYPES = OWN_TYPES | THROUGH_LLAMA_QUANTIZE
