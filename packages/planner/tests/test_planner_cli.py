import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from meshloom import planner
from meshloom.planner import plots

SIZES = ["--stages", 3, "--interleave", 1, "--micro-batches", 6, "--memory-mb", 1000]


def test_balance_prints_the_documented_json(command, stored, layer_file):
    code, output, _ = command("balance", stored("layers.json", layer_file), *SIZES, "--json")
    result = json.loads(output)
    assert code == 0
    assert result["lower_bound"] == result["step_time"] < result["even_split"]["step_time"]
    assert len(result["peak_memory_mb"]) == 3
    assert list(result["assignment"]["block"]) == ["NONE", "SLCT", "COMM", "BOTH", "FULL"]
    assert sum(sum(grid[0]) for grid in result["assignment"]["block"].values()) == 9


def test_balance_scores_a_users_plan_and_draws(command, stored, layer_file, tmp_path):
    layer_file["layers_description"][1]["name"] = name = "a\x1b[2Jb"
    mine = stored("mine.json", {"assignment": {name: {"FULL": [[4, 3, 2]]}}})
    layers, picture = stored("layers.json", layer_file), tmp_path / "step.svg"
    code, output, _ = command("balance", layers, *SIZES, "--compare", mine, "--picture", picture)
    assert code == 0
    assert [line.split()[0] for line in output.splitlines()[1:4]] == [
        "balanced",
        "given",
        "even_split",
    ]
    assert "\x1b" not in output
    assert ElementTree.parse(picture).getroot().tag.endswith("svg")
    assert "peak memory" in picture.read_text()


def test_low_memory_lowers_the_first_stages_peak(command, stored, layer_file):
    words = ["balance", stored("layers.json", layer_file), *SIZES[:2], *SIZES[4:6], "--json"]
    words += ["--interleave", 3, "--memory-mb", 1e6, "--no-solve"]
    usual, low = (json.loads(command(*words, *flag)[1]) for flag in ([], ["--low-memory"]))
    assert usual["peak_memory_mb"][0] - low["peak_memory_mb"][0] == 2 * 80


def test_search_is_the_default_command(command, stored, llama, tmp_path):
    words = ["--cluster", "h100:2", stored("config.json", llama), "parallel.pp=2", "--top", 1]
    files = ["--output", tmp_path / "plan.json", "--picture", tmp_path / "plan.png"]
    code, output, _ = command(
        *words, "parallel.schedule=1f1b", "--tokens", "1e9", "--price", 2, *files
    )
    assert code == 0
    for text in ("pp=2 1f1b", "MFU", "device-hours", "cost", "activations", "The others"):
        assert text in output
    assert planner.Plan.read(tmp_path / "plan.json").predicted.run_cost > 0
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_a_recipe_and_its_overrides_reach_the_plan(command, stored, llama):
    source = stored("config.json", llama)
    recipe = f"model: {{source: {source}}}\ntrain: {{batch_size: 4, seed: 1}}\nlora: {{rank: 8}}\n"
    words = [stored("recipe.yaml", recipe), "model.config.num_hidden_layers=5", "--json"]
    words += [
        "parallel.stages=[3, {layers: 2, recompute: [full, none]}]",
        "lora.target_modules=[q_proj]",
    ]
    (plan,) = json.loads(command(*words, "lora.quantize=nf4", "--cluster", "a100:2")[1])["plans"]
    assert (plan["made_for"]["layers"], plan["made_for"]["batch_size"]) == (5, 4)
    assert plan["parallel"]["stages"][1] == {"layers": 2, "recompute": ["full", "none"]}
    assert plan["predicted"]["memory_by_kind_mb"]["optimizer"] <= 3 * 8 * 8 * 4096 / 2**20


def test_objectives_and_transforms_reach_the_plan(command, stored, llama):
    small = stored("small.json", llama | {"num_hidden_layers": 2})

    def predicted(*words, model=small):
        output = command(model, *words, "--cluster", "a100:1", "--json", "--top", 1)[1]
        return json.loads(output)["plans"][0]["predicted"]

    taught = predicted(f"objective={{type: distillation, teacher: {stored('big.json', llama)}}}")
    assert taught["time_by_cause_s"]["teacher"] > 0
    for keys, in_each_step in [
        (["lora.rank=8"], True),
        (["lora.rank=8", "objective.variant=simpo"], False),
        (["lora.use_dora=true"], False),
        (["lora.init_lora_weights=false"], False),
    ]:
        causes = predicted("objective.type=dpo", *keys)["time_by_cause_s"]
        assert ("reference" in causes) == in_each_step
    listed = {"model": {"source": small}, "transforms": [{"type": "lora", "rank": 8}]}
    assert predicted(model=stored("recipe.json", listed)) == predicted("lora.rank=8")


def test_a_plan_of_version_1_still_opens():
    """Never rewrite this file."""
    plan = planner.Plan.read(Path(__file__).with_name("plan1.json"))
    assert (plan.devices, plan.made_for.layers, plan.train.micro_batch_tokens) == (4, 12, 4096)
    assert plan.parallel.model_dump()["stages"] == [
        {"layers": 10, "recompute": "selective"},
        {"layers": 2, "recompute": ["full", "none"]},
    ]


def test_what_is_not_counted_is_named(command, stored, llama):
    words = [stored("config.json", llama), "--cluster", "a100:1"]
    assert "counted" not in command(*words, "lora.modules_to_save=[lm_head]")[1]
    words += ["lora.modules_to_save=[norm]", "lora.rank_pattern={q_proj: 4}"]
    keys = "lora.rank_pattern, lora.modules_to_save"
    assert f"Not counted: {keys}." in command(*words)[1]
    assert keys in json.loads(command(*words, "--json")[1])["plans"][0]["summary"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train.batch=4"], "Did you mean 'train.batch_size'"),
        (["train.batch_size=["], "not valid YAML"),
        (["train.batch_size=0"], "train.batch_size"),
        (["stray"], "Expected key=value"),
        (["model.source=null"], "Name a model"),
        (["parallel.stages=[{layers: 2, recompute: [full]}]"], "as many recompute kinds"),
        (["objective.type=distillation"], "objective.teacher"),
        (["objective.type=mine"], "Use `meshloom plan`"),
        (["--price", -1], "--price"),
        (["--picture", "plan.gif"], ".svg or .png"),
    ],
)
def test_a_mistake_exits_2_with_one_message(command, stored, llama, words, message):
    code, output, errors = command(stored("config.json", llama), *words, "--cluster", "h100")
    assert (code, output, errors.count("\n")) == (2, "", 1)
    assert message in errors


def test_options_that_exclude_each_other(command):
    code, _, errors = command("balance", "x.json", *SIZES, "--low-memory", "--schedule", "zbv")
    assert (code, "exclude each other" in errors) == (2, True)


def test_drawing_names_its_missing_package(monkeypatch):
    monkeypatch.setattr(plots, "find_spec", lambda name: None)
    with pytest.raises(planner.PlanError, match=r"matplotlib.*\[pictures\]"):
        plots.check_picture("step.svg")


def test_every_public_name_loads():
    assert all(callable(getattr(planner, name)) for name in dir(planner))
    assert not hasattr(planner, "nothing")


def test_the_planner_works_without_torch_core_or_its_extras(stored, llama):
    script = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['torch', 'meshloom.core', 'pulp', 'matplotlib']))\n"
        "from meshloom.planner import cli\n"
        "assert 'numpy' not in sys.modules\n"
        "cli.main(sys.argv[1:])\n"
    )
    words = [stored("config.json", llama), "parallel.pp=2", "--cluster", "h100:2"]
    done = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "pp=2" in done.stdout
