"""How a job is spread over its devices."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Coordinates:
    dp: int
    pp: int
    tp: int
    cp: int = 0


@dataclass(frozen=True)
class Layout:
    dp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    zero: int = 3
    micro_batch_size: int = 1
    schedule: str = "1f1b"

    @property
    def devices(self) -> int:
        return self.dp * self.tp * self.pp

    def coordinates(self, rank: int) -> Coordinates:
        """TP is innermost, so that a TP group is a run of neighbouring ranks."""
        return Coordinates(dp=rank // (self.tp * self.pp), pp=rank // self.tp % self.pp, tp=rank % self.tp)

    def stage_layers(self, layers: int, stage: int) -> range:
        return even_share(layers, self.pp, stage)

    def replica_rows(self, global_batch_size: int, replica: int) -> range:
        return even_share(global_batch_size, self.dp, replica)

    def micro_batches(self, global_batch_size: int) -> int:
        """The same on every replica, so that all ranks make the same collective calls."""
        return ceil_div(len(self.replica_rows(global_batch_size, 0)), self.micro_batch_size)

    def __str__(self) -> str:
        sizes = [f"{name} {size}" for name, size in (("DP", self.dp), ("TP", self.tp), ("PP", self.pp)) if size > 1]
        return " x ".join(sizes) or "one device"


def even_share(total: int, parts: int, index: int) -> range:
    """Part `index` of `total` items. The first parts take the remainder: 32 in 3 parts is 11, 11, 10."""
    size, remainder = divmod(total, parts)
    start = index * size + min(index, remainder)
    return range(start, start + size + (index < remainder))


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
