"""Keeps other Ray work off the GPUs that Everstep uses, by holding all GPUs of a node while it uses any.

Ray reserves GPUs by number and hands out the lowest that are free, whereas Everstep seats its ranks by UUID. With any
GPU of a node left to Ray, that could be one on which a rank trains.
"""

import functools
import uuid
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

_PREFIX = "everstep-gpus"
_SHARED = "shared"


class GpuFences:
    """A fence is a placement group. One that ends with its process is of use to that process alone."""

    def __init__(self, groups: Mapping[str, Mapping[str, Any]], detached: bool) -> None:
        """`groups` are Ray's table, without those that are removed."""
        self._detached = detached
        self._fences: dict[str, PlacementGroup] = {}
        self.standing: set[str] = set()  # the nodes whose GPUs Ray has granted
        for group_id, group in groups.items():
            match group["name"].split("/"):
                case [prefix, node_id, owner, _] if prefix == _PREFIX and owner in (_SHARED, self._owner):
                    if node_id not in self.standing:
                        self._fences[node_id] = PlacementGroup(ray.PlacementGroupID.from_hex(group_id))
                    if group["state"] == "CREATED":
                        self.standing.add(node_id)

    @property
    def node_ids(self) -> set[str]:
        return set(self._fences)

    @functools.cached_property
    def gpu_counts(self) -> dict[str, float]:
        """Ray's, which include any GPU that NVML does not show."""
        return {node["NodeID"]: node["Resources"].get("GPU", 0) for node in ray.nodes()}

    def ask_for(self, node_ids: Collection[str]) -> dict[str, PlacementGroup]:
        """Gives the fences that were not asked for before."""
        new = {node_id: self._create(node_id) for node_id in node_ids if node_id not in self._fences}
        self._fences |= new
        return new

    def remove(self, node_ids: Iterable[str]) -> None:
        for node_id in node_ids:
            ray.util.remove_placement_group(self._fences.pop(node_id))
            self.standing.discard(node_id)

    @functools.cached_property
    def _owner(self) -> str:
        return _SHARED if self._detached else str(ray.get_runtime_context().get_job_id())

    def _create(self, node_id: str) -> PlacementGroup:
        group: PlacementGroup = ray.util.placement_group(
            [{"GPU": self.gpu_counts[node_id]}],
            name=f"{_PREFIX}/{node_id}/{self._owner}/{uuid.uuid4().hex[:6]}",
            lifetime="detached" if self._detached else None,
            bundle_label_selector=[{"ray.io/node-id": node_id}],
        )
        return group
