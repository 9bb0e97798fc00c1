"""A model for lm-evaluation-harness. Importing this module registers it as `duoscore`."""

import atexit
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from ..protocol.checkpoints.folder import locate
from ..protocol.cli.terminal import printable
from ..protocol.errors import DuoscoreError, InvalidRequest, StartupError, TooLarge
from ..protocol.replies import Generated, ModelInfo, Weighed
from ..protocol.settings import Limits
from .api.calls import Fields, R, many
from .api.client import Client
from .api.local import Coordinator

try:
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import LM
    from lm_eval.api.registry import register_model

    # This import also registers lm-eval's own models, which it does by itself only while it knows no other.
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
    from tqdm import tqdm
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}; install the extra: pip install 'duoscore[lm-eval]'") from None

# A text, or its token ids.
Text = str | tuple[int, ...]
Pair = tuple[Text, Text]

log = logging.getLogger("duoscore")
# The arguments that lm-eval adds to a model's, each with the reason why it is ignored.
_IGNORED = {
    "batch_size": "the worker makes its own batches",
    "max_batch_size": "the worker makes its own batches",
    "trust_remote_code": "no checkpoint's code is run",
}


@register_model("duoscore")
class DuoscoreLM(LM):
    """K's likelihoods and generations, from a worker of its own or from the service at `endpoint`.

    `pretrained` is the target, and `options` are the `Coordinator`'s others, or the `Client`'s.
    """

    def __init__(
        self,
        pretrained: str | None = None,
        *,
        endpoint: str | None = None,
        device: str | None = None,
        max_questions: int = Limits().max_questions,
        max_length: int | None = None,
        tokenizer: str | None = None,
        enable_thinking: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        for name, reason in _IGNORED.items():
            # A batch size of 1 is what lm-eval passes where its user named none.
            if (given := options.pop(name, None)) and str(given) != "1":
                log.warning("duoscore ignores %s: %s", name, reason)
        target = pretrained or options.pop("target", None)
        if bool(target) == bool(endpoint):
            raise StartupError("--model_args needs either pretrained=MODEL or endpoint=ENDPOINT")
        if endpoint:
            self._duo = Client(endpoint, **options)
        else:
            # lm-eval says cuda:0 where its user said nothing, and the worker's default is that card if there is one.
            device = None if device == "cuda:0" else device
            self._duo = Coordinator(target, device=device, max_questions=max_questions, tokenizer=tokenizer, **options)
        self._most_continuations, self._window, self._tokenizer_name = max_questions, max_length, tokenizer
        self._template_options = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        # Under a chat template prompts hold control tokens, so they are tokenized here and sent as ids.
        self._templated = False
        atexit.register(self.close)

    def close(self) -> None:
        """Frees the worker before the program's end."""
        atexit.unregister(self.close)
        self._duo.close(drain=False)

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        pairs = [self._pair(*request.args) for request in requests]
        asked, results = dict(zip(pairs, requests, strict=True)), dict[Pair, tuple[float, bool]]()
        for pair, result in self._weigh(pairs):
            results[pair] = result
            self.cache_hook.add_partial("loglikelihood", asked[pair].args, result)
        return [results[pair] for pair in pairs]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        texts = [request.args[0] for request in requests]
        totals: dict[str, float] = {}
        # A text that fits the context needs no tokenizer here.
        if not self._window:
            asked = ({"_kind": "loglikelihood", "context": "", "continuations": [text]} for text in texts)
            for text, reply in zip(texts, self._ask(Weighed, asked, len(texts), TooLarge), strict=True):
                if not isinstance(reply, TooLarge):
                    totals[text] = reply.K.results[0].logprob
        windows = {text: self._windows(text) for text in texts if text not in totals}
        results = dict(self._weigh(pair for pairs in windows.values() for pair in pairs))
        totals |= {text: sum(results[pair][0] for pair in pairs) for text, pairs in windows.items()}
        return [totals[text] for text in texts]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        arguments: list[Any] = [request.args for request in requests]
        asked = [_generation(self._as_sent(prompt), options) for prompt, options in arguments]
        texts = []
        for request, reply in zip(requests, self._ask(Generated, asked, len(asked)), strict=True):
            texts.append(reply.text)
            self.cache_hook.add_partial("generate_until", request.args, reply.text)
        return texts

    @property
    def tokenizer_name(self) -> str:
        """lm-eval asks for this only under a chat template, and also where it then takes the prompts from its cache."""
        self._templated = True
        return (self._tokenizer_name or self._target.name).replace("/", "__")

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise InvalidRequest("--apply_chat_template takes no name; the model's default template is used")
        return self._template if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        self._templated = True
        return self._tokenizer.apply_chat_template(
            chat_history,
            chat_template=self._template,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self._template_options,
        )

    def get_model_info(self) -> dict[str, Any]:
        """What lm-eval adds to its results."""
        return {"duoscore": self._duo.ready and self._duo.ready.model_dump(mode="json")}

    @property
    def _target(self) -> ModelInfo:
        if not (ready := self._duo.ready):
            raise StartupError("the service has no worker yet; wait until it is ready")
        return ready.k

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        name = self._tokenizer_name or self._target.name
        try:
            return AutoTokenizer.from_pretrained(locate(name, weights=False), trust_remote_code=False)
        except (StartupError, OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise StartupError(f"this task needs the model's tokenizer; add tokenizer=NAME ({cause})") from None

    @property
    def _template(self) -> str:
        if not self._tokenizer.chat_template:
            raise InvalidRequest(f"--apply_chat_template: {self._target.name} has no chat template")
        return self._tokenizer.get_chat_template()

    def _as_sent(self, text: str) -> Text:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False)) if self._templated and text else text

    def _pair(self, context: str, continuation: str) -> Pair:
        """Under a chat template, tokenized by the rules that the worker has for text."""
        if not (self._templated and context.strip()):
            return context, continuation
        text, cut = context + continuation, len(context.rstrip())
        before, whole = self._as_sent(text[:cut]), self._as_sent(text)
        return before, whole[len(before) :] if whole[: len(before)] == before else self._as_sent(text[cut:])

    def _windows(self, text: str) -> list[Pair]:
        """Those of the `hf` backend: each token is scored once, after as many earlier ones as its window holds."""
        tokenizer = self._tokenizer
        ids = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        windows = get_rolling_token_windows(ids, start, self._window or self._target.context, context_len=1)
        return [(tuple(context), tuple(scored)) for context, scored in map(make_disjoint_window, windows)]

    def _weigh(self, pairs: Iterable[Pair]) -> Iterator[tuple[Pair, tuple[float, bool]]]:
        """Each distinct pair with its result. A context's continuations go together, so that it runs once."""
        by_context: defaultdict[Text, list[Text]] = defaultdict(list)
        for context, continuation in dict.fromkeys(pairs):
            by_context[context].append(continuation)
        groups = [
            (context, continuations[start : start + self._most_continuations])
            for context, continuations in by_context.items()
            for start in range(0, len(continuations), self._most_continuations)
        ]
        asked = ({"_kind": "loglikelihood", "context": context, "continuations": texts} for context, texts in groups)
        for (context, texts), reply in zip(groups, self._ask(Weighed, asked, len(groups)), strict=True):
            for text, result in zip(texts, reply.K.results, strict=True):
                yield (context, text), (result.logprob, result.is_greedy)

    def _ask(
        self, record: type[R], requests: Iterable[Fields], count: int, *expected: type[Exception]
    ) -> Iterator[Any]:
        """Each reply, or its error if that is `expected`."""
        replies = many(self._duo.submit, record, requests, return_exceptions=True)
        for reply in tqdm(replies, total=count, desc="duoscore requests", disable=not count):
            if isinstance(reply, DuoscoreError) and not isinstance(reply, expected):
                raise reply
            yield reply


def _generation(prompt: Text, given: dict[str, Any]) -> Fields:
    options: dict[str, Any] = dict(normalize_gen_kwargs(given))
    request = {
        "_kind": "generate",
        "prompt": prompt,
        "stop": [stop for stop in options.pop("until") if stop],
        "max_tokens": options.pop("max_gen_toks"),
        "temperature": options.pop("temperature", 1 if options["do_sample"] else 0),
    } | {name: options.pop(name, None) for name in ("top_p", "top_k", "min_p", "seed")}
    neutral = {"num_beams": 1, "repetition_penalty": 1}
    if others := [name for name, x in options.items() if name != "do_sample" and x != neutral.get(name)]:
        raise InvalidRequest(f"generation_kwargs: {', '.join(others)} not supported")
    return request


def main() -> None:
    """lm-eval's own command line, which has no way to load a model from another package."""
    from lm_eval.__main__ import cli_evaluate

    try:
        cli_evaluate()
    except (StartupError, DuoscoreError) as error:
        raise SystemExit(f"duoscore: {printable(str(error))}") from None


if __name__ == "__main__":
    main()
