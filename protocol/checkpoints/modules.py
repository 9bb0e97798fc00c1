"""What sentence-transformers saved beside a model: its modules, prompts and limits.

Each setting is a field here. One that is not, or that has a value which duoscore does not run, is refused by name.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from .folder import CONFIG, MODULES, Contents

T = TypeVar("T", bound=BaseModel)
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
MODULE_WEIGHTS = "model.safetensors"

_MODEL_FILE = "config_sentence_transformers.json"
_TRANSFORMER_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# Older versions saved a flag `pooling_mode_NAME` for each mode.
_POOLING_FLAGS: dict[str, PoolingMode] = {
    "cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean", "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean", "lasttoken": "lasttoken",
}  # fmt: skip
_TorchName = BeforeValidator(lambda name: name.rpartition(".")[2] if str(name).startswith("torch.") else name)
_Empty = Annotated[dict[str, Any], Field(max_length=0)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())


class _Model(_Strict):
    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: int | None = Field(default=None, gt=0)
    # A reply has both of these, as `relevance_score` and as `logit`.
    activation_fn: Annotated[Literal["Sigmoid", "Identity"] | None, _TorchName] = None
    # These change no vector and no score in fp32.
    version: Any = Field(default=None, validation_alias=AliasChoices("__version__", "version"))
    similarity_fn_name: Any = None
    keep_in_fp32_modules: Any = None
    requirements: Any = None


class _Modality(_Strict):
    method: Literal["forward"]
    method_output_name: Literal["last_hidden_state", "logits"]
    # Whether a turn's content is a text, or a list of parts.
    format: Literal["auto", "flat", "structured"] = "auto"


class _TemplateOptions(_Strict):
    add_generation_prompt: bool = False
    enable_thinking: bool | None = None


class _Processing(_Strict):
    chat_template: _TemplateOptions = _TemplateOptions()


class Transformer(_Strict):
    transformer_task: Literal["feature-extraction", "sequence-classification", "text-generation"] = "feature-extraction"
    max_seq_length: int | None = Field(default=None, gt=0)
    do_lower_case: bool = False
    # With "message", texts go through the chat template.
    modality_config: dict[Literal["text", "message"], _Modality] = {}
    processing_kwargs: _Processing = _Processing()
    module_output_name: Literal["token_embeddings", "scores", "causal_logits"] | None = None
    unpad_inputs: bool | None = None
    query_length: None = None
    document_length: None = None
    model_args: _Empty = {}
    tokenizer_args: _Empty = {}
    config_args: _Empty = {}


class Pooling(_Strict):
    embedding_dimension: int = Field(validation_alias=AliasChoices("embedding_dimension", "word_embedding_dimension"))
    pooling_mode: list[PoolingMode] = Field(min_length=1)
    include_prompt: bool = True

    @model_validator(mode="before")
    @classmethod
    def _read_modes(cls, saved: dict[str, Any]) -> dict[str, Any]:
        saved = dict(saved)
        flagged = [mode for flag, mode in _POOLING_FLAGS.items() if saved.pop(f"pooling_mode_{flag}", False)]
        modes = saved.get("pooling_mode") or flagged or "mean"
        return saved | {"pooling_mode": [modes] if isinstance(modes, str) else modes}


class Layer(_Strict):
    """A module that turns the pooled vector into another."""

    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class Dense(Layer):
    in_features: int
    out_features: int
    bias: bool = True
    activation_function: Annotated[Literal["Identity", "Tanh", "GELU", "ReLU", "SiLU", "Sigmoid"], _TorchName] = "Tanh"
    use_residual: Literal[False] = False
    module_output_name: Literal["sentence_embedding", "scores"] | None = None  # pyright: ignore[reportIncompatibleVariableOverride]


class LayerNorm(Layer):
    dimension: int


class Normalize(Layer):
    pass


class LogitScore(_Strict):
    true_token_id: int = Field(ge=0)
    false_token_id: int | None = Field(default=None, ge=0)
    module_input_name: Literal["causal_logits"] = "causal_logits"


_KINDS = {kind.__name__: kind for kind in (Pooling, Dense, LayerNorm, Normalize, LogitScore)}


@dataclass(frozen=True)
class Modules:
    # What reads the transformer's output. A classification head has neither.
    head: Pooling | LogitScore | None
    # The layers after the pooling, by their folders.
    layers: dict[str, Layer]
    model: _Model = field(default_factory=_Model)
    transformer: Transformer = field(default_factory=Transformer)

    @property
    def embeds(self) -> bool:
        return self.model.model_type == "SentenceTransformer"

    @property
    def width(self) -> int:
        """The size of the vector that a pooling and its layers give."""
        assert isinstance(self.head, Pooling)
        sizes = [layer.out_features for layer in self.layers.values() if isinstance(layer, Dense)]
        return sizes[-1] if sizes else self.head.embedding_dimension * len(self.head.pooling_mode)


def read_modules(contents: Contents) -> Modules | None:
    """None for a checkpoint that sentence-transformers did not save."""
    if MODULES not in contents.files:
        return _older_cross_encoder(contents)
    model = _validated(contents, _MODEL_FILE, _Model, contents.read(_MODEL_FILE))
    if contents.read("tokenizer_config.json").get("truncation_side", "right") != "right":
        raise contents.refusal("tokenizer_config.json sets truncation_side, and duoscore cuts only the end of a text")
    if (listed := _listed(contents))[:1] != [("Transformer", "")]:
        raise contents.refusal(f"the first module in {MODULES} must be a Transformer in the model's own folder")
    file = next((file for file in _TRANSFORMER_FILES if file in contents.files), _TRANSFORMER_FILES[0])
    transformer = _validated(contents, file, Transformer, contents.read(file))
    head, *layers = [_module(contents, name, folder) for name, folder in listed[1:]] or [None]
    scores = bool(layers) and getattr(layers[-1], "module_output_name", None) == "scores"
    match model.model_type, transformer.transformer_task, head:
        case "CrossEncoder", "sequence-classification", None:
            runs = True
        case "CrossEncoder", "text-generation", LogitScore():
            runs = not layers
        case kind, "feature-extraction", Pooling():
            runs = scores == (kind == "CrossEncoder") and all(isinstance(layer, Layer) for layer in layers)
        case _:
            runs = False
    if not runs:
        stack = f"a {model.model_type} of {', '.join(name for name, _ in listed)} for {transformer.transformer_task}"
        raise contents.refusal(f"duoscore does not run {stack}; use sentence-transformers")
    return Modules(head, dict(zip([folder for _, folder in listed[2:]], layers, strict=True)), model, transformer)


def _older_cross_encoder(contents: Contents) -> Modules | None:
    """It has no modules, and names its activation in config.json. The library gives it a chat template's prompt."""
    activation = contents.config.get("sbert_ce_default_activation_function")
    if not (saved := contents.config.get("sentence_transformers") or (activation and {"activation_fn": activation})):
        return None
    model = _validated(contents, CONFIG, _Model, {"model_type": "CrossEncoder", **saved})
    chat = _Modality(method="forward", method_output_name="logits")
    transformer = Transformer(transformer_task="sequence-classification", modality_config={"message": chat})
    return Modules(None, {}, model, transformer)


def _listed(contents: Contents) -> list[tuple[str, str]]:
    """Each module's class and folder, without Dropout, which does nothing outside training."""
    listed = []
    for module in contents.read_json(MODULES):
        package, _, name = str(module.get("type")).rpartition(".")
        if package.partition(".")[0] != "sentence_transformers" or name not in (*_KINDS, "Transformer", "Dropout"):
            cause = f"{MODULES} has the module {module.get('type')}, and duoscore runs only {', '.join(_KINDS)}"
            raise contents.refusal(f"{cause} after a Transformer; use sentence-transformers")
        listed.append((name, str(module.get("path") or "")))
    return [(name, folder) for name, folder in listed if name != "Dropout"]


def _module(contents: Contents, name: str, folder: str) -> Any:
    file, weights = f"{folder}/{CONFIG}", f"{folder}/{MODULE_WEIGHTS}"
    if name in ("Dense", "LayerNorm") and not contents.has(weights):
        raise contents.refusal(f"{weights} is missing, and only safetensors are read; save the model again")
    saved = contents.read_json(file) if name != "Normalize" or (contents.folder / file).is_file() else {}
    return _validated(contents, file, _KINDS.get(name, Transformer), saved)


def _validated(contents: Contents, file: str, schema: type[T], saved: Any) -> T:
    try:
        return schema.model_validate(saved)
    except ValidationError as error:
        first = error.errors()[0]
        setting = ".".join(str(part) for part in first["loc"] if part != "[key]")
        cause = "duoscore does not implement it" if first["type"] == "extra_forbidden" else first["msg"]
        raise contents.refusal(f"{file} sets {setting}: {cause}") from None
