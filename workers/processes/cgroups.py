"""The control groups that limit this process's memory: a container's, or a Slurm job's, which lies deep in the tree."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path


def read_figure(path: Path, name: str = "") -> int | None:
    """None if the file or the figure is absent, or says `max`."""
    with contextlib.suppress(OSError):
        if found := re.search(rf"^{name}\W*(\d+)", path.read_text(), re.MULTILINE):
            return int(found[1])
    return None


@dataclass(frozen=True)
class MemoryGroup:
    folder: Path
    is_version_1: bool

    @property
    def limit_bytes(self) -> int | None:
        return read_figure(self.folder / ("memory.limit_in_bytes" if self.is_version_1 else "memory.max"))

    @property
    def kills_all_at_once(self) -> bool:
        """Kubernetes sets this on each container, unless the kubelet has `singleProcessOOMKill`."""
        return read_figure(self.folder / "memory.oom.group") == 1

    def available_bytes(self) -> int | None:
        """None without a limit. File caches and reclaimable slab count as free."""
        usage, prefix = ("memory.usage_in_bytes", "total_") if self.is_version_1 else ("memory.current", "")
        if (limit := self.limit_bytes) is None or (used := read_figure(self.folder / usage)) is None:
            return None
        kinds = ("active_file", "inactive_file", "slab_reclaimable")
        caches = (read_figure(self.folder / "memory.stat", f"{prefix}{kind}") for kind in kinds)
        return limit - used + sum(filter(None, caches))

    def oom_kills(self) -> int | None:
        """Of its processes, and of those in the groups below it, which version 1 does not add up."""
        if not self.is_version_1:
            return read_figure(self.folder / "memory.events", "oom_kill")
        counts = [read_figure(path, "oom_kill") for path in self.folder.rglob("memory.oom_control")]
        return None if set(counts) <= {None} else sum(filter(None, counts))

    def pids(self) -> list[int]:
        pids: list[int] = []
        for path in self.folder.rglob("cgroup.procs"):
            with contextlib.suppress(OSError):
                pids += map(int, path.read_text().split())
        return pids


def memory_groups(root: Path = Path("/")) -> list[MemoryGroup]:
    """This process's own, and then each one above it. A container may see only the last, which is then its own."""
    paths: dict[str, str] = {}
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            paths |= dict.fromkeys(controllers.split(","), path)
    is_version_1 = "memory" in paths
    mount = root / "sys/fs/cgroup" / ("memory" if is_version_1 else "")
    own = Path(paths.get("memory" if is_version_1 else "", "/").lstrip("/"))
    folders = (mount / path for path in (own, *own.parents) if ".." not in path.parts)
    return [MemoryGroup(folder, is_version_1) for folder in folders if folder.is_dir()]
