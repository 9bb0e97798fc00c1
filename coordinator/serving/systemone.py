"""System One's request and response, beside the worker's."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

from pydantic import BaseModel, Field
from pydantic_core import from_json, to_json

from ...protocol import requests
from ...protocol.answers import Answer, omitted_if_null
from ...protocol.errors import InvalidRequest, TooLarge
from ...protocol.images import is_assets
from ...protocol.link import lines
from ...protocol.questions import MAX_LEVELS, MAX_OPTIONS
from ...protocol.replies import ModelAnswers, Optimization, Record, Timings, Usage
from ..api.calls import NOT_SCORING, encode
from ..supervision.settings import CoordinatorSettings
from .failures import Failure
from .names import MODEL, is_served, unknown

_OPINIONS = ("K", "U", "timings_ms", "optimization", "escalated")


class SystemOneResponse(Record):
    """Duo's answers, or the one model's under a single kind. The fields from `K` on come with `opinions`."""

    model: str = MODEL
    answers: dict[str, Answer]
    usage: Usage
    warnings: list[str] | None = omitted_if_null()
    K: ModelAnswers | None = omitted_if_null()
    U: ModelAnswers | None = omitted_if_null()
    timings_ms: Timings | None = omitted_if_null()
    optimization: Optimization | None = omitted_if_null()
    escalated: list[str] | None = omitted_if_null()


def response_body(reply: bytes, opinions: bool) -> bytes:
    """A `SystemOneResponse` from a `Scored` line. The worker has validated the answers, so they are only moved."""
    scored = from_json(reply)
    models = [scored[name] for name in ("K", "U") if scored[name]]
    usage = {name: sum(model["usage"][name] for model in models) for name in ("input_tokens", "output_tokens")}
    wanted = ("warnings", *_OPINIONS) if opinions else ("warnings",)
    more = {name: scored[name] for name in wanted if scored.get(name) is not None}
    return to_json({"model": MODEL, "answers": (scored["Duo"] or models[0])["answers"], "usage": usage, **more})


class ModelCard(Record):
    name: str
    description: str
    release_date: str


class OpenAIModel(Record):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = MODEL
    # As in vLLM: the checkpoint, by which tools find its tokenizer.
    root: str


class Models(Record):
    models: list[ModelCard]
    object: Literal["list"] = "list"
    data: list[OpenAIModel]


class Cause(Record):
    error_type: str
    message: str


class Mistake(Record):
    loc: list[str]
    msg: str
    type: str


class Problem(Record):
    detail: str | Cause | list[Mistake]


class _HttpFields(BaseModel):
    model: str = Field(default=MODEL, description="A name that /v1/models lists, or any that starts with `jev-`.")
    opinions: bool = Field(default=False, description="Also return K's and U's answers, timings and patches.")


class Asset(BaseModel):
    type: Literal["image"] = "image"
    data_base64: str = Field(default="", description="The file. In a multipart body, `part` names it instead.")


class _ImageFields(BaseModel):
    images: list[str] = Field(default=[], description="Data URLs or base64. They go at the start of the user's turn.")
    assets: dict[str, Asset] = Field(
        default={}, description="Images by the placeholders that stand for them in the text."
    )


def request_schema() -> tuple[dict[str, Any], dict[str, Any]]:
    """The body's JSON schema, and the components that it refers to. It is the worker's request, so cannot drift."""
    schema = requests.Request.model_json_schema(ref_template="#/components/schemas/{model}")
    components = schema.pop("$defs")
    for name, bounds in (("Choice", {"minProperties": 1, "maxProperties": MAX_OPTIONS}), ("Score", {"minItems": 1})):
        components[name]["properties"]["criteria"] |= bounds
    components["Score"]["properties"]["criteria"]["maxItems"] = MAX_LEVELS
    for name in ("Noul", "Choice", "Score"):
        components[name].setdefault("required", []).append("type")
    offered = {"id", "state", "questions", *(name for name in schema["properties"] if name.startswith("_"))}
    fields = {name: field for name, field in schema["properties"].items() if name in offered}
    fields |= _HttpFields.model_json_schema()["properties"]
    images = _ImageFields.model_json_schema(ref_template="#/components/schemas/{model}")
    fields, components = fields | images["properties"], components | images["$defs"]
    del fields["_speculate"], fields["_stream"], fields["state"]["default"], components["Message"]
    fields["questions"]["minProperties"] = 1
    fields["_kind"] = {"type": "string", "enum": [kind for kind in get_args(requests.Kind) if kind not in NOT_SCORING]}
    example = {
        "state": "I was charged twice.",
        "questions": {"bill": {"type": "noul", "instructions": "Is it billing?"}},
    }
    changes = {"title": "SystemOneRequest", "properties": fields, "required": ["state", "questions"]}
    return schema | changes | {"examples": [example]}, components


def read_request(body: bytes, settings: CoordinatorSettings, refused: Sequence[str] = NOT_SCORING) -> dict[str, Any]:
    """The decoded body, which the worker can take as it is."""
    fields: dict[str, Any] = {}
    try:
        fields = lines.decode(body, settings)
        if fields.get("_kind") in refused:
            raise Failure.malformed(
                ["_kind"], "only kinds that score are served here; the others have their own routes, or ZMQ"
            )
        _refuse_what_is_not_offered(fields)
        requests.validate(fields, settings)
    except TooLarge as error:
        raise Failure(400, str(error)) from None
    except InvalidRequest as error:
        raise _malformed(str(error), fields) from None
    if not isinstance(fields.get("opinions", False), bool):
        raise Failure.malformed(["opinions"], "must be true or false")
    if not isinstance(model := fields.get("model", MODEL), str):
        raise Failure.malformed(["model"], "must be a string")
    if not is_served(model, settings):
        raise Failure.typed(400, "api_usage_error", unknown(model))
    return fields


def read_explain(body: bytes, settings: CoordinatorSettings) -> tuple[bytes, dict[str, Any]]:
    """The line that asks for the prompts of a System One request, and that line's fields."""
    fields = read_request(body, settings, [kind for kind in NOT_SCORING if kind != "explain"]) | {"_kind": "explain"}
    return encode(fields), fields


def _refuse_what_is_not_offered(fields: dict[str, Any]) -> None:
    """System One calls these well formed, and answers them with 400."""
    if fields.get("assets") and not is_assets(fields["assets"]):
        raise Failure(400, "assets: it holds no images; each needs a type, and data_base64 or a part")
    questions = fields.get("questions")
    for name, question in questions.items() if isinstance(questions, dict) else ():
        match question:
            case {"type": "box"}:
                raise Failure(400, f"question {name!r}: box questions about images are not supported")
            case {"type": "choice", "criteria": dict(options)} if len(options) > MAX_OPTIONS:
                raise Failure(400, f"question {name!r} has {len(options)} options; the most is {MAX_OPTIONS}")
            case {"type": "score", "criteria": list(levels)} if len(levels) > MAX_LEVELS:
                raise Failure(400, f"question {name!r} has {len(levels)} levels; the most is {MAX_LEVELS}")


def _malformed(message: str, fields: dict[str, Any]) -> Failure:
    """Splits `questions.team.criteria: cause` into FastAPI's location and message."""
    where, _, cause = message.partition(": ")
    root, _, rest = where.partition(".")
    if not cause or root not in {"state", "questions", *fields}:
        return Failure.malformed([], message)
    path = [root]
    if isinstance(inner := fields.get(root), dict):
        # A question's id may itself hold dots.
        names = [name for name in inner if name and f"{rest}.".startswith(f"{name}.")]
        if name := max(names, key=len, default=""):
            path, rest = [root, name], rest[len(name) + 1 :]
    return Failure.malformed(path + (rest.split(".") if rest else []), cause)
