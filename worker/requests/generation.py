"""`generate`: the drafter proposes tokens, and the target checks them all in one pass.

Every step is an ordinary prompt. Its state is the tokens that are settled: the job's lease holds the earlier ones, and
the pass adds the others to it. Drafts follow the state and are not stored, so a rejection rolls nothing back. Accepted
drafts run once more in the next pass, in rows that would have been padding.
"""

import logging
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...patches.layout import Tokens
from ...protocol.errors import InvalidRequest, TooLarge
from ...protocol.replies import Generated, Partial, Reply, Usage
from ...protocol.requests import GenerateRequest
from ...protocol.settings import Settings
from ..engine.job import Job, Steps
from ..engine.memory import Crowded
from ..engine.prompt import Prompt
from ..engine.runner import Runner
from ..engine.work import Outcome, Work, runs_whole
from ..formats.images import PromptImages
from ..models.sampling import PICK, SamplingParams
from ..text.tokenizer import Tokenizer, checked_ids
from ..vision.image import Run
from .detokenize import Detokenizer
from .logprobs import Recorder
from .replies import common_fields

# How many more tokens a generation takes room for at a time.
_SPARE_TOKENS = 256
# The most log-probabilities of an echoed prompt. Writing them holds up the engine.
_MOST_LOGPROBS = 2**20


@dataclass
class _Model:
    runner: Runner
    job: Job
    request: GenerateRequest
    seed: int
    # The most tokens that the prompt and its continuation come to.
    longest: int
    # The tokens that would end the text, and the length up to which they are banned.
    end_tokens: Collection[int]
    shortest: int
    alternatives: int | None
    images: Sequence[Run] = ()

    @property
    def length(self) -> int:
        """The tokens that its lease holds."""
        prefix = self.job.lease(self.runner).prefix
        return prefix.length if prefix else 0

    def picks(self, tokens: Tokens, drafts: Sequence[int], settled: int, ahead: int = 0) -> Steps[Outcome]:
        """Its pick after `tokens`, and after each draft. The first `settled` tokens are final.

        It also drafts `ahead` tokens after each pick, if it is on our backend and can resume from its state.
        """
        # The first step leaves a token out of its state, so that the same prompt can find all of the state cached.
        cut = settled if self.length else settled - 1
        work = self._work(Prompt("", tokens[:cut], tokens[cut:], [[*drafts, 0]], images=self.images), len(drafts) + 1)
        if work.sharing == "prefixes":
            work.lease, work.holds = self.job.lease(self.runner), True
            work.spare = min(_SPARE_TOKENS, self.longest - cut)
            if self.runner.model.backend == "duoscore":
                work.drafts, work.draft_draws = ahead, self._draws(len(tokens) + 1, range(ahead))
        (outcome,) = yield [work]
        return outcome

    def read_all(self, tokens: Tokens) -> Steps[np.ndarray]:
        """The values of each token but the first, and then of its pick. Every row is read, so none can be cached."""
        (outcome,) = yield [self._work(Prompt("", tokens[:0], tokens[:1], [[*tokens[1:].tolist(), 0]]), 1)]
        return outcome.values[0]

    def _work(self, prompt: Prompt, picks: int) -> Work:
        """Its last reads are the `picks`."""
        job, runner = self.job, self.runner
        draws = self._draws(prompt.tokens, range(prompt.reads - picks, prompt.reads))
        sharing = "nothing" if runs_whole(runner, [prompt]) else "prefixes"
        # After its first step it shares no row, even if it has had to give up its lease: a row has only one pick.
        work = Work(runner, job.patches, "tops", [prompt], sharing, job.scope(runner) if len(prompt.rest) else None)
        work.draws, work.alternatives = draws, self.alternatives
        return work

    def _draws(self, first: int, reads: range) -> dict[int, SamplingParams]:
        """For the reads that are not simply greedy. Read 0 picks the token at position `first`."""
        request, draws = self.request, {}
        for read in reads:
            banned = self.end_tokens if first + read < self.shortest else ()
            if request.temperature or banned:
                seed = random.Random(f"{self.seed} {first + read}").getrandbits(63)
                draws[read] = SamplingParams(
                    request.temperature, request.top_p, seed, request.top_k, request.min_p, banned
                )
        return draws


def generate(job: Job, request: GenerateRequest, runners: Sequence[Runner], settings: Settings) -> Steps[Reply]:
    target, tokenizer, draft_tokens = runners[0], runners[0].format.tokenizer, settings.draft_tokens
    # Neither a drafter nor an MTP layer is given the images' embeddings.
    speculates = request.speculate and not request.images
    drafter = runners[1] if speculates and settings.draft_model else None
    images = target.format.images_of(request) if request.images else None
    tokens, most, warnings = _prompt(request, target, drafter, images)
    prompt, seed = tokens, random.getrandbits(64) if request.seed is None else request.seed
    ends = set() if request.ignore_eos else {*target.checkpoint.end_tokens, tokenizer.end_token} - {None}
    checker = _Model(
        target, job, request, seed, len(prompt) + most, ends, len(prompt) + request.min_tokens, request.logprobs
    )
    if images:
        checker.images, prompt = images.runs(tokens), images.plain(tokens)
    proposer = drafter and replace(checker, runner=drafter, alternatives=None)
    text = Detokenizer(tokenizer, ends, request.stop, bool(request.prompt), request.min_tokens)
    echo, recorder = _prompt_text(request, tokenizer) if request.echo else "", None
    if request.logprobs is not None:
        recorder = Recorder(tokenizer, 0 if request.echo else len(_prompt_text(request, tokenizer)))
    drafted = accepted = streamed = 0
    mtp_tokens = draft_tokens if speculates and target.model.has_mtp else 0
    # The MTP layer's drafts for the next round, after each pick of the last.
    branches, agreed = None, 0
    while True:
        # The first token comes from the pass over the prompt, and the last needs no draft.
        count = min(draft_tokens, most - len(text.ids) - 1) if text.ids else 0
        # Drafts that take a pass past this length would change the picks before them.
        count = int(max(0, min(count, target.model.shareable_tokens - len(tokens))))
        drafts, branches = [] if branches is None else branches[agreed, :count].tolist(), None
        try:
            if proposer:
                drafts = yield from _propose(proposer, tokens, count, target.model.vocabulary)
        except Exception as error:
            logging.warning("the drafter failed, so the target goes on alone: %s", error)
            proposer = None
        try:
            if recorder is not None and request.echo and not text.ids:
                values = yield from checker.read_all(tokens)
                recorder.add_prompt(tokens, echo, values[:-1])
                values = values[-1:]
            elif most:
                ahead = max(0, min(mtp_tokens, most - len(text.ids) - 2))
                outcome = yield from checker.picks(tokens, drafts, len(tokens), ahead)
                values, branches = outcome.values[0], outcome.drafts
            else:
                values = np.zeros((1, PICK + 1))
        except Crowded:
            if not proposer:
                raise
            logging.warning("the drafter's KV cache leaves the target no room, so the target goes on alone")
            proposer = None
            continue
        picks = values[:, PICK].astype(int).tolist()
        agreed = next(n for n, pick in enumerate(picks) if n == len(drafts) or pick != drafts[n])
        new = text.add(picks[: min(agreed + 1, most)])
        drafted, accepted = drafted + len(drafts), accepted + min(agreed, len(new))
        tokens = np.concatenate([tokens, np.array(new, np.int32)])
        piece = (echo if len(new) == len(text.ids) else "") + text.release(final=len(text.ids) == most)
        logprobs = None
        if recorder is not None:
            offsets = text.offsets[len(text.ids) - len(new) :]
            recorder.add_picks(values[: len(new)], [len(echo) + offset for offset in offsets])
            logprobs, streamed = recorder.since(streamed) if request.stream else None, len(recorder)
        if request.stream:
            ids = new if request.return_token_ids else None
            job.stream(Partial(id=job.id, text=piece, token_ids=ids, logprobs=logprobs))
        if text.stopped or len(text.ids) == most:
            break
    return Generated(
        text=echo + text.released,
        token_ids=text.ids if request.return_token_ids else None,
        prompt_token_ids=prompt.tolist() if request.return_token_ids else None,
        logprobs=None if recorder is None else recorder.since(0),
        finish_reason="stop" if text.stopped else "length",
        drafted=drafted,
        accepted=accepted,
        usage=Usage(input_tokens=len(prompt), output_tokens=len(text.ids)),
        **common_fields(job, warnings),
    )


def _propose(drafter: _Model, tokens: Tokens, count: int, vocabulary: int) -> Steps[list[int]]:
    """Up to `count` drafts. The models may pad their vocabularies differently, and reach differently far."""
    drafts: list[int] = []
    runner = drafter.runner
    if tokens[drafter.length :].max() >= runner.model.vocabulary:
        return drafts
    # Our backend makes them all in one step, and the stock backend one in each.
    while (left := min(count, runner.format.tokenizer.context - len(tokens)) - len(drafts)) > 0:
        outcome = yield from drafter.picks(np.concatenate([tokens, drafts]).astype(np.int32), [], len(tokens), left - 1)
        later = [] if outcome.drafts is None else outcome.drafts[0, : left - 1].tolist()
        for pick in (int(outcome.values[0][0, PICK]), *later):
            if pick >= vocabulary:
                return drafts
            drafts.append(pick)
    return drafts


def _prompt(
    request: GenerateRequest, target: Runner, drafter: Runner | None, images: PromptImages | None
) -> tuple[Tokens, int, list[str]]:
    """The prompt's tokens, the most that may follow them, and warnings."""
    tokenizer = target.format.tokenizer
    for runner in filter(None, (target, drafter)):
        runner.need_head("generate")
        if not runner.model.causal:
            raise InvalidRequest(f"{runner.name} cannot generate, since it has no causal mask", "_kind")
    if drafter and drafter.format.tokenizer.vocabulary != tokenizer.vocabulary:
        cause = f"{drafter.name} cannot draft for {target.name}, since their vocabularies differ"
        raise InvalidRequest(f"{cause}; choose another drafter, or set _speculate to false", "_kind")
    field, start, warnings = "messages" if request.messages else "prompt", request.add_special_tokens is not False, []
    if request.messages:
        text, warnings = tokenizer.render_messages(request.messages, field, has_images=bool(images))
        tokens = (images or tokenizer).encode(text)
    elif isinstance(request.prompt, list):
        tokens = checked_ids(request.prompt, target.model.vocabulary, field)
    else:
        tokens = tokenizer.encode_text(request.prompt or "", field, request.control_tokens, start)
    if not len(tokens):
        raise InvalidRequest("it is empty, and the tokenizer has no token that starts a text", field)
    most = max(1, tokenizer.context - len(tokens)) if request.max_tokens is None else request.max_tokens
    if len(tokens) + most > tokenizer.context:
        raise TooLarge(f"its {len(tokens)} tokens and {most} more (max_tokens) are over {tokenizer.limit}", field)
    if request.min_tokens > most:
        raise InvalidRequest(f"it is over the {most} tokens that max_tokens and the context allow", "min_tokens")
    if request.logprobs and request.logprobs > target.model.vocabulary:
        raise InvalidRequest(f"the model has only {target.model.vocabulary} tokens", "logprobs")
    if request.echo and len(tokens) * (1 + (request.logprobs or 0)) > _MOST_LOGPROBS:
        raise TooLarge(f"the prompt's would be over the limit of {_MOST_LOGPROBS} values; ask for fewer", "logprobs")
    return tokens, most, warnings


def _prompt_text(request: GenerateRequest, tokenizer: Tokenizer) -> str:
    """Empty for a chat."""
    prompt = request.prompt or ""
    return prompt if isinstance(prompt, str) else tokenizer.decoder.decode(prompt, skip_special_tokens=False)
