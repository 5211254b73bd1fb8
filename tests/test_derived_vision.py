"""Images for the models whose language model is generic, against transformers and PEFT."""

import functools
import json
import re
import shutil

import peft
import pictures
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import oracles
import support
from meshloom.core import api, check, export, generate
from meshloom.core.recipe import registry
from meshloom.core.setup import inference
from meshloom.core.setup.run_setup import set_up_run

exhaustive = pytest.mark.exhaustive
UNFROZEN = "model.vision.freeze=false"
LORA = "lora={rank: 3, alpha: 1.5, init_lora_weights: false, target_modules: all-linear}"
STILL = "optimizer.lr=0", "train.steps=1"  # so the export is the starting point
GEMMA = {"pad_token_id": 0, "final_logit_softcapping": 3.0, "per_layer_config": ...}
GEMMA_TOWER = registry.MODELS.load("gemma4_vision").tiny["vision_config"]
AUDIO = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
AUDIO |= {"subsampling_conv_channels": [4, 4], "output_proj_dims": 8}
MODELS = {
    "qwen": ("qwen3_5_vision", {"tie_word_embeddings": True}),
    "qwen-moe": ("qwen3_5_moe_vision", {}),
    "gemma-per-layer": (
        "gemma4_vision",
        {
            **GEMMA,
            "hidden_size_per_layer_input": 4,
            "vocab_size_per_layer_input": 281,
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "vision_config": {**GEMMA_TOWER, "use_clipped_linears": True},
            "audio_config": AUDIO,
        },
    ),
    "gemma-bidirectional": (
        "gemma4_vision",
        {
            **GEMMA,
            "use_bidirectional_attention": "vision",
            "attention_k_eq_v": True,
            "vision_config": {**GEMMA_TOWER, "standardize": True},
        },
    ),
    "gemma-both": (
        "gemma4_vision",
        {
            **GEMMA,
            "hidden_size_per_layer_input": 4,
            "vocab_size_per_layer_input": 281,
            "use_bidirectional_attention": "vision",
        },
    ),
    "gemma-moe": (
        "gemma4_vision",
        {
            **GEMMA,
            "use_bidirectional_attention": "vision",
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 12,
        },
    ),
}
LAYOUTS = {
    "qwen": ("dp_shard", "tp", "pp"),
    "qwen-moe": ("dp_shard", "tp", "pp", "ep"),
    "gemma-per-layer": ("dp_shard", "tp", "cp"),
    "gemma-bidirectional": ("dp_shard", "tp", "pp"),
    "gemma-both": ("dp_shard", "tp"),
    "gemma-moe": ("dp_shard", "tp", "pp", "ep"),
}
DYNAMIC = "model.config.rope_scaling={rope_type: dynamic, factor: 2.0}"
EVERYWHERE = "model.config.use_bidirectional_attention=all"
MTP = "mtp.fc.weight"


def sampled(*in_the_gate):
    return [pytest.param(one, marks=() if one in in_the_gate else exhaustive) for one in MODELS]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return pictures.write_data(tmp_path_factory.mktemp("pictures"))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    @functools.cache
    def write(model):
        family, changes = MODELS[model]
        folder = pictures.source(tmp_path_factory.mktemp(model), family, **changes)
        tensors = load_file(folder / "model.safetensors")
        for key in tensors:  # as built, these change nothing
            if key.endswith(("put_min", "put_max")):
                tensors[key] = torch.tensor(-1.5 if key.endswith("min") else 2.0)
            elif key.endswith(("std_bias", "std_scale", "layer_scalar")):
                tensors[key] = torch.rand(tensors[key].shape) + 0.5
            # With a quick decay or sharp attention, fp32's own rounding exceeds the tolerance.
            elif key.endswith("A_log"):
                tensors[key] = -1 - torch.rand(tensors[key].shape)
            elif "gemma" in model and re.search(r"(q_norm|post_\w+norm)\.weight", key):
                tensors[key] /= 12 if "post_" in key else 2 if "tower" in key else 8
            elif key.endswith("linear_attn.conv1d.weight"):
                tensors[key] *= 2
            elif key.endswith("position_embedding_table"):
                tensors[key] = 3 * (tensors[key] - 1) + 0.2  # else all patches are nearly alike
        tensors |= {MTP: torch.randn(3, 5)} if "qwen" in model else {}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder

    return write


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, data, source):
    def make(model, *overrides):
        return pictures.recipe(source(model), data, tmp_path_factory.mktemp("run"), *overrides)

    return make


@pytest.fixture(scope="module")
def run(recipe):
    @functools.cache
    def train(model, *overrides, nproc=1):
        return support.train(recipe(model, *overrides), nproc)

    return train


def load(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )


def assert_first_step_is_that_of(theirs, trained, folder, model, data):
    rows = list(pictures.rows_of(data))[:3]
    loss = pictures.mean_loss(theirs.eval(), folder, MODELS[model][0], rows)
    loss.backward()
    assert support.values_of(trained)[0] == pytest.approx(loss.item(), rel=1e-5)
    expected = {name: g for name, g in oracles.gradients(theirs).items() if g is not None}
    assert any(".vis" in name for name in expected)
    support.assert_close(support.first_gradients(trained), expected, 1e-5)


@pytest.mark.parametrize("model", sampled("qwen", "gemma-both"))
def test_loss_gradients_and_export(run, source, data, model):
    trained = run(model, UNFROZEN, *STILL, "train.micro_batch_tokens=400")
    assert_first_step_is_that_of(load(source(model)), trained, source(model), model, data)
    found, given = trained / "export", source(model)
    support.assert_identical(*(load_file(one / "model.safetensors") for one in (found, given)))
    assert load(found).config.to_dict() == load(given).config.to_dict() | {
        "_name_or_path": str(found),
        "image_processor": json.loads((found / "config.json").read_text()).get("image_processor"),
    }


@exhaustive
@pytest.mark.parametrize("model", MODELS)
def test_lora_is_that_of_peft(run, source, data, model):
    trained = run(model, UNFROZEN, LORA, *STILL, "train.micro_batch_tokens=400")
    theirs = peft.PeftModel.from_pretrained(
        load(source(model)), trained / "export", is_trainable=True
    )
    assert_first_step_is_that_of(theirs, trained, source(model), model, data)
    merged = export(trained, merge=True, verify=True)
    assert load_file(merged / "model.safetensors").keys() == (
        load_file(source(model) / "model.safetensors").keys()
    )
    support.assert_close(load(merged).state_dict(), theirs.merge_and_unload().state_dict(), 1e-6)


@exhaustive
@pytest.mark.distributed
@pytest.mark.parametrize("lora", [(), (LORA,)], ids=["whole", "lora"])
@pytest.mark.parametrize(("model", "size"), [(m, size) for m in MODELS for size in LAYOUTS[m]])
def test_layout(run, source, data, model, size, lora):
    """The second step has no image at all, and the third only one: so some rank has none."""
    split = run(model, UNFROZEN, *lora, f"parallel.{size}=2", nproc=2)
    support.assert_same_run(split, run(model, UNFROZEN, *lora))
    if not lora:
        assert_first_step_is_that_of(load(source(model)), split, source(model), model, data)


@pytest.mark.parametrize("model", sampled("qwen", "gemma-both"))
def test_the_other_layouts_are_refused(recipe, model):
    for size in ("tp", "pp", "cp"):
        if size not in LAYOUTS[model]:
            with pytest.raises(api.UserError, match=rf"parallel\.{size}"):
                set_up_run(recipe(model, UNFROZEN, f"parallel.{size}=2"), 2)


@exhaustive
@pytest.mark.parametrize("model", MODELS)
def test_recomputing_changes_nothing(run, model):
    support.assert_same_run(run(model, UNFROZEN, "train.recompute=full"), run(model, UNFROZEN))


@pytest.mark.parametrize("lora", [(), pytest.param((LORA,), marks=exhaustive)], ids=len)
@pytest.mark.parametrize("model", sampled("qwen"))
def test_generating_with_an_image(run, source, data, model, lora, monkeypatch):
    trained = run(model, UNFROZEN, *lora, *STILL, "train.micro_batch_tokens=400")
    folder, image = trained / "export", data.parent / "pictures/0-0.png"
    theirs = peft.PeftModel.from_pretrained(load(source(model)), folder) if lora else load(folder)
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "what?"}]}]
    images = [pictures.Image.open(image)]
    given = pictures.inputs(folder, MODELS[model][0], question, images, prompt=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options = {"suppress_tokens": [*range(len(tokenizer), 281)], "eos_token_id": 256}
    ids = theirs.generate(**given, **options, max_new_tokens=4, do_sample=False)
    expected = tokenizer.decode(ids[0, given["input_ids"].shape[1] :], skip_special_tokens=True)
    assert expected
    in_fp32 = functools.partial(inference.load_source, exact=True)
    monkeypatch.setattr(inference, "load_source", in_fp32)
    for one in (trained, folder):
        assert generate(one, "what?", images=[image], max_new_tokens=4) == expected


@exhaustive
def test_experts_that_are_fused_on_disk_stay_so(tmp_path, source, data):
    given = shutil.copytree(source("qwen-moe"), tmp_path / "fused")
    load(given).save_pretrained(tmp_path / "saved", save_original_format=False)
    before = load_file(shutil.copy(tmp_path / "saved/model.safetensors", given))
    assert any(key.endswith("experts.gate_up_proj") for key in before)
    trained = support.train(pictures.recipe(given, data, tmp_path / "run", UNFROZEN, *STILL))
    support.assert_identical(load_file(trained / "export/model.safetensors"), before)


@exhaustive
@pytest.mark.parametrize("model", MODELS)
def test_check_passes(recipe, model):
    found = check(recipe(model, UNFROZEN))
    assert found.passed, found.table()


def test_the_tower_is_built_only_on_request_and_images_are_never_dropped(recipe, tmp_path):
    on_text, with_tower = (
        set_up_run(recipe("qwen"), 1),
        set_up_run(recipe("qwen", "model.vision={}"), 1),
    )
    assert on_text.recipe.model.family == "transformers"
    assert on_text.params[0].name == "model.embed_tokens.weight"
    assert with_tower.recipe.model.family == "qwen3_5_vision"
    trained = {one.name.split(".")[2] for one in with_tower.params if one.trainable}
    assert trained == {"merger", "embed_tokens", "layers", "norm"}
    column = support.write_rows(
        tmp_path / "rows.jsonl", [{"question": "?", "answer": "!", "images": ["a.png"]}]
    )
    for keys in ((), (f"data.train={column}",)):
        with pytest.raises(api.UserError, match=r"jsonl:1: .* set model\.vision=\{\}"):
            support.train(recipe("qwen", *keys))


@pytest.mark.parametrize(
    ("model", "key", "message"),
    [
        pytest.param("qwen", DYNAMIC, "'dynamic' cannot", marks=exhaustive),
        ("gemma-both", "model.config.vision_config=null", "has no vision tower"),
        pytest.param("gemma-both", EVERYWHERE, "not causal", marks=exhaustive),
        ("gemma-both", "model.vision.processor.max_soft_tokens=7", "is not valid"),
        ("gemma-both", "model.vision.processor.do_resize=false", "do_resize"),
    ],
)
def test_mistakes_are_refused_before_launch(recipe, model, key, message):
    with pytest.raises(api.UserError, match=message):
        set_up_run(recipe(model, UNFROZEN, key), 1)


def test_mistral3_trains_its_language_model_and_is_exported_whole(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 21, "num_hidden_layers": 1, "head_dim": 8}
    sizes |= {"num_attention_heads": 2}
    text = {"model_type": "mistral", "num_key_value_heads": 1, "vocab_size": support.VOCABULARY}
    config = transformers.Mistral3Config(
        text_config=sizes | text,
        vision_config=sizes | {"model_type": "pixtral", "image_size": 8, "patch_size": 2},
        image_token_index=support.VOCABULARY,
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    transformers.Mistral3ForConditionalGeneration(config).save_pretrained(given := tmp_path / "m")
    trained = support.train(oracles.from_source(tmp_path, given, *support.SGD, "train.steps=1"))
    theirs = load(given)
    loss = oracles.backward(theirs, support.token_rows(23)[:7])
    assert support.values_of(trained) == [pytest.approx(loss, rel=1e-6)]
    gradients = {name: g for name, g in oracles.gradients(theirs).items() if g is not None}
    alone = {name.replace("language_model.", ""): g for name, g in gradients.items()}
    support.assert_close(support.first_gradients(trained), alone, 1e-5)
    exported, report = transformers.AutoModelForImageTextToText.from_pretrained(
        trained / "export", output_loading_info=True
    )
    assert type(exported) is type(theirs)
    assert not any(report.values())
    after = {n: p - 0.1 * gradients.get(n, 0) for n, p in theirs.state_dict().items()}
    support.assert_close(exported.state_dict(), after, 1e-6)
    keys = [load_file(one / "model.safetensors").keys() for one in (trained / "export", given)]
    assert keys[0] == keys[1]
