"""Compiles Triton kernels on all cores, where each would otherwise compile at its first launch, one after another."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any
from unittest.mock import patch


@contextmanager
def compiling_only() -> Iterator[None]:
    """Within it, a launch on this thread only starts its kernel's compilation, and its outputs stay uninitialized.

    Errors are ignored. The checks that follow meet them again, and choose a fallback.
    """
    from triton import AsyncCompileMode, JITFunction, runtime

    run, thread, kernels = JITFunction.run, threading.get_ident(), dict[int, Any]()

    def compile(self: Any, *arguments: Any, warmup: bool, **options: Any) -> Any:
        kernel = run(self, *arguments, warmup=warmup or threading.get_ident() == thread, **options)
        return kernels.setdefault(id(kernel), kernel)

    def build_launcher(kernel: Any) -> None:
        """Triton 3.6 compiles it from C. It is only cached here, since threads can be handed each other's."""
        runtime.driver.active.launcher_cls(kernel.result().src, kernel.result().metadata)  # pyright: ignore

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        with AsyncCompileMode(pool, ignore_errors=True), patch.object(JITFunction, "run", compile), suppress(Exception):
            yield
        for kernel in kernels.values():
            pool.submit(build_launcher, kernel)
