"""`type: tags`, which is one noul for each tag.

Validation replaces such a question by its nouls, with the ids `QUESTION.TAG`. Models, stores and calibrations see only
those, and `folded` joins their answers for the reply.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, SerializeAsAny

from .answers import Answer, BaseAnswer, ChoiceAnswer, Chunk, Decision, NoulAnswer, ScoreAnswer, omitted_if_null
from .errors import DuoscoreError, InvalidRequest, TooLarge
from .questions import Choice, Noul, Options, OptionsQuestion, Question, Score

# Each noul repeats its question's instructions. A request's may come to this many characters in all.
_MOST_REPEATED = 2**20


class Tags(OptionsQuestion):
    """Any number of named options."""

    type: Literal["tags"] = "tags"

    if TYPE_CHECKING:

        def __init__(self, *, criteria: Options, instructions: Any = None, type: str = "tags") -> None: ...


class TagNoul(Noul):
    """Whether one tag of the question `of` applies."""

    of: str = Field(exclude=True)
    tag: str = Field(exclude=True)


class TagsAnswer(BaseAnswer):
    """`tags` are those whose probability is over 0.5. The `decision` is to accept only if that of every tag is."""

    type: Literal["tags"] = "tags"
    tags: list[str]
    probabilities: dict[str, float]
    decision: Decision | None = omitted_if_null()
    chunks: list[Chunk] | None = omitted_if_null()


AnyQuestion = Annotated[Noul | Choice | Score | Tags, Field(discriminator="type")]
AnyAnswer = SerializeAsAny[Annotated[NoulAnswer | ChoiceAnswer | ScoreAnswer | TagsAnswer, Field(discriminator="type")]]


def plain_questions(questions: Mapping[str, AnyQuestion]) -> dict[str, Question]:
    """With the nouls of each tags question in its place."""
    plain, repeated = dict[str, Question](), 0
    for name, question in questions.items():
        if not isinstance(question, Tags):
            plain[name] = question
            continue
        instructions = _as_text(question.instructions)
        if (repeated := repeated + (len(name) + len(instructions)) * len(question.criteria)) > _MOST_REPEATED:
            cause = f"repeated for each tag, its text is over {_MOST_REPEATED} characters; put long text in _system"
            raise TooLarge(cause, "questions", name[:80])
        for tag, description in question.criteria.items():
            if (id := f"{name}.{tag}") in questions or id in plain:
                raise InvalidRequest(f"its tag {tag!r} has the id {id!r} of another question", "questions", name)
            meaning = f" ({_as_text(description)})" if description else ""
            asked = f'{instructions}\nDoes "{tag}"{meaning} apply?'.lstrip()
            plain[id] = TagNoul(instructions=asked, of=name, tag=tag)
    return plain


def plain_wordings(asked: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """A request's questions as JSON, in the form in which a calibration meets them: plain, with options by name."""
    wordings = {id: question for id, question in asked.items() if isinstance(question, dict)}
    for id, question in list(wordings.items()):
        if model := {"choice": Choice, "tags": Tags}.get(str(question.get("type"))):
            with suppress(ValueError, DuoscoreError):
                plain = plain_questions({id: model.model_validate(question)})
                del wordings[id]
                wordings |= {name: each.model_dump() for name, each in plain.items()}
    return wordings


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def asked_as(questions: Mapping[str, Question], ids: Iterable[str]) -> list[str]:
    """The ids that the caller gave these plain questions."""
    return list(dict.fromkeys(each.of if isinstance(each := questions[id], TagNoul) else id for id in ids))


def folded(questions: Mapping[str, Question], answers: Mapping[str, Answer]) -> dict[str, AnyAnswer]:
    """The answers to plain questions, with those of each tags question joined."""
    joined: dict[str, Any] = {}
    for id, given in answers.items():
        if isinstance(question := questions[id], TagNoul):
            joined.setdefault(question.of, {})[question.tag] = given
        else:
            joined[id] = given
    return {id: _of_nouls(given) if isinstance(given, dict) else given for id, given in joined.items()}


def _of_nouls(nouls: Mapping[str, NoulAnswer]) -> TagsAnswer:
    decisions: set[Decision | None] = {given.decision for given in nouls.values()}
    chunks = [
        Chunk(
            start=own[0].start, end=own[0].end, probabilities=dict(zip(nouls, (x.noul or 0 for x in own), strict=True))
        )
        for own in zip(*(given.chunks or () for given in nouls.values()), strict=True)
    ]
    return TagsAnswer(
        tags=[tag for tag, given in nouls.items() if given.noul > 0.5],
        probabilities={tag: given.noul for tag, given in nouls.items()},
        decision=decisions.pop() if len(decisions) == 1 else "review",
        chunks=chunks or None,
    )


def evidence(given: AnyAnswer) -> tuple[int, int] | None:
    """The span of the chunk that most supports a yes, or else the likeliest option, level or tag."""
    if not given.chunks:
        return None
    if isinstance(given, NoulAnswer):
        best = max(given.chunks, key=lambda chunk: chunk.noul or 0)
    else:
        option = max(given.probabilities, key=given.probabilities.__getitem__)
        best = max(given.chunks, key=lambda chunk: (chunk.probabilities or {})[option])
    return best.start, best.end


def unfolded(answers: Mapping[str, AnyAnswer]) -> dict[str, Answer]:
    """With a noul's answer for each tag, without chunks. Each has the decision of the whole answer."""
    plain = dict[str, Answer]()
    for id, given in answers.items():
        if isinstance(given, TagsAnswer):
            plain |= {
                f"{id}.{tag}": NoulAnswer(noul=share, decision=given.decision)
                for tag, share in given.probabilities.items()
            }
        else:
            plain[id] = given
    return plain
