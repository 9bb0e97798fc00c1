"""What the worker writes: the ready line, then one reply for each request."""

from base64 import b64decode
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, ConfigDict

from .answers import Answer, omitted_if_null
from .cli.terminal import printable
from .errors import ERRORS, DuoscoreError
from .logprobs import Logprobs
from .reax import EXCEPTIONS
from .tags import AnyAnswer

# For a field that only some kinds of request leave null, so that a type checker asks no caller to rule that out.
if TYPE_CHECKING:
    MaybeNone = Any
else:
    MaybeNone = None

if TYPE_CHECKING:
    import numpy as np


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    def line(self) -> bytes:
        """The record as one line of JSON, without its newline."""
        return self.__pydantic_serializer__.to_json(self)


# What an answer depends on besides the state: its own question, also that question's id, or all the questions.
DependsOn = Literal["question", "id", "request"]


class ModelInfo(Record):
    name: str
    format: str
    backend: Literal["duoscore", "stock"]
    scheme: str
    # Whether it is a mixture whose experts stay in bf16, although the scheme is a quantized one.
    unquantized_experts: bool = False
    random_weights: bool
    context: int
    classes: dict[str, int]
    dtypes: dict[str, int]
    parameter_bytes: int
    patches: list[str]
    skipped_patches: dict[str, str]
    # Each part that takes a slower path than the device allows, with what start-up's warning says of it.
    fallbacks: dict[str, str] = {}
    # A classifier's labels.
    labels: list[str] | None = omitted_if_null()
    # Digests of what changes its answers beside the weights that it is named by: `adapter`, `base`, `head`, `template`.
    additions: dict[str, str] | None = omitted_if_null()
    depends_on: DependsOn = "request"
    # The name of its format's own formula for a confidence, in `answers.CONFIDENCES`.
    confidence: str | None = omitted_if_null()


class Ready(Record):
    ready: Literal[True] = True
    pid: int
    autotuner_guard: bool
    mode: Literal["duo", "single"]
    default_kind: Literal["concurrent", "cascade"] = "concurrent"
    # Whether K's and U's answers and their mix follow a calibration file.
    calibrated: bool = False
    scheme: str
    gpu: str | None
    cache_parity_max_abs: float
    k: ModelInfo
    u: ModelInfo | None
    allocated: int | None
    reserved: int | None
    peak_load_bytes: int | None
    mlp_scratch_bytes: int | None
    patches: list[str]
    load_s: float
    warm_up_s: float

    def in_words(self) -> list[str]:
        """A sentence for each model, for a log or a terminal."""
        return [
            printable(f"{role} is {model.name} ({model.format}, {model.scheme}, on {self.gpu or 'the CPU'}).")
            for role, model in (("K", self.k), ("U", self.u))
            if model
        ]


class Reply(Record):
    status: Literal["ok"] = "ok"
    id: Any = None


class ErrorReply(Record):
    status: Literal["error"] = "error"
    id: Any = None
    error: str
    exception: str
    code: str
    # The field at fault, with which `error` begins.
    field: str | None = omitted_if_null()
    scope: str | None = omitted_if_null()

    @classmethod
    def of(cls, error: BaseException, id: Any = None, scope: str | None = None, reax: bool = False) -> "ErrorReply":
        code, field = (error.code, error.field) if isinstance(error, DuoscoreError) else (DuoscoreError.code, None)
        name = (reax and EXCEPTIONS.get(code)) or type(error).__name__
        return cls(id=id, error=str(error) or repr(error), exception=name, code=code, field=field, scope=scope)

    def as_exception(self) -> DuoscoreError:
        kind = ERRORS.get(self.code, DuoscoreError)
        return kind(self.error) if self.field is None else kind(self.error[len(self.field) + 2 :], self.field)


class Usage(Record):
    input_tokens: int
    output_tokens: int


class ModelAnswers(Record):
    """One model's answers."""

    answers: dict[str, AnyAnswer]
    usage: Usage


class Mix(Record):
    model: str
    answers: dict[str, AnyAnswer]


class Timings(Record):
    """K and U: device time of the passes that held the request. Duo: from the line's arrival to its reply."""

    K: float | None
    U: float | None
    Duo: float


class Route(Record):
    """How one model ran a request."""

    state_once: bool
    oom_fallback: bool = False
    serialized_for_memory: bool = False
    split_for_memory: bool = False
    prefix_tokens: int
    computed_tokens: int
    cached_tokens: int = 0
    cache_tier: Literal["device", "host"] | None = None
    passes: int
    graph: bool
    # The most that its batch was expected to take above what was resident.
    predicted_bytes: int | None = None
    # Of the blocks of attention within the state, the share that `sparse` kept.
    sparse_share: float | None = None
    # Of a request with images, how many of them went through the vision tower.
    computed_images: int | None = omitted_if_null()


class Difference(Record):
    max_abs: float
    mean_abs: float


class Optimization(Record):
    name: str
    patches: list[str]
    miner_ba_patched_modules: int
    compile_norm_modules: int
    conv_probe: Difference | None
    batch_requests: int
    k_route: Route | None
    u_route: Route | None


class Scored(Reply):
    K: ModelAnswers | MaybeNone
    U: ModelAnswers | MaybeNone
    Duo: Mix | MaybeNone
    timings_ms: Timings
    peak_bytes: int | None
    peak_reserved_bytes: int | None
    optimization: Optimization
    # True where the answers follow a calibration file.
    calibrated: bool | None = omitted_if_null()
    # If `_uncalibrated` asked for them: K's and U's answers before any calibration, with a noul for each tag.
    uncalibrated: dict[Literal["K", "U"], dict[str, Answer]] | None = omitted_if_null()
    # Those of the request's options that change answers and do not have their default (see `answer_options`).
    options: dict[str, Any] | None = omitted_if_null()
    # Of a cascade: the questions that K answered, which are all that `K` holds.
    escalated: list[str] | None = omitted_if_null()
    # Why an answer may not be what the caller meant, such as a field of the state that a model did not see.
    warnings: list[str] | None = omitted_if_null()


class Likelihood(Record):
    logprob: float
    is_greedy: bool
    tokens: int


class Likelihoods(Record):
    results: list[Likelihood]


class Weighed(Reply):
    """The reply to `loglikelihood`."""

    K: Likelihoods
    U: Likelihoods | None
    timings_ms: Timings
    optimization: Optimization
    warnings: list[str] | None = omitted_if_null()


class Span(Record):
    """A part of a text, in characters."""

    start: int
    end: int


class Rank(Record):
    index: int
    relevance_score: float
    # One reranker's score before the sigmoid.
    logit: float | None = omitted_if_null()
    # The part of the document that was scored, if that is not all of it.
    span: Span | None = omitted_if_null()


class Ranking(Record):
    """The `top_n` best documents, best first. Of two equal scores the earlier document comes first."""

    results: list[Rank]
    usage: Usage


class Reranked(Reply):
    """The reply to `rerank`. With a drafter, K has scored only the documents in `escalated`."""

    K: Ranking
    U: Ranking | None
    Duo: Ranking
    timings_ms: Timings
    optimization: Optimization
    escalated: list[int] | None = omitted_if_null()
    options: dict[str, Any] | None = omitted_if_null()
    warnings: list[str] | None = omitted_if_null()


class Classification(Record):
    """`label` is the one with the highest logit. `probs` and `logits` are in the order of the model's labels."""

    label: str
    probs: list[float]
    logits: list[float]
    truncated: bool | None = omitted_if_null()


class Classifications(Record):
    labels: list[str]
    results: list[Classification]
    usage: Usage
    # True for a model that predicts values. `probs` then holds those, as `logits` does.
    regression: bool | None = omitted_if_null()


class Classified(Reply):
    """The reply to `classify`. U is null unless it is a classifier too."""

    K: Classifications
    U: Classifications | None
    timings_ms: Timings
    optimization: Optimization
    warnings: list[str] | None = omitted_if_null()


class Embedding(Record):
    # Numbers, or their little-endian float32 bytes in base64.
    embedding: str | list[float]
    # How many the model read, with its prompt and special tokens.
    tokens: int
    # True if the text was over the limit, and only its start was read.
    truncated: bool | None = omitted_if_null()


class Embeddings(Record):
    results: list[Embedding]
    usage: Usage

    def vectors(self) -> "np.ndarray":
        """`[texts, dimensions]` in float32, from either encoding."""
        import numpy as np  # A client that embeds nothing starts sooner without it.

        rows = [result.embedding for result in self.results]
        if packed := [b64decode(row) for row in rows if isinstance(row, str)]:
            return np.frombuffer(bytearray().join(packed), "<f4").reshape(len(rows), -1)
        return np.array(rows, np.float32)


class Embedded(Reply):
    """The reply to `embed`."""

    K: Embeddings
    timings_ms: Timings
    optimization: Optimization
    warnings: list[str] | None = omitted_if_null()


class Partial(Record):
    """What a generation with `_stream` has added since its last message. Its reply follows, with the whole."""

    status: Literal["partial"] = "partial"
    id: Any = None
    text: str
    token_ids: list[int] | None
    logprobs: Logprobs | None = omitted_if_null()


class Generated(Reply):
    """The ids are null unless `return_token_ids` asked for them."""

    text: str
    token_ids: list[int] | None
    prompt_token_ids: list[int] | None
    logprobs: Logprobs | None = omitted_if_null()
    finish_reason: Literal["stop", "length"]
    drafted: int
    accepted: int
    usage: Usage
    timings_ms: Timings
    optimization: Optimization
    warnings: list[str] | None = omitted_if_null()


class Tier(Record):
    """The prefix cache on the device, or on the host. `states` counts its prefixes."""

    states: int
    bytes: int
    budget_bytes: int
    hits: int
    evictions: int


class CacheStats(Record):
    device: Tier
    host: Tier
    misses: int
    cached_tokens: int


class MemoryStats(Record):
    limit_bytes: int
    # The weights and the graphs' scratch bank.
    resident_bytes: int
    allocated: int | None
    reserved: int | None


class QueueStats(Record):
    waiting: int
    running: int


class WorkStats(Record):
    """Totals since the worker started. Tokens are by model, and `batches_up_to` is by a batch's most requests."""

    computed_tokens: dict[str, int]
    cached_tokens: dict[str, int]
    batches: int
    batched_requests: int
    batches_up_to: dict[int, int]


class Stats(Reply):
    queue: QueueStats
    memory: MemoryStats
    cache: CacheStats
    work: WorkStats | None = None


class PromptView(Record):
    text: str
    options: list[str]
    labels: list[str]
    # One id for each label; in `cloze`, whose labels are the options' texts, a list for each.
    label_ids: list[int] | list[list[int]]
    tokens: int
    state_tokens: int | None = omitted_if_null()


class Prompts(Record):
    prompts: dict[str, PromptView]
    state_tokens: int | None = omitted_if_null()


class Explained(Reply):
    K: Prompts
    U: Prompts | None
    warnings: list[str] | None = omitted_if_null()


class GraphTimes(Record):
    scope: str
    tokens: int
    eager_ms: float
    graph_ms: float
    max_abs_logit_diff: float


class Overlap(Record):
    serial_ms: float
    concurrent_ms: float
    speedup: float


class Probed(GraphTimes, Reply):
    """K's figures, with U's and both streams' beside them."""

    U: GraphTimes | None
    overlap: Overlap | None
