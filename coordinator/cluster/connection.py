"""Reaching a Ray cluster, or starting a private one, and sharing it out among workers."""

import importlib
import logging
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from typing import Any
from unittest import mock

from ...protocol.errors import StartupError
from ...protocol.provenance import absolute
from ...protocol.settings import Settings
from ..supervision.settings import CoordinatorSettings

LOCAL = "local"

# Ray reads these when it is imported.
PRIVATE_ENVIRONMENT = {
    # Despite its name it holds on Linux too: Ray binds loopback, and asks no route to 8.8.8.8 for its own address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Other users of the machine can reach loopback.
    "RAY_AUTH_MODE": "token",
}
_MODEL_VARIABLES = ("REAX_PART_G", "REAX_PART_Q")


def load_ray(address: str) -> None:
    if address == LOCAL:
        os.environ.update(PRIVATE_ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))
    try:
        importlib.import_module("ray")
    except ImportError:
        raise StartupError("--ray needs Ray: pip install 'duoscore[ray]'") from None


def without_dashboard() -> AbstractContextManager[Any]:
    """While it lasts, a head node starts no dashboard process.

    With the dashboard and usage statistics both off, Ray still starts that process, which then asks three clouds'
    metadata services where it runs. No option stops that.
    """
    return mock.patch("ray._private.node.Node.start_api_server")


def keep_replica_private() -> None:
    """Each of Serve's replicas opens a gRPC port on every interface, even in a cluster that is on loopback."""
    from ray.serve._private import replica
    from ray.util import get_node_ip_address

    if (bind := getattr(replica, "add_port_to_grpc_server", None)) and get_node_ip_address() == "127.0.0.1":
        mock.patch.object(replica, "add_port_to_grpc_server", lambda server, _: bind(server, "127.0.0.1:0")).start()


@contextmanager
def connected(address: str) -> Iterator[None]:
    import ray

    if "://" in address:
        raise StartupError("--ray takes the head's HOST:PORT, or auto, and must run on one of the cluster's machines")
    options: dict[str, Any] = {"include_dashboard": False} if address == LOCAL else {}
    variables = {name: absolute(os.environ[name]) for name in _MODEL_VARIABLES if os.environ.get(name)}
    variables |= {name: os.environ[name] for name in ["DUO_ISOLATED"] if name in os.environ}
    if variables:
        options["runtime_env"] = {"env_vars": variables}
    try:
        with without_dashboard() if address == LOCAL else nullcontext():
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except Exception as error:  # Ray raises its own errors, gRPC's and the system's.
        raise StartupError(f"cannot use Ray ({address}): {str(error).strip().partition(chr(10))[0]}") from None
    # Ray prints news of lost nodes and actors, which must not land among results on stdout.
    with redirect_stdout(sys.stderr):
        try:
            yield
        finally:
            ray.shutdown()


@dataclass(frozen=True)
class Placement:
    """How many workers there are, and what each reserves."""

    workers: int
    num_cpus: int
    num_gpus: int

    def actor_options(self) -> dict[str, Any]:
        return {"num_cpus": self.num_cpus, "num_gpus": self.num_gpus}

    @classmethod
    def on(cls, nodes: list[dict[str, float]], device: str | None, workers: int | None) -> "Placement":
        """`nodes` are each node's resources."""
        gpus = 0 if device == "cpu" else sum(int(node.get("GPU", 0)) for node in nodes)
        if device not in (None, "cpu", "cuda"):
            raise StartupError("--device: under --ray it is cuda or cpu, since Ray gives each worker its GPU")
        if gpus or device == "cuda":
            if (workers or 1) > gpus:
                raise StartupError(f"each worker needs a GPU, and the cluster has {gpus} for {workers or 1}")
            return cls(workers or gpus, 0, 1)
        cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
        workers = workers or len(cores) or 1
        # Ray sets a worker's threads to its cores, so each gets as many as lets them all fit.
        fitting = (n for n in range(max(cores, default=0), 0, -1) if sum(has // n for has in cores) >= workers)
        return cls(workers, next(fitting, 0), 0)

    @classmethod
    def of(cls, settings: CoordinatorSettings, workers: int | None) -> "Placement":
        import ray

        return cls.on([node["Resources"] for node in ray.nodes() if node["Alive"]], settings.device, workers)


def portable(settings: CoordinatorSettings) -> CoordinatorSettings:
    """The same settings for a process in another folder."""
    names = [name for name in Settings.model_fields if name.endswith(("_adapter", "_template"))]
    paths = settings.model_dump(include={"target", "scorer", "calibration", *names}) | {"drafter": settings.draft_model}
    resolved = {name: absolute(path) for name, path in paths.items() if path}
    if settings.tokenizer:
        resolved["tokenizer"] = ",".join(dict.fromkeys(absolute(model.tokenizer or "") for model in settings.models()))
    return settings.model_copy(update=resolved)
