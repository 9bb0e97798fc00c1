"""What a run's results depend on. It is stored beside them, so that `--resume` never joins two different runs."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from ...protocol.checkpoints import locate
from ...protocol.errors import StartupError
from ...protocol.replies import Ready
from ...protocol.settings import RANDOM, Settings
from .paths import open_input, whole
from .rows import Source

# By the name that a refusal gives each. One that is null is left out.
Facts = Mapping[str, str | None]

VERSION = 1
# The options besides the models' own that change an answer by more than rounding.
_OPTIONS = ("tokenizer", "d3_attention", "d3_layout", "sparse_threshold", "sparse_stride")
_MODEL_FILES = (".safetensors", ".json", ".jinja", ".model")
_SAMPLES, _SAMPLE_BYTES = 1024, 2**16


def asked_facts(source: Source, settings: Settings) -> Facts:
    """What is known before the models load."""
    models = {model.role: model for model in settings.models()}
    facts = {
        "the input": _digest(source.path),
        "the questions": source.questions and _hash(json.dumps(source.asked(settings)).encode()),
        "--state": json.dumps(source.state) if source.state else None,
        "the calibration": settings.calibration and _digest(Path(settings.calibration).expanduser()),
        "U's role": "drafter" if settings.drafter else "scorer" if "U" in models else None,
    }
    for role in ("K", "U"):
        model = models.get(role)
        facts[f"the model {role}"] = model and absolute(model.name)
        facts[f"--scheme for {role}"] = model and model.scheme
        facts[f"the format option for {role}"] = model and model.format
    changed = settings.model_dump(include=set(_OPTIONS), exclude_defaults=True)
    return facts | {f"--{name.replace('_', '-')}": str(changed[name]) if name in changed else None for name in _OPTIONS}


def loaded_facts(settings: Settings, ready: Ready) -> Facts:
    """What only the machine that runs the models knows."""
    facts: dict[str, str | None] = {}
    for model, info in zip(settings.models(), (ready.k, ready.u), strict=False):
        facts[f"{model.role}'s scheme"] = info and info.scheme
        facts[f"{model.role}'s format"] = info and info.format
        if not model.name.startswith(RANDOM):
            files = sorted(path for path in locate(model.name).iterdir() if path.suffix in _MODEL_FILES)
            digests = " ".join(f"{path.name}:{_sampled(path)}" for path in files if path.is_file())
            facts[f"{model.role}'s weights or configuration"] = _hash(digests.encode(errors="replace"))
    return facts


def absolute(name: str) -> str:
    """A model's or a file's name, so that it means the same from any folder."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else name


def differences(before: Facts, now: Facts) -> str:
    """In words, those of `now` that are not as `before`."""
    changes = []
    for name, value in now.items():
        if (old := before.get(name)) != value:
            opaque = "sha256:" in f"{old}{value}"
            changes.append(name if opaque else f"{name} ({old or 'none'}, now {value or 'none'})")
    return "; ".join(changes)


def store(path: Path, facts: Facts) -> None:
    known = {name: value for name, value in facts.items() if value is not None}
    with whole(path) as draft:
        draft.write_text(json.dumps({"version": VERSION, "facts": known}, indent=1) + "\n")


def load(path: Path) -> Facts:
    try:
        stored = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"cannot resume without {path}, which describes the run: {error.strerror}") from None
    except ValueError:
        stored = None
    match stored:
        case {"version": 1, "facts": dict(facts)}:
            return facts
        case {"version": int(version)} if version > VERSION:
            raise StartupError(f"cannot resume: {path} has version {version}, and this duoscore reads {VERSION}")
    raise StartupError(f"cannot resume: {path} is damaged; start again with --overwrite")


def _hash(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def _digest(path: Path) -> str:
    with open_input(path) as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def _sampled(path: Path) -> str:
    """Reads a file up to 64 MiB whole, and that much of a larger one, evenly spread. Dates would not survive a copy."""
    size = path.stat().st_size
    digest = hashlib.sha256(b"%d" % size)
    with path.open("rb") as file:
        for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(offset)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
