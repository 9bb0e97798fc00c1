"""The `template` format: a prompt that a checkpoint or a user has written, by transformers' convention."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from os.path import commonprefix
from string import ascii_uppercase
from typing import Any

from ...patches.layout import Tokens
from ...protocol.errors import InvalidRequest, TooLarge
from ...protocol.questions import Noul, Question
from ...protocol.requests import QuestionRequest
from ..text.controls import READOUT
from ..text.pieces import PromptPrefix
from ..text.tokenizer import Tokenizer
from ..text.turns import user
from .base import Format, PromptText, Source, Worded
from .decision_template import FIELDS, Decision, DecisionTemplate
from .wording import Wording, as_text, descriptions

# A state that no prompt is likely to hold. A prompt differs from the same one with this where its own state stands.
_OTHER_STATE = "\ue000"
# The most text that one request's prompts may hold. `SizeCheck` cannot know how often a template repeats the state.
_MOST_CHARACTERS = 2**25
_MOST_WARNINGS = 8


@dataclass(frozen=True, kw_only=True)
class _Shown(Wording):
    # What the template gets as `question`; and the prompt with `_OTHER_STATE`, if each question has its own.
    fields: dict[str, Any]
    other_prompt: str


class Templated(Format):
    name = "template"
    writes_controls = True

    def __init__(self, tokenizer: Tokenizer, source: Source) -> None:
        super().__init__(tokenizer, source)
        decision = Decision.of(source.checkpoint, source.spec)
        self._decision, self._mark, self.temperatures = decision, tokenizer.rename(READOUT), decision.temperature
        self.digests = {"template": f"sha256:{sha256(decision.model_dump_json().encode()).hexdigest()[:16]}"}
        self._template = None if decision.chat_template is None else DecisionTemplate(decision.chat_template, tokenizer)
        if self._template:
            self.joint = self._template.joint
            self.depends_on = "request" if self.joint else "id"
            self._refuse_built_controls()
        elif not tokenizer.has_template:
            raise ValueError("it has neither a decision template nor a chat template; give one with --target-template")
        for type in decision.labels:
            self._ids(decision.labels_of(type))

    def _refuse_built_controls(self) -> None:
        """One that a template joins from parts would reach the model as text."""
        sample = dict(zip(FIELDS, ("q", "choice", "?", ["a", "b"], ["A", "B"], ["a", "b"]), strict=True))
        if (prompt := self._with_other_state([sample])) != self.tokenizer.rename(prompt):
            raise ValueError("its decision template builds a control token from parts; spell each one out")

    def _ids(self, labels: Sequence[str]) -> list[list[int]]:
        ids = [self.tokenizer.encode(self.tokenizer.rename(label)).tolist() for label in labels]
        for label, own in zip(labels, ids, strict=True):
            if len(own) != 1 or own[0] < 0 or own[0] == self.tokenizer.stock.unk_token_id or ids.count(own) > 1:
                raise ValueError(f"the label {label!r} is not a token of its own; set others in decision.json")
        return ids

    def _word(self, name: str, question: Question) -> Wording:
        described = descriptions(question)
        if isinstance(question, Noul):
            described = {side: described.get(side) for side in self._decision.noul_options}
        if len(labels := self._decision.labels_of(question.type)[: len(described)]) < len(described):
            cause = f"this model has labels for {len(labels)} options; list more under labels.{question.type}"
            raise InvalidRequest(f"{cause} in decision.json", "questions", name, "criteria")
        try:
            ids = self._ids(labels)
        except ValueError as error:
            raise InvalidRequest(str(error), "questions", name) from None
        values = name, question.type, question.instructions, list(described), labels, list(described.values())
        fields = dict(zip(FIELDS, values, strict=True))
        other = "" if self.joint else self._with_other_state([fields])
        return _Shown(
            as_text(fields), list(described), labels, ids, [id for (id,) in ids], fields=fields, other_prompt=other
        )

    def _drafts(self, request: QuestionRequest, questions: Mapping[str, Question]) -> list[PromptText]:
        worded = self._worded(request, questions)
        groups = [[each] for each in worded]
        if self.joint:  # Under `_debias`, a second prompt has all the reversed wordings.
            first = dict(reversed(worded))
            groups = [[(name, first[name]) for name in questions], list(dict(worded).items())]
            groups = groups[: 1 + (len(worded) > len(questions))]
        self.tokenizer.refuse_endless(as_text(request.state), "state")
        drafts, heads, size = [], dict[PromptPrefix, PromptPrefix](), 0
        for group in groups:
            draft = self._draft(request.state, group, request.leading_images)
            # Where each question comes before the state, each prompt has a copy of it.
            size += len(draft.tail) + len(draft.head.text) * (draft.head not in heads)
            if size > _MOST_CHARACTERS:
                raise TooLarge("the template repeats the state for each; ask fewer at a time", "questions")
            drafts.append(draft._replace(head=heads.setdefault(draft.head, draft.head)))
        if request.debias and len({(draft.questions[0][0], draft.head, draft.tail) for draft in drafts}) < len(drafts):
            cause = "the template writes the same prompt when the options are reversed"
            raise InvalidRequest(f"{cause}; list them from question.options, or leave the option out", "_debias")
        return drafts

    def _draft(self, state: Any, group: Worded, images: str) -> PromptText:
        shown = [each for _, each in group if isinstance(each, _Shown)]
        fields = [each.fields for each in shown]
        try:
            text, absent = self._prompt(state, fields)
        except InvalidRequest as error:
            raise InvalidRequest(str(error), "questions" if self.joint else f"questions.{group[0][0]}") from None
        other = self._with_other_state(fields) if self.joint else shown[0].other_prompt
        if images and not other:
            raise InvalidRequest("the template has no one place for the state; put them in it with `assets`", "images")
        if text == other and state != _OTHER_STATE:
            raise InvalidRequest("the template shows none of it before the last mark; check its fields' names", "state")
        start, end = _difference(text, other)
        if images:
            text, end = text[:start] + images + text[start:], end + len(images)
        # The state's last token stays out of the cache if nothing follows it.
        head = PromptPrefix(text[:end], end if end < len(text) else None, start)
        warnings = [
            f"state: the template reads the field {field[:40]!r}, which is missing, so the prompt has nothing there"
            for field in absent[:_MOST_WARNINGS]
        ]
        return PromptText(head, text[end:], group, warnings=warnings)

    def _with_other_state(self, questions: list[dict[str, Any]]) -> str:
        with suppress(InvalidRequest):  # The template may take only objects as states.
            return self._prompt(_OTHER_STATE, questions)[0]
        return ""

    def _prompt(self, state: Any, questions: list[dict[str, Any]]) -> tuple[str, list[str]]:
        """The text up to its last mark, since no later token is read; and the fields that the template found absent.

        A single mark is dropped, as it then ends the prompt.
        """
        if not self._template:
            return self.tokenizer.render([user(_generic(state, questions[0]))])[0], []
        text, absent = self._template.render(state, questions)
        *read, rest = text.split(self._mark)
        if len(read or [rest]) != len(questions):
            raise InvalidRequest(f"the template must write one {READOUT} for each question, and wrote {len(read)}")
        if not self.tokenizer.reveal((read or [rest])[0]):
            raise InvalidRequest("the template writes nothing before the place where the answer is read")
        return self._mark.join([*read, ""]) if len(read) > 1 else (read or [rest])[0], absent

    def _marks(self, draft: PromptText, positions: Tokens) -> Tokens:
        """All labels of a question are read at its mark."""
        return positions.repeat([len(wording.tokens) for _, wording in draft.questions])[:, None]


def _difference(text: str, other: str) -> tuple[int, int]:
    """Where `text` starts to differ from `other`, and where it stops."""
    start = len(commonprefix([text[: len(other)], other]))
    end = len(text) - len(commonprefix([text[::-1][: len(other)], other[::-1]]))
    return min(start, end), end


def _generic(state: Any, question: dict[str, Any]) -> str:
    """The user's turn of transformers' generic decision prompt."""
    type, labels = question["type"], question["labels"]
    lines = ["" if question["instructions"] is None else as_text(question["instructions"])]
    for label, option, about in zip(labels, question["options"], question["descriptions"], strict=True):
        about = "" if about is None else as_text(about)
        if type == "noul":
            about = about or ("" if labels == ["Yes", "No"] else option)
            lines.append(about and f"{label}: {about}")
        else:
            lines.append(f"{label}. " + (about if type == "score" else f"{option}: {about}" if about else option))
    if type == "noul":
        lines.append(f"Answer {labels[0]} or {labels[1]} only.")
    else:
        sign = "letter" if labels == list(ascii_uppercase[: len(labels)]) else "label"
        what = "option" if type == "choice" else "level"
        lines.append(f"Answer with the {sign} of the {what} that fits best ({labels[0]} to {labels[-1]}) only.")
    return f"{as_text(state)}\n\n" + "\n".join(filter(None, lines))
