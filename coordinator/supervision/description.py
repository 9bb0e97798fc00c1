"""What a run must know of the models that answer it. A service sends this in reply to `describe`."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from ...protocol.calibration import Calibration
from ...protocol.provenance import Provenance
from ...protocol.replies import Ready, Record
from ...protocol.settings import Settings


class Description(Record):
    provenance: Provenance
    # The rest lets a run turn stored answers into the replies that the worker would give.
    calibration: Calibration | None = None
    force_opt: str | None = None
    max_tokens: int | None = None
    reax: bool = False

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """No worker has confirmed its provenance yet."""
        return cls(
            provenance=Provenance.of(settings),
            calibration=Calibration.load(settings.calibration) if settings.calibration else None,
            **{name: getattr(settings, name) for name in ("force_opt", "max_tokens", "reax")},
        )

    def with_provenance(self, provenance: Provenance) -> Self:
        return self.model_copy(update={"provenance": provenance})


def describing(settings: Settings) -> Callable[[Ready], Description]:
    """Hashes the models' files on a thread while a worker loads them, since they may be replaced once it has.

    The function that it returns waits for that thread.
    """
    thread = ThreadPoolExecutor(1)
    hashed = thread.submit(Description.of, settings)
    thread.shutdown(wait=False)
    return lambda ready: hashed.result().with_provenance(hashed.result().provenance.confirmed(ready.k, ready.u))
