"""The benchmark's prompts on an OpenAI-compatible server, asked in whichever way is the fastest for that server."""

import logging
import os
import secrets
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from os.path import commonprefix
from statistics import median
from typing import TYPE_CHECKING, NamedTuple, TypeVar
from urllib.parse import urlsplit

import numpy as np
import orjson
from pydantic import AliasPath, BaseModel, Field, ValidationError

from ..protocol.errors import StartupError
from ..protocol.read_ahead import WINDOW_LINES
from .report import Row
from .workloads import FileWorkload, Workload

if TYPE_CHECKING:  # It imports torch, which a refusal should not wait for.
    from .prompts import Prompts

_LISTED, _TRIALS, _LOGPROBS = 64, 3, 5
_GREETING_S, _PATIENCE_S = 30, 3600

# The whole prompts of one request, or of all the rows of a file.
Job = Sequence[np.ndarray]


@dataclass(frozen=True)
class Way:
    """How a job's prompts are sent. With `prefix`, their common prefix goes first and alone, to fill the cache."""

    prompts_a_call: int
    calls_in_flight: int
    prefix: bool = False

    def describe(self) -> str:
        each = "a call for each prompt" if self.prompts_a_call == 1 else f"up to {self.prompts_a_call} prompts a call"
        pace = "one at a time" if self.calls_in_flight == 1 else f"up to {self.calls_in_flight} calls at once"
        return f"{'the common prefix first, then ' if self.prefix else ''}{each}, {pace}"


WAYS = {
    "in-turn": Way(1, 1),
    "concurrent": Way(1, WINDOW_LINES),
    "list": Way(_LISTED, WINDOW_LINES // _LISTED),
    "prefix-concurrent": Way(1, WINDOW_LINES, prefix=True),
    "prefix-list": Way(_LISTED, WINDOW_LINES // _LISTED, prefix=True),
}


class _Models(BaseModel):
    first: str = Field(validation_alias=AliasPath("data", 0, "id"))


class _Completion(BaseModel):
    choices: list[object]
    tokens: int = Field(validation_alias=AliasPath("usage", "prompt_tokens"))
    cached: int | None = Field(None, validation_alias=AliasPath("usage", "prompt_tokens_details", "cached_tokens"))


class _Timed(NamedTuple):
    ms: float
    # None unless the server says how many tokens came from its cache.
    computed_tokens: int | None


R = TypeVar("R", bound=BaseModel)


class Peer:
    def __init__(self, url: str, model: str | None, way: str | None) -> None:
        """Asks the server once, so that a mistake shows before anything is timed."""
        if way and way not in WAYS:
            raise StartupError(f"there is no --peer-way {way!r}; use any of {', '.join(WAYS)}")
        try:
            parts = urlsplit(url)
            connection = {"http": HTTPConnection, "https": HTTPSConnection}[parts.scheme]
            if not parts.hostname or parts.username or parts.query or parts.port == 0:
                raise ValueError
        except (KeyError, ValueError):
            raise StartupError("--peer needs a URL like http://127.0.0.1:8000/v1; a key goes in DUO_PEER_KEY") from None
        self._connection, self._host = connection, parts.netloc
        self._path = parts.path.rstrip("/").removesuffix("/v1") + "/v1"
        self.url, self._way = f"{parts.scheme}://{self._host}{self._path}", way
        self._headers = {"Content-Type": "application/json"}
        if key := os.environ.get("DUO_PEER_KEY", "").strip():
            self._headers["Authorization"] = f"Bearer {key}"
        self.model = model or self._call("models", None, _Models, _GREETING_S).first
        probe = np.arange(100, 108)
        if (read := self._call("completions", self._body([probe]), _Completion).tokens) != len(probe):
            raise StartupError(f"{self.url} read {read} tokens of a prompt of {len(probe)}, so it cannot be compared")

    def measure(self, prompts: "Prompts", workload: Workload | FileWorkload) -> Row:
        """The median request, or a file's mean row, of those that duoscore was timed on. Trials use other text."""

        def unseen(requests: int) -> list[Job]:
            return prompts.jobs(replace(workload, salt=secrets.randbits(64), requests=requests))

        is_file = isinstance(workload, FileWorkload)
        self._time([prompt[-256:] for prompt in unseen(1)[0][:2]], WAYS["in-turn"])
        jobs, trials = prompts.jobs(workload), dict[str, float]()
        size = min(workload.requests, WINDOW_LINES if is_file else _TRIALS)
        for name in WAYS if not self._way and len(jobs[0]) > 1 else ():
            try:
                trials[name] = median(1e3 * self._time(job, WAYS[name]).ms / sum(map(len, job)) for job in unseen(size))
            except StartupError as error:
                if not trials:
                    raise
                logging.warning("leaving out --peer-way %s for %s: %s", name, workload.name, error)
        way = self._way or min(trials, key=trials.__getitem__, default="in-turn")
        timed = [self._time(job, WAYS[way]) for job in jobs]
        rows = workload.requests if is_file else 1
        computed = [each.computed_tokens for each in timed if each.computed_tokens is not None]
        return {
            "ms": median(each.ms for each in timed) / rows,
            "computed_tokens": median(computed) / rows if len(computed) == len(timed) else None,
            "way": way,
            "seed": workload.salt,
            "url": self.url,
            "model": self.model,
            "asked": f"token ids to /completions for 1 token and {_LOGPROBS} logprobs; {WAYS[way].describe()}",
            "trials_ms_per_1000_tokens": trials,
        }

    def _time(self, job: Job, way: Way) -> _Timed:
        """From the first call to the last reply. The bodies are encoded before that."""
        first = []
        if way.prefix and len(job) > 1:
            shared = len(commonprefix([pick(map(np.ndarray.tolist, job)) for pick in (min, max)]))
            first = [[job[0][:shared]]] if shared else []
        calls = first + [job[start : start + way.prompts_a_call] for start in range(0, len(job), way.prompts_a_call)]
        bodies = [self._body(call) for call in calls]

        def complete(body: bytes) -> _Completion:
            return self._call("completions", body, _Completion)

        with ThreadPoolExecutor(way.calls_in_flight) as pool:
            start = time.perf_counter()
            replies = [*map(complete, bodies[: len(first)]), *pool.map(complete, bodies[len(first) :])]
            ms = 1e3 * (time.perf_counter() - start)
        computed = []
        for call, reply in zip(calls, replies, strict=True):
            # For a list of prompts, llama.cpp counts the tokens of the first alone.
            whole = reply.tokens == sum(map(len, call))
            if len(reply.choices) != len(call) or not (whole or len(call) > 1):
                raise StartupError(f"{self.url} left out or cut short a prompt; raise the length of its context")
            if whole and reply.cached is not None:
                computed.append(reply.tokens - reply.cached)
        return _Timed(ms, sum(computed) if len(computed) == len(calls) else None)

    def _body(self, prompts: Job) -> bytes:
        fields = {"model": self.model, "max_tokens": 1, "temperature": 0, "logprobs": _LOGPROBS}
        prompt = prompts[0] if len(prompts) == 1 else prompts
        return orjson.dumps(fields | {"prompt": prompt}, option=orjson.OPT_SERIALIZE_NUMPY)

    def _call(self, route: str, body: bytes | None, record: type[R], timeout_s: float = _PATIENCE_S) -> R:
        try:
            with closing(self._connection(self._host, timeout=timeout_s)) as connection:
                connection.request("POST" if body else "GET", f"{self._path}/{route}", body, self._headers)
                response = connection.getresponse()
                reply = response.read()
        except (OSError, HTTPException) as error:
            raise StartupError(f"{self.url} did not answer: {error}") from None
        if response.status != 200:
            hint = "; give its key in DUO_PEER_KEY" if response.status == 401 else ""
            said = reply[:300].decode(errors="replace")
            raise StartupError(f"{self.url}/{route} answered {response.status}: {said!r}{hint}")
        try:
            return record.model_validate_json(reply)
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"])) or "JSON object"
            raise StartupError(f"{self.url}/{route} did not answer in OpenAI's shape: it has no {field}") from None
