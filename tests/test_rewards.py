"""Rewards: how they are called, how they fail, the built-in ones, and the `score` callback."""

import asyncio
import json
import math
import threading
import time

import numpy as np
import pytest
import rl
import torch

import support
from meshloom.core import api, evaluate, generate_file
from meshloom.core.recipe.schema import parse_reward
from meshloom.core.rollouts.judge import Judge, TrainerState
from meshloom.core.rollouts.user_code import Hung, call_all, load_function

STATE = TrainerState(4, 10)


class Given(api.Reward):
    function: object

    def build(self):
        return self.function


def _group(texts, line=1, prompt="Why?", answer=None, **row):
    extras = {"prompt": prompt, "answer": answer, "row": {"prompt": prompt, **row}}
    example = api.Example(np.zeros(1), np.zeros(1), origin=f"rows.jsonl:{line}", extras=extras)
    return [api.Rollout(example, [7], [True], [{"role": "assistant", "content": t}]) for t in texts]


def _judge(*functions, timeout=5.0):
    return Judge(
        [Given(function=one, name="mine", weight=n) for n, one in enumerate(functions, 1)], timeout
    )


def test_a_function_gets_the_keywords_of_trl():
    calls, turns = [], [{"role": "user", "content": "How?"}]

    def plain(**keywords):
        calls.append(keywords)
        keywords["log_metric"]("seen", 3)
        keywords["log_metric"]("odd", math.nan)
        keywords["log_extra"]("note", ["a", "b", "c"])
        return torch.tensor([1.0, 2.0, 3.0])

    async def waiting(completions):
        await asyncio.sleep(0)
        completions.clear()
        return [None, True, 0.25]

    groups = [_group(["x", "y"], level=2), _group(["z"], prompt=turns, answer="so", topic="t")]
    logged = _judge(waiting, plain)(groups, STATE)
    assert {key: value for key, value in calls[0].items() if not callable(value)} == {
        "prompts": ["Why?", "Why?", turns],
        "completions": ["x", "y", [{"role": "assistant", "content": "z"}]],
        "completion_ids": [[7]] * 3,
        "level": [2, 2, None],
        "topic": [None, None, "t"],
        "reference_answers": [None, None, "so"],
        "trainer_state": STATE,
    }
    assert [reply.reward for group in groups for reply in group] == [2, 5, 6.25]
    assert groups[0][0].rewards == {"mine": None, "mine_2": 1}
    assert (logged.metrics, logged.columns) == ({"seen": 3, "odd": None}, {"note": ["a", "b", "c"]})


def test_rewards_of_trl_work_unchanged():
    from trl import rewards

    turns = [{"role": "user", "content": "1/2?"}]
    group = _group(
        [r"<think>so</think> \boxed{0.5}", r"\boxed{2}"], prompt=turns, solution=r"\frac{1}{2}"
    )
    named = [
        parse_reward(f"{rewards.__name__}:{name}_reward") for name in ("accuracy", "think_format")
    ]
    Judge(named, 30)([group], STATE)
    assert [reply.reward for reply in group] == [2, 0]


def _stubborn(completions):
    while "bad" in completions:
        try:
            time.sleep(60)
        except Exception:
            continue
    return [0] * len(completions)


async def _never(completions):
    await asyncio.sleep(60 * ("bad" in completions))
    return [0] * len(completions)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda completions: [{"a": 1}[c] for c in completions],
            r"raised KeyError: 'bad' \(test_rewards.py:",
        ),
        (lambda completions: [math.nan if c == "bad" else 1 for c in completions], "returned nan"),
        (lambda completions: ["1" if c == "bad" else 1 for c in completions], "returned '1'"),
        (lambda completions: [1 for c in completions if c != "bad"], "returned 1 values for 2"),
        (lambda completions: 1.0 if "bad" in completions else [0, 0], "returned a float"),
        (_stubborn, "did not return within its timeout of 0.2 seconds"),
        (_never, "did not return within its timeout"),
    ],
)
def test_a_fault_names_the_reward_and_the_row(function, message):
    groups = [_group(["a", "a"], 3), _group(["a", "bad"], 8), _group(["a", "a"], 9)]
    with pytest.raises(api.UserError, match=f"^On rows.jsonl:8, the reward mine {message}"):
        _judge(function, timeout=0.2)(groups, STATE)


def test_many_hung_calls_cost_one_timeout():
    started = []
    calls = [lambda: started.append(1) or time.sleep(60)] * 8
    assert all(isinstance(found, Hung) for found in call_all(calls, 0.05))
    assert len(started) == 1


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_hang_is_noticed_off_the_main_thread_too():
    found, hung, release = [], [], threading.Event()

    def hang():
        hung.append(threading.current_thread())
        release.wait()

    def judge():
        with pytest.raises(api.UserError) as failure:
            _judge(lambda: [1], hang, timeout=0.2)([_group(["a"])], STATE)
        found.append(str(failure.value))

    (thread := threading.Thread(target=judge)).start()
    thread.join()
    release.set()
    hung[0].join()
    assert "mine_2 did not return" in found[0]


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("absent.py:f", "does not exist"),
        ("own.py:brevty", "Did you mean 'brevity'"),
        ("own.py:LIMIT", "is not a function"),
        ("broken.py:f", r"raised ZeroDivisionError: division by zero \(broken.py:1\)"),
    ],
)
def test_a_function_that_cannot_be_imported_is_named(tmp_path, monkeypatch, reference, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own.py").write_text("LIMIT = 3\ndef brevity(): pass")
    (tmp_path / "broken.py").write_text("1 / 0")
    with pytest.raises(api.UserError, match=message):
        load_function(reference)


def _value(reward, text, **row):
    group = _group([text], **row)
    Judge([parse_reward(reward)], 30)([group], STATE)
    return group[0].reward


@pytest.mark.parametrize(
    ("reply", "answer", "value"),
    [
        ("3 + 4 = 7\n#### 7", "It is 3 + 4.\n#### 7", 1),
        ("#### 8\nBut 7 is near.", "#### 7", 0),
        ("She makes $1,250.00.", "#### 1250", 1),
        ("First 7, then 12 in all", "7", 0),
        ("#### Step 1\nAdd them, for 12.", 12, 1),
        ("#### 72 clips", "72", 1),
        ("From 3-5", "5", 1),
        ("It falls to -$5", "-5", 1),
        ("It is 5", "-5", 0),
        (r"So \boxed{\frac{1}{2}}, of 4", "0.5", 1),
        (r"\boxed{1 + x}", "x + 1", 1),
        (r"\boxed{2\sqrt{2}}", r"Thus $\boxed{\sqrt{8}}$.", 1),
        (r"\boxed{\frac{1}{3}}", "0.5", 0),
        (r"\boxed{10{,}000}", "The total is 10000 metres", 1),
        (r"\boxed{2}", r"864 \mbox{ inches}^2", 0),
        (r"\boxed{864}", r"864 \mbox{ inches}^2", 1),
        (r"\boxed{7}", r"\frac{270}7\text{ degrees}", 0),
        (r"\boxed{\frac{270}{7}}", r"\frac{270}7\text{ degrees}", 1),
        (r"\boxed{3}", "2*sqrt(3)", 0),
        (r"\boxed{18 \text{ dollars}}", "#### 18", 1),
        ("#### 18 dollars for 3 days", "18", 1),
        (r"\boxed{\text{Evelyn}}", "Evelyn", 1),
        (r"so $\frac{1}{2}$.", "2", 0),
        (r"so $x=\frac{1}{2}$.", "0.5", 1),
        (r"\boxed{90}", r"90^\circ", 1),
        ("About 40%", "40", 1),
        ("#### Yes", "yes", 1),
        ("#### listen", "silent", 0),
        (r"\boxed{0.00005}", 0.00005, 1),
        ("The answer is 2.5e3", "2500", 1),
        ("The answer is 2.5e3", "3", 0),
        ("It is 1e999999999", "1", 0),
        ("It costs $1.5 million.", "1,500,000", 1),
        ("It costs $1.5 million.", "1.5", 1),
        ("It costs $1.5 million.", "1.5 billion", 0),
        ("#### 5000000", "5 Million", 1),
        (r"\boxed{2\text{ billion dollars}}", "2000 million", 1),
        (r"\boxed{2\text{ billion}}", "There are 2 million of them.", 0),
        ("There are 5 millionaires", "5000000", 0),
        ("At 3:45.", "3:45", 1),
        ("It is 10:30.", "30", 0),
        ("On 2024-01-05", "2024-01-05", 1),
        ("On 2024-01-05", "2024-02-04", 0),
        ("At 2:10", "4:20", 0),
        (r"\boxed{09:30}", "9:30", 1),
        (r"\boxed{4:6}", "2:3", 1),
        ("It is 1.5:2.", "5:2", 0),
        ("She has 20-5-3+1=13", "13", 1),
        ("10-3-2=4", "5", 0),
        ("", "0", 0),
        ("9" * 5000, "9", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_final_answer(reply, answer, value):
    assert _value("final_answer", reply, answer=answer) == value


@pytest.mark.parametrize(
    ("reward", "good", "bad"),
    [
        ("exact_match", " Paris\n", "paris"),
        ({"type": "exact_match", "column": "gold.names", "ignore_case": True}, "lutetia", "Rome"),
        ({"type": "regex", "pattern": "^<a>.*</a>$"}, "<a>1\n2</a>", "so <a>1</a>"),
        ("valid_json", "[1, {}]", "[NaN]"),
        ({"type": "valid_json", "keys": ["a"]}, '{"a": 1}', '{"b": 1}'),
    ],
)
def test_rewards_on_text(reward, good, bad):
    row = {"answer": "Paris", "gold": {"names": ["Paris", "Lutetia"]}}
    assert (_value(reward, good, **row), _value(reward, bad, **row)) == (1, 0)


def test_a_row_without_an_answer_is_no_wrong_reply():
    with pytest.raises(api.UserError, match=r"rows.jsonl:1, .* final_answer, column: NAME"):
        _value("final_answer", "4")
    with pytest.raises(api.UserError, match="Did you mean 'gold'"):
        _value({"type": "final_answer", "column": "god"}, "4", gold=4)


@pytest.mark.parametrize(
    ("rewards", "message"),
    [
        ("[final_anser]", "Did you mean 'final_answer'"),
        ("[rewards.py]", "FILE.py:NAME"),
        ("[{type: regex, pattern: '('}]", "should be a regular expression"),
        ("[]", "objective.rewards"),
    ],
)
def test_a_mistake_in_the_rewards_is_found_in_the_recipe(tmp_path, rewards, message):
    with pytest.raises(api.UserError, match=message):
        support.tiny_recipe(tmp_path, f"objective={{type: grpo, rewards: {rewards}}}")


BY_STEP = """
import json, pathlib
def judged(completion_ids, level, trainer_state, **columns):
    if trainer_state.global_step == 2 and not pathlib.Path(__file__).with_name("mended").exists():
        raise ConnectionError("no judge")
    pathlib.Path(__file__).with_name("last.json").write_text(json.dumps([level, completion_ids]))
    return [[1, 2, 5, 3, 4, 9][trainer_state.global_step]] * len(level)
"""


@pytest.mark.parametrize(
    "nproc", [1, pytest.param(2, marks=[pytest.mark.exhaustive, pytest.mark.distributed])]
)
def test_the_score_chooses_the_best_step_of_supervised_training(tmp_path, nproc):
    rows = [row | {"level": n} for n, row in enumerate(rl.prompt_rows(12))]
    file = support.write_rows(tmp_path / "rows.jsonl", rows)
    (tmp_path / "own.py").write_text(BY_STEP)
    reward = f"{tmp_path}/own.py:judged"
    score = {"rewards": [reward], "max_new_tokens": 5, "patience": 2}
    keys = f"data={{train: {file}, eval: 0.25}}", "train.steps=5", "train.eval_every=1"
    scored = support.tiny_recipe(tmp_path, *keys, f"callbacks.score={json.dumps(score)}")
    with pytest.raises(api.UserError, match=r"no judge .* Step 2 is saved"):
        support.train(scored, nproc)
    (tmp_path / "mended").touch()
    run = support.train(scored, nproc)
    assert support.values_of(run, "score") == [1, 2, 5, 3, 4]
    assert "score" not in evaluate(run)
    found = evaluate(run, [f"callbacks.score.rewards=[{reward}]"])
    assert (found["step"], found["score"]) == (2, 5)
    # It answered just the held-out rows, as `generate` does.
    levels, replies = json.loads((tmp_path / "last.json").read_text())
    recipe = support.tiny_recipe(tmp_path, *keys)
    held = recipe.data.build(recipe.data_context()).eval.read(0, 0, 3)
    assert [f"{file}:{level + 1}" for level in levels] == [one.origin for one in held]
    lines = rl.lines(generate_file(run, file, tmp_path / "out", max_new_tokens=5))
    assert replies == [lines[level]["completion_ids"] for level in levels]
