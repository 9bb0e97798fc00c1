"""Sharing what is scarce among callers: first among keys, then among a key's addresses, then among connections."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

T = TypeVar("T")

# A key, an address and perhaps a connection. A false key stands for none. A program that owns its worker is `()`.
Caller = tuple[Hashable, ...]

# Each level of a caller must leave free one part in this many of what that level holds.
_RESERVE = 64


class Quota:
    """A number of requests or bytes. A lone caller may hold nearly all, and busy callers tend to equal shares.

    The more a caller holds, the more it must leave free. So only callers who hold little can take the last of it.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity, self._held = capacity, dict[Caller, int]()
        self.used = 0

    def admits(self, caller: Caller, amount: int = 1) -> bool:
        if not self.used:
            return True
        reserve = sum(self._held.get(caller[: level + 1], 0) for level, name in enumerate(caller) if name) / _RESERVE
        return self.used + amount + reserve <= self._capacity

    def add(self, caller: Caller, amount: int = 1) -> None:
        """A negative amount gives back."""
        self.used += amount
        for level in range(len(caller)):
            if held := self._held.pop(group := caller[: level + 1], 0) + amount:
                self._held[group] = held


class Turns(Generic[T]):
    """A queue in which callers take turns, and each caller's items keep their order."""

    def __init__(self) -> None:
        self._own, self._groups, self._length = deque[T](), dict[Hashable, Turns[T]](), 0

    def __len__(self) -> int:
        return self._length

    def put(self, caller: Caller, item: T) -> None:
        self._length += 1
        if caller:
            (self._groups.get(caller[0]) or self._groups.setdefault(caller[0], Turns())).put(caller[1:], item)
        else:
            self._own.append(item)

    def pop(self) -> T:
        self._length -= 1
        if self._own:
            return self._own.popleft()
        group = self._groups.pop(name := next(iter(self._groups)))
        if len(group) > 1:
            self._groups[name] = group
        return group.pop()


class SharedThread:
    """One thread for slow parsing, on which callers take turns."""

    def __init__(self) -> None:
        self._executor, self._lock = ThreadPoolExecutor(1), threading.Lock()
        self._waiting = Turns[Callable[[], None]]()

    def submit(self, caller: Caller, work: Callable[[], T]) -> Future[T]:
        result = Future[T]()

        def run() -> None:
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(work())
                except Exception as error:
                    result.set_exception(error)

        with self._lock:
            self._waiting.put(caller, run)
        self._executor.submit(self._run_next)
        return result

    def close(self) -> None:
        """Returns once all its work is done."""
        self._executor.shutdown()

    def _run_next(self) -> None:
        with self._lock:
            run = self._waiting.pop()
        run()
