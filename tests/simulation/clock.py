"""A virtual clock, and processes whose threads are greenlets. Nothing here depends on real time or the kernel."""

import collections
import contextlib
import heapq
import itertools
from concurrent.futures import Executor, Future

from greenlet import GreenletExit, getcurrent, greenlet

# Agents report, and idle waits end, on this beat. It is under a second, which the controller takes for its own pause.
TICK_SECONDS = 31 / 32


class VirtualClock:
    def __init__(self):
        self.now = 1000 * TICK_SECONDS
        self._events, self._numbers = [], itertools.count()

    def time(self):
        return self.now

    monotonic = time

    def sleep(self, seconds):
        if seconds:
            getcurrent().block(self.now + seconds)

    @property
    def next_tick(self):
        return (self.now // TICK_SECONDS + 1) * TICK_SECONDS

    def at(self, moment, action, *arguments):
        heapq.heappush(self._events, (moment, next(self._numbers), action, arguments))

    def after(self, seconds, action, *arguments):
        self.at(self.now + seconds, action, *arguments)

    def run_next_event(self):
        self.now, _, action, arguments = heapq.heappop(self._events)
        action(*arguments)


class Pausable:
    """A process or a node. While it is frozen, its events wait for it in order."""

    def __init__(self):
        self.is_frozen, self._held_up = False, []

    def when_awake(self, action, *arguments):
        if self.is_frozen:
            self._held_up.append((action, arguments))
        else:
            action(*arguments)

    def thaw(self):
        self.is_frozen, held_up, self._held_up = False, self._held_up, []
        for action, arguments in held_up:
            self.when_awake(action, *arguments)


class Thread(greenlet):
    def __init__(self, process, target):
        super().__init__(target, process.scheduler)
        self.process, self._blocks = process, 0

    def block(self, until=None):
        """Returns once the thread is woken, or at `until`."""
        if self.process.is_dead:
            raise GreenletExit
        if until is not None:
            self.wake(until)
        self.parent.switch()

    def wake(self, moment=None):
        process = self.process
        process.clock.at(moment or process.clock.now, process.when_awake, self._resume, self._blocks)

    def _resume(self, blocks):
        if blocks == self._blocks and not self.process.is_dead:
            self._blocks += 1
            self.switch()


def current_thread():
    """None for the code that the clock runs directly, which never blocks."""
    return thread if isinstance(thread := getcurrent(), Thread) else None


class Process(Pausable):
    def __init__(self, clock):
        super().__init__()
        self.clock, self.scheduler, self.is_dead, self._threads = clock, getcurrent(), False, []

    def spawn(self, target):
        self._threads.append(thread := Thread(self, target))
        thread.wake()
        return thread

    def repeat(self, name, seconds, action):
        def repeat():
            while action():
                getcurrent().block(max(self.clock.now + seconds, self.clock.next_tick))

        self.spawn(repeat)

    def kill(self):
        self.is_dead = True
        for thread in self._threads:
            thread.throw()


class Worker(Executor):
    def __init__(self, process):
        self._tasks, self._is_idle, self._thread = collections.deque(), False, process.spawn(self._work)

    def submit(self, function, /, *arguments):
        self._tasks.append((future := _Future(), function, arguments))
        if self._is_idle:
            self._thread.wake()
        return future

    def _work(self):
        while True:
            while not self._tasks:
                self._is_idle = True
                self._thread.block()
            self._is_idle = False
            future, function, arguments = self._tasks.popleft()
            try:
                future.set_result(function(*arguments))
            except Exception as error:
                future.set_exception(error)


class _Future(Future):
    def result(self):
        if not self.done():
            thread = getcurrent()
            self.add_done_callback(lambda _: thread.wake())
            thread.block()
        return super().result(0)


class Lock(contextlib.AbstractContextManager):
    def __init__(self):
        self._is_held, self._waiting = False, []

    def __enter__(self):
        while self._is_held:
            self._waiting.append(getcurrent())
            getcurrent().block()
        self._is_held = True

    def __exit__(self, *_):
        self._is_held = False
        if self._waiting:
            self._waiting.pop(0).wake()
