"""Finds a model's weights, AdamW's state and the step among the entries of a DCP folder, however they are nested."""

import collections
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from everstep.workers.contract.architecture import Architecture, Parameter, Role
from everstep.workers.contract.config import Names
from everstep.workers.contract.errors import InputError
from everstep.workers.data.summary import listed
from everstep.workers.models.dcp_folder import Entry
from everstep.workers.models.dcp_names import Form, forms_of, has_torchtitan_names, paths_of
from everstep.workers.state.pieces import MOMENTS, Piece

_COMPARED_ROWS = 512
_OPTIMIZER_STATE = re.compile(r"(^|\.)state\..*\.\w+$")
_WEIGHTS_ONLY = "To take only its weights, set fork_from.step to 0."
_OTHER_MODEL = "Correct model.from or model.overrides."
_SETTINGS = ("betas", "eps", "weight_decay")


@dataclass(frozen=True)
class Stored:
    entry: Entry
    form: Form


class Contents:
    """Raises InputError unless the entries hold that model, with all of its optimizer state or none."""

    def __init__(self, entries: Mapping[str, Entry], shape: Architecture, origin: str, takes_optimizer: bool) -> None:
        self._entries, self._shape, self._origin = entries, shape, origin
        self._unused, self.notices = dict(entries), list[str]()
        self._trained = [found for found in shape.weights if found.is_trained]
        self._optimized = [found for found in self._trained if found.role is not Role.SELECTION_BIAS]
        self._names = max([Names.TRANSFORMERS, *[Names.TORCHTITAN] * has_torchtitan_names(shape)], key=self._count)
        self._prefix = self._choose_prefix("", "model")
        self.stored = {found.name: self._weight(found) for found in self._trained}  # by the names of their pieces
        self.step = 0
        self.settings: dict[str, dict[str, object]] = {}  # AdamW's, by parameter, as far as they were saved
        self._check_has_no_other_weights()
        self._check_tie()
        if takes_optimizer and (first := next(filter(self._is_optimizer_state, self._unused), None)):
            self._take_optimizer(first)
        else:
            lack = "holds no optimizer state" if takes_optimizer else "gives only its weights, as fork_from.step is 0"
            self.notices.append(f"{origin} {lack}. The run begins at step 1, with fresh optimizer state.")
        if frozen := [found.name for found in shape.weights if not found.is_trained]:
            self.notices.append(f"These are not trained, and come from model.from, not {origin}: {listed(frozen)}.")
        if self._unused:
            groups = (re.split(r"\.(?:state|param_groups)\.|\.dp_rank", key)[0] for key in self._unused)
            self.notices.append(
                f"These entries of {origin} are not used: {listed(self._shortened(groups))}. "
                "The spec alone decides the learning rates and the position in the data."
            )

    def _forms(self, found: Parameter, names: Names) -> list[Form]:
        return [form for path in paths_of(found, self._shape) for form in forms_of(path, found, self._shape, names)]

    def _prefixes(self, names: Names, suffix: str) -> collections.Counter[str]:
        """How many of the parameters lie under each."""
        wanted = {form.name + suffix: found.name for found in self._trained for form in self._forms(found, names)}
        starts = ((key, at.end()) for key in self._entries for at in re.finditer(r"^|\.", key))
        pairs = {(key[:start], wanted[key[start:]]) for key, start in starts if key[start:] in wanted}
        return collections.Counter(prefix for prefix, _ in pairs)

    def _count(self, names: Names) -> int:
        return max(self._prefixes(names, "").values(), default=0)

    def _choose_prefix(self, suffix: str, what: str) -> str:
        counts = self._prefixes(self._names, suffix)
        best = sorted(prefix for prefix, count in counts.items() if count == max(counts.values()))
        if len(best) < 2:
            return best[0] if best else ""
        # Such as the model beside its moving average.
        if len(plain := [prefix for prefix in best if prefix in ("", "model.", "app.model.")]) == 1:
            return plain[0]
        raise self._refusal(f"holds more than one {what}, under {listed(best)}", "Save only one.")

    def _find(self, found: Parameter, prefix: str, suffix: str = "") -> list[Stored]:
        keys = ((prefix + form.name + suffix, form) for form in self._forms(found, self._names))
        return [Stored(self._take(key), form) for key, form in keys if key in self._entries]

    def _take(self, key: str) -> Entry:
        self._unused.pop(key, None)
        return self._entries[key]

    def _weight(self, found: Parameter) -> Stored:
        if not (stored := self._find(found, self._prefix)):
            name = self._forms(found, self._names)[0].name
            known = "transformers' names" + " or torchtitan's" * has_torchtitan_names(self._shape)
            others = f"Its entries must have {known}, and are such as {next(iter(self._entries), 'none')}."
            raise self._refusal(f"lacks {name}", _OTHER_MODEL if self._count(self._names) > 2 else others)
        return [self._checked(one) for one in stored][0]  # noqa: RUF015

    def _checked(self, stored: Stored) -> Stored:
        entry, needed = stored.entry, stored.form.shape
        if entry.tensor is None or not entry.is_whole:
            raise self._refusal(f"does not hold all of {entry.key}", "Save it again, from all ranks.")
        if (entry.shape or (1,)) != needed:
            raise self._refusal(f"has {entry.key} as {entry.shape}, but the model needs {needed}", _OTHER_MODEL)
        if not (dtype := entry.tensor.properties.dtype).is_floating_point or dtype.itemsize == 1:
            raise self._refusal(f"has {entry.key} as {dtype}", "Save it in fp32, bf16 or fp16.")
        return stored

    def _check_has_no_other_weights(self) -> None:
        """Such as further layers, or biases. Those of other parts, such as a vision tower, are only not used."""
        for found in (found for found in self._shape.weights if not found.is_trained):
            self._find(found, self._prefix)
        names = [form.name for found in self._trained for form in self._forms(found, self._names)]
        homes = {self._prefix + re.split(r"(?<=\.)\d+\.|(?<=\.)\w+$", name)[0] for name in names}
        for key in self._unused:
            if key.endswith((".weight", ".bias")) and key.startswith(tuple(homes)) and self._is_float(key):
                raise self._refusal(f"has {key}, which the model lacks", _OTHER_MODEL)

    def _is_float(self, key: str) -> bool:
        tensor = self._entries[key].tensor
        return bool(tensor and tensor.properties.dtype.is_floating_point)

    def _check_tie(self) -> None:
        for found in self._trained:
            first, *others = self._find(found, self._prefix)
            for other in others:
                box = Piece.whole("", first.form.shape).narrow(0, range(min(_COMPARED_ROWS, first.form.shape[0])))
                if not np.array_equal(first.entry.read(box), other.entry.read(box), equal_nan=True):
                    raise self._refusal(
                        f"has {other.entry.key} apart from {first.entry.key}, but the model ties them",
                        "Set model.overrides.tie_word_embeddings to false.",
                    )

    def _is_optimizer_state(self, key: str) -> bool:
        is_named_so = key.endswith(MOMENTS) or (_OPTIMIZER_STATE.search(key) and self._entries[key].shape)
        return bool(is_named_so) and self._is_float(key)

    def _take_optimizer(self, first_key: str) -> None:
        if not self._prefixes(self._names, f".{MOMENTS[0]}"):
            problem = f"has optimizer state such as {first_key}, which is not AdamW's under the parameters' names"
            raise self._refusal(problem, f"Save what get_state_dict gives. {_WEIGHTS_ONLY}")
        prefix = self._choose_prefix(f".{MOMENTS[0]}", "optimizer")
        for found in self._optimized:
            for moment in MOMENTS:
                if not (stored := self._find(found, prefix, f".{moment}")):
                    name = self.stored[found.name].form.name
                    hint = " (is tie_word_embeddings right?)" * (
                        found.name in (self._shape.embedding, self._shape.head)
                    )
                    raise self._refusal(f"has optimizer state, but no {moment} for {name}{hint}", _WEIGHTS_ONLY)
                self.stored[f"{found.name}:{moment}"] = self._checked(stored[0])
        self._take_step(prefix)
        own = tuple(f"{prefix}{one.form.name}." for one in self.stored.values())
        if other := next((key for key in self._unused if key.startswith(own) and self._entries[key].shape), None):
            raise self._refusal(f"has {other}, which is no state of plain AdamW", _WEIGHTS_ONLY)
        self._take_settings(prefix.removesuffix("state.") + "param_groups.")

    def _take_step(self, prefix: str) -> None:
        """AdamW's own count goes before the script's, since its bias correction depends on that."""
        own = [one.entry for found in self._optimized for one in self._find(found, prefix, ".step")]
        others = [key for key in self._unused if re.fullmatch(r"(\w+\.){0,2}(global_)?step", key)]
        counts = {entry.key: entry.value() for entry in [*own, *map(self._take, others)] if entry.shape in ((), (1,))}
        steps = {key: np.ravel(count)[0] for key, count in counts.items() if np.asarray(count).dtype.kind in "iuf"}
        if not steps:
            raise self._refusal("has AdamW's state, but no step", _WEIGHTS_ONLY)
        first, step = next(iter(steps.items()))
        if not (step >= 0 and float(step).is_integer()):
            raise self._refusal(f"has {first} at {step}, which is no step", _WEIGHTS_ONLY)
        self.step, of_adamw = int(step), {entry.key for entry in own}
        for key in (key for key, count in steps.items() if count != step):
            if key in of_adamw:
                raise self._refusal(f"has {key} at {steps[key]:.0f}, but {first} at {self.step}", _WEIGHTS_ONLY)
            self.notices.append(
                f"{self._origin} has {key} at {steps[key]:.0f}, but AdamW has made {self.step} steps. "
                f"The run goes on after step {self.step}."
            )

    def _take_settings(self, prefix: str) -> None:
        """The groups are numbered, or each parameter has its own where the state was flattened."""
        numbered = (key for key in self._entries if re.fullmatch(rf"{re.escape(prefix)}\d+\.params", key))
        groups = {name: key.removesuffix("params") for key in numbered for name in self._entries[key].value()}
        by_group: dict[str, dict[str, object]] = {}
        for found in self._optimized:
            name = self.stored[f"{found.name}:{MOMENTS[0]}"].form.name
            if (group := groups.get(name, f"{prefix}{name}.")) not in by_group:
                saved = (setting for setting in _SETTINGS if group + setting in self._entries)
                by_group[group] = {setting: self._entries[group + setting].value() for setting in saved}
            self.settings[found.name] = by_group[group]
        self._unused = {key: entry for key, entry in self._unused.items() if not key.startswith(prefix)}

    def _shortened(self, keys: Iterable[str]) -> list[str]:
        """Many under one name are given as that name."""
        unique = list(dict.fromkeys(keys))
        counts = collections.Counter(key.partition(".")[0] for key in unique)
        return [
            f"{head}.*" if counts[head := key.partition(".")[0]] > 3 and f"{head}." != self._prefix else key
            for key in unique
        ]

    def _refusal(self, problem: str, fix: str) -> InputError:
        return InputError(f"fork_from: {self._origin} {problem}. {fix}")
