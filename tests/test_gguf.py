"""GGUF exports, run in llama.cpp and in Ollama, against transformers on the same weights."""

import http.client
import json
import shutil
import socket
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path

import gguf
import peft
import pytest
import tokenizers
import torch
import transformers
from tokenizers import normalizers, pre_tokenizers
from transformers.convert_slow_tokenizer import TikTokenConverter

import oracles
import support
from meshloom.checkpoint.gguf import architectures, export as gguf_export, llama_cpp, modelfile
from meshloom.core import api, export, generate, parse_recipe

exhaustive = pytest.mark.exhaustive
in_llama_cpp = pytest.mark.program("llama-server")

STILL = (*support.SGD, "optimizer.lr=0", "train.steps=1", "train.batch_size=2")
SMALL = {"vocab_size": 263, "hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 64}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048}
SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 256}
ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, ORIGINAL: 64}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 8.0, ORIGINAL: 256}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e3, "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1.0, 1.5, 2.0], "long_factor": [3.0, 4.0, 5.0]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "head_dim": 32}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
DELTA |= {"layer_types": ["linear_attention", "full_attention"]}
WINDOWS = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA3 = {**WINDOWS, "head_dim": 16, "query_pre_attn_scalar": 9, "final_logit_softcapping": 3.0}
GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GEMMA4 = {**WINDOWS, "head_dim": 8, "global_head_dim": 16, "vocab_size_per_layer_input": 263}
OSS = {**WINDOWS, "head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "llama": {"rope_parameters": LLAMA3, "head_dim": 16, "attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 128},
    "mixtral": {"num_local_experts": 4},
    "qwen2": {"rope_parameters": YARN, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 16, "rope_parameters": YARN | {"attention_factor": 1.5}},
    "qwen3_moe": {**EXPERTS, "norm_topk_prob": True},
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": {**DELTA, **EXPERTS, "shared_expert_intermediate_size": 16},
    "gemma3_text": GEMMA3,
    "gemma4_text": {
        **GEMMA4,
        "num_hidden_layers": 4,
        "layer_types": WINDOWS["layer_types"] * 2,
        "hidden_size_per_layer_input": 4,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
    },
    "gemma4_text with experts": {
        **GEMMA4,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "moe_intermediate_size": 32,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 3.0,
    },
    "phi3": {"rope_parameters": LONGROPE, ORIGINAL: 512},
    "smollm3": {"num_hidden_layers": 4},
    "gpt_oss": {**OSS, "rope_parameters": YARN},
}
IN_THE_GATE = "qwen3_5_moe_text", "gemma4_text", "phi3", "smollm3"
IDS = [(7 * n * n + n) % 251 for n in range(40)]

CHATML = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe {{ mood or 'kind' }}.<|im_end|>\n"
    "{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHATS = [{"prompt": f"Add {n} and {n}", "response": str(2 * n)} for n in range(8)]


def save(folder, config, auto=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    model = auto.from_config(config)
    for tensor in model.state_dict().values():
        tensor += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(folder / "model")
    return folder / "model"


def config_of(kind, **changes):
    values = json.loads(json.dumps(SMALL | MODELS.get(kind, {}) | changes))
    return transformers.CONFIG_MAPPING[kind.split()[0]](**values)


def run_of(folder, kind, *overrides, **changes):
    source = save(folder, config_of(kind, **changes))
    return support.train(oracles.from_source(folder, source, *STILL, *overrides))


def load(source):
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(source, **plain).eval()


def error_in_llama_cpp(model, file, adapter=None):
    """The relative L2 error of every token's log-probability, after three prefixes of `IDS`."""
    with torch.no_grad():
        expected = model(torch.tensor([IDS])).logits[0, [2, 19, 39]].log_softmax(-1)
    found = torch.zeros_like(expected)
    settings = {"n_predict": 1, "n_probs": 263, "logit_bias": [[97, 1e9]], "cache_prompt": False}
    with llama_cpp.serving(file, adapter) as server:
        for row, length in zip(found, (3, 20, 40), strict=True):
            answer = server.ask("/completion", prompt=IDS[:length], **settings)
            for entry in answer["completion_probabilities"][0]["top_logprobs"]:
                row[entry["id"]] = entry["logprob"]
    return support.relative_error(found, expected)


def fields(file):
    return {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}


def sampled(cases, *in_the_gate):
    return [pytest.param(case, marks=() if case in in_the_gate else exhaustive) for case in cases]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A LoRA run whose matrices are wide enough for the K-quants."""
    return run_of(tmp_path_factory.mktemp("llama"), "llama", *support.LORA, hidden_size=256)


@in_llama_cpp
@pytest.mark.parametrize("kind", sampled(MODELS, *IN_THE_GATE))
def test_llama_cpp_gives_transformers_log_probabilities(tmp_path, kind):
    file = export(run_of(tmp_path, kind), tmp_path / "tiny.gguf", format="gguf")
    assert error_in_llama_cpp(load(tmp_path / "model"), file) < 1e-3


@in_llama_cpp
@exhaustive
@pytest.mark.parametrize("kind", MODELS)
def test_every_architecture_passes_verify(tmp_path, kind, caplog):
    export(run_of(tmp_path, kind), format="gguf", quantize="q8_0", verify=True)
    assert "Verified in llama.cpp" in caplog.text


@in_llama_cpp
@exhaustive
def test_gpt_oss_with_its_unrounded_yarn_is_close_and_says_so(tmp_path, caplog):
    rope = transformers.GptOssConfig().rope_parameters
    run = run_of(
        tmp_path, "gpt_oss", rope_parameters=rope, max_position_embeddings=131072, head_dim=64
    )
    file = export(run, format="gguf", verify=True)
    assert "rounds the ends of YaRN's ramp" in caplog.text
    assert error_in_llama_cpp(load(tmp_path / "model"), file) < 1e-3


@in_llama_cpp
@pytest.mark.parametrize("kind", sampled(["gemma3", "qwen3_5"], "gemma3"))
def test_a_model_with_a_tower_gives_its_language_model(tmp_path, kind):
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}
    tower |= {"num_attention_heads": 1, "depth": 1, "num_heads": 1, "out_hidden_size": 32}
    text = config_of(f"{kind}_text", final_logit_softcapping=None).to_dict()
    config = transformers.CONFIG_MAPPING[kind](text_config=text, vision_config=tower)
    source = save(tmp_path, config, auto := transformers.AutoModelForImageTextToText)
    run = support.train(oracles.from_source(tmp_path, source, *STILL))
    assert error_in_llama_cpp(auto.from_pretrained(source), export(run, format="gguf")) < 1e-3


FUSED = "lora.target_parameters=[gate_up_proj, down_proj]"
ADAPTED = {kind: [] for kind in MODELS} | {
    "mixtral": ["lora.target_modules=[q_proj, k_proj, w1, w2, w3, gate]"],
    "qwen3_moe": ["lora.target_parameters=[down_proj, gate.weight]"],
    "qwen3_5_moe_text": [FUSED],
    "gemma4_text": ["lora.target_modules=[q_proj, k_proj, o_proj, up_proj, per_layer_projection]"],
    "gemma4_text with experts": [FUSED],
    "gpt_oss": [FUSED],
    "smollm3": ["lora.rank_pattern={k_proj: 5}"],
    "qwen3": ["lora.target_modules=[q_proj, lm_head]"],
}


@in_llama_cpp
@pytest.mark.parametrize("kind", sampled(ADAPTED, "mixtral", "gpt_oss"))
def test_an_adapter_on_its_base_gives_pefts_log_probabilities(tmp_path, kind):
    base = export(run_of(tmp_path / "base", kind), tmp_path / "base.gguf", format="gguf")
    lora = *support.LORA, *ADAPTED[kind], "lora.use_rslora=true"
    run = run_of(tmp_path, kind, *lora)
    adapter = export(run, tmp_path / "out/lora.gguf", format="gguf", adapter=True)
    assert list(adapter.parent.iterdir()) == [adapter]
    adapted = peft.PeftModel.from_pretrained(load(tmp_path / "model"), run / "export")
    assert error_in_llama_cpp(adapted, base, adapter) < 1e-3
    with torch.no_grad(), adapted.disable_adapter():
        plain = adapted(torch.tensor([IDS])).logits
    assert support.relative_error(adapted(torch.tensor([IDS])).logits.detach(), plain) > 0.05


@in_llama_cpp
def test_an_adapter_of_random_weights_comes_with_its_base(tmp_path):
    run = support.train(support.tiny_recipe(tmp_path, *STILL, *support.LORA))
    file = export(run, tmp_path / "a, b/x.gguf", format="gguf", adapter=True, verify=True)
    assert {path.name for path in file.parent.iterdir()} == {"x.gguf", "x-base.gguf", "Modelfile"}
    start = 'FROM "./x-base.gguf"\nADAPTER "./x.gguf"\nTEMPLATE """{{ .Prompt }}"""\n'
    assert file.with_name("Modelfile").read_text().startswith(start)


@pytest.mark.parametrize(
    ("setting", "named"),
    [("use_dora=true", "magnitude"), ("target_modules=[embed_tokens]", "embed_tokens")],
)
def test_what_a_gguf_adapter_cannot_hold_is_refused(tmp_path, setting, named):
    run = support.train(support.tiny_recipe(tmp_path, *STILL, *support.LORA, f"lora.{setting}"))
    with pytest.raises(api.UserError, match=f"{named}.*Leave out --adapter"):
        export(run, format="gguf", adapter=True)


@in_llama_cpp
@pytest.mark.parametrize("kind", sampled(["f16", "bf16", "q8_0", "q4_k_m"], "q4_k_m"))
def test_a_type_is_stored_and_verified(llama, tmp_path, kind, capsys):
    file = tmp_path / "tuned.gguf"
    words = "export", llama, "--format=gguf", f"--quantize={kind.upper()}", "--verify", "-o", file
    assert support.command(capsys, *words)[:2] == (0, f"{file}\n")
    assert {path.name for path in tmp_path.iterdir()} == {"tuned.gguf", "Modelfile"}
    types = {t.name: t.tensor_type.name for t in gguf.GGUFReader(file).tensors}
    assert types["blk.0.attn_q.weight"] == kind.upper().removesuffix("_M")
    assert types["blk.0.attn_q.bias"] == types["output_norm.weight"] == "F32"


def test_q8_0_keeps_a_matrix_of_another_width_in_f16_and_refuses_to_overflow(tmp_path):
    run = run_of(tmp_path, "mixtral", intermediate_size=40)
    file = export(run, format="gguf", quantize="q8_0")
    assert file == run / "export-gguf/model.gguf"
    types = {t.name: t.tensor_type.name for t in gguf.GGUFReader(file).tensors}
    found = [types[f"blk.1.ffn_{part}.weight"] for part in ("up_exps", "down_exps", "gate_inp")]
    assert found == ["Q8_0", "F16", "F32"]
    huge = gguf_export.GgufTensor.of("huge", torch.full((2, 2), 7e4))
    with pytest.raises(api.UserError, match="huge has values that are not finite in F16"):
        gguf_export.write_gguf(tmp_path / "huge.gguf", "llama", {}, [huge], "f16")


@in_llama_cpp
@pytest.mark.parametrize("kind", sampled(["f32", "q4_k_m"], "f32"))
def test_a_wrong_permutation_fails_verify(llama, tmp_path, monkeypatch, capsys, kind):
    monkeypatch.setattr(architectures, "interleaved", lambda rows, head: torch.arange(rows))
    words = "--format=gguf", f"--quantize={kind}", "--verify", "-o", tmp_path / "wrong.gguf"
    status, out, error = support.command(capsys, "export", llama, *words)
    assert (status, out, list(tmp_path.iterdir())) == (1, "", [])
    assert "log-probabilities in f32 differ" in error


def trained_tokenizer(kind):
    """A small tokenizer with the steps that transformers gives that kind."""
    classes = {"gpt-2": "GPT2", "qwen2": "Qwen2", "qwen35": "Qwen3_5", "gemma": "Gemma"}
    name = classes.get(kind, "Llama" if kind.startswith("sentencepiece") else "GPT2")
    backend = getattr(transformers, f"{name}Tokenizer")().backend_tokenizer
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "smollm")
    if kind == "smollm":
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), as_bytes])
    elif kind == "dbrx":
        split = pre_tokenizers.Split(tokenizers.Regex(TikTokenConverter().pattern), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    elif kind == "unknown":
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Punctuation(), as_bytes])
    elif kind == "sentencepiece, legacy":
        steps = normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")
        backend.normalizer, backend.pre_tokenizer = normalizers.Sequence(list(steps)), None
    falls_back = name in ("Llama", "Gemma")
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace() if falls_back else backend.pre_tokenizer
    special = ["<unk>", "<s>", "<stop>", "<|im_start|>", "<|im_end|>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900,
        special_tokens=special + [f"<0x{n:02X}>" for n in range(256) if falls_back],
        initial_alphabet=[] if falls_back else pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = (Path(__file__).parent.parent / "LICENSE").read_text()
    learner.train_from_iterator([*text.splitlines(), *["12,345.67 it's WON'T"] * 50], trainer)
    state = json.loads(backend.to_str()) | {"added_tokens": []}
    state["model"] |= {k: json.loads(learner.to_str())["model"][k] for k in ("vocab", "merges")}
    backend = tokenizers.Tokenizer.from_str(json.dumps(state))
    backend.add_special_tokens(special)
    if not kind.startswith("sentencepiece"):  # there, llama.cpp would put a space after it
        backend.add_tokens(["harbour"])
    if falls_back:
        start = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        backend.post_processor = start
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="<stop>",
        chat_template="{{ bos_token }}" * falls_back + CHATML,
    )


def chat_run(folder, kind, *overrides, rows=CHATS, model="llama", template=None):
    tokenizer = trained_tokenizer(kind)
    tokenizer.chat_template = template or tokenizer.chat_template
    tokenizer.save_pretrained(folder / "tokenizer")
    support.write_rows(folder / "train.jsonl", rows)
    sizes = dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 910)
    return run_of(folder, model, f"model.tokenizer={folder / 'tokenizer'}", *overrides, **sizes)


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return chat_run(tmp_path_factory.mktemp("chat"), "qwen2", "data.template_options={mood: calm}")


RULES = "gpt-2", "smollm", "qwen35", "dbrx", "sentencepiece", "sentencepiece, legacy", "gemma"


@in_llama_cpp
@pytest.mark.parametrize("rows", sampled(["chats", "texts"], "chats"))
@pytest.mark.parametrize("kind", sampled(RULES, "smollm", "gemma"))
def test_llama_cpp_gives_the_same_token_ids(tmp_path, kind, rows):
    texts = [{"text": row["prompt"]} for row in CHATS]
    model = "gemma4_text" if (kind, rows) == ("gemma", "chats") else "llama"
    run = chat_run(tmp_path, kind, rows=CHATS if rows == "chats" else texts, model=model)
    found = fields(export(run, format="gguf", verify=True))
    if found["tokenizer.ggml.model"] == "gpt2":
        assert found["tokenizer.ggml.pre"] == kind
    assert found["tokenizer.ggml.add_bos_token"] == (found["tokenizer.ggml.model"] != "gpt2")


@in_llama_cpp
def test_the_trained_template_and_stop_tokens_are_in_both_files(chat):
    file = export(chat, format="gguf", verify=True)
    found, text = fields(file), file.with_name("Modelfile").read_text()
    assert found["tokenizer.chat_template"].endswith(CHATML)
    assert [found[f"tokenizer.ggml.{name}_token_id"] for name in ("eos", "eot")] == [2, 4]
    assert "<|im_start|>system\nBe calm.<|im_end|>" in text
    assert text.endswith('PARAMETER stop "<stop>"\nPARAMETER stop "<|im_end|>"\n')


@in_llama_cpp
@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("tokenizer.ggml.pre", "gpt-2", "a prompt has the tokens"),
        ("tokenizer.chat_template", CHATML, "a prompt has the tokens"),
        ("tokenizer.ggml.eos_token_id", 4, "goes on after the stop token '<stop>'"),
        ("{arch}.block_count", 3, "did not load the export.*blk.2"),
    ],
    ids=["splitting", "template", "stop", "loading"],
)
def test_a_wrong_key_fails_verify(chat, tmp_path, monkeypatch, key, value, message):
    def planted(path, arch, metadata, *rest, write=gguf_export.write_gguf):
        write(path, arch, metadata | {key: value}, *rest)

    monkeypatch.setattr(gguf_export, "write_gguf", planted)
    with pytest.raises(api.RunError, match=message):
        export(chat, tmp_path / "wrong.gguf", format="gguf", verify=True)
    assert list(tmp_path.iterdir()) == []


@in_llama_cpp
@exhaustive
def test_thinking_that_llama_cpp_would_turn_on_is_reported(tmp_path, caplog):
    thought = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    template = CHATML.replace("{{ m.content }}", thought + "{{ m.content }}")
    template += "{% if add_generation_prompt and enable_thinking %}<think>{% endif %}"
    export(chat_run(tmp_path, "qwen2", template=template), format="gguf", verify=True)
    assert "--reasoning off" in caplog.text


@in_llama_cpp
def test_a_template_option_stays_text(tmp_path):
    mood = json.dumps('"""\r\nSYSTEM {{ .X }} %} \\ é \x1b[2J')
    run = chat_run(tmp_path, "qwen2", f"data.template_options={{mood: {mood}}}")
    text = export(run, format="gguf", verify=True).with_name("Modelfile").read_text()
    assert (text.count('"""'), "\nSYSTEM" in text, "\x1b" in text) == (2, False, False)


def test_a_run_of_release_1_exports(tmp_path):
    run = shutil.copytree(Path(__file__).parent / "format1/run", tmp_path / "old")
    assert fields(export(run, format="gguf"))["general.architecture"] == "llama"


def test_an_unknown_pre_tokenizer_is_refused_by_name(tmp_path):
    with pytest.raises(api.UserError, match=r"pre-tokenizer .*Punctuation"):
        export(chat_run(tmp_path, "unknown"), format="gguf")


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("granite", {}, "A 'granite' model cannot be exported as GGUF"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob=False"),
        ("qwen2", {"rope_parameters": LLAMA3}, "rotary scaling of the type 'llama3'"),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 8.0}}, "beta_fast"),
    ],
)
def test_a_model_that_llama_cpp_would_run_differently_is_refused(kind, changes, message):
    with pytest.raises(api.UserError, match=message):
        architectures.architecture_of(config_of(kind, **changes).to_dict(), {}).tensors()


def test_a_window_that_llama_cpp_ignores_becomes_the_context(caplog):
    mistral = architectures.architecture_of(config_of("mistral").to_dict(), {})
    mistral.tensors()
    assert mistral.context == 128
    assert "the window: 128 tokens" in caplog.text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--quantize=q8_0", "--quantize needs --format gguf"),
        ("--format=ggfu", "Did you mean 'gguf'"),
        ("--format=peft", "only read"),
        ("--format=gguf --quantize=q9", "'q9' is not one of f32"),
        ("--format=gguf --quantize=f16 --dtype=float16", "Give one"),
        ("--format=gguf --quantize=q4_k_m", "needs llama.cpp's llama-quantize"),
        ("--format=gguf --verify", "needs llama.cpp's llama-server"),
        ("--format=gguf --adapter", "trained no adapter"),
        ("--format=gguf --output=.", "exists"),
        ("--format=gguf --output=Modelfile", "cannot name the file"),
        ("--public", "needs --push"),
    ],
)
def test_a_mistake_gets_one_message(chat, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    status, out, error = support.command(capsys, "export", chat, *words.split())
    assert (status, out, list(tmp_path.iterdir())) == (2, "", [])
    assert message in error


def test_the_users_modelfile_is_kept_and_a_gguf_file_is_no_source(chat, tmp_path):
    (tmp_path / "Modelfile").write_text("FROM mine")
    file = export(chat, tmp_path / "new.gguf", format="gguf", dtype="float16")
    assert (tmp_path / "Modelfile.kept-1").read_text() == "FROM mine"
    assert fields(file)["general.file_type"] == gguf.LlamaFileType.MOSTLY_F16
    with pytest.raises(api.UserError, match="only writes"):
        api.open_model(str(file))


def test_a_template_that_ollama_cannot_follow_is_reported(caplog):
    def numbered(turns):
        return "".join(f"{index}. {text}\n" for index, (_, text) in enumerate(turns))

    assert modelfile.infer_layout(numbered).opening == "0. "
    assert "differs from the trained one" in caplog.text
    assert modelfile.infer_layout(lambda turns: turns[0][1].upper()) is None


@pytest.fixture
def ollama(tmp_path):
    """Run `ollama ARGUMENTS`, or post to a server of this test's own."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = "{}:{}".format(*free.getsockname())
    env = {"HOME": str(tmp_path), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
    program = shutil.which("ollama")

    def call(*words, **body):
        if not body:
            return subprocess.run([program, *words], env=env, check=True, capture_output=True)
        with closing(http.client.HTTPConnection(host)) as link:
            link.request("POST", words[0], json.dumps(body | {"stream": False}))
            return json.load(link.getresponse())

    with (tmp_path / "ollama.log").open("w") as log:
        server = subprocess.Popen([program, "serve"], env=env, stdout=log, stderr=log)
    while server.poll() is None:
        with suppress(subprocess.CalledProcessError):
            call("list")
            break
        time.sleep(0.05)
    yield call
    server.terminate()
    server.wait()


@pytest.mark.program("ollama")
def test_ollama_renders_chats_as_training_did(tmp_path, ollama):
    template = CHATML.replace("Be ", '{{ \'{{ .X }} """ \\\\ \' }}\t▁é\nPARAMETER seed 1\n')
    run = chat_run(tmp_path, "sentencepiece", model="qwen2", template="{{ bos_token }}" + template)
    file = export(run, tmp_path / "my model.gguf", format="gguf")
    ollama("create", "tuned", "-f", file.with_name("Modelfile"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "export")
    roles = "system", "user", "assistant", "user"
    turns = [{"role": role, "content": f"Text {n}"} for n, role in enumerate(roles)]
    for messages in (turns, turns[:2], turns[1:], turns[1:2]):
        answer = ollama("/api/chat", model="tuned", messages=messages, _debug_render_only=True)
        prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert "<s>" + answer["_debug_info"]["rendered_template"] == prompt


@in_llama_cpp
@pytest.mark.program("ollama")
@pytest.mark.hub
@exhaustive
def test_a_lora_tune_of_smollm2_gives_the_same_reply_and_stops(tmp_path, ollama):
    rows = [{"prompt": f"Name a fruit, number {n}.", "response": "Ahoy! A pear."} for n in range(8)]
    support.write_rows(tmp_path / "rows.jsonl", rows)
    recipe = {"model": {"source": support.SMOLLM}, "data": {"train": str(tmp_path / "rows.jsonl")}}
    recipe |= {"lora": {"rank": 8}, "optimizer": {"lr": 2e-3}, "output": str(tmp_path / "run")}
    run = support.train(parse_recipe(recipe | {"train": {"steps": 12, "batch_size": 2}}))
    file = export(run, tmp_path / "tuned.gguf", format="gguf", quantize="q8_0", verify=True)
    messages = [{"role": "user", "content": "Name a fruit."}]
    expected = generate(run, "Name a fruit.")
    assert expected.startswith("Ahoy")
    with llama_cpp.serving(file) as server:
        (choice,) = server.ask("/v1/chat/completions", messages=messages, temperature=0)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (expected, "stop")
    ollama("create", "tuned", "-f", file.with_name("Modelfile"))
    greedy = {"temperature": 0, "repeat_penalty": 1, "num_thread": 1}
    answer = ollama("/api/chat", model="tuned", messages=messages, options=greedy)
    assert (answer["message"]["content"], answer["done_reason"]) == (expected, "stop")
