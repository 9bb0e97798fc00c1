"""transformers' `decision.json` and `decision_template.jinja`, from a checkpoint or from `--target-template`."""

import logging
from string import ascii_uppercase
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from ...protocol.checkpoints.families import DECISION_SETTINGS, DECISION_TEMPLATE
from ...protocol.errors import StartupError
from ...protocol.settings import ModelSpec
from ..loading.checkpoint import Checkpoint, read_json

_Type = Literal["noul", "choice", "score"]


class Decision(BaseModel):
    """The two files together. Without a template, transformers' generic prompt is used."""

    model_config = ConfigDict(extra="allow")

    labels: dict[_Type, list[str]] = {}
    temperature: dict[_Type, Annotated[float, Field(gt=0, allow_inf_nan=False)]] = {}
    noul_options: tuple[Literal["true"], Literal["false"]] | tuple[Literal["false"], Literal["true"]] = "true", "false"
    chat_template: str | None = None
    # It has no effect, since a request's text never becomes a control token.
    sanitize_control_tokens: bool = True
    adapter: str | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint, spec: ModelSpec) -> Self:
        if spec.template:
            template, settings = spec.template_files
            if not template.is_file():
                raise StartupError(f"the template {spec.template} is not a file")
            settings = settings if settings.is_file() else None
        else:
            names = DECISION_TEMPLATE, DECISION_SETTINGS
            template, settings = (checkpoint.path(name) if checkpoint.has(name) else None for name in names)
        decision = read_json(settings, TypeAdapter(cls)) if settings else cls()
        if decision.model_extra:
            logging.warning("%s sets %s, which has no effect", settings, ", ".join(decision.model_extra))
        if decision.adapter and spec.template and not (checkpoint.parts and checkpoint.parts.adapter):
            raise StartupError(f"{settings} names an adapter; give its folder with --target-adapter")
        if template:
            try:
                decision.chat_template = template.read_text(encoding="utf-8-sig")
            except UnicodeDecodeError as error:
                line = error.object.count(b"\n", 0, error.start) + 1
                raise StartupError(f"{template} is not UTF-8, at line {line}; save it as UTF-8") from None
        return decision

    def labels_of(self, type: _Type) -> list[str]:
        return self.labels.get(type) or (["Yes", "No"] if type == "noul" else list(ascii_uppercase))
