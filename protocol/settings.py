"""How a worker is set up. Each field is an option of every command that starts one."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from .errors import StartupError, TooLarge
from .presets import resolve

FormatName = Literal[
    "knowline", "d3", "chat", "cloze", "template", "kev", "clef", "pplx", "slot", "classifier", "qwen3-reranker",
    "cross-encoder", "embedding",
]  # fmt: skip
SchemeName = Literal["fp32", "bf16", "fp8", "fp8-64", "fp8-row", "int8", "int8-block", "int4"]
SCHEMES: tuple[SchemeName, ...] = get_args(SchemeName)
LogLevel = Literal["debug", "info", "warning", "error"]
_LINE_BYTES = 16 * 2**20
RANDOM, MTP = "random:", "mtp"
# The options that exist as --target-…, --scorer-… and --drafter-….
_PER_MODEL = ("format", "adapter", "template")

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_SCORER = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass(frozen=True)
class ModelSpec:
    """One of the worker's models. `format` and `scheme` are None where the worker is to choose."""

    role: Literal["K", "U"]
    name: str
    format: FormatName | None = None
    scheme: SchemeName | None = None
    # For random weights.
    tokenizer: str | None = None
    # Whether it came from `REAX_PART_G`, whose checkpoints have a default temperature of their own.
    reax: bool = False
    adapter: str | None = None
    template: str | None = None
    # Whether it drafts for itself, with its multi-token-prediction layer.
    mtp: bool = False

    @property
    def template_files(self) -> list[Path]:
        """The template, and the decision.json that may be beside it."""
        return [path := Path(self.template).expanduser(), path.parent / "decision.json"] if self.template else []


class Limits(BaseModel):
    """Past one of these a request is refused as `too_large`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    max_line_bytes: int = Field(default=_LINE_BYTES, ge=1, description="The longest request line.")
    max_depth: int = Field(default=64, ge=4, le=200, description="The deepest nesting of a request's JSON.")
    max_questions: int = Field(default=1024, ge=1, description="The most questions, documents or texts in one request.")
    max_images: int = Field(default=16, ge=1, description="The most images in one request.")
    max_image_bytes: int = Field(default=8 * 2**20, ge=1, description="The largest image file.")
    max_image_pixels: int = Field(default=2**24, ge=1, description="The most pixels in an image, before it is resized.")
    max_tokens: int | None = Field(
        default=None, ge=1, description="The longest prompt. Default and upper bound: the model's context."
    )

    @property
    def max_characters(self) -> int:
        """The most text in all of a request's prompts together."""
        return 2 * max(self.max_line_bytes, _LINE_BYTES)

    @property
    def max_values(self) -> int:
        """The most JSON values and keys in a line. Handling one costs about as much as 64 characters of text."""
        return self.max_characters // 64

    def check_count(self, count: int, field: str) -> None:
        if count > self.max_questions:
            raise TooLarge(f"{count} is over the limit of {self.max_questions} (--max-questions)", field)


class Settings(Limits):
    target: str | None = Field(
        default=None, description="K, the main model: a folder, a hub name or random:SHAPE. Default: $REAX_PART_G."
    )
    scorer: str | None = Field(
        default=None, description="U, a second model, averaged with K. If no model is named, $REAX_PART_Q."
    )
    drafter: str | None = Field(
        default=None,
        description="U, a small model that goes first and that K checks; or mtp, for Qwen3.5's own layer that drafts.",
    )
    target_format: FormatName | None = Field(default=None, description="How K is prompted. Default: detected.")
    scorer_format: FormatName | None = Field(default=None, description="How U is prompted. Default: detected.")
    drafter_format: FormatName | None = Field(default=None, description="The same, for a drafter.")
    target_adapter: str | None = Field(
        default=None, description="A LoRA adapter to merge into K: a folder or hub name."
    )
    scorer_adapter: str | None = Field(default=None, description="The same, for a scorer.")
    drafter_adapter: str | None = Field(default=None, description="The same, for a drafter.")
    target_template: str | None = Field(
        default=None, description="Your own prompt for K: a Jinja file, with an optional decision.json beside it."
    )
    scorer_template: str | None = Field(default=None, description="The same, for a scorer.")
    drafter_template: str | None = Field(default=None, description="The same, for a drafter.")
    scheme: str | None = Field(
        default=None,
        description=f"One of {', '.join(SCHEMES)}, or K's and U's with a comma between them. "
        "Default: an integer checkpoint's own; else fp8 on a GPU with FP8 units, bf16 on another GPU, fp32 on the CPU.",
    )
    tokenizer: str | None = Field(
        default=None, description="The folder or hub name of random:SHAPE's tokenizer, or K's and U's with a comma."
    )
    device: str | None = Field(default=None, description="cuda, cuda:N or cpu. Default: the best present.")
    backend: Literal["auto", "stock"] = Field(
        default="auto", description="stock runs transformers' own model code, even where ours would do."
    )
    vision: Literal["auto", "preload", "off"] = Field(
        default="auto", description="When a vision tower loads: with the first image, at start-up, or never."
    )
    d3_attention: Literal["causal", "prefix_bidir", "noncausal_full_attention"] | None = Field(
        default=None, description="The attention mode of a d3 model that has no decision_config.json."
    )
    d3_layout: Literal["plain", "header-v1"] | None = Field(
        default=None, description="The prompt layout of a d3 model that has no decision_config.json."
    )
    calibration: str | None = Field(default=None, description="A file that `duoscore calibrate` wrote for the models.")
    draft_tokens: int = Field(default=4, ge=1, le=32, description="How many tokens a drafter proposes at a time.")
    force_opt: str | None = Field(
        default=None,
        description="Run every request under this preset, whatever its _opt. DUO_FORCE_OPT also sets it.",
    )
    memory_limit: ByteSize | None = Field(
        default=None, description="The most device memory to use, weights included, such as 24GiB. Default: all."
    )
    cache_bytes: ByteSize | None = Field(
        default=None,
        description="The prefix cache's budget; 0 for none. Default: half of what the models leave, to a limit.",
    )
    host_cache_bytes: ByteSize | None = Field(
        default=None, description="The budget for evicted prefixes, in pinned memory. Default: 8GiB with a GPU, else 0."
    )
    page_size: int = Field(default=64, description="The tokens in a page of cached keys and values: 64 or 128.")
    sparse_threshold: float = Field(default=0.9, gt=0, le=1, description="The share of attention that `sparse` keeps.")
    sparse_stride: int = Field(default=8, description="The stride of its estimate: 8 or 16.")
    graph_tokens: int | None = Field(
        default=None,
        ge=0,
        description="The largest pass that replays as a CUDA graph; 0 for none. "
        "Default: 3072, and for batches of a small model --batch-tokens.",
    )
    batch_tokens: int | None = Field(
        default=None,
        ge=1,
        description="Waiting requests join one pass up to this many tokens. Default: 8192 on a GPU, 512 on the CPU.",
    )
    small_tiles: bool = Field(
        default=False, description="Use the kernels' tiles for cards with 99 KiB of shared memory, on any card."
    )
    triton_gemm: bool = Field(
        default=False, description="Use our Triton GEMM for block FP8, as cards other than Hopper do, on any card."
    )
    max_queue: int = Field(
        default=1024, ge=1, description="The most unanswered requests; more are `overloaded`. score sets its own."
    )
    max_queue_bytes: int = Field(default=256 * 2**20, ge=1, description="The same limit, by their size.")
    log_level: LogLevel | None = Field(
        default=None, description="The least severe messages to log. Default: info for serve, otherwise warning."
    )

    @classmethod
    def of(cls, **options: Any) -> Self:
        """Settings from a user's options, or a `StartupError` that names the one at fault."""
        try:
            return cls(**options)
        except ValidationError as error:
            first = error.errors()[0]
            where = "".join(f"--{str(name).replace('_', '-')}: " for name in first["loc"][:1])
            cause = "no such option" if first["type"] == "extra_forbidden" else first["msg"]
            raise StartupError(where + cause.removeprefix("Value error, ")) from None

    @field_validator("*", mode="before")
    @classmethod
    def _take_paths(cls, name: Any) -> Any:
        return os.fspath(name) if isinstance(name, os.PathLike) else name

    @model_validator(mode="before")
    @classmethod
    def _read_environment(cls, options: Any) -> Any:
        """The variable becomes the setting, which is all that a supervised worker is given."""
        if isinstance(options, dict) and not options.get("force_opt"):
            return options | {"force_opt": os.environ.get("DUO_FORCE_OPT") or None}
        return options

    @field_validator("force_opt")
    @classmethod
    def _check_preset(cls, preset: str | None) -> str | None:
        if preset:
            resolve(preset)
        return preset

    @field_validator("page_size", "sparse_stride")
    @classmethod
    def _check_size(cls, size: int, info: ValidationInfo) -> int:
        if size not in (sizes := (64, 128) if info.field_name == "page_size" else (8, 16)):
            raise ValueError(f"must be {sizes[0]} or {sizes[1]}")
        return size

    @field_validator("scheme")
    @classmethod
    def _check_scheme(cls, scheme: str | None) -> str | None:
        if scheme is None:
            return None
        names = [name.strip().lower() for name in scheme.split(",")]
        if len(names) > 2 or not set(names) <= set(SCHEMES):
            raise ValueError(f"{scheme!r} is not one or two of {', '.join(SCHEMES)}")
        return ",".join(names)

    @model_validator(mode="after")
    def _check_models(self) -> Self:
        models = self.models()
        if not self.tokenizer and any(model.name.startswith(RANDOM) for model in models):
            raise ValueError("a model named random:SHAPE needs --tokenizer")
        if self.scorer and self.draft_model:
            raise ValueError("the second model is either --scorer or --drafter; name one")
        if models[0].mtp and self.backend == "stock":
            raise ValueError("--drafter mtp needs duoscore's own backend; leave out --backend stock")
        if models[0].mtp and (option := next((name for name in _PER_MODEL if getattr(self, f"drafter_{name}")), None)):
            raise ValueError(f"--drafter mtp is part of the target; leave out --drafter-{option}")
        for role, named in (("drafter", self.drafter), ("scorer", len(models) == 2 and not self.draft_model)):
            if not named and (option := next((name for name in _PER_MODEL if getattr(self, f"{role}_{name}")), None)):
                raise ValueError(f"--{role}-{option} needs --{role}")
        for role in ("target", "scorer", "drafter"):
            if getattr(self, f"{role}_template") and getattr(self, f"{role}_format") not in (None, "template"):
                raise ValueError(f"--{role}-template sets the format; leave out --{role}-format")
        if any(model.adapter and model.name.startswith(RANDOM) for model in models):
            raise ValueError("an adapter needs a checkpoint, and not random:SHAPE")
        if len(models) == 1 and "," in (self.scheme or ""):
            raise ValueError("a second scheme needs --scorer or --drafter")
        return self

    @property
    def draft_model(self) -> str | None:
        """The drafter, if it is a second model."""
        return None if self.drafter == MTP else self.drafter

    @property
    def reax(self) -> bool:
        """Whether both models come from REAX's variables, so that the worker answers as REAX's own does."""
        named = self.target or self.scorer or self.drafter
        return not named and bool(os.environ.get("REAX_PART_G") and os.environ.get("REAX_PART_Q"))

    def models(self) -> list[ModelSpec]:
        """K, then U if there is one. If no model is named, they come from the environment, or are the default pair."""
        environment = {} if self.target or self.scorer or self.drafter else os.environ
        part_g = environment.get("REAX_PART_G")
        target, scorer = self.target or part_g, self.draft_model or self.scorer or environment.get("REAX_PART_Q")
        if not target:
            if scorer or self.drafter:
                raise ValueError(f"--{'drafter' if self.drafter else 'scorer'} needs --target")
            target, scorer = DEFAULT_TARGET, DEFAULT_SCORER
        schemes: list[Any] = self.scheme.split(",") if self.scheme else [None]
        tokenizers = [self.tokenizer]
        if self.tokenizer and not os.path.isdir(self.tokenizer):
            tokenizers = self.tokenizer.split(",", 1)

        def own(role: str, format: FormatName | None = None) -> dict[str, Any]:
            given = {name: getattr(self, f"{role}_{name}") for name in _PER_MODEL}
            return given | {"format": "template" if given["template"] else given["format"] or format}

        options = own("target", "knowline" if part_g else None)
        options["mtp"] = self.drafter == MTP
        models = [ModelSpec("K", target, scheme=schemes[0], tokenizer=tokenizers[0], reax=bool(part_g), **options)]
        if scorer:
            options = own("drafter" if self.draft_model else "scorer")
            models.append(ModelSpec("U", scorer, scheme=schemes[-1], tokenizer=tokenizers[-1], **options))
        return models
