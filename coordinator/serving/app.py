"""The routes."""

import asyncio
import datetime
from collections.abc import Awaitable, Callable
from pathlib import PurePath
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from ...protocol.link.frames import error_of
from ...protocol.replies import Explained, Ready, Record, Weighed
from ..supervision.settings import CoordinatorSettings
from ..supervision.supervisor import Supervisor
from . import routes
from .bodies import Bodies
from .callers import client_of, gated, unless_caller_leaves
from .chat import ChatRequest, GenerationRequest
from .choices import Completion
from .classify import ClassifyRequest, ClassifyResponse
from .completions import complete
from .failures import Failure, OpenAIProblem
from .likelihood import LikelihoodRequest
from .metrics import Metrics
from .names import MODEL, added_names
from .rerank import RerankRequest, RerankResponse
from .systemone import (
    ModelCard,
    Models,
    OpenAIModel,
    Problem,
    SystemOneResponse,
    read_explain,
    read_request,
    request_schema,
    response_body,
)
from .text import TextRequest
from .translation import Body

T = TypeVar("T")

# A larger body is parsed in a thread, so that other callers and the watchdog go on.
_INLINE_BYTES = 2**16
_CALLER_LEFT = 499

Handler = Callable[[Request], Awaitable[Response]]


class Health(Record):
    alive: bool = True


def _problems(*statuses: int, model: type[Record] = Problem) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": model} for status in statuses}


def _body(schema: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _json(content: bytes) -> Response:
    return Response(content, media_type="application/json")


async def _answer(reply: asyncio.Future[bytes], request: Request) -> bytes:
    """The worker's line. An error line raises its `Failure`."""
    line = await unless_caller_leaves(reply, request)
    if error := error_of(line):
        raise Failure.of(error)
    return line


def create_app(supervisor: Supervisor, metrics: Metrics, api_key: str | None) -> ASGIApp:
    app = FastAPI(title="duoscore", version="1", redoc_url=None)
    settings, bodies = supervisor.settings, Bodies(supervisor.settings)
    parser = asyncio.Lock()
    body_schema, components = request_schema()
    guarded = {"security": [{"key": []}]} if api_key else {}
    pair = " and ".join(PurePath(model.name).name for model in settings.models())
    loaded = datetime.datetime.now()

    def worker() -> Ready:
        if not supervisor.worker or supervisor.backlog.refusal:
            raise Failure.typed(503, "not_ready", str(supervisor.backlog.refusal or "the worker is loading"))
        return supervisor.worker

    async def parse(read: Callable[[bytes, CoordinatorSettings], T], body: bytes) -> T:
        if len(body) <= _INLINE_BYTES:
            return read(body, settings)
        async with parser:
            return await asyncio.to_thread(read, body, settings)

    @app.exception_handler(Failure)
    async def _(request: Request, failure: Failure) -> Response:
        return failure.response(request.url.path)

    direct: dict[str, Handler] = {}

    def post(*paths: str, takes: type[Body] | None = None, gives: type[Record]) -> Callable[[Handler], None]:
        """Declares a route to the models. Without `takes`, its body and its errors are System One's.

        Each handler reads its own body: FastAPI's reader knows neither zstd nor a size limit, and lets NaN through.
        """
        schema, responses = body_schema, _problems(400, 401, 408, 413, 415, 422, 429, 503, 504)
        if takes:
            schema, more = takes.openapi()
            components.update(more)
            responses = _problems(400, 401, 404, 408, 413, 415, 429, 503, 504, model=OpenAIProblem)
        if takes and issubclass(takes, GenerationRequest):
            responses[200] = {"content": {"text/event-stream": {}}}

        def declare(handler: Handler) -> None:
            for path in paths:
                app.post(path, response_model=gives, responses=responses, openapi_extra=_body(schema) | guarded)(
                    handler
                )
                direct[path] = handler

        return declare

    def submit(front: str, line: bytes, fields: dict[str, Any], request: Request) -> asyncio.Future[bytes]:
        worker()
        return metrics.track(front, supervisor.backlog.submit(line, fields, client=client_of(request)))

    async def translated(
        front: str, takes: type[RerankRequest | ClassifyRequest | LikelihoodRequest], request: Request
    ) -> Response:
        async with bodies.read(request) as body:
            call = await parse(takes.read, body)
        del body
        line = await _answer(submit(front, call.lines[0], call.steering, request), request)
        return _json(call.body.response(line).line())

    async def generated(takes: type[GenerationRequest], request: Request) -> Response:
        async with bodies.read(request) as body:
            call = await parse(takes.read, body)
        del body
        worker()
        return await complete(call, request, supervisor, metrics)

    @post(routes.SYSTEM_ONE, gives=SystemOneResponse)
    async def system_one(request: Request) -> Response:
        """Answers questions about a state."""
        async with bodies.read(request) as body:
            fields = await parse(read_request, body)
        reply = submit("http", body, fields, request)
        opinions = fields.get("opinions", False)
        del fields  # Decoded, a body can take many times the bytes that the queue counts.
        return _json(response_body(await _answer(reply, request), opinions))

    @post(routes.EXPLAIN, gives=Explained)
    async def explain(request: Request) -> Response:
        """The prompts that the models would see for this System One request. No model runs."""
        async with bodies.read(request) as body:
            reply = submit("http", *await parse(read_explain, body), request)
        del body
        return _json(await _answer(reply, request))

    @post(routes.CHAT, takes=ChatRequest, gives=Completion)
    async def chat_completions(request: Request) -> Response:
        """K's reply to a chat, as OpenAI's API gives it."""
        return await generated(ChatRequest, request)

    @post(routes.COMPLETIONS, takes=TextRequest, gives=Completion)
    async def completions(request: Request) -> Response:
        """K's continuation of each prompt, as OpenAI's API gives it."""
        return await generated(TextRequest, request)

    @post(routes.LIKELIHOOD, takes=LikelihoodRequest, gives=Weighed)
    async def loglikelihood(request: Request) -> Response:
        """Each model's log-probability of each continuation of a text, token ids or a chat."""
        return await translated("loglikelihood", LikelihoodRequest, request)

    @post(*routes.RERANK, takes=RerankRequest, gives=RerankResponse)
    async def rerank(request: Request) -> Response:
        """Duo's ranking of documents by their relevance to a query, as Cohere's API gives it."""
        return await translated("rerank", RerankRequest, request)

    @post(routes.CLASSIFY, takes=ClassifyRequest, gives=ClassifyResponse)
    async def classify(request: Request) -> Response:
        """K's label for each text or chat, as vLLM's API gives it."""
        return await translated("classify", ClassifyRequest, request)

    @app.get("/v1/models", responses=_problems(401), openapi_extra=guarded)
    async def models() -> Models:
        """The names that `model` takes: `models` for System One's clients, and `data` for OpenAI's."""
        names, target = list(dict.fromkeys([MODEL, *added_names(settings)])), settings.models()[0].name
        cards = dict.fromkeys([*names, "jev-latest"])
        return Models(
            models=[ModelCard(name=name, description=pair, release_date=f"{loaded:%F}") for name in cards],
            data=[OpenAIModel(id=name, created=int(loaded.timestamp()), root=target) for name in names],
        )

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Health:
        """The coordinator lives."""
        return Health()

    @app.head("/ready", include_in_schema=False)
    @app.get("/ready", responses=_problems(503))
    async def ready() -> Ready:
        """A worker answers. The body is its ready line."""
        return worker()

    @app.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def prometheus() -> Response:
        """Prometheus metrics."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    schema = app.openapi()
    schema["components"]["schemas"] |= components
    schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        """The models' routes need none of FastAPI's layers, so they do not pay for them."""
        if not (scope["method"] == "POST" and (handler := direct.get(scope["path"]))):
            return await app(scope, receive, send)
        try:
            response = await handler(Request(scope, receive))
        except Failure as failure:
            response = failure.response(scope["path"])
        except ClientDisconnect:
            response = Response(status_code=_CALLER_LEFT)
        await response(scope, receive, send)

    return gated(route, metrics, api_key)
