"""Which family a checkpoint belongs to, told from its file names and its JSON files.

It needs no weights and no torch, so that the coordinator can refuse a checkpoint before downloading it.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from ..errors import StartupError
from ..settings import FormatName
from .folder import ADAPTER_CONFIG, ADAPTER_FILE, CLEF_CONFIG, CLEF_HEAD, KEV_HEAD, MODULES, READOUT_FILE, Contents
from .modules import read_modules

DECISION_CONFIG = "decision_config.json"
DECISION_SETTINGS, DECISION_TEMPLATE = "decision.json", "decision_template.jinja"
JOINT_CONFIG = "joint_config.json"
TEMPERATURES = "temperatures.json"
# The formats that go with one kind of head and no other, and what shows that a checkpoint has it.
OWN_HEADS = {"kev": KEV_HEAD, "clef": CLEF_CONFIG, "classifier": "an architecture …ForSequenceClassification"}

_HEADS = {JOINT_CONFIG, CLEF_CONFIG, KEV_HEAD, DECISION_CONFIG, "rl_agent_config.json", "judge_config.json"}
_WEIGHTS = re.compile(r"[^./][^/]*\.(safetensors|bin|pt|pth|ckpt|pkl|npz)")
# The weight files that no answer depends on, without their suffix.
_SKIPPED = re.compile(
    # The model's own weights again, in another format or precision.
    r"(pytorch_|gptq_)?model(_fsdp|-\d.*|\.(b?fp?\d+|safetensors).*)?|consolidated.*|(openvino|coreml|ggml|rust)[-_].*"
    # The state of a training run.
    r"|training_args|optimizer.*|scheduler|scaler|rng_state.*|random_states.*"
    # Parts that read images or speak, and layers that draft tokens.
    r"|mm_projector|spk_dict|(model[-_])?mtp.*"
)
_LANGUAGE_MODEL = re.compile(r"For(CausalLM|ConditionalGeneration|MultimodalLM|ImageTextToText|Vision\w*2\w+)")


@dataclass(frozen=True)
class Family:
    # What the checkpoint is, in the words of a refusal.
    description: str
    # What in a checkpoint shows that it belongs, or nothing if it does not.
    evidence: Callable[[Contents], object]
    # None for a family that is refused.
    format: FormatName | None = None
    # Whether the family is passed over if the user names a format.
    overridable: bool = False


def _file(*names: str) -> Callable[[Contents], object]:
    return lambda contents: next((name for name in names if name in contents.files), None)


def _setting(key: str) -> Callable[[Contents], object]:
    return lambda contents: contents.config.get(key) and f"{key} in config.json"


def _template(contents: Contents) -> object:
    has_head = _HEADS & contents.files or _other_head(contents)
    return not has_head and _file(DECISION_TEMPLATE, DECISION_SETTINGS)(contents)


def _slot(contents: Contents) -> object:
    overrides = contents.config.get("modeling_overrides")
    return isinstance(overrides, dict) and overrides.get("readout") == "slot_lm"


def _d3(contents: Contents) -> object:
    return contents.read(DECISION_CONFIG).keys() & {"prompt", "format_id"}


def _other_head(contents: Contents) -> str | None:
    """The class that saved it, if that class has a head other than a language model's."""
    classes = map(str, contents.config.get("architectures") or ())
    return next((name for name in classes if re.search("For[A-Z]", name) and not _LANGUAGE_MODEL.search(name)), None)


def _classifier(contents: Contents) -> object:
    if not ((name := _other_head(contents)) and name.endswith("ForSequenceClassification")):
        return None
    return not ((modules := read_modules(contents)) and modules.head) and name


def _modules(embeds: bool) -> Callable[[Contents], object]:
    return lambda contents: MODULES in contents.files and (own := read_modules(contents)) and own.embeds == embeds


def is_qwen3_reranker(contents: Contents) -> bool:
    return "qwen3-reranker" in contents.title


def is_reax_part_g(contents: Contents) -> bool:
    return bool(re.search(r"(^|/)reax-[^/]*/part-g/?$", contents.title if contents.hub else contents.name.lower()))


def _knowline(contents: Contents) -> object:
    names = [contents.title, *(path.name.lower() for path in contents.folder.glob("*"))]
    return TEMPERATURES in contents.files or any("knowline" in name for name in names) or is_reax_part_g(contents)


_OVERRIDE = "; to ask it in another format all the same, set --target-format, --scorer-format or --drafter-format"
# The first that fits is the checkpoint's. One that fits none is an ordinary language model.
FAMILIES = (
    Family("a decision model with its own template", _template, "template"),
    Family("a pplx-decider of protocol 4", lambda contents: contents.read(JOINT_CONFIG).get("version") == 4, "pplx"),
    Family("a pplx-decider of another protocol than 1 and 4", _file(JOINT_CONFIG)),
    Family("a Clef model", _file(CLEF_CONFIG), "clef"),
    Family("a Kev model", _file(KEV_HEAD), "kev"),
    Family("a Laya model", _file("rl_agent_config.json")),
    Family("a JEV model", _file("judge_config.json")),
    Family("a slot model", _slot, "slot"),
    Family("a model that changes its architecture's code", _setting("modeling_overrides")),
    Family("a Decision 3 model", _d3, "d3"),
    Family("a pplx-decider", _file(DECISION_CONFIG), "pplx"),
    Family("a classifier or a reward model", _classifier, "classifier"),
    Family("an encoder-decoder", _setting("is_encoder_decoder")),
    Family("an embedding model", _modules(embeds=True), "embedding", overridable=True),
    Family("a cross-encoder", _modules(embeds=False), "cross-encoder", overridable=True),
    Family("a Qwen3 reranker", is_qwen3_reranker, "qwen3-reranker"),
    Family("a slot model whose config.json does not say so", _file("readout.json"), overridable=True),
    Family("a model for another task than writing text", _other_head, overridable=True),
    Family("a KnowLine model", _knowline, "knowline"),
)


def detect(contents: Contents, *, overridden: bool) -> FormatName | None:
    """The format of the checkpoint's family; None for an ordinary language model.

    Raises for a family that cannot run, and for a head that nothing would read. With `overridden`, the user has named
    a format.
    """
    found = None
    for family in FAMILIES:
        if not (overridden and family.overridable) and (evidence := family.evidence(contents)):
            if found := family.format:
                break
            advice = _OVERRIDE if family.overridable else ""
            raise StartupError(
                f"{contents.name} is {family.description} ({evidence}), which duoscore does not run{advice}"
            )
    if READOUT_FILE in contents.files and DECISION_CONFIG not in contents.files:
        raise contents.refusal(f"it has {READOUT_FILE}, so it needs the d3 or pplx format and a {DECISION_CONFIG}")
    read = {*contents.shards, READOUT_FILE, {"kev": KEV_HEAD, "clef": CLEF_HEAD}.get(found or "")}
    if ADAPTER_CONFIG in contents.files:  # Only the first of these is read, and it must be there.
        read |= {ADAPTER_FILE, "adapter_model.bin"}
    for file in sorted(contents.files - read):
        if _WEIGHTS.fullmatch(file) and not _SKIPPED.fullmatch(file.rpartition(".")[0]):
            raise contents.refusal(
                f"nothing would read {file}, which may be a head; "
                "if the answers do not depend on it, use a copy of the folder without it"
            )
    return found
