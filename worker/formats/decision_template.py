"""transformers' `decision.json` and `decision_template.jinja`, from a checkpoint or from `--target-template`.

A template runs in transformers' sandbox, with the mistakes that Jinja passes over in silence made visible.
"""

import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from difflib import get_close_matches
from string import ascii_uppercase
from typing import Annotated, Any, Literal, Self

import jinja2
from jinja2 import nodes
from jinja2.meta import find_undeclared_variables
from jinja2.utils import missing
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter
from transformers.utils.chat_template_utils import _compile_jinja_template

from ...protocol.checkpoints.families import DECISION_SETTINGS, DECISION_TEMPLATE
from ...protocol.errors import InvalidRequest, StartupError
from ...protocol.settings import ModelSpec
from ..loading.checkpoint import Checkpoint, read_json
from ..text.chat_template import REPLY, TODAY
from ..text.tokenizer import Tokenizer
from ..text.turns import user

# What a template gets as `question`.
FIELDS: Sequence[str] = ("name", "type", "instructions", "options", "labels", "descriptions")
# The absent fields that the running template has printed or looped over.
_absent = ContextVar[dict[str, None]]("absent")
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


class _Undefined(jinja2.Undefined):
    """An absent field stays empty, as in transformers, and is noted. An unknown variable is an error."""

    __slots__ = ()

    def __str__(self) -> str:
        self._note()
        return ""

    def __iter__(self) -> Iterator[Any]:
        self._note()
        return iter(())

    def _note(self) -> None:
        name = str(self._undefined_name)
        if self._undefined_exception is not jinja2.UndefinedError:  # The sandbox has refused an attribute.
            self._fail_with_undefined_error()
        if self._undefined_hint:  # Such as the first item of an empty list.
            return
        if self._undefined_obj is not missing:
            _absent.get()[name] = None
        elif not name.endswith("_token"):  # A tokenizer need not have every special token.
            meant = "".join(f"; did you mean question.{field}?" for field in get_close_matches(name, FIELDS, 1))
            raise jinja2.UndefinedError(f"there is no variable {name!r}{meant}")


class _Method:
    """Jinja reads `state.title` as Python's `str.title` if the state is a text. This can be called, and not printed."""

    def __init__(self, method: Callable[..., Any], name: str, owner: object) -> None:
        self._method, self._name, self._owner = method, name, owner

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._method(*arguments, **options)

    def __repr__(self) -> str:
        if isinstance(self._owner, dict):
            raise TypeError(f"{self._name!r} is a method of every object; write ['{self._name}'] for the field")
        raise TypeError(f"{'a text' if isinstance(self._owner, str) else 'this value'} has no field {self._name!r}")


def _guarding(look_up: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def guarded(owner: Any, name: Any) -> Any:
        found = look_up(owner, name)
        is_method = isinstance(owner, str | dict | list) and callable(found) and not isinstance(found, _Undefined)
        return _Method(found, name, owner) if is_method else found

    return guarded


class DecisionTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        """Raises `ValueError` for a mistake that shows without a request."""
        self._reveal = tokenizer.reveal
        special = {
            name: tokenizer.rename(x) for name, x in tokenizer.stock.special_tokens_map.items() if isinstance(x, str)
        }
        self._given = {"messages": [user("")], "tools": None, "documents": None, "strftime_now": TODAY.strftime}
        self._given |= special | REPLY
        sandbox: Any = _compile_jinja_template("").environment.overlay(undefined=_Undefined)
        sandbox.getattr, sandbox.getitem = _guarding(sandbox.getattr), _guarding(sandbox.getitem)
        try:
            # Only what the template itself spells becomes a control token, whatever it does to a request's text.
            tree = sandbox.parse(tokenizer.rename(source))
            _check_fields(tree)
            variables, self._template = find_undeclared_variables(tree), sandbox.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(self._fault(error)) from None
        if "state" not in variables or not variables & {"question", "questions"}:
            raise ValueError("its decision template must use `state`, and `question` or `questions`")
        # Whether one prompt holds all of a request's questions.
        self.joint = "questions" in variables

    def render(self, state: Any, questions: list[dict[str, Any]]) -> tuple[str, list[str]]:
        """The text, and the fields that the template reads and the request lacks."""
        _absent.set(absent := {})
        try:
            text = self._template.render(self._given, state=state, question=questions[0], questions=questions)
        except Exception as error:  # A template can raise any error.
            raise InvalidRequest(self._fault(error)) from None
        return text, list(absent)

    def _fault(self, error: Exception) -> str:
        frames = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == "<template>"]
        line = getattr(error, "lineno", None) or (frames[-1] if frames else 0)
        place = f", at line {line}" if line else ""
        cause = self._reveal(str(getattr(error, "message", None) or error))[:200]
        return f"the decision template fails{place}: {cause}"


def _check_fields(tree: nodes.Template) -> None:
    for access in tree.find_all(nodes.Getattr):
        is_unknown = getattr(access.node, "name", None) == "question" and access.attr not in FIELDS
        if is_unknown and (meant := get_close_matches(access.attr, FIELDS)):
            cause = f"a question has no {access.attr!r}; did you mean {meant[0]!r}?"
            raise jinja2.TemplateSyntaxError(cause, access.lineno)
