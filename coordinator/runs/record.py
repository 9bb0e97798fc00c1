"""What a run's results depend on. It is stored beside them, so that `--resume` never joins two different runs."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, ValidationError

from ...protocol import migrate
from ...protocol.answer_options import in_words
from ...protocol.checkpoints.digests import sampled
from ...protocol.checkpoints.folder import locate
from ...protocol.cli.outputs import writing
from ...protocol.errors import StartupError
from ...protocol.provenance import Provenance, absolute
from ...protocol.replies import Ready, Record
from ...protocol.settings import RANDOM, Settings
from ..commands.request_options import FLAGS, KIND_FLAGS, RequestOptions
from ..supervision.settings import server_of
from ..tables.source import Source
from .warned import Warned

# By the name that a refusal gives each.
Facts = dict[str, str | None]

# The options besides the models' own that change an answer by more than rounding.
_OPTIONS = ("tokenizer", "d3_attention", "d3_layout", "sparse_threshold", "sparse_stride")
_MOST_RECORD_BYTES = 2**24
_CONFIGURATION_FILES = (".json", ".jinja", ".model")


class Loaded(Record):
    """What only the machine that runs the models knows."""

    origin: Provenance
    facts: Facts

    @classmethod
    def of(cls, settings: Settings, options: RequestOptions, ready: Ready) -> Self:
        origin = Provenance.of(settings, options.recorded()).confirmed(ready.k, ready.u)
        facts: dict[str, str | None] = {}
        for spec, model in zip(settings.models(), filter(None, (origin.K, origin.U)), strict=False):
            facts[f"{spec.role}'s scheme"], facts[f"{spec.role}'s format"] = model.scheme, model.format
            facts |= {f"{spec.role}'s {name}": digest for name, digest in (model.additions or {}).items()}
            if not spec.name.startswith(RANDOM):
                folder = locate(spec.name, weights=False)
                files = (path for path in folder.iterdir() if path.suffix in _CONFIGURATION_FILES)
                digests = f"{model.fingerprint} {sampled(filter(Path.is_file, files))}"
                facts[f"{spec.role}'s weights or configuration"] = _hash(digests.encode())
        return cls(origin=origin, facts=facts)


@dataclass
class Tally:
    rows: int = 0
    failed: int = 0
    first_failure: str = ""
    warned: Warned = field(default_factory=Warned)
    # Under --swap, by question: in how many rows the two orders gave different answers.
    order_decided: dict[str, int] = field(default_factory=dict)

    def add(
        self, number: int, error: object, warnings: Sequence[str] | None, decided: Mapping[str, bool] | None = None
    ) -> None:
        self.rows += 1
        for question, by_order in (decided or {}).items():
            self.order_decided[question] = self.order_decided.get(question, 0) + by_order
        self.warned.add(number, warnings)
        if error:
            self.failed += 1
            self.first_failure = self.first_failure or f"line {number}: {error}"


class RunRecord(Record):
    """The file `OUT.run`, which describes the results in `OUT`. `finished` is set once all rows are there."""

    version: Literal[1] = 1
    origin: Provenance
    facts: Facts
    finished: Tally | None = None
    # From a number of bytes to the SHA-256 of that many at the start of the results. The first release stored none.
    digests: dict[int, str] = Field(default_factory=dict)

    @property
    def size(self) -> int:
        """How long the results were when the record was last stored."""
        return max(self.digests, default=0)

    def describes(self, results: Path) -> bool:
        """Whether the results are those of this run. They may have lost their end."""
        digest = hashlib.sha256()
        with results.open("rb") as file:
            for size, expected in sorted(self.digests.items()):
                while data := file.read(min(size - file.tell(), 2**20)):
                    digest.update(data)
                if file.tell() == size and digest.hexdigest() != expected:
                    return False
            return not (self.finished and self.digests and file.read(1))

    def store(self, results: Path) -> None:
        with writing(record_path(results)) as file:
            file.write(json.dumps(self.model_dump(), indent=1).encode() + b"\n")

    @classmethod
    def beside(cls, results: Path) -> Self | None:
        """The record of these results, if they have a readable one."""
        try:
            return cls.load(results) if record_path(results).is_file() else None
        except StartupError:
            return None

    @classmethod
    def load(cls, results: Path) -> Self:
        path = record_path(results)
        try:
            with path.open("rb") as file:
                fields = json.loads(file.read(_MOST_RECORD_BYTES))
                return cls.model_validate(fields | {"origin": migrate.saved_header(fields.get("origin", {}))})
        except OSError as error:
            raise StartupError(f"cannot resume without {path}, which describes the run: {error.strerror}") from None
        except ValueError as error:
            if isinstance(error, ValidationError) and (fault := error.errors()[0])["loc"] == ("version",):
                raise StartupError(f"cannot resume: {path} has version {fault['input']}, not 1") from None
            raise StartupError(f"cannot resume: {path} is damaged; start again with --overwrite") from None


def record_path(results: Path) -> Path:
    return results.with_name(f"{results.name}.run")


def partial_path(results: Path) -> Path:
    return results.with_name(f"{results.name}.partial")


def asked_facts(source: Source, settings: Settings) -> Facts:
    """What is known before the models load. A service tells its own `model_facts` later."""
    facts = {
        "the input": _digest(source),
        "the questions": source.questions and _hash(json.dumps(source.asked(settings)).encode()),
        "--state": json.dumps(source.state) if source.state else None,
        "--image": json.dumps(source.images) if source.images else None,
        "--encoding": source.encoding,
        "--no-header or --columns": None if source.columns is None else json.dumps(source.columns),
        "--sheet": source.sheet,
        "--fill": "true" if source.fill else None,
        "--swap": source.swap,
        "--keep": json.dumps(source.keep) if source.keep else None,
        "--limit": str(source.limit) if source.limit else None,
    }
    recorded = source.options.recorded()
    facts |= {flag.name: in_words(recorded[name]) if name in recorded else None for name, flag in FLAGS.items()}
    given = source.options.fields
    facts |= {flag: str(given[name]) if name in given else None for name, flag in KIND_FLAGS.items()}
    return facts if server_of(settings) else facts | model_facts(settings, source.options)


def model_facts(settings: Settings, options: RequestOptions) -> Facts:
    """What the settings say of the models and of how they run."""
    models = {model.role: model for model in settings.models()}
    facts = {
        "the calibration": settings.calibration and _digest(Source(Path(settings.calibration).expanduser())),
        "U's role": "drafter" if settings.draft_model else "scorer" if "U" in models else None,
    }
    for role in ("K", "U"):
        model = models.get(role)
        facts[f"the model {role}"] = model and absolute(model.name)
        facts[f"--scheme for {role}"] = model and model.scheme
        facts[f"the format option for {role}"] = model and model.format
        facts[f"the adapter for {role}"] = model and model.adapter and absolute(model.adapter)
        facts[f"the template for {role}"] = (
            model and model.template and sampled(filter(Path.is_file, model.template_files))
        )
    facts["--force-opt"] = options.recorded().get("_opt")
    changed = settings.model_dump(include=set(_OPTIONS), exclude_defaults=True)
    return facts | {f"--{name.replace('_', '-')}": str(changed[name]) if name in changed else None for name in _OPTIONS}


def differences(before: Facts, now: Facts) -> str:
    """In words, those of `now` that are not as `before`."""
    changes = []
    for name, value in now.items():
        if (old := before.get(name)) != value:
            opaque = "sha256:" in f"{old}{value}"
            changes.append(name if opaque else f"{name} ({old or 'none'}, now {value or 'none'})")
    return "; ".join(changes)


def _hash(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def _digest(source: Source) -> str:
    return f"sha256:{source.digest()}"
