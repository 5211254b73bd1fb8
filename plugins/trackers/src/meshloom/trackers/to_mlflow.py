"""A run in MLflow."""

import re
import time
from collections.abc import Sequence
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

from meshloom.trackers.records import MetricsRecord, TrackedRun

_KEY_TAG = "meshloom.key"
_IN_EVERY_STEP = "train/lr"
_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
# The limits of one request, and of one value.
_MOST_METRICS, _MOST_PARAMS, _MOST_CHARACTERS = 1000, 100, 6000


class MlflowSink:
    """The sink for MLflow, which cannot forget a step: a repeated one is not sent again."""

    def __init__(self, tracked: TrackedRun) -> None:
        self._client = MlflowClient(tracked.options["tracking_uri"])
        run = self._find(tracked)
        self._id = run.info.run_id
        self._client.update_run(self._id, status="RUNNING")
        self._describe(tracked, run.data.params)
        self.last_steps: dict[str, int] = {}
        for name in run.data.metrics:
            kind = name.partition("/")[0]
            if name == _IN_EVERY_STEP or kind == "eval":
                steps = [point.step for point in self._client.get_metric_history(self._id, name)]
                self.last_steps[kind] = max(self.last_steps.get(kind, -1), *steps)

    def _find(self, tracked: TrackedRun) -> Any:
        client, name = self._client, tracked.options["experiment"]
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        if found := client.search_runs([experiment], f"tags.`{_KEY_TAG}` = '{tracked.key}'"):
            return found[0]
        return client.create_run(experiment, tags={_KEY_TAG: tracked.key}, run_name=tracked.name)

    def _describe(self, tracked: TrackedRun, stored: dict[str, str]) -> None:
        """A parameter cannot change, so its value after a resume becomes a tag."""
        settings = {_name(k): str(v)[:_MOST_CHARACTERS] for k, v in tracked.settings.items()}
        new = [Param(key, value) for key, value in settings.items() if key not in stored]
        for start in range(0, len(new), _MOST_PARAMS):
            self._client.log_batch(self._id, params=new[start : start + _MOST_PARAMS])
        changed = [RunTag(f"resumed.{k}", v) for k, v in settings.items() if stored.get(k, v) != v]
        if changed:
            self._client.log_batch(self._id, tags=changed)

    def write(self, records: Sequence[MetricsRecord]) -> None:
        now = time.time_ns() // 10**6
        batch: list[Metric] = []
        for record in records:
            if record.samples:
                samples = {"step": record.step, "samples": record.samples}
                self._client.log_dict(self._id, samples, f"samples/step-{record.step}.json")
            # A record stays within one request, so MLflow has all of it or nothing.
            if len(batch) + len(record.numbers) > _MOST_METRICS:
                self._client.log_batch(self._id, batch, synchronous=True)
                batch = []
            batch += [Metric(_name(key), n, now, record.step) for key, n in record.numbers.items()]
        self._client.log_batch(self._id, batch, synchronous=True)

    def close(self, status: str) -> None:
        self._client.set_terminated(self._id, _STATUSES[status])


def _name(key: str) -> str:
    """MLflow refuses other characters."""
    return re.sub(r"[^\w./ -]", "_", key)
