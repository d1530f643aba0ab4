"""An object store in memory, behind the StoragePath seam. It can be down, full or slow, and it can lose answers."""

import contextlib
import errno
import io
import zlib

from greenlet import GreenletExit

from everstep.workers.storage.path import FileStatus
from everstep.workers.storage.remote_path import RemotePath
from tests.simulation.clock import current_thread

_FAST_SECONDS = 0.002


class Store:
    def __init__(self, world):
        self._world = world
        self.objects = {}
        self.rotten = set()  # keys whose damage shows only when all of the content is read
        self.down_until = self.full_until = self.slow_until = self.forgetful_until = 0

    @property
    def is_down(self):
        return self._world.clock.now < self.down_until

    def read(self, key):
        self.check(key)
        return self.objects.get(key)

    def keys_under(self, key):
        self.check(key)
        self._world.invariants.listing(key)
        prefix = f"{key}/"
        return sorted(found for found in self.objects if found.startswith(prefix))

    def write(self, key, content, must_be_new=False):
        """A content of None removes the object."""
        world = self._world
        moment = _moment_of(key, content)
        self._travel(moment and f"before {moment}")
        self.check(key)
        if content and world.clock.now < self.full_until:
            raise OSError(errno.ENOSPC, "No space left on device", key)
        if must_be_new and key in self.objects:
            if self.objects[key] != content:
                raise FileExistsError(errno.EEXIST, "File exists", key)
        elif content is not None:
            self.objects[key] = content
            world.invariants.written(key, content)
            world.truths.written(key, content)
        elif key in self.objects:
            world.invariants.removing(key)
            del self.objects[key]
        if moment:
            self._travel(f"after {moment}")
        if world.clock.now < self.forgetful_until and world.chance.random() < 0.5:
            raise OSError(errno.ETIMEDOUT, "The answer was lost", key)

    def check(self, key):
        if (thread := current_thread()) and thread.process.is_dead:  # no `finally` of a killed process does anything
            raise GreenletExit
        if self._world.clock.now < self.down_until:
            raise OSError(errno.EIO, "The store does not answer", key)

    def _travel(self, moment):
        """Other threads and faults get their turn while a controller's request is on its way."""
        if current_thread():
            world = self._world
            world.reach(moment)
            world.clock.sleep(world.chance.random() if world.clock.now < self.slow_until else _FAST_SECONDS)


def _moment_of(key, content):
    if key.endswith("manifest.json"):
        return "commit" if content else "prune"
    return "claim" if "/generations/" in key else None


class MemoryPath(RemotePath):
    def __init__(self, store, key):
        vars(self).update(store=store, key=key)

    def __str__(self):
        return self.key

    __repr__ = __str__

    def __eq__(self, other):
        return self.key == str(other)

    def __hash__(self):
        return hash(self.key)

    def __truediv__(self, name):
        return MemoryPath(self.store, f"{self.key}/{name}")

    @property
    def parent(self):
        return MemoryPath(self.store, self.key.rpartition("/")[0])

    def exists(self):
        return self.store.read(self.key) is not None or (not self.key.endswith(".json") and bool(self.files()))

    def status(self):
        content = self.store.read(self.key)
        return None if content is None else FileStatus(len(content), str(zlib.crc32(content)))

    def names(self):
        return sorted({key[len(self.key) + 1 :].partition("/")[0] for key in self.store.keys_under(self.key)})

    def sizes(self):
        return {file.name: file.status().size_bytes for file in self.files() if file.parent == self}

    def files(self):
        return [MemoryPath(self.store, key) for key in self.store.keys_under(self.key)]

    def read_bytes(self):
        if (content := self.store.read(self.key)) is None:
            raise FileNotFoundError(errno.ENOENT, "No such file", self.key)
        return content

    def read_into(self, buffer, start):
        part = self.read_bytes()[start : start + len(buffer)]
        buffer[: len(part)] = part
        return len(part)

    @contextlib.contextmanager
    def writing(self):
        yield (sink := io.BytesIO())
        self.overwrite(sink.getvalue())

    def create(self, content):
        self.store.write(self.key, content, must_be_new=True)

    def overwrite(self, content):
        self.store.write(self.key, content)

    def remove(self):
        self.store.write(self.key, None)

    def map(self, request, items):
        return [request(item) for item in items]
