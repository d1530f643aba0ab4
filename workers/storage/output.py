"""A run's output folder, and the record that says which run it holds."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from everstep.workers.contract.codec import from_plain
from everstep.workers.contract.config import AnyConfig, CodeConfig, RunConfig
from everstep.workers.contract.errors import InputError
from everstep.workers.storage.older_records import todays_model
from everstep.workers.storage.place import Place
from everstep.workers.storage.places import place_of

FORMAT_VERSION = 4  # of run.json, and of the logs beside it


@dataclass(frozen=True)
class RunRecord:
    spec: dict[str, Any]
    config: RunConfig


@dataclass(frozen=True)
class CodeRecord:
    spec: dict[str, Any]
    config: CodeConfig


class Output:
    def __init__(self, root: str | Path | Place) -> None:
        self.root = place_of(root)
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
        self.model = self.root / "model"
        self.wandb = self.root / "wandb"
        self.ray_train = self.root / "ray_train"
        self.profiles = self.root / "profiles"
        self.pins = self.root / "pins"
        self.spec = self.root / "spec.yaml"
        self.tensorboard = self.root / "tensorboard"

    @property
    def generation_settings(self) -> Place:
        return self.tokenizer / "generation_config.json"

    def written(self) -> list[Place]:
        """All that a run writes."""
        return [place for name, place in vars(self).items() if name != "root"]

    def read_record(self) -> RunRecord | None:
        if isinstance(record := self.read_any_record(), CodeRecord):
            raise InputError(f"{self.root} holds a run of a job's own code, and no model of Everstep's making.")
        return record

    def read_any_record(self) -> RunRecord | CodeRecord | None:
        record: RunRecord | CodeRecord
        try:
            plain = json.loads(self.record.read_bytes())
            check_version(self.record, version := plain.pop("version"), FORMAT_VERSION)
            if version < 4 and "model" in plain["config"]:
                plain["config"]["model"] = todays_model(plain["config"]["model"])
            record = from_plain(CodeRecord, plain) if "workdir" in plain["config"] else from_plain(RunRecord, plain)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"output holds {self.record}, which is not the record of an Everstep run ({error!r}). "
                "Restore the file, or choose another output."
            ) from None
        # The folder may have been moved since.
        return type(record)(record.spec, dataclasses.replace(record.config, output=str(self.root)))  # type: ignore[arg-type]

    def require_record(self) -> RunRecord:
        return self.read_record() or self._refuse()

    def require_config(self) -> AnyConfig:
        return (self.read_any_record() or self._refuse()).config

    def _refuse(self) -> NoReturn:
        raise InputError(f"{self.root} holds no run: it has no run.json. Give the `output` folder of a job.")

    def write_record(self, record: RunRecord | CodeRecord) -> None:
        plain = {"version": FORMAT_VERSION, **dataclasses.asdict(record)}
        self.record.overwrite(json.dumps(plain, indent=1).encode())


def check_version(path: Place, found: int, known: int) -> None:
    if found > known:
        raise InputError(f"{path} has format version {found}, and this Everstep reads up to {known}. Upgrade Everstep.")
