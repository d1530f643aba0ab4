"""The node labels and GPU names that Everstep understands. Of each kind of label, a node's first counts."""

import functools
import re
from collections.abc import Mapping, Sequence

_MEMORY = re.compile(r"(\d{1,6})gb?")
_MAKERS = {"nvidia", "tesla", "geforce"}
# Makers round, count in GB or GiB, and ECC takes some: an L4 of "24 GB" shows 22.5 GiB.
_MEMORY_TOLERANCE = 0.1
_SIZED_RAY_TYPES = {"A100-40G", "A100-80G"}


@functools.lru_cache(maxsize=1024)
def names_gpu(wanted: str, known_as: str, memory_bytes: int) -> bool:
    """Each word of `wanted` is a word of `known_as`, so `a10` is no A100, and a size is that of its memory."""
    words, size_gb = _parse(wanted)
    is_of_size = size_gb is None or abs(memory_bytes / (size_gb << 30) - 1) <= _MEMORY_TOLERANCE
    return bool(words or size_gb) and set(words) <= set(_parse(known_as)[0]) and is_of_size


def ray_accelerator_types(wanted: str) -> list[str]:
    """What Ray is likely to call it. Ray's own label has no size, but an admin's may."""
    words, size_gb = _parse(wanted)
    numbered = next((index for index, word in enumerate(words) if not word.isalpha()), len(words))
    model = "-".join(words[: numbered + 1]).upper()
    sized = f"{model}-{size_gb}G"
    return [name for name in (model, sized if sized in _SIZED_RAY_TYPES else "") if name]


def _parse(name: str) -> tuple[list[str], int | None]:
    words = [word for word in re.findall(r"[a-z0-9]+", name.lower()) if word not in _MAKERS]
    sizes = {word: int(found[1]) for word in words if (found := _MEMORY.fullmatch(word)) and int(found[1])}
    return [word for word in words if word not in sizes], next(iter(sizes.values()), None)


Labels = tuple[tuple[str, str], ...]  # sorted pairs, which can be hashed

ACCELERATOR = "ray.io/accelerator-type"
ZONES = ("ray.io/availability-zone", "topology.kubernetes.io/zone")
RACKS = ("everstep.io/rack", "topology.kubernetes.io/rack", "ray.io/gpu-domain")
MACHINES = ("everstep.io/machine",)
MARKET = "ray.io/market-type"
SPOT = "spot"
_SPOT_VALUES = {
    MARKET: SPOT,
    "karpenter.sh/capacity-type": "spot",
    "eks.amazonaws.com/capacityType": "spot",
    "cloud.google.com/gke-spot": "true",
    "cloud.google.com/gke-preemptible": "true",
    "kubernetes.azure.com/scalesetpriority": "spot",
}


def labels_of(values: Mapping[str, str]) -> Labels:
    return tuple(sorted(values.items()))


def first_value(labels: Labels, keys: Sequence[str]) -> str:
    values = dict(labels)
    return next((values[key] for key in keys if values.get(key)), "")


def say_spot(labels: Labels) -> bool:
    return any(_SPOT_VALUES.get(key) == value.lower() for key, value in labels)
