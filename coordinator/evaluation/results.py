"""Saved results: the rows of `duoscore score` and of `--save`, as far as an evaluation reads them."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from ...protocol.answer_options import AnswerOptions
from ...protocol.answers import Answer, ChoiceAnswer, NoulAnswer
from ...protocol.questions import Choice, Noul, Question, Score
from ...protocol.tags import AnyAnswer, unfolded

Role = Literal["K", "U", "Duo"]
ROLES: tuple[Role, ...] = ("K", "U", "Duo")


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Answers(_Part):
    answers: dict[str, Annotated[AnyAnswer, Field(discriminator="type")]]
    model: str | None = None

    @cached_property
    def plain(self) -> dict[str, Answer]:
        """A question of tags is evaluated as its nouls."""
        return unfolded(self.answers)


class _Timings(_Part):
    K: float | None = None
    U: float | None = None


class _Route(_Part):
    prefix_tokens: int = 0
    computed_tokens: int = 0
    cached_tokens: int = 0


class _Optimization(_Part):
    batch_requests: int = Field(default=1, ge=1)
    k_route: _Route | None = None


class Opinions(_Part):
    K: Answers | None = None
    U: Answers | None = None
    Duo: Answers | None = None

    def answers(self, role: Role) -> dict[str, Answer]:
        given: Answers | None = getattr(self, role)
        return given.plain if given else {}


class Result(Opinions):
    id: Any = None
    line: int
    gold: Any = None
    state: Any = None
    state_digest: str | None = None
    # By question id. Results need not have them.
    question_digests: dict[str, str] = Field(default_factory=dict)
    escalated: list[str] | None = None
    # Under `--agreement`, where only Duo has every answer.
    cheap_stage: str | None = None
    calibrated: bool = False
    options: AnswerOptions = Field(default_factory=dict)
    warnings: list[str] | None = None
    timings_ms: _Timings = _Timings()
    optimization: _Optimization = _Optimization()
    # The answers with every choice's options in reverse order.
    reversed: Opinions | None = None

    def roles(self) -> list[Role]:
        """Those that have answered every question. With one model, Duo would only repeat it."""
        if self.escalated is not None:
            return ["U", "Duo"] if self.U and not self.cheap_stage else ["Duo"]
        present: list[Role] = [role for role in ROLES if self.answers(role)]
        return ["K"] if present == ["K", "Duo"] else present

    def questions(self) -> dict[str, Question]:
        """What the answers show of their questions, which is enough to read `gold`."""
        given = self.answers("Duo") or self.answers("K") or self.answers("U")
        return {name: _question(answer) for name, answer in given.items()}

    def costs(self) -> tuple[float, float, float]:
        """Milliseconds: U's, K's on the state, and K's on each question. A pass's time is shared among its requests.

        A request in which either model's answers were reused counts for neither.
        """
        if self.timings_ms.K is None or self.timings_ms.U is None:
            return 0, 0, 0
        k, u = (ms / self.optimization.batch_requests for ms in (self.timings_ms.K, self.timings_ms.U))
        route = self.optimization.k_route or _Route()
        state = min(1, max(0, route.prefix_tokens - route.cached_tokens) / max(1, route.computed_tokens))
        return u, k * state, k * (1 - state) / max(1, len(self.answers("K")))


def _question(answer: Answer) -> Question:
    if isinstance(answer, NoulAnswer):
        return Noul.model_construct()
    if isinstance(answer, ChoiceAnswer):
        return Choice.model_construct(criteria=answer.probabilities)
    return Score.model_construct(criteria=list(answer.legend.values()))


class Problem(_Part):
    line: int
    error: str


@dataclass
class Omissions:
    """What a run leaves out."""

    problems: list[Problem] = field(default_factory=list)
    unlabelled: int = 0

    def add(self, line: int, *errors: str) -> None:
        self.problems += [Problem(line=line, error=error) for error in errors]
