"""For one request: the keys of its answers, what to ask when some are missing, and the reply that they add up to.

A key is a digest of the state with its images, then a digest of all else that the answer depends on.
"""

import functools
import marshal
from array import array
from collections.abc import Mapping, Sequence, Set
from hashlib import blake2b
from typing import Any

from pydantic_core import from_json, to_json

from ...protocol import reax
from ...protocol.answer_options import answer_options
from ...protocol.answers import CONFIDENCES, Answer, Chunk, Confidence, answer
from ...protocol.combine import Combiner, Role
from ...protocol.errors import DuoscoreError, InvalidRequest
from ...protocol.provenance import ModelProvenance, Provenance
from ...protocol.questions import Noul
from ...protocol.replies import Optimization, Timings
from ...protocol.requests import REPEATED_QUESTION_BYTES, QuestionRequest, validate
from ...protocol.settings import Limits
from ...protocol.tags import AnyAnswer, TagNoul, asked_as
from ..supervision.description import Description
from .store import STATE_BYTES, Answers, Stored

Json = dict[str, Any]
# The requests to send, and the keys that their replies will answer.
Missing = tuple[Sequence[Json], Sequence[bytes]]

_QUESTION_BYTES, _SHORT_TEXT = 8, 2**12
# Their replies hold no text, and depend only on the request and the models.
_STORED_WHOLE = ("rerank", "classify", "embed", "loglikelihood")
_ROLES: dict[str, tuple[Role, ...]] = {"single_k": ("K",), "single_u": ("U",), "cascade": ("K", "U")}
# What a reply says of how it was computed, if nothing was.
NO_WORK: Json = {
    "timings_ms": Timings(K=None, U=None, Duo=0).model_dump(),
    "peak_bytes": None,
    "peak_reserved_bytes": None,
    "optimization": dict.fromkeys(Optimization.model_fields)
    | {"name": "stored", "patches": [], "miner_ba_patched_modules": 0, "compile_norm_modules": 0, "batch_requests": 1},
}
_NO_USAGE = {"input_tokens": 0, "output_tokens": 0}


class Plan:
    """For a request that has no keys, and is always asked: a generation, say, or one that the worker will refuse."""

    # Fields to add to each request that is sent.
    extra_fields: Mapping[str, Any] = {}

    def missing(self, request: Json, keys: list[bytes], found: Answers, coming: Set[bytes]) -> Missing:
        """Asks for what is neither `found` nor `coming`. If that is everything, it sends `request` itself."""
        return ((), ()) if keys and keys[0] in coming else ([request], keys)

    def answers(self, keys: list[bytes], reply: Json) -> Answers:
        """What to store of a reply."""
        return {}

    def reply(self, request: Json, keys: list[bytes], found: Answers, fresh: Sequence[Json] = ()) -> Json | None:
        """None if an answer is lacking. `fresh` are the replies that some of the answers have just come from."""
        return None


class WholePlan(Plan):
    """For a request without questions, whose reply is stored under one key."""

    def answers(self, keys: list[bytes], reply: Json) -> Answers:
        """Several keys are those of rows whose texts were embedded together."""
        kept = {name: value for name, value in reply.items() if name != "id" and name not in NO_WORK}
        if len(keys) == 1:
            return {keys[0]: (b"", to_json(kept))}
        warnings, answers = kept.pop("warnings", None), {}
        for key, result in zip(keys, reply["K"]["results"], strict=True):
            own = {"K": {"results": [result], "usage": {"input_tokens": result["tokens"], "output_tokens": 0}}}
            answers[key] = b"", to_json(kept | own | ({"warnings": warnings} if result.get("truncated") else {}))
        return answers

    def reply(self, request: Json, keys: list[bytes], found: Answers, fresh: Sequence[Json] = ()) -> Json | None:
        if keys[0] not in found:
            return None
        figures = {name: (fresh[0] if fresh else NO_WORK)[name] for name in ("timings_ms", "optimization")}
        return {"status": "ok", "id": request.get("id"), **from_json(found[keys[0]][1] or b""), **figures}


class QuestionPlan(Plan):
    """For all requests with the same questions and options. There is a key for each model and question."""

    def __init__(self, request: QuestionRequest, described: Description) -> None:
        provenance = described.provenance
        self._kind = request.kind or ("cascade" if provenance.drafter else "concurrent")
        roles = _ROLES.get(self._kind, tuple(provenance.models))
        if self._kind == "explain" or request.uncalibrated or not provenance.models.keys() >= set(roles):
            raise InvalidRequest("its reply cannot be built from stored answers")
        # With a noul for each tag.
        self._questions = request.questions
        self._models: dict[Role, ModelProvenance] = {role: provenance.models[role] for role in roles}
        self._confidences: dict[Role, Confidence | None] = {
            role: CONFIDENCES.get(model.confidence or "") for role, model in self._models.items()
        }
        self._combiner = Combiner(request, described.calibration, self._confidences)
        self._name = reax.MODEL if described.reax else "+".join(model.name for model in provenance.models.values())
        # Each key's model and question, in the order of the keys.
        self._slots: list[tuple[Role, str]] = [(role, name) for role in roles for name in request.questions]
        options = answer_options(request)
        self.endings = _endings(request, options, provenance, roles)
        said = {"calibrated": bool(described.calibration), "options": options}
        self._trailer = {name: value for name, value in said.items() if value}
        # One model's uncalibrated nouls are final as they are stored, which saves a quarter of a stored row's time.
        is_alone = self._kind == "concurrent" and len(roles) == 1 and not described.calibration
        self._is_plain = is_alone and all(type(question) is Noul for question in request.questions.values())
        has_tags = any(isinstance(question, TagNoul) for question in request.questions.values())
        self.extra_fields = {"_uncalibrated": True} if described.calibration or has_tags else {}

    def missing(self, request: Json, keys: list[bytes], found: Answers, coming: Set[bytes]) -> Missing:
        if found.keys().isdisjoint(keys) and coming.isdisjoint(keys):
            return [request], keys
        key_of: dict[tuple[str, str], bytes] = dict(zip(self._slots, keys, strict=True))
        open_slots = [slot for slot, key in key_of.items() if key not in found and key not in coming]
        lacking = {model: [name for role, name in open_slots if role == model] for model in self._models}
        if self._kind == "cascade":
            # K is needed only where U is unsure. Where U has yet to answer, the worker's own cascade finds that out.
            unsure = self._unsure(keys, found)
            asks = {"cascade": lacking["U"], "single_k": [name for name in lacking["K"] if name in unsure]}
        elif lacking.get("K") == lacking.get("U") or len(lacking) == 1:
            asks = {self._kind: next(iter(lacking.values()))}
        else:
            asks = {"single_k": lacking["K"], "single_u": lacking["U"]}
        requests, awaited = [], []
        for kind in filter(asks.get, asks):
            roles = _ROLES.get(kind, tuple(self._models))
            is_joint = any(self._models[role].depends_on == "request" for role in roles)
            names = list(self._questions) if is_joint else asks[kind]
            if kind == self._kind and len(names) == len(self._questions):
                return [request], [key for key in keys if key not in coming]
            questions = {name: self._questions[name].model_dump() for name in names}
            requests.append(request | {"_kind": kind, "questions": questions})
            awaited += [key_of[role, name] for role in roles for name in names]
        return requests, awaited

    def answers(self, keys: list[bytes], reply: Json) -> Answers:
        """Takes the field `uncalibrated` out of the reply, since the user has not asked for it."""
        own = reply.pop("uncalibrated", None) or {role: reply[role]["answers"] for role in self._models if reply[role]}
        return {
            key: _packed(given, "warnings" in reply and _warnings_for(role, name, reply["warnings"]))
            for (role, name), key in zip(self._slots, keys, strict=True)
            if (given := own.get(role, {}).get(name))
        }

    def reply(self, request: Json, keys: list[bytes], found: Answers, fresh: Sequence[Json] = ()) -> Json | None:
        needed, trailer = keys, self._trailer
        if self._kind == "cascade":
            escalated = self._unsure(keys, found)
            slots = zip(self._slots, keys, strict=True)
            needed = [key for (role, name), key in slots if role == "U" or name in escalated]
            found = {key: found[key] for key in needed if key in found}
            trailer = trailer | {"escalated": asked_as(self._questions, escalated)}
        if not all(map(found.__contains__, needed)):
            return None
        answers, warnings = self._final(keys, found)
        reply: Json = {"status": "ok", "id": request.get("id"), "K": None, "U": None, "Duo": None}
        for role, given in answers.items():
            if role == "Duo":
                reply[role] = {"model": self._name, "answers": given}
            else:
                usage = next((each[role]["usage"] for each in fresh if each[role]), _NO_USAGE) if fresh else _NO_USAGE
                reply[role] = {"answers": given, "usage": usage}
        reply |= {name: fresh[0][name] for name in NO_WORK} if fresh else NO_WORK
        reply |= trailer
        if warnings:
            reply["warnings"] = list(dict.fromkeys(warnings))
        return reply

    def _final(self, keys: list[bytes], found: Answers) -> tuple[dict[str, Json], list[str]]:
        """The answers of K, U and Duo as JSON, and their warnings."""
        if not self._is_plain:
            own, of_models = self._rebuilt(keys, found)
            answers, of_calibration = self._combiner.final(self._kind, own)
            return {role: _dumped(given) for role, given in answers.items()}, of_calibration + of_models
        nouls, warnings = {}, []
        for name, key in zip(self._questions, keys, strict=True):
            p, details = _unpacked(found[key], warnings)
            nouls[name] = {"type": "noul", "noul": p[0], **details}
        return {"K": nouls, "Duo": nouls.copy()}, warnings

    def _unsure(self, keys: list[bytes], found: Answers) -> list[str]:
        return self._combiner.unsure(self._rebuilt(keys, found)[0].get("U", {}))

    def _rebuilt(self, keys: list[bytes], found: Answers) -> tuple[dict[Role, dict[str, Answer]], list[str]]:
        """Each model's uncalibrated answers among those found, and their warnings."""
        answers, warnings = {}, []
        for (role, name), key in zip(self._slots, keys, strict=True):
            if stored := found.get(key):
                p, details = _unpacked(stored, warnings)
                confidence, mass = self._confidences[role], details.get("label_mass")
                given = answer(self._questions[name], p, confidence=confidence, label_mass=mass)
                if chunks := details.get("chunks"):
                    given = given.model_copy(update={"chunks": list(map(Chunk.model_validate, chunks))})
                answers.setdefault(role, {})[name] = given
        return answers, warnings


class Planner:
    def __init__(self, described: Description | None, limits: Limits) -> None:
        """Without a description of the models, no request has keys."""
        self._described, self._limits = described, limits
        self._remembered = functools.lru_cache(64)(self._plan_questions)
        # A text that is over `max_tokens` may be cut or chunked.
        self._all_models = described and _digest(
            [described.provenance.digest, described.force_opt, described.max_tokens]
        )

    def plan(self, request: Json) -> tuple[Plan, list[bytes]]:
        """A request's plan, and its keys."""
        if self._all_models and request.get("_kind") in _STORED_WHOLE:
            content = {name: value for name, value in request.items() if name not in ("id", "gold")}
            return _WHOLE, [_digest(content, STATE_BYTES) + self._all_models]
        # What is left is the same in most rows, and is validated and digested only once.
        shared = request.copy()
        shared.pop("id", None)
        shared.pop("gold", None)
        shown = shared.pop("state", None), shared.pop("images", None), shared.pop("assets", None)
        # Unlike a dict's `==`, these bytes tell 1 from true, and one order of options from another.
        form = marshal.dumps(shared, 2)
        plan = self._remembered(form) if len(form) <= REPEATED_QUESTION_BYTES else self._plan_questions(form)
        if not plan:
            return _ALWAYS_ASK, []
        state = _digest(shown, STATE_BYTES)
        return plan, [state + ending for ending in plan.endings]

    def _plan_questions(self, form: bytes) -> QuestionPlan | None:
        if not (described := self._described):
            return None
        fields = marshal.loads(form) | {"state": ""} | ({"_opt": described.force_opt} if described.force_opt else {})
        try:
            request = validate(fields, self._limits)
            return QuestionPlan(request, described) if isinstance(request, QuestionRequest) else None
        except DuoscoreError:
            return None


_ALWAYS_ASK, _WHOLE = Plan(), WholePlan()


def embedding_options(request: Json) -> Json | None:
    """The other fields of a request that embeds one short text. None for any other request."""
    if request.get("_kind") == "embed" and isinstance(text := request.get("input"), str) and len(text) <= _SHORT_TEXT:
        return {name: value for name, value in request.items() if name not in ("id", "gold", "input")}
    return None


def _digest(value: Any, size: int = _QUESTION_BYTES) -> bytes:
    """Stores hold these, so the digest of a value must never change."""
    return blake2b(to_json(value), digest_size=size).digest()


def _endings(request: QuestionRequest, options: Json, provenance: Provenance, roles: Sequence[Role]) -> list[bytes]:
    """The second part of each key."""
    wordings = {name: _digest([x.type, x.instructions, x.criteria], 16).hex() for name, x in request.questions.items()}
    everything, endings = _digest(wordings, 16).hex(), []
    for role in roles:
        model = provenance.models[role]
        # A model's answers serve it in either role. One that has both roles at once needs two keys.
        is_twin = role == "U" and model.digest == provenance.K.digest
        shared = [model.digest, is_twin, sorted(options.items()), request.cache_salt]
        if request.chunk_tokens:  # K's tokenizer finds the chunks, for U too.
            shared.append((provenance.K.files or {}).get("tokenizer"))
        for name, wording in wordings.items():
            context = {"question": None, "id": name}.get(model.depends_on or "", [name, everything])
            endings.append(_digest([*shared, wording, context]))
    return endings


def _packed(given: Json, warnings: list[str] | bool) -> Stored:
    """An answer's probabilities as doubles, and as JSON whatever else cannot be derived from them."""
    p = [given["noul"], 1 - given["noul"]] if given["type"] == "noul" else given["probabilities"].values()
    details = {name: given[name] for name in ("label_mass", "chunks") if name in given}
    details |= {"warnings": warnings} if warnings else {}
    return array("d", p).tobytes(), to_json(details) if details else None


def _unpacked(stored: Stored, warnings: list[str]) -> tuple[list[float], Json]:
    """The probabilities and the other fields. Adds the answer's warnings to `warnings`."""
    details = from_json(stored[1]) if stored[1] else {}
    warnings += details.pop("warnings", ())
    return array("d", stored[0]).tolist(), details


def _warnings_for(role: Role, name: str, warnings: list[str]) -> list[str]:
    """A model's warnings, except those about other questions."""
    own, about = (each for each in warnings if each.startswith(f"{role}: ")), f"{role}: questions."
    return [x for x in own if not x.startswith(about) or x.startswith((f"{about}{name}:", f"{about}{name} "))]


def _dumped(answers: dict[str, AnyAnswer]) -> Json:
    return {name: given.__pydantic_serializer__.to_python(given) for name, given in answers.items()}
