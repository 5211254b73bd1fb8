"""DeepSpeed's ZeRO checkpoints, stages 1 to 3: their weights, and Adam's state."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshloom.checkpoint import zero_files, zero_layout
from meshloom.checkpoint.huggingface import HuggingFace
from meshloom.checkpoint.zero_files import MappedFiles, Stored
from meshloom.checkpoint.zero_layout import Scattered
from meshloom.core import api

_ZERO = "optimizer_state_dict"
_MOMENTS = ("exp_avg", "exp_avg_sq")


class Zero(api.CheckpointFormat):
    """A ZeRO checkpoint: the folder with DeepSpeed's file `latest`, or the step's folder in it."""

    def claims(self, source: str) -> bool:
        folder = Path(source).expanduser()
        is_adapter = (folder / "adapter_config.json").is_file()
        return not is_adapter and zero_files.step_folder(folder) is not None

    def build(self, source: str) -> api.StoredModel:
        folder = Path(source).expanduser()
        step = zero_files.step_folder(folder) or folder
        is_inner = step == folder and not (folder / "config.json").exists()
        return _ZeroModel(
            step, HuggingFace().build(str(folder.resolve().parent if is_inner else folder))
        )


@dataclass(frozen=True)
class _ZeroModel:
    """The ranks' files in `folder`. transformers' Trainer puts the config `beside` them."""

    folder: Path
    beside: api.StoredModel

    @property
    def config(self) -> Mapping[str, Any]:
        return self.beside.config

    @property
    def generation_config(self) -> Mapping[str, Any]:
        return self.beside.generation_config

    def weights(self) -> api.StoredWeights:
        with _expecting_zero(self.folder):
            step = _Step(self.folder)
            tensors = step.weights()
            return api.StoredWeights(tensors, zero_layout.identity(tensors), training=step.training)


@contextmanager
def _expecting_zero(folder: Path) -> Iterator[None]:
    try:
        yield
    except api.UserError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise api.UserError(
            f"{folder} is not a whole ZeRO checkpoint ({cause[:200]}). Check that all its files "
            "are from one save."
        ) from None


class _Step:
    """One saved step, with the file of every rank."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.files = folder, MappedFiles()
        self.ranks = self._rank_files()
        self.is_stage_3 = "fp32_flat_groups" in self._zero(self.ranks[0])
        self.model_file = self._model_file(0)
        self.inner = _ZERO if self.is_stage_3 else "base_optimizer_state"
        if len({frozenset(self._updates(file)) for file in self.ranks}) > 1:
            raise ValueError("its ranks are at different steps")

    def weights(self) -> dict[str, Scattered]:
        """The fp32 weights that the optimizer holds, and the rest as the model has it."""
        master = "fp32_flat_groups" if self.is_stage_3 else "single_partition_of_fp32_groups"
        found = self._by_parameter((master,), ())
        model = self.files.content(self.model_file)
        shared = dict(model.get("shared_params") or {})
        frozen = (model.get("frozen_param_shapes") or {}) if self.is_stage_3 else {}
        for name, shape in frozen.items():
            keys = "frozen_param_fragments", name
            parts = (Stored(self._model_file(rank), keys) for rank in range(len(self.ranks)))
            found[name] = Scattered(
                self.files, shape, [zero_layout.whole(self.files, p) for p in parts]
            )
        for name in model["buffer_names"] if self.is_stage_3 else model["module"]:
            if name not in found and name not in shared:
                place = Stored(self.model_file, ("module", name))
                span = zero_layout.whole(self.files, place)
                found[name] = Scattered(self.files, self.files.tensor(place).shape, [span])
        return {name: found[twin] for name, twin in shared.items() if twin in found} | found

    def training(self) -> api.StoredTraining:
        with _expecting_zero(self.folder):
            return self._training()

    def _training(self) -> api.StoredTraining:
        model, zero = self.files.content(self.model_file), self._zero(self.ranks[0])
        states = self._states(self.ranks[0])
        config = model["ds_config"] if isinstance(model["ds_config"], dict) else {}
        has_moments = states and all(state.keys() - {"step"} == {*_MOMENTS} for state in states)
        if not (has_moments and _is_adam(config, zero[self.inner]["param_groups"])):
            raise api.UserError(
                f"{self.folder} holds no state of plain Adam, so its run cannot be continued. "
                "Without model.init=continue, a new run starts from its weights."
            )
        groups = zero[self.inner]["param_groups"]
        step = int(model["global_steps"])
        decayed = [group for group in groups if group["weight_decay"]]
        settings = {
            "train.batch_size": int(model["global_samples"]) // step,
            "optimizer.lr": _common(groups, "initial_lr"),
            "optimizer.betas": _common(groups, "betas"),
            "optimizer.eps": _common(groups, "eps"),
            "optimizer.weight_decay": _common(decayed or groups, "weight_decay"),
            "optimizer.max_grad_norm": config.get("gradient_clipping", zero.get("clip_grad")),
        }
        scale = float(zero["loss_scaler"].cur_scale) if zero.get("dynamic_loss_scale") else None
        return api.StoredTraining(
            step=step,
            updates=max(self._updates(self.ranks[0])),
            moments={m: self._by_parameter((self.inner, "state"), (m,)) for m in _MOMENTS},
            next_lr=max(float(group["lr"]) for group in groups),
            settings={key: value for key, value in settings.items() if value is not None},
            loss_scale=scale,
            differences=_differences(groups, config),
        )

    def _by_parameter(
        self, before: tuple[str, ...], after: tuple[str, ...]
    ) -> dict[str, Scattered]:
        """Cut up the flat tensors that lie at `before`, then a group's number, then `after`."""
        groups = self.files.content(self.model_file)["param_shapes"]

        def place(file: Path, group: int) -> Stored:
            return Stored(file, (_ZERO, *before, group, *after))

        if self.is_stage_3:
            count = len(self._zero(self.ranks[0])["fp32_flat_groups"])
            ranks = [[place(file, group) for group in range(count)] for file in self.ranks]
            shapes = {name: shape for group in groups for name, shape in group.items()}
            return zero_layout.cut_then_joined(self.files, ranks, shapes)
        paddings = self._zero(self.ranks[0]).get("param_alignment_paddings")
        found: dict[str, Scattered] = {}
        for at, shapes in enumerate(groups):
            places = [place(file, at) for file in self.ranks]
            found |= zero_layout.joined_then_cut(
                self.files, places, shapes, paddings and paddings[at]
            )
        return found

    def _rank_files(self) -> list[Path]:
        files = zero_files.optimizer_files(self.folder)
        if not files:
            raise api.UserError(f"{self.folder} has no optim_states.pt, which hold the weights.")
        counts = self._zero(files[min(files)])["partition_count"]
        count = max(counts) if isinstance(counts, list) else int(counts)
        if missing := [str(rank) for rank in range(min(count, 1 << 16)) if rank not in files]:
            raise api.UserError(
                f"The ZeRO checkpoint {self.folder} is of {count} ranks, and the file of rank "
                f"{api.listing(missing)} is missing. Copy every host's files into that folder."
            )
        if len(files) != count:
            raise ValueError(f"it has the files of {len(files)} ranks, and was saved by {count}")
        return [files[rank] for rank in range(count)]

    def _model_file(self, rank: int) -> Path:
        return (
            self.folder / f"{f'zero_pp_rank_{rank}_' * self.is_stage_3}mp_rank_00_model_states.pt"
        )

    def _zero(self, file: Path) -> Any:
        return self.files.content(file)[_ZERO]

    def _states(self, file: Path) -> list[Any]:
        """The optimizer's state for each group. An elastic checkpoint has it in another form."""
        inner = self._zero(file).get(self.inner)
        return list(inner["state"].values()) if isinstance(inner, dict) else []

    def _updates(self, file: Path) -> set[int]:
        """How many updates Adam has made. Older fused optimizers count them in their groups."""
        states = self._states(file)
        holders = [one for one in states if "step" in one]
        holders = holders or (self._zero(file)[self.inner]["param_groups"] if states else [])
        return {int(one["step"]) for one in holders if "step" in one}


def _common(groups: list[dict[str, Any]], key: str) -> Any:
    """The value that all groups have. If they differ, a list, which no recipe's value equals."""
    values = [group.get(key) for group in groups]
    return values[0] if all(value == values[0] for value in values) else values


def _is_adam(config: Mapping[str, Any], groups: list[dict[str, Any]]) -> bool:
    """LAMB, and Adam without bias correction, keep the same moments and take other steps."""
    name = str((config.get("optimizer") or {}).get("type", "adam")).lower()
    return "lamb" not in name and all(
        group.get("bias_correction", True) and "max_coeff" not in group for group in groups
    )


def _differences(groups: list[dict[str, Any]], config: Mapping[str, Any]) -> list[str]:
    own = config.get("optimizer") or {}
    is_adam = str(own.get("type")).lower() == "adam"
    is_coupled = is_adam and not (own.get("params") or {}).get("adam_w_mode", True)
    decayed = [group for group in groups if group["weight_decay"]]
    found = {
        "That run also decayed biases and norms, and meshloom does not.": decayed == groups,
        "That run added the weight decay to the gradient, and AdamW does not.": any(
            is_coupled or group.get("decoupled_weight_decay") is False for group in decayed
        ),
    }
    return [difference for difference, applies in found.items() if applies]
