"""The planner and the trainer together: plans run, and predictions hold."""

import json
import subprocess
import sys

import pytest
import yaml

import support
from meshloom import planner
from meshloom.core import api, dry_run, measure_cluster
from meshloom.core.recipe import registry
from meshloom.core.recipe.loading import parse_recipe
from meshloom.core.setup.run_setup import set_up_run
from support import LORA, SGD

SMALL = (
    "model.config.vocab_size=2003",
    "model.config.hidden_size=128",
    "model.config.head_dim=32",
    "model.config.intermediate_size=384",
    "model.config.num_hidden_layers=4",
    "model.config.num_attention_heads=4",
    "model.config.num_key_value_heads=2",
    "data.max_length=128",
    "train={batch_size: 8, micro_batch_tokens: 256, precision: fp32, accelerator: cpu}",
    "train.recompute=none",
)
LONG = "data.max_length=16384", "train.batch_size=1", "model.config.vocab_size=64"


def cluster_file(folder, memory_mb):
    """Two slow devices, with that much memory each."""
    path = folder / f"cluster-{memory_mb}.yaml"
    sizes = {"devices": 2, "devices_per_node": 2, "memory_gib": memory_mb / 1024, "reserved_gib": 0}
    path.write_text(yaml.safe_dump({"preset": "cpu", "kind": "accelerator", **sizes}))
    return path


def predict(recipe, ranks):
    planning = registry.PLANNERS.load("search")().build()
    machine = api.Machine("cpu", ranks, ranks, memory_gib=16, cores=2)
    return planning.predict(api.Workload.of(recipe, read_data=False), machine)


def facts(run):
    return json.loads((run / "run.json").read_text())


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("family", "ranks", "overrides"),
    [
        ("llama", 1, ("train.precision=bf16-mixed", "train.recompute=selective")),
        ("qwen3", 4, ("parallel.tp=2", "train.micro_batch_tokens=512")),
        ("llama", 2, ("parallel.pp=2", "parallel.stages=[{layers: 3, recompute: full}, 1]")),
        slow("llama", 2, (*LORA, "parallel.cp=2")),
        slow("llama", 3, ("parallel.cp=3",)),
        slow("llama", 4, ("parallel={cp: 4, cp_method: hybrid}", "train.recompute=full", *LONG)),
        slow("llama", 4, ("parallel={cp: 4, cp_method: ring}", "train.recompute=full", *LONG)),
        slow("llama", 4, ("parallel.zero_stage=1",)),
        slow("llama", 2, ("parallel.pp=2", "parallel.schedule=zbv")),
        slow("qwen3_moe", 2, ("parallel.ep=2",)),
    ],
)
def test_predicted_memory_is_within_5_percent_of_the_dry_run(tmp_path, family, ranks, overrides):
    recipe = support.tiny_recipe(tmp_path, *SMALL, *overrides, family=family)
    stages = range(0, ranks, ranks // recipe.sizes.pp)
    measured = max(dry_run(recipe, ranks, rank).peak_memory_mb for rank in stages)
    assert predict(recipe, ranks).peak_memory_mb == pytest.approx(measured, rel=0.05)


@pytest.mark.distributed
def distilling(folder, **sizes):
    """Only the teacher's config is read."""
    config = {"model_type": "llama", "hidden_size": 512, "intermediate_size": 8192}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 2003} | sizes
    (folder / "config.json").write_text(json.dumps(config))
    return f"objective={{type: distillation, teacher: {folder}}}"


WORDY = "model.config.vocab_size=200000"


@pytest.mark.parametrize(
    ("ranks", "teacher", "overrides"),
    [
        (2, {}, ("model.config.num_hidden_layers=1",)),
        (2, None, ("objective.type=dpo", "model.config.num_hidden_layers=1", *LORA, WORDY)),
        slow(1, {}, ("data.max_length=1024", "train.recompute=full", "train.precision=bf16-mixed")),
        slow(2, {}, ("parallel.pp=2",)),
        slow(2, {}, ("parallel.zero_stage=1",)),
        slow(4, {}, ("parallel={tp: 2, cp: 2}", *LORA)),
        slow(1, {"vocab_size": 200000}, (WORDY, "objective.label_weight=0.5")),
        slow(1, {"vocab_size": 200000, "intermediate_size": 64}, (WORDY, *LORA)),
        slow(2, None, ("objective.type=dpo", "train.precision=bf16-mixed", WORDY)),
    ],
)
def test_memory_with_a_teacher_or_pairs_is_within_5_percent(tmp_path, ranks, teacher, overrides):
    objective = () if teacher is None else (distilling(tmp_path, **teacher),)
    recipe = support.tiny_recipe(tmp_path, *SMALL, "train.batch_size=4", *objective, *overrides)
    stages = range(0, ranks, ranks // recipe.sizes.pp)
    measured = max(dry_run(recipe, ranks, rank).peak_memory_mb for rank in stages)
    assert predict(recipe, ranks).peak_memory_mb == pytest.approx(measured, rel=0.05)


@pytest.mark.parametrize(
    ("objective", "ranks", "overrides"),
    [
        ("{type: classification, labels: [a, b, c]}", 1, ()),
        slow("{type: reward}", 2, ("parallel.pp=2",)),
        slow("{type: reward}", 1, LORA),
        slow("{type: kto}", 1, ()),
        slow("{type: kto}", 1, LORA),
    ],
)
def test_memory_with_a_score_head_or_kto_is_within_5_percent(tmp_path, objective, ranks, overrides):
    keys = "model.config.vocab_size=30000", "model.config.num_hidden_layers=2", "train.batch_size=4"
    recipe = support.tiny_recipe(tmp_path, *SMALL, *keys, f"objective={objective}", *overrides)
    measured = max(dry_run(recipe, ranks, rank).peak_memory_mb for rank in range(ranks))
    assert predict(recipe, ranks).peak_memory_mb == pytest.approx(measured, rel=0.05)


def test_auto_refuses_a_teacher_that_does_not_fit(tmp_path):
    keys = *SMALL, "parallel=auto", f"train.cluster={cluster_file(tmp_path, 40)}"
    assert set_up_run(support.tiny_recipe(tmp_path, *keys), 2).is_auto
    with pytest.raises(api.UserError, match="Nothing fits"):
        set_up_run(support.tiny_recipe(tmp_path, *keys, distilling(tmp_path)), 2)


def test_a_stored_plan_trains_like_one_process(tmp_path, capsys):
    keys = (*SGD, "model.config.num_hidden_layers=4", "train.micro_batch_tokens=auto")
    recipe, path = support.tiny_recipe_file(tmp_path, *keys), tmp_path / "plan.json"
    words = ["plan", recipe, "parallel.pp=2", "--cluster", "cpu:2", "--output", path]
    code, output, _ = support.command(capsys, *words)
    plan = planner.Plan.read(path)
    assert (code, plan.parallel.pp, "device-hours" in output) == (0, 2, True)
    assert plan.made_for.seq_len < 29  # from the data, not from data.max_length

    keys += (f"parallel.plan={path}",)
    run = support.train(support.tiny_recipe(tmp_path, *keys, f"output={tmp_path / 'planned'}"), 2)
    resolved = yaml.safe_load((run / "recipe.yaml").read_text())
    assert plan.parallel.model_dump().items() <= resolved["parallel"].items()
    assert resolved["parallel"]["plan"] is None
    support.assert_same_run(run, support.train(support.tiny_recipe(tmp_path, *keys[:-1])))

    for ranks, override, message in [
        (4, "train.seed=0", "is for 2 devices, and this job has 4"),
        (2, "parallel.tp=2", r"disagree on parallel\.tp"),
        (2, "model.config.num_hidden_layers=5", "is for a model of 4 layers"),
        (2, "parallel.plan=absent.json", "Cannot read absent.json"),
    ]:
        with pytest.raises(api.UserError, match=message):
            set_up_run(support.tiny_recipe(tmp_path, *keys, override), ranks)


@pytest.mark.distributed
def test_auto_fits_a_model_that_replicas_do_not_and_resumes_with_its_choice(tmp_path, monkeypatch):
    keys = (*SMALL, "train.steps=2", "train.micro_batch_tokens=auto", "train.recompute=auto")
    keys += ("parallel=auto", f"train.cluster={cluster_file(tmp_path, 15)}")
    recipe = support.tiny_recipe(tmp_path, *keys)
    run = support.train(recipe, 2)
    predicted = facts(run)["predicted"]
    assert 16 * planner.read_model(set_up_run(recipe, 2).spec.config).parameters > 15 * 2**20
    assert predicted["peak_memory_mb"] <= 15
    assert facts(run)["measured"]["step_time_s"] > 0

    monkeypatch.setattr(planner, "search", None, raising=False)
    again = set_up_run(recipe, 2).recipe
    assert again.train.micro_batch_tokens == predicted["train"]["micro_batch_tokens"]
    monkeypatch.undo()
    with pytest.raises(api.UserError, match=r"Nothing fits on 1 x cpu.*use 2 devices"):
        set_up_run(recipe, 1)


def test_the_trainer_says_what_it_chose_and_how_it_went(tmp_path, capsys):
    code, _, messages = support.command(
        capsys, "train", support.tiny_recipe_file(tmp_path), "parallel=auto"
    )
    assert code == 0
    assert "The planner chose one device, micro-batches of 40 tokens" in messages
    assert "Step time: predicted" in messages
    assert "not expected to fit" not in messages


def test_the_warning_comes_before_the_weights(tmp_path, capsys, monkeypatch):
    def stop(*_):
        raise api.RunError("about to load weights")

    monkeypatch.setattr("meshloom.core.setup.model_loading.choose_weights", stop)
    recipe = support.tiny_recipe_file(tmp_path, f"train.cluster={cluster_file(tmp_path, 0.1)}")
    _, _, messages = support.command(capsys, "train", recipe)
    assert "recompute full" in messages
    assert messages.index("not expected to fit") < messages.index("about to load weights")


def test_auto_recompute_is_the_least_that_fits(tmp_path):
    def needs(kind):
        recipe = support.tiny_recipe(tmp_path, *SMALL, f"train.recompute={kind}")
        return predict(recipe, 1).peak_memory_mb

    between = cluster_file(tmp_path, (needs("none") + needs("selective")) / 2)
    recipe = support.tiny_recipe(
        tmp_path, *SMALL, "train.recompute=auto", f"train.cluster={between}"
    )
    assert dry_run(recipe).recompute == "selective"


def test_the_longest_context_of_a_models_folder_fills_the_dry_run(tmp_path, capsys):
    keys = *SMALL, "train.recompute=full", "train.batch_size=2"
    config = set_up_run(support.tiny_recipe(tmp_path, *keys), 1).spec.config
    (tmp_path / "config.json").write_text(json.dumps(config))
    words = ["plan", tmp_path, *(key for key in keys if not key.startswith("model."))]
    cluster = "preset: cpu\nmemory_gib: 0.0625\nreserved_gib: 0\n"
    (tmp_path / "cluster.yaml").write_text(cluster)
    output = support.command(capsys, *words, "--cluster", tmp_path / "cluster.yaml", "--json")[1]
    longest = f"data.max_length={json.loads(output)['longest_context']}"
    measured = dry_run(support.tiny_recipe(tmp_path, *keys, longest)).peak_memory_mb
    assert measured == pytest.approx(64, rel=0.05)


def test_a_name_on_the_hub_in_the_place_of_a_recipe_gets_the_remedy(capsys):
    code, _, messages = support.command(capsys, "plan", "Qwen/Qwen2.5-0.5B", "--cluster", "t4")
    assert (code, "write model.source=Qwen/Qwen2.5-0.5B." in messages) == (2, True)


def test_a_run_needs_no_prediction(tmp_path, capsys):
    recipe = support.tiny_recipe_file(tmp_path, "train.cluster=abacus")
    code, _, messages = support.command(capsys, "train", recipe)
    assert (code, facts(tmp_path / "run")["predicted"]) == (0, None)
    assert "No prediction for this run. Unknown cluster 'abacus'" in messages


def test_a_model_that_the_trainer_refuses_is_not_priced(tmp_path, capsys):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 99}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "novel", **sizes}))
    words = ["plan", f"model.source={tmp_path}", "--cluster", "h100:2", "--json"]
    code, output, messages = support.command(capsys, *words)
    assert (code, output) == (2, "")
    assert "'novel'" in messages


def test_the_command_loads_without_heavy_libraries():
    script = (
        "import sys; from meshloom.planner.plugin import PlanCommand; PlanCommand().build(); "
        "print(*{'torch', 'numpy', 'pulp', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "\n"


def test_unreadable_data_is_reported_and_planned_at_full_length(tmp_path, capsys):
    words = [support.tiny_recipe_file(tmp_path), "data.train=absent.jsonl", "--cluster", "cpu"]
    code, output, messages = support.command(capsys, "plan", *words)
    assert (code, "2,048 tokens a step" in output, "absent.jsonl" in messages) == (0, True, True)


@pytest.mark.distributed
def test_calibrate_writes_a_cluster_that_the_planner_reads(tmp_path, capsys):
    path = tmp_path / "here.yaml"
    words = ["calibrate", "--accelerator", "cpu", "--seconds", 0.01, "--output"]
    code, output, _ = support.command(capsys, *words, path, "--nproc", 2)
    cluster = planner.read_cluster(path)
    assert (code, output) == (0, path.read_text())
    assert (cluster.kind, cluster.devices) == ("cpu", 2)
    assert 1e-4 < cluster.tflops["fp32"] < 100
    assert cluster.sources[1] == "assumed: reserved_gib, between_nodes"
    assert planner.read_cluster(path, devices=4).memory_gib == cluster.memory_gib / 2
    assert support.command(capsys, *words, tmp_path)[0] == 2
    (tmp_path / "recipe.yaml").write_text("mine")
    assert "is no cluster file" in support.command(capsys, *words, tmp_path / "recipe.yaml")[2]
    assert not support.command(capsys, *words, path)[0]


def test_calibrate_leaves_the_ranks_to_torchrun(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(api.UserError, match="leave out --nproc"):
        measure_cluster(nproc=2)


def test_a_pin_in_the_recipe_is_only_a_key_that_it_sets(tmp_path):
    planning = registry.PLANNERS.load("search")().build()
    machine = api.Machine("NVIDIA H100 80GB HBM3", 2, 2, memory_gib=79)
    values = support.tiny_values(tmp_path, *SMALL, "parallel={tp: 2}")
    chosen = planning.choose(api.Workload.of(parse_recipe(values), read_data=False), machine)
    assert (chosen.parallel["tp"], chosen.train["micro_batch_tokens"]) == (2, 256)


def test_a_plan_replaces_only_a_plan(tmp_path, capsys):
    recipe = support.tiny_recipe_file(tmp_path)
    before, words = recipe.read_text(), ["plan", recipe, "--cluster", "h100", "--devices", 1]
    assert "is not a plan" in support.command(capsys, *words, "--output", recipe)[2]
    assert recipe.read_text() == before
    for _ in range(2):
        assert not support.command(capsys, *words, "--output", tmp_path / "plan.json")[0]


def test_a_plan_for_grpo_counts_the_cache_and_the_sampling(tmp_path):
    from meshloom.planner import estimate, read_cluster
    from meshloom.planner.cost.job import Layout
    from meshloom.planner.cost.sampling import SamplingCost
    from meshloom.planner.plugin import _request

    def priced(*keys):
        grpo = "objective={type: grpo, rewards: [final_answer], max_new_tokens: 200}"
        recipe = support.tiny_recipe(tmp_path, grpo, "data.max_length=40", *keys)
        job = _request(api.Workload.of(recipe, read_data=False), "fp32").job
        return estimate(job, Layout(64), read_cluster("cpu:1"))

    plain, config = priced(), support.tiny_values(tmp_path)["model"]["config"]
    head = config["hidden_size"] // config["num_attention_heads"]
    each = (
        2
        * config["num_hidden_layers"]
        * config["num_key_value_heads"]
        * config.get("head_dim", head)
        * 4
    )
    cache = each * 7 * (40 + 8 * 200)
    assert SamplingCost(plain.job, plain.layout, plain.cluster).memory == cache
    assert plain.memory["activations"] == cache
    longer = priced("objective.max_new_tokens=400").time_by_cause["sampling"]
    assert longer > 1.9 * plain.time_by_cause["sampling"] > 0
    twice = priced("objective.updates=2", "objective.beta=0.1")
    assert {"reference", "old probabilities", "further updates"} <= twice.time_by_cause.keys()
    assert twice.memory["weights"] == pytest.approx(2 * plain.memory["weights"])
    assert "sampling" not in priced("objective.sampler={type: vllm, url: 'http://a'}").time_by_cause
