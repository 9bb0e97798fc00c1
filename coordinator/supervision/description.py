"""What a run must know of the models that answer it. A service sends this in reply to `describe`."""

from typing import Self

from ...protocol.calibration import Calibration
from ...protocol.provenance import Provenance
from ...protocol.replies import Record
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
