"""The files and folders of a run's output."""

from pathlib import Path

from everstep.workers.contract.errors import InputError
from everstep.workers.storage.path import StoragePath
from everstep.workers.storage.paths import storage_path


class Output:
    def __init__(self, root: str | Path | StoragePath) -> None:
        self.root = storage_path(root)
        self.record = self.root / "run.json"
        self.lock = self.root / ".lock"
        self.steps = self.root / "steps.jsonl"
        self.events = self.root / "events.jsonl"
        self.logs = self.root / "logs.jsonl"
        self.journals = self.root / "journals"
        self.generations = self.root / "generations"
        self.checkpoints = self.root / "checkpoints"
        self.tokenizer = self.root / "tokenizer"
        self.data = self.root / "data"
        self.reference = self.root / "reference"
        self.model = self.root / "model"
        self.wandb = self.root / "wandb"
        self.ray_train = self.root / "ray_train"
        self.profiles = self.root / "profiles"
        self.pins = self.root / "pins"
        self.spec = self.root / "spec.yaml"
        self.tensorboard = self.root / "tensorboard"
        self.milestones = self.root / "milestones"

    @property
    def generation_settings(self) -> StoragePath:
        return self.tokenizer / "generation_config.json"

    @property
    def results(self) -> StoragePath:
        """What the command of an evaluation has written."""
        return self.root / "results"

    @property
    def scores(self) -> StoragePath:
        return self.root / "scores.json"

    def written(self) -> list[StoragePath]:
        """All that a run writes."""
        return [path for name, path in vars(self).items() if name != "root"]


def check_version(path: StoragePath, found: int, known: int) -> None:
    if found > known:
        raise InputError(f"{path} has format version {found}, and this Everstep reads up to {known}. Upgrade Everstep.")
