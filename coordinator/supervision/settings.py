"""How a coordinator keeps its worker. Each field is an option of the commands that start one."""

from typing import Literal, Self

from pydantic import Field, model_validator

from ...protocol.settings import Limits, Settings


class CoordinatorSettings(Settings):
    transport: Literal["pipes", "zmq"] = Field(default="pipes", description="How the worker is reached.")
    retry: bool = Field(default=True, description="Try the requests of a lost worker once more, each alone.")
    max_restarts: int = Field(
        default=5, ge=0, description="Give up once this many new workers in a row fail to start, or die idle."
    )
    start_timeout_s: float = Field(default=1800, gt=0, description="The longest that loading may take.")
    freeze_timeout_s: float = Field(default=20, gt=0, description="Replace a worker that ignores pings for so long.")
    stall_timeout_s: float | None = Field(
        default=None, gt=0, description="Replace a worker whose pass takes so long. Default: 300, on the CPU 3600."
    )
    served_model_name: str | None = Field(
        default=None, description="More names that serve accepts as `model` over HTTP, with commas between them."
    )
    drain_timeout_s: float = Field(
        default=30, ge=0, description="How long SIGTERM makes serve wait for accepted requests."
    )


class RunSettings(CoordinatorSettings):
    """Of a command that scores a file: with a worker of its own, or through a running service."""

    server: str | None = Field(
        default=None, description="Load nothing, and use `duoscore serve --zmq` at this endpoint: tcp://HOST:PORT."
    )
    curve_keys: str | None = Field(
        default=None, description="With --server: a folder with server.key and client.key_secret."
    )

    @model_validator(mode="after")
    def _check_server(self) -> Self:
        if self.server is None:
            if self.curve_keys:
                raise ValueError("--curve-keys needs --server")
            return self
        if not self.server.startswith(("tcp://", "ipc://")):
            raise ValueError("--server takes the endpoint of `duoscore serve --zmq`, such as tcp://127.0.0.1:5555")
        own = {"server", "curve_keys", "log_level", *Limits.model_fields} - {"max_tokens"}
        if name := next(iter(self.model_dump(exclude=own, exclude_defaults=True)), None):
            flag = "--force-opt (or DUO_FORCE_OPT)" if name == "force_opt" else f"--{name.replace('_', '-')}"
            raise ValueError(f"{flag} has no effect with --server; leave it out here, and give it to `duoscore serve`")
        return self


def server_of(settings: Settings) -> str | None:
    return settings.server if isinstance(settings, RunSettings) else None
