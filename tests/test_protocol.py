"""A running job's actors are replaced at an upgrade only if PROTOCOL says that their messages differ."""

import dataclasses
import enum
import hashlib
import importlib
import pkgutil

from everstep.service.controller import messages
from everstep.service.domain import events, job_state
from everstep.workers import contract
from everstep.workers.contract.reports import PROTOCOL

FINGERPRINTS = {5: "b17ac474a2c1", 6: "fe3866d8589f"}


def shapes_of_messages():
    names = [found.name for found in pkgutil.iter_modules(contract.__path__, f"{contract.__name__}.")]
    for module in (messages, events, job_state, *map(importlib.import_module, names)):
        for kind in vars(module).values():
            if isinstance(kind, type) and dataclasses.is_dataclass(kind):
                yield kind.__name__, *(field.name for field in dataclasses.fields(kind))
            elif isinstance(kind, enum.EnumType) and kind.__module__.startswith("everstep"):
                yield kind.__name__, *kind.__members__


def test_messages_change_only_with_the_protocol():
    fingerprint = hashlib.sha256(repr(sorted(set(shapes_of_messages()))).encode()).hexdigest()[:12]
    assert FINGERPRINTS.get(PROTOCOL) == fingerprint, "if this protocol was released, raise PROTOCOL"
