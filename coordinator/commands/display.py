"""Replies for a person at a terminal."""

import json
from heapq import nlargest
from typing import Any

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ...protocol.answers import ChoiceAnswer, NoulAnswer, ScoreAnswer
from ...protocol.cli.terminal import printable
from ...protocol.link.frames import error_of, warnings_of
from ...protocol.replies import Classified, Embedded, Probed, Reranked, Scored
from ...protocol.tags import AnyAnswer, TagsAnswer, evidence

_COLOURS = {"K": "cyan", "U": "magenta", "Duo": "green"}
_MOST_OPTIONS = 10
_STATE_CHARACTERS = 240


def plain(value: Any, style: str = "", limit: int | None = None) -> Text:
    """A user's value on one line, with neither markup nor a terminal's control codes in effect."""
    text = " ".join((value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)).split())
    if limit and len(text) > limit:
        text = text[: limit - 1] + "…"
    return Text(printable(text), style)


def show_reply(number: int, line: bytes, reply: bytes, width: int) -> RenderableType:
    if error := error_of(reply):
        return Group(Text.assemble((f"line {number}: ", "bold red"), plain(str(error), "red")), "")
    request = json.loads(line)
    warnings = [plain(f"Warning: {warning}", "yellow") for warning in warnings_of(reply)]
    if request.get("_kind") == "graph_probe":
        return show_probe(Probed.model_validate_json(reply))
    if request.get("_kind") == "generate":
        return Group(Text(f"line {number}", "bold"), plain(json.loads(reply)["text"]), *warnings, "")
    if request.get("_kind") in ("explain", "loglikelihood", "stats"):
        return Group(plain(reply.decode()), "")
    title = plain(f"line {number}" if request.get("id") is None else request["id"], "bold")
    if request.get("_kind") == "rerank":
        return Group(title, *_ranking(request, Reranked.model_validate_json(reply), width), *warnings, "")
    if request.get("_kind") == "classify":
        return Group(title, *_classes(request, Classified.model_validate_json(reply), width), *warnings, "")
    if request.get("_kind") == "embed":
        vectors = Embedded.model_validate_json(reply).K.vectors()
        starts = (f"  {len(vector)} numbers: {', '.join(f'{x:.3f}' for x in vector[:6])}, …" for vector in vectors)
        return Group(title, *map(Text, starts), *warnings, "")
    scored = Scored.model_validate_json(reply)
    models = {name: model.answers for name, model in (("K", scored.K), ("U", scored.U), ("Duo", scored.Duo)) if model}
    if not scored.U:  # Duo's answers are then K's.
        models.pop("Duo", None)
    parts: list[RenderableType] = [
        title,
        plain(request["state"], "italic", _STATE_CHARACTERS),
        *warnings,
    ]
    for name, question in request["questions"].items():
        # In a cascade, K has answered only the questions of which U was unsure.
        answers = {model: given[name] for model, given in models.items() if name in given}
        final = list(answers.values())[-1]
        verdict = plain(_verdict(final) + (f" ({final.decision})" if final.decision else ""), "bold green")
        asked = plain(question.get("instructions") or "", "dim", _STATE_CHARACTERS)
        cheap = " (U alone)" if scored.U else " (student)"
        route = "" if scored.escalated is None else " (escalated to K)" if name in scored.escalated else cheap
        heading = Text.assemble(plain(name, "bold"), ": ", verdict, (route, "yellow"), "  ", asked)
        shown = Group(heading, _bars(answers, width - 2), *_evidence(final, request["state"]))
        parts.append(Padding(shown, (1, 0, 0, 2), expand=False))
    return Group(*parts, "")


def _ranking(request: dict[str, Any], reply: Reranked, width: int) -> list[RenderableType]:
    shares = [(f"{rank.index}: {request['documents'][rank.index]}", rank.relevance_score) for rank in reply.Duo.results]
    return [plain(request["query"], "italic", _STATE_CHARACTERS), *_best(shares, width, _COLOURS["Duo"])]


def _classes(request: dict[str, Any], reply: Classified, width: int) -> list[RenderableType]:
    inputs = request["messages"] if request.get("input") in (None, []) else request["input"]
    is_one = isinstance(inputs, str | dict) or (isinstance(inputs[0], dict) and "role" in inputs[0])
    parts: list[RenderableType] = []
    for read, result in zip([inputs] if is_one else inputs, reply.K.results, strict=True):
        shares = sorted(zip(reply.K.labels, result.probs, strict=True), key=lambda share: -share[1])
        parts += [plain(read, "italic", _STATE_CHARACTERS), *_best(shares, width, _COLOURS["K"])]
    return parts


def _best(shares: list[tuple[str, float]], width: int, colour: str) -> list[Text]:
    """A bar and a name for each of the first shares."""
    rows = [
        Text.assemble("  ", _bar(share, 20, colour), " ", plain(name, limit=max(8, width - 30)))
        for name, share in shares[:_MOST_OPTIONS]
    ]
    return rows + [Text(f"  and {len(shares) - len(rows)} more", "dim")] * (len(shares) > len(rows))


def _verdict(answer: AnyAnswer) -> str:
    if isinstance(answer, NoulAnswer):
        return "yes" if answer.noul >= 0.5 else "no"
    if isinstance(answer, TagsAnswer):
        return ", ".join(answer.tags) or "no tags"
    return answer.choice if isinstance(answer, ChoiceAnswer) else f"{answer.score:.2f} of {len(answer.legend) - 1}"


def _evidence(answer: AnyAnswer, state: str) -> list[Text]:
    if not (span := evidence(answer)):
        return []
    return [
        Text(f"characters {span[0]} to {span[1]}: ", "dim") + plain(state[slice(*span)], "italic", _STATE_CHARACTERS)
    ]


def _shares(answer: AnyAnswer) -> dict[str, float]:
    """By the text that names each option."""
    if isinstance(answer, ScoreAnswer):
        return {f"{level} {plain(answer.legend[level])}": share for level, share in answer.probabilities.items()}
    return {"yes": answer.noul} if isinstance(answer, NoulAnswer) else answer.probabilities


def _bars(answers: dict[str, AnyAnswer], width: int) -> Table:
    """A row for each option, likeliest first, and a column for each model. A score's levels keep their order."""
    shares, last = {model: _shares(answer) for model, answer in answers.items()}, list(answers.values())[-1]
    options = _shares(last)
    shown = list(options) if isinstance(last, ScoreAnswer) else nlargest(_MOST_OPTIONS, options, options.__getitem__)
    cells = min(20, max(4, (width - 24) // len(answers) - 8))
    table = Table(box=None, pad_edge=False, header_style="dim", show_header=len(answers) > 1)
    table.add_column(width=min(32, max(8, width - len(answers) * (cells + 8))), no_wrap=True)
    for model in answers:
        table.add_column(model, no_wrap=True)
    for option in shown:
        # In a cascade, K has answered only some tags.
        bars = (_bar(own[option], cells, _COLOURS[model]) if option in own else "" for model, own in shares.items())
        table.add_row(plain(option), *bars)
    if len(options) > len(shown):
        table.add_row(Text(f"and {len(options) - len(shown)} more", "dim"))
    return table


def _bar(share: float, cells: int, colour: str) -> Text:
    full, eighths = divmod(round(min(max(share, 0), 1) * cells * 8), 8)
    bar = "█" * full + " ▏▎▍▌▋▊▉"[eighths].strip()
    return Text.assemble(f"{share:5.3f} ", (bar.ljust(cells), colour))


def show_probe(probed: Probed) -> RenderableType:
    table = Table("", "tokens", "eager ms", "graph ms", "gain", "largest logit difference", box=None)
    for column in table.columns[1:]:
        column.justify = "right"
    for model, times in (("K", probed), ("U", probed.U)):
        if times:
            figures = f"{times.eager_ms:.2f}", f"{times.graph_ms:.2f}", f"{times.eager_ms / times.graph_ms:.2f}x"
            table.add_row(model, str(times.tokens), *figures, f"{times.max_abs_logit_diff:.2g}")
    parts: list[RenderableType] = [plain(probed.scope, "dim"), table]
    if both := probed.overlap:
        times = f"{both.serial_ms:.2f} ms in turn, {both.concurrent_ms:.2f} ms on two streams"
        parts.append(Text(f"Both models: {times} ({both.speedup:.2f}x)"))
    return Group(*parts)
