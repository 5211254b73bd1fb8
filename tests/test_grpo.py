"""GRPO against TRL on the same rollouts, across layouts, and the faults that other trainers had."""

import functools
import gc
import json
import math
import runpy
import weakref

import datasets
import numpy as np
import peft
import pytest
import rl
import torch
import transformers
import trl

import oracles
import support
from meshloom.core import api, check, dry_run, evaluate
from meshloom.core.batching.micro_batch import PackedBatch
from meshloom.core.builtin.objectives.grpo import Grpo
from meshloom.core.generation.cache import Cache

exhaustive = pytest.mark.exhaustive
ADAPTER = ("lora={rank: 3, alpha: 6, target_modules: all-linear, init_lora_weights: false}",)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return functools.cache(
        lambda family="llama": rl.save_source(tmp_path_factory.mktemp("model"), family)
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory, source):
    @functools.cache
    def train(*keys, family="llama", nproc=1):
        recipe = rl.grpo_recipe(tmp_path_factory.mktemp("run"), source(family), *keys)
        return support.train(recipe, nproc)

    return train


def _trl_momentum(folder, source, ours, step, updates, lora, **settings):
    """What TRL's updates of `step` leave in SGD's momentum, from our weights and our rollouts."""
    seen = rl.seen(ours)[step - 1]
    replies = {prompt: [] for prompt in seen["prompts"]}
    for prompt, ids in zip(seen["prompts"], seen["ids"], strict=True):
        replies[prompt].append(ids)

    def rollouts(prompts, trainer):
        left = {prompt: iter(own) for prompt, own in replies.items()}
        ids = [next(left[prompt]) for prompt in prompts]
        starts = [rl.prompt_ids(source, prompt) for prompt in prompts]
        return {"prompt_ids": starts, "completion_ids": ids, "logprobs": None}

    (folder / "rewards.py").write_text(rl.REWARDS)
    rewards, tokenizer = (
        runpy.run_path(str(folder / "rewards.py")),
        transformers.AutoTokenizer.from_pretrained(source),
    )
    tokenizer.pad_token = tokenizer.eos_token
    config = trl.GRPOConfig(
        str(folder),
        per_device_train_batch_size=len(seen["ids"]),
        num_generations=4,
        max_completion_length=9,
        num_iterations=updates,
        max_steps=updates,
        reward_weights=[1, 0.5],
        max_grad_norm=0,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        save_strategy="no",
        **settings,
    )
    trainer = trl.GRPOTrainer(
        str(source),
        [rewards["low"], rewards["brief"]],
        config,
        datasets.Dataset.from_list([{"prompt": prompt} for prompt in replies]),
        processing_class=tokenizer,
        rollout_func=rollouts,
        peft_config=peft.LoraConfig(r=3, lora_alpha=6, target_modules="all-linear")
        if lora
        else None,
    )
    trained = {
        oracles.our_name(n): p for n, p in trainer.model.named_parameters() if p.requires_grad
    }
    weights, before = (
        support.stored(ours, step - 1, prefix) for prefix in ("model/", "optimizer/")
    )
    optimizer = torch.optim.SGD(trained.values(), lr=0.1, momentum=0.5)
    for name, parameter in trained.items():
        parameter.data.copy_(weights[name])
        optimizer.state[parameter]["momentum_buffer"] = before[f"{name}/momentum_buffer"].clone()
    trainer.optimizer = optimizer
    trainer.lr_scheduler = transformers.get_constant_schedule(optimizer)
    trainer.train()
    return {name: optimizer.state[p]["momentum_buffer"] for name, p in trained.items()}


def _since(momentum, before, updates):
    """The part of the momentum that the step's own gradients made."""
    return {n: one - before[f"{n}/momentum_buffer"] * 0.5**updates for n, one in momentum.items()}


_TRL_NAMES = {"loss": "loss_type", "mask_truncated": "mask_truncated_completions"}
_CLIPPED = {"updates": 2, "epsilon": 0.02}


@pytest.mark.parametrize(
    ("options", "lora"),
    [
        ({"temperature": 0.7, "beta": 0.3, "mask_truncated": True}, False),
        ({"loss": "gspo", "beta": 0.3, "temperature": 1.3, **_CLIPPED}, True),
        *(
            pytest.param({"loss": loss, **more}, lora, marks=exhaustive)
            for loss in ("dapo", "grpo", "dr_grpo", "gspo", "cispo")
            for more, lora in [
                ({}, True),
                ({"temperature": 0.9, "mask_truncated": True, "scale_rewards": "none"}, False),
                (
                    {"beta": 0.2, "epsilon_high": 1.02 if loss == "cispo" else 0.03, **_CLIPPED},
                    False,
                ),
                ({"scale_rewards": "batch"}, False),
            ]
        ),
    ],
    ids=str,
)
def test_gradients_are_those_of_trl(tmp_path, run, source, options, lora):
    keys = [f"objective.{key}={json.dumps(value)}" for key, value in options.items()]
    # With B at zero, the reference is TRL's too. Step 2 starts from another B.
    ours = run(
        *keys, "train.steps=2", *["lora={rank: 3, alpha: 6, target_modules: all-linear}"] * lora
    )
    settings = {_TRL_NAMES.get(key, key): value for key, value in options.items()}
    updates = settings.pop("updates", 1)
    if settings.get("loss_type") == "gspo":
        settings |= {"loss_type": "grpo", "importance_sampling_level": "sequence"}
    if settings.get("loss_type") == "cispo":
        settings.setdefault("epsilon_high", 5.0)
    theirs = _trl_momentum(tmp_path, source(), ours, 2, updates, lora, **settings)
    before, after = (support.stored(ours, step, "optimizer/") for step in (1, 2))
    found = {name.removesuffix("/momentum_buffer"): one for name, one in after.items()}
    support.assert_close(
        _since(found, before, updates), _since(theirs, before, updates), 1e-5, "gradients"
    )
    # The rollouts have what the settings are about.
    assert 0 < support.values_of(ours, "truncated")[1] < 1
    assert (support.values_of(ours, "clipped")[1] > 0) == (updates > 1)
    assert (support.values_of(ours, "kl")[1] > 0) == ("beta" in options)


# A larger alpha saturates an attention layer, whose gradient then has only five digits in fp32.
_ADAPTED = (*ADAPTER, "lora.alpha=1", "objective.beta=0.2", "objective.loss=grpo")
_ADAPTED += ("objective.top_p=0.9",)
_ALL_AT_ONCE = (
    "objective.loss=gspo",
    "objective.updates=2",
    "objective.beta=0.2",
    "objective.temperature=0.8",
    "objective.top_k=40",
)


@pytest.mark.distributed
@pytest.mark.parametrize(
    ("layout", "nproc", "keys", "family"),
    [
        ("{cp: 2}", 2, _ALL_AT_ONCE, "llama"),
        ("{tp: 2, pp: 2}", 4, _ALL_AT_ONCE, "llama"),
        *(
            pytest.param(layout, 2, keys, "llama", marks=exhaustive)
            for layout in (
                "{dp_shard: 2}",
                "{dp_replicate: 2}",
                "{tp: 2}",
                "{pp: 2}",
                "{cp: 2}",
                "{pp: 2, schedule: zbv}",
            )
            for keys in ((), _ADAPTED)
        ),
        pytest.param("{cp: 3, cp_method: ring}", 3, _ALL_AT_ONCE, "llama", marks=exhaustive),
        pytest.param("{dp_shard: 2, tp: 2}", 4, _ALL_AT_ONCE, "llama", marks=exhaustive),
        pytest.param("{dp_shard: 2, pp: 2}", 4, (), "llama", marks=exhaustive),
        pytest.param("{dp_shard: 4}", 4, (), "llama", marks=exhaustive),
        pytest.param("{ep: 2}", 2, (), "qwen3_moe", marks=exhaustive),
    ],
    ids=str,
)
def test_rollouts_and_gradients_are_the_same_on_any_layout(run, layout, nproc, keys, family):
    alone, spread = (
        run(*keys, family=family),
        run(*keys, f"parallel={layout}", family=family, nproc=nproc),
    )
    assert rl.seen(spread) == rl.seen(alone)
    support.assert_close(
        support.first_gradients(spread), support.first_gradients(alone), 1e-5, "gradients"
    )
    support.assert_close(support.stored(spread, 3), support.stored(alone, 3), 1e-5, "weights")


def test_accumulation_does_not_scale_the_loss(run):
    whole = run("train.micro_batch_tokens=4096")
    support.assert_close(
        support.first_gradients(run()), support.first_gradients(whole), 1e-5, "gradients"
    )
    # In one micro-batch, each prompt is computed once.
    replies = sum(map(len, rl.seen(whole)[0]["ids"]))
    tokens, computed = (support.values_of(whole, key)[0] for key in ("tokens", "computed_tokens"))
    assert computed <= replies + (tokens - replies) / 4


def test_caches_and_batches_are_freed_without_the_collector(tmp_path, source, monkeypatch):
    made, left = weakref.WeakSet(), []

    def watch(kind):
        original = kind.__init__

        def init(self, *arguments, **options):
            if kind is Cache:
                left.append(len(made))
            made.add(self)
            original(self, *arguments, **options)

        monkeypatch.setattr(kind, "__init__", init)

    watch(Cache)
    watch(PackedBatch)
    gc.disable()
    try:
        support.train(rl.grpo_recipe(tmp_path, source()), 1)
    finally:
        gc.enable()
    assert len(left) > 1
    assert not any(left)


def test_the_metrics_describe_the_rollouts(run):
    folder = run()
    for step, seen in enumerate(rl.seen(folder)):
        low = [sum(n < 128 for n in ids) / len(ids) for ids in seen["ids"]]
        totals = [
            own - 0.05 * len(ids) * (len(ids) != 3)
            for own, ids in zip(low, seen["ids"], strict=True)
        ]
        expected = {
            "reward": np.mean(totals),
            "reward_std": np.std(totals, ddof=1),
            "reward/low": np.mean(low),
            "completion_length": np.mean(list(map(len, seen["ids"]))),
            "truncated": np.mean([ids[-1] != rl.END for ids in seen["ids"]]),
        }
        assert {key: support.values_of(folder, key)[step] for key in expected} == pytest.approx(
            expected
        )
        record = rl.lines(folder / "rollouts.jsonl")[step]
        own = [
            total
            for total, prompt in zip(totals, seen["prompts"], strict=True)
            if prompt == record["prompt"]
        ]
        assert [record[end]["reward"] for end in ("best", "worst")] == pytest.approx(
            [max(own), min(own)]
        )


def test_top_p_trains_the_distribution_that_was_sampled(run, source):
    """The gradient is that of the log-probabilities after transformers' own filters."""
    ours = run(
        "objective.top_p=0.6",
        "objective.top_k=50",
        "objective.temperature=0.8",
        "train.steps=1",
        "objective.rewards.1.weight=0",
    )
    model, (seen,) = oracles.load(source()), rl.seen(ours)
    filters = transformers.LogitsProcessorList(
        [transformers.TopKLogitsWarper(50), transformers.TopPLogitsWarper(0.6)]
    )
    rewards = torch.tensor([sum(n < 128 for n in ids) / len(ids) for ids in seen["ids"]]).view(
        -1, 4
    )
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    for prompt, ids, advantage in zip(
        seen["prompts"], seen["ids"], advantages.flatten(), strict=True
    ):
        logits = model(torch.tensor([rl.prompt_ids(source(), prompt) + ids])).logits[
            0, -len(ids) - 1 : -1
        ]
        chosen = filters(None, logits / 0.8).log_softmax(1)[range(len(ids)), ids]
        assert chosen.isfinite().all()
        (-advantage * chosen.sum() / sum(map(len, seen["ids"]))).backward()
    support.assert_close(support.first_gradients(ours), oracles.gradients(model), 1e-5, "gradients")


def _reply(ids, reward, finish_reason="stop"):
    prompt = api.Example(np.array([1, 2]), np.full(2, api.IGNORE))
    return api.Rollout(prompt, ids, [True] * len(ids), finish_reason=finish_reason, reward=reward)


def test_masked_replies_leave_the_count_and_the_end_token_is_trained():
    group = [_reply([5, rl.END], 1), _reply([6, 7, 8, rl.END], 0), _reply([9] * 9, 0, "length")]
    objective = Grpo(rewards="final_answer", mask_truncated=True)
    kept = objective.examples([group], None)
    assert [one.labels[-1] for one in kept] == [rl.END, rl.END]
    assert [one.extras["label_values"]["scale"][0] for one in kept] == [1, 1]
    spread = math.sqrt(1 / 3) + 1e-4  # the masked reply is in the baseline
    assert kept[0].extras["label_values"]["advantage"][0] == pytest.approx(2 / 3 / spread)


def test_a_group_without_advantage_is_not_run_and_still_counts():
    flat = [_reply([5, 6, rl.END], 0.1) for _ in range(3)]
    judged = [_reply([5, rl.END], 1), _reply([rl.END], 0), _reply([7] * 6, None)]
    kept = Grpo(rewards="final_answer").examples([flat, judged], None)
    assert [len(one.input_ids) for one in kept] == [4, 3]
    assert kept[0].extras["label_values"]["scale"][0] == 3 / 18


def test_a_run_whose_replies_are_all_masked_says_so(tmp_path, source, caplog, monkeypatch):
    monkeypatch.setattr("meshloom.core.training.on_policy._FLAT_STEPS", 1)
    endless = oracles.save_tiny(tmp_path / "endless", "llama", vocab_size=rl.END + 1)
    keys = "objective.mask_truncated=true", "objective.max_new_tokens=2", "train.steps=1"
    support.train(rl.grpo_recipe(tmp_path, endless, "model.tokenizer=bytes", *keys))
    assert "100% of the replies are cut off: raise objective.max_new_tokens" in caplog.text


def test_a_reward_gets_a_rare_column_and_the_users_own_tokens(tmp_path, source):
    rows = [*rl.prompt_rows(3), {"prompt": "code", "answer": "1", "tests": "assert"}]
    file = support.write_rows(tmp_path / "mixed.jsonl", rows)
    (tmp_path / "own.py").write_text(
        "def rare(tests): return [float(one is None) for one in tests]\n"
        "def shown(completions, completion_ids):\n"
        "    pairs = zip(completions, completion_ids)\n"
        "    return [str(text).count('<a') - sum(n > 256 for n in ids) for text, ids in pairs]\n"
        "def new(completion_ids): return [sum(n > 256 for n in ids) for ids in completion_ids]\n"
    )
    rewards = ", ".join(f"{tmp_path}/own.py:{name}" for name in ("rare", "shown", "new"))
    keys = f"data.train={file}", "data.shuffle=false", f"objective.rewards=[{rewards}]"
    keys += (f"model.new_tokens={json.dumps([f'<a{n}>' for n in range(60)])}", "train.steps=1")
    run = support.train(rl.grpo_recipe(tmp_path, source(), *keys))
    rare, shown, new = (support.values_of(run, f"reward/{n}")[0] for n in ("rare", "shown", "new"))
    assert (rare, shown, new > 0) == (1, 0, True)


def test_a_run_without_any_advantage_says_so_and_changes_nothing(tmp_path, source, caplog):
    keys = (
        "objective.rewards=[valid_json]",
        "objective.max_new_tokens=1",
        "train.steps=11",
        "checkpoint.every=null",
    )
    folder = support.train(rl.grpo_recipe(tmp_path, source(), *keys))
    assert caplog.text.count("For 10 steps, no reply has had another reward") == 1
    assert set(support.values_of(folder, "label_tokens")) == {0}
    support.assert_identical(
        support.stored(folder, 11), oracles.parameters(oracles.load(source())), "weights"
    )


def _assert_same_end(found, expected, step):
    assert (found / "rollouts.jsonl").read_text().replace(str(found.parent), "") == (
        expected / "rollouts.jsonl"
    ).read_text().replace(str(expected.parent), "")
    support.assert_identical(support.stored(found, step), support.stored(expected, step), "weights")


FLAKY = """
import os
def flaky(trainer_state, answer, **columns):
    if os.environ.get("FLAKY") and "7" in answer:
        return 1 / 0
    return [0.0] * len(answer)
"""


def test_a_failed_reward_loses_nothing_and_the_run_resumes_exactly(
    tmp_path, run, source, monkeypatch
):
    (tmp_path / "flaky.py").write_text(FLAKY)
    values = rl.grpo_values(tmp_path, source(), "checkpoint.every=null")
    values["objective"]["rewards"].append(f"{tmp_path}/flaky.py:flaky")
    monkeypatch.setenv("FLAKY", "1")
    with pytest.raises(api.UserError) as failure:
        support.train(support.parse_recipe(values))
    assert "prompts.jsonl:8, the reward flaky raised ZeroDivisionError" in str(failure.value)
    assert "(flaky.py:5). Step 2 is saved" in str(failure.value)
    monkeypatch.delenv("FLAKY")
    _assert_same_end(support.train(support.parse_recipe(values)), run(), 3)


@exhaustive
@pytest.mark.distributed
def test_a_failed_reward_is_saved_on_several_ranks(tmp_path, source):
    (tmp_path / "flaky.py").write_text(FLAKY.replace('os.environ.get("FLAKY")', "True"))
    keys = "checkpoint.every=null", f"objective.rewards=[{tmp_path}/flaky.py:flaky]"
    with pytest.raises(api.UserError, match="Step 2 is saved"):
        support.train(rl.grpo_recipe(tmp_path, source(), *keys), 2)
    assert support.stored(tmp_path / "run", 2)


@exhaustive
@pytest.mark.distributed
def test_resuming_on_another_layout_skips_and_repeats_no_prompt(tmp_path, run, source):
    long = "train.steps=7", "data.shuffle=true", "objective.beta=0.1"
    support.train(rl.grpo_recipe(tmp_path, source(), *long, "train.steps=2"))
    support.train(rl.grpo_recipe(tmp_path, source(), *long, "train.steps=4", "parallel.tp=2"), 2)
    folder = support.train(rl.grpo_recipe(tmp_path, source(), *long), 3)
    assert rl.seen(folder) == rl.seen(run(*long))
    support.assert_close(support.stored(folder, 7), support.stored(run(*long), 7), 1e-5, "weights")


@exhaustive
def test_killed_twenty_times_a_run_ends_as_an_unbroken_one(tmp_path, source):
    import multiprocessing
    import random
    import time

    keys = (
        "train.steps=60",
        "objective.updates=2",
        "objective.beta=0.1",
        "optimizer={lr: 0.003}",
        "checkpoint={every: 2}",
        "data.shuffle=true",
    )
    unbroken = support.train(rl.grpo_recipe(tmp_path / "whole", source(), *keys))
    recipe, rng = rl.grpo_recipe(tmp_path / "killed", source(), *keys), random.Random(0)
    context, seen = multiprocessing.get_context("forkserver"), tmp_path / "killed/seen.jsonl"
    context.set_forkserver_preload(list(support.PRELOAD))
    seen.touch()
    for _ in range(20):
        wanted = len(seen.read_bytes().splitlines()) + rng.randint(1, 4)
        (job := context.Process(target=support.train, args=(recipe,))).start()
        while job.is_alive() and len(seen.read_bytes().splitlines()) < wanted:
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.1))
        job.kill()
        job.join()
        assert job.exitcode == -9
    _assert_same_end(support.train(recipe), unbroken, 60)


def test_evaluating_a_run_imports_only_what_the_command_names(tmp_path, source, caplog):
    score = "callbacks.score={rewards: [{type: regex, pattern: '[a-m]'}], max_new_tokens: 5}"
    folder = support.train(
        rl.grpo_recipe(tmp_path, source(), "data.eval=0.4", "train.steps=1", score)
    )
    *_, last = rl.lines(folder / "metrics.jsonl")
    assert last["eval_loss"] == -last["eval_reward"]
    (tmp_path / "rewards.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{rl.REWARDS}"
    )
    assert evaluate(folder) == {key: n for key, n in last.items() if not key.startswith("eval_")}
    assert "opening a run imports no code" in caplog.text
    assert not (tmp_path / "ran").exists()
    rewards = rl.grpo_rewards(tmp_path)
    named = f"objective.rewards={json.dumps(rewards)}"
    assert evaluate(folder, [named]) == last
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("beta", [None, pytest.param(0, marks=exhaustive), 0.3])
def test_on_policy_distillation_is_the_divergence_on_the_students_replies(
    tmp_path, source, beta, monkeypatch
):
    from meshloom.core.builtin.objectives.distillation import Distillation

    teacher, replies = rl.save_source(tmp_path / "teacher", initializer_range=0.2), []
    own = Distillation.examples
    monkeypatch.setattr(
        Distillation, "examples", lambda *given: replies.append(own(*given)) or replies[-1]
    )
    objective = {"type": "distillation", "teacher": str(teacher), "on_policy": True, "beta": beta}
    objective |= {"max_new_tokens": 9, "temperature": 0.9}
    ours = support.train(
        rl.grpo_recipe(tmp_path, source(), f"objective={json.dumps(objective)}", "train.steps=1")
    )
    student, teacher, examples = oracles.load(source()), oracles.load(teacher), replies[0]
    from trl.experimental.gkd import GKDTrainer

    labels = sum((one.labels != api.IGNORE).sum() for one in examples)
    for example in examples:
        ids, trained = torch.tensor(example.input_ids)[None], example.labels[1:] != api.IGNORE
        logits = student(ids).logits[0, :-1][trained], teacher(ids).logits[0, :-1][trained].detach()
        loss = GKDTrainer.generalized_jsd_loss(
            *logits, beta=1 if beta is None else beta, temperature=0.9, reduction="sum"
        )
        (loss * 0.9**2 / labels).backward()
    support.assert_close(
        support.first_gradients(ours), oracles.gradients(student), 1e-5, "gradients"
    )


@exhaustive
def test_a_recipe_is_checked_and_sized_without_sampling(tmp_path, source):
    recipe = rl.grpo_recipe(tmp_path, source(), *_ALL_AT_ONCE, "data.max_length=64")
    report = check(recipe)
    assert report.passed
    assert {"gradients", "generation"} <= {one.name for one in report.checks}
    assert dry_run(recipe).micro_batch_tokens == 64 + 9
