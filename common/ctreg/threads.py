"""Concurrent execution of independent jobs in two worker threads.

Much of a job is small tensors, SciPy or compression, which use one core. Two concurrent jobs with half the torch
threads each therefore finish sooner than two sequential jobs with all of them.
"""

from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from threading import Lock, RLock
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import torch

_locks: WeakValueDictionary[tuple[int, Hashable], RLock] = WeakValueDictionary()
_lock_registry_lock = Lock()


def _initialize_worker(thread_count: int) -> None:
    torch.get_num_threads()  # Otherwise this thread's first torch call would reset its count.
    torch.set_num_threads(thread_count)


def map_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], force_workers: bool = False
) -> list[Result]:
    """Apply `function` to each item in two worker threads, without gradients.

    Args:
        function: if several calls raise, the exception of the earliest item propagates.
        items: the arguments; the results have the same order.
        force_workers: use the workers even with one torch thread, for calls that wait for a disk or a GPU. Otherwise
            one torch thread runs the calls sequentially.
    """
    thread_count = torch.get_num_threads()
    item_list = list(items)
    function = torch.no_grad()(function)
    if len(item_list) < 2 or (thread_count < 2 and not force_workers):
        return list(map(function, item_list))
    try:
        with ThreadPoolExecutor(2, initializer=_initialize_worker, initargs=(max(thread_count // 2, 1),)) as pool:
            return list(pool.map(function, item_list))
    finally:
        torch.set_num_threads(thread_count)  # The workers also changed the default count of new threads.


def run_parallel(*jobs: Callable[[], Any]) -> list[Any]:
    """Run `jobs` as `map_parallel` does, and return their results in order. Pass the longest job first."""
    return map_parallel(lambda job: job(), jobs)


def compute_once[Result](cache: dict, key: Hashable, compute: Callable[[], Result]) -> Result:
    """Return `cache[key]`, and compute it if it is missing. Concurrent callers wait for that computation.

    Args:
        cache: the dictionary that stores the value.
        key: the key of the value.
        compute: called without arguments on a cache miss.
    """
    with _lock_registry_lock:
        lock = _locks.setdefault((id(cache), key), RLock())
    with lock:
        if key not in cache:
            cache[key] = compute()
        return cache[key]


if TYPE_CHECKING:
    locked_cached_property = cached_property
else:

    class locked_cached_property(cached_property):
        """A `cached_property` that concurrent threads compute only once. Python's has no lock."""

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            return compute_once(vars(instance), self.attrname, lambda: self.func(instance))
