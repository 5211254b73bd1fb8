"""Our own checkpoints and run folders as a `model.source`."""

from pathlib import Path

from meshloom.core import api


class OwnCheckpoint(api.CheckpointFormat):
    """A checkpoint, or a run folder's newest. An adapter is merged into its base."""

    def claims(self, source: str) -> bool:
        folder = Path(source).expanduser()
        return (folder / "checkpoint.json").is_file() or (folder / "run.json").is_file()

    def build(self, source: str) -> api.StoredModel:
        from meshloom.core.setup.trained_model import TrainedModel

        return TrainedModel.open(source)
