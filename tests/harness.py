"""A worker's service in the test's own process, and transformers as the oracle of what it should answer."""

import contextlib
import functools
import inspect
import json
import threading
from collections import namedtuple
from concurrent.futures import Future
from pathlib import Path
from unittest.mock import patch

import numpy as np
import shared_tokenizers
import torch
from duoscore.protocol.presets import EXACT
from duoscore.protocol.replies import Reply
from duoscore.protocol.requests import Request, validate
from duoscore.protocol.settings import Settings
from duoscore.worker.engine import memory
from duoscore.worker.engine.job import Job
from duoscore.worker.engine.prompt import Prompt
from duoscore.worker.requests import passes
from duoscore.worker.service import Service
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer
from transformers.models.qwen3_5 import modeling_qwen3_5
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe

# The oracle is transformers' plain torch code, also where it could import a GPU kernel.
for function in ("chunk_gated_delta_rule", "recurrent_gated_delta_rule", "causal_conv1d_fn", "causal_conv1d_update"):
    for module in (modeling_qwen3_5, modeling_qwen3_5_moe):
        name = function if hasattr(module, function) else f"torch_{function}"
        setattr(module, name, inspect.unwrap(getattr(module, name)))

QUESTIONS = {
    "late": {"type": "noul", "instructions": "Is it late?"},
    "desk": {
        "type": "choice",
        "instructions": "Which desk should take this ticket, going by what the customer wants done next?",
        "criteria": {"post": "Parcels and letters", "parcels": "Parcels and boxes", "till": None},
    },
    "hurry": {
        "type": "score",
        "instructions": "Which desk should take this ticket, going by what the customer wants done and how soon?",
        "criteria": ["can wait", "this week", "today"],
    },
}
REQUEST = {"state": {"ticket": "The seed trays were due on Monday.", "order": 1742}, "questions": QUESTIONS}
Read = namedtuple("Read", "values route")


class Worker:
    def __init__(self, target, scorer=None, **options):
        self.faults = []
        defaults = dict(device="cpu", host_cache_bytes=0, cache_bytes="256MiB")
        with patch("duoscore.worker.formats.Tokenizer", shared_tokenizers.tokenizer):
            self.service = Service(Settings.of(target=target, scorer=scorer, **defaults | options), self.faults.append)
        self.ready = self.service.ready

    def submit(self, request, client=()):
        reply = Future()
        line = request if isinstance(request, bytes) else json.dumps(request).encode()
        self.service.submit(line, lambda answer: reply.set_result(json.loads(answer)), client=client)
        return reply

    def together(self, requests):
        """The replies to requests that arrive at once, in their order."""
        with self.held():
            replies = [self.submit(request) for request in requests]
        return [reply.result(300) for reply in replies]

    def ask(self, request, **fields):
        return self.submit(request | fields if fields else request).result(300)

    def score(self, request, **fields):
        reply = self.ask(request, **fields)
        assert reply["status"] == "ok", reply
        return reply

    def run(self, steps):
        """The results of jobs that run together. Each of `steps` takes its job, and returns a generator of work.

        It comes with the options of the job's request.
        """

        def job(steps, request):
            def whole():
                try:
                    result = yield from steps(job)
                    done.set_result((result, job.report.optimization("best", job.patches).k_route))
                except Exception as error:
                    done.set_exception(error)
                return Reply()

            job, done = Job(b"", lambda _: None, None, ()), Future()
            job.request = Request().model_copy(update=request)
            job.steps = whole()
            return job, done

        jobs = [job(*each) for each in steps]
        with self.held():
            for job, _ in jobs:
                assert job.advance() is None
                self.service._loop.inbox.put(job)
        return [done.result(300) for _, done in jobs]

    @contextlib.contextmanager
    def held(self):
        """Stops the engine, so that all that is submitted meanwhile arrives at once."""
        entered, release = threading.Event(), threading.Event()
        self.service.submit(b'{"_kind": "stats"}', lambda _: (entered.set(), release.wait(60)))
        assert entered.wait(60)
        try:
            yield
        finally:
            release.set()

    def reads(self, batch, patches, share=True, budget=None, cache=False, chunk=4096, ubatch=None, reading=None):
        """K's values and route for each list of prompts, from one batch if they fit."""
        runner = self.service.runners[0]
        patches = patches | {"longcache"} if share else patches - {"longcache", "state_once"}

        def steps(prompts, job):
            job.patches = patches
            (values,) = yield from passes.run(job, [(runner, reading or runner.format.reading, prompts)])
            return np.concatenate(values)

        attempts = [attempt._replace(chunk=chunk) for attempt in memory._FOR_ONE_JOB]
        with (
            patch.object(passes, "BUDGETS", [budget or 16384]),
            patch.multiple(memory, _FOR_ONE_JOB=attempts, _FOR_BATCHES=attempts),
        ):
            results = self.run([(functools.partial(steps, each), dict(cache=cache, ubatch=ubatch)) for each in batch])
        return [Read(*result) for result in results]

    def tops(self, prompt, following):
        """K's top token before each of those that follow, from one whole pass."""
        ids = np.array(prompt, np.int32)
        (read,) = self.reads([[Prompt("", ids[:-1], ids[-1:], [following])]], EXACT, reading="tops")
        return read.values[:, 1].tolist()

    def prompts(self, request):
        (asked,) = self.service.runners[0].format.ask_all([validate(request, Settings())])
        return [each.prompt for each in asked]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.service.close()
        assert not self.faults
        assert self.service.memory.held_bytes == 0


def shares(opinion):
    """Every probability of a model's answers, by question and option."""
    return {
        (name, option): share
        for name, answer in opinion["answers"].items()
        for option, share in (
            answer.get("probabilities") or {"true": answer["noul"], "false": 1 - answer["noul"]}
        ).items()
    }


class Oracle:
    """Runs each whole prompt alone through stock transformers."""

    def __init__(self, folder, dtype=torch.float32, device="cpu"):
        decision = Path(folder) / "decision_config.json"
        self.decision = json.loads(decision.read_text()) if decision.exists() else {}
        self.folder, self.device, self.dtype = folder, device, dtype
        if self.decision:
            self.model = AutoModel.from_pretrained(folder, dtype=dtype, use_kernels=False).language_model.to(device)
            self.readout = load_file(Path(folder) / "readout.safetensors")["weight"].to(device)
        else:
            self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, use_kernels=False).to(device)

    @functools.cached_property
    def tokenizer(self):
        return AutoTokenizer.from_pretrained(self.folder)

    @torch.no_grad()
    def logits(self, ids, last=1, attention="causal", state_tokens=0):
        """Of the `last` positions."""
        inputs = {"input_ids": torch.tensor([ids], device=self.device), "use_cache": False}
        if attention != "causal":
            mask = torch.zeros(1, 1, len(ids), len(ids), device=self.device, dtype=self.dtype)
            if attention == "prefix_bidir":
                mask[..., :state_tokens, state_tokens:] = -torch.inf
            by_kind = {"full_attention": mask, "linear_attention": None}
            inputs["attention_mask"] = by_kind if getattr(self.model.config, "layer_types", None) else mask
        if self.decision:
            return (self.model(**inputs).last_hidden_state[0, -last:].float() @ self.readout.T).cpu()
        return self.model(**inputs, logits_to_keep=last).logits[0, -last:].float().cpu()

    def label_scores(self, prompt):
        """For a prompt as `explain` shows it: label logits or, for texts, their log-likelihoods."""
        ids = self.tokenizer.encode(prompt["text"], add_special_tokens=False)
        assert len(ids) == prompt["tokens"]
        if self.decision:
            logits = self.logits(ids, 1, self.decision["attention_mode"], prompt["state_tokens"])
            return logits[0, : len(prompt["labels"])] / self.decision["temperature"]
        if isinstance(prompt["label_ids"][0], int):
            return self.logits(ids)[0].log_softmax(0)[prompt["label_ids"]]
        scores = []
        for text, label in zip(prompt["labels"], prompt["label_ids"], strict=True):
            assert ids + label == self.tokenizer.encode(f"{prompt['text']} {text}", add_special_tokens=False)
            logits = self.logits(ids + label[:-1], len(label))
            scores.append(logits.log_softmax(1)[range(len(label)), label].sum())
        return torch.stack(scores)

    def shares(self, worker, request, role="K"):
        """What `shares` should give for the model's answers to a request."""
        prompts = worker.score(request, _kind="explain")[role]["prompts"]
        empty = worker.score(request, _kind="explain", state="")[role]["prompts"]
        expected = {}
        for name, prompt in prompts.items():
            scores = self.label_scores(prompt)
            if isinstance(prompt["label_ids"][0], list):
                scores = scores - self.label_scores(empty[name])
                if request["questions"][name]["type"] != "noul":
                    scores /= 2 * torch.tensor([len(label) for label in prompt["label_ids"]])
            expected |= zip(((name, option) for option in prompt["options"]), scores.softmax(0).tolist(), strict=True)
        return expected
