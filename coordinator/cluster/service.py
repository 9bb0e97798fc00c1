"""The HTTP API on Ray Serve. Each replica runs the whole app over its own worker; an ingress picks one by the state."""

import asyncio
import hashlib
import logging
import secrets
import signal
import sys
import threading
from collections.abc import AsyncIterator, Sequence
from typing import Any

import orjson
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Message

from ...protocol.errors import DuoscoreError, StartupError
from ...protocol.images import has_images
from ...protocol.link.lines import decode
from ..api.calls import encode
from ..serving.app import CALLER_LEFT, create_app
from ..serving.bodies import Bodies, Exchange
from ..serving.callers import api_keys, caller_of, tracing_headers
from ..serving.failures import Failure
from ..serving.metrics import Metrics
from ..serving.routes import problem_shape
from ..serving.serve import listen, url_of
from ..supervision.isolation import fetch_models
from ..supervision.settings import CoordinatorSettings
from ..supervision.supervisor import Supervisor
from .connection import Placement, connected, keep_replica_private, portable

NAME = "duoscore"

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_SCOPE = ("type", "http_version", "method", "scheme", "path", "raw_path", "query_string", "headers", "client", "server")


class Replica:
    async def __init__(self, settings: CoordinatorSettings, keys: Sequence[str]) -> None:  # pyright: ignore
        keep_replica_private()
        await asyncio.to_thread(fetch_models, settings)
        self._supervisor = Supervisor(settings)
        self._app = create_app(self._supervisor, Metrics(self._supervisor), keys)
        await self._supervisor.started()

    async def check_health(self) -> None:
        """The supervisor replaces a worker. Once it has given up, Serve replaces the replica."""
        if self._supervisor.life.done():
            self._supervisor.life.result()

    async def answer(self, scope: dict[str, Any], body: bytes) -> AsyncIterator[Message]:
        """The app's ASGI messages, as it sends them."""
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        outgoing: asyncio.Queue[Message | None] = asyncio.Queue(1)
        incoming.put_nowait({"type": "http.request", "body": body})

        async def run() -> None:
            try:
                await self._app(scope, incoming.get, outgoing.put)
            except Exception:
                logging.getLogger("ray.serve").exception("the app failed")
            await outgoing.put(None)

        running = asyncio.create_task(run())
        try:
            while message := await outgoing.get():
                yield message
        finally:
            running.cancel()  # If the caller has left, this drops its work.

    async def __del__(self) -> None:
        if supervisor := getattr(self, "_supervisor", None):
            await supervisor.stop(drain=False)


class Ingress:
    """Checks the key and the body's size. Any other bad request goes to a replica, which says what is wrong."""

    def __init__(self, replicas: Any, settings: CoordinatorSettings, keys: Sequence[str]) -> None:
        keep_replica_private()
        self._replicas, self._bodies, self._keys = replicas, Bodies(settings), keys

    async def __call__(self, request: Request) -> Response:
        try:
            with Exchange(self._bodies, request, caller_of(request.scope, self._keys)) as exchange:
                return await self._forward(exchange)
        except Failure as failure:
            response = failure.response(problem_shape(request.url.path))
            response.raw_headers += tracing_headers(request.scope)
            return response
        except ClientDisconnect:
            return Response(status_code=CALLER_LEFT)

    async def _forward(self, exchange: Exchange) -> Response:
        request, body = exchange.request, await exchange.receive()
        if not body and request.method == "POST" and "upgrade" in request.headers:
            cause = "Ray Serve drops the body of a request with an Upgrade header; set the client to HTTP/1.1"
            raise Failure(400, cause)
        key = await exchange.parse(body, routing_key) if body else None
        # Counters from another replica each time would seem to jump.
        key = key or ("metrics" if request.url.path == "/metrics" else secrets.token_hex(8))
        scope = {name: request.scope[name] for name in _SCOPE if name in request.scope}
        messages = self._replicas.options(stream=True, session_id=key).answer.remote(scope, body)
        try:
            start, first = await anext(messages), await anext(messages)
        except (RayError, RayServeException, StopAsyncIteration):
            raise Failure(503, "the replica that had this request was lost", "worker_lost") from None

        async def chunks() -> AsyncIterator[bytes]:
            try:
                yield first.get("body", b"")
                async for message in messages:
                    yield message.get("body", b"")
            finally:
                messages.cancel()

        response = StreamingResponse(chunks()) if first.get("more_body") else Response(first.get("body"))
        response.status_code, response.raw_headers = start["status"], list(start["headers"])
        return response


def routing_key(body: bytes, settings: CoordinatorSettings) -> str | None:
    """Equal for equal states or rerank queries, whatever the questions, the spacing and the compression."""
    try:
        fields = decode(body, settings)
        state = fields.get("state", fields.get("query"))
        shown = {"state": state} | (
            {name: fields.get(name) for name in ("images", "assets")} if has_images(fields) else {}
        )
        return None if state is None else hashlib.blake2b(encode(shown), digest_size=8).hexdigest()
    except DuoscoreError:
        return None


def application(settings: CoordinatorSettings, placement: Placement, keys: Sequence[str]) -> serve.Application:
    # With room for more than its queue, a full replica says 429 itself, and a state stays with its cache.
    room = 2 * settings.max_queue + 16
    quiet = {"enable_access_log": False}
    replicas: Any = serve.deployment(
        num_replicas=placement.workers,
        ray_actor_options=placement.actor_options(),
        max_ongoing_requests=room,
        max_constructor_retry_count=1,
        graceful_shutdown_timeout_s=settings.drain_timeout_s,
        request_router_config={"request_router_class": _ROUTER},
        logging_config=quiet,
    )(Replica)
    ingress: Any = serve.deployment(
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=room * placement.workers,
        graceful_shutdown_timeout_s=settings.drain_timeout_s,
        logging_config=quiet,
    )(Ingress)
    return ingress.bind(replicas.bind(settings, keys), settings, keys)


def build(options: dict[str, Any]) -> serve.Application:
    """For Serve's config files, which may be read where no cluster can be asked for its GPUs."""
    options = dict(options)
    workers, cpus = int(options.pop("workers", 1)), int(options.pop("cpus", 1))
    settings = portable(CoordinatorSettings.of(**options))
    placement = Placement(workers, cpus, num_gpus=int(settings.device != "cpu"))
    return application(settings, placement, api_keys())


def run(
    settings: CoordinatorSettings, address: str, workers: int | None, http: str, keys: Sequence[str], insecure: bool
) -> None:
    """`duoscore serve --ray`. Returns after a signal, once the application is gone."""
    with listen(http, guarded=bool(keys) or insecure) as listener:
        url, (host, port) = url_of(listener), listener.getsockname()[:2]
    with connected(address):
        app = application(portable(settings), Placement.of(settings, workers), keys)
        if serve.status().applications:
            raise StartupError(
                "Ray Serve is in use on this cluster; add duoscore.coordinator.cluster.service:build to it"
            )
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        try:
            serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port})
            serve.run(app, name=NAME)
            print(orjson.dumps({"http": url, "zmq": None}).decode(), file=sys.__stdout__, flush=True)
            threading.Event().wait()
        except KeyboardInterrupt:
            pass
        except (RuntimeError, RayError, RayServeException) as error:
            raise StartupError(_cause(error)) from None
        finally:
            if serve.status().applications.keys() <= {NAME}:
                serve.shutdown()
            else:
                serve.delete(NAME)


def _cause(error: Exception) -> str:
    """Why a replica did not start is only in its deployment's status, as the text of a traceback."""
    status = serve.status().applications.get(NAME)
    for deployment in status.deployments.values() if status else ():
        _, ours, sentence = deployment.message.rpartition("StartupError: ")
        if ours:
            return sentence.partition("\n")[0]
    return f"Ray Serve failed: {error}"
