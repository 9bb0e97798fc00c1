"""A service without models, which starts at once and misbehaves on request.

The target is a folder that a test shares with it. Loading waits while `hold-loading` is there, and fails if `broken`
is. A request's `do` field, or its state's, is its script, and `started` and `cancelled` list the ids of requests.

A generation repeats its prompt, or its last message, a character to a token. Its script is that text.
Later options are likelier, and so is one whose description is `good`.
A state or a prompt that starts with `warn` is also the reply's warning.

A longer document is more relevant, and a rerank's script is its query. While `classifier` is there at the start, the
model classifies, a longer text being more `long`, and answers no questions.
"""

import json
import logging
import math
import os
import queue
import socket
import threading
import time
from pathlib import Path

from duoscore.protocol import answers, replies, requests
from duoscore.protocol.answer_options import answer_options
from duoscore.protocol.errors import ERRORS, DuoscoreError, InvalidRequest, StartupError
from duoscore.protocol.link import lines
from duoscore.protocol.tags import folded


def warnings_for(text):
    return [text, "U: and another"] if str(text).startswith("warn") else None


def script_of(fields):
    state = fields.get("state")
    return fields.get("do") or (state.get("do") if isinstance(state, dict) else fields.get("query"))


class Job:
    def __init__(self, line, reply, partial, note):
        self.line, self.reply, self.partial, self.note, self.cancelled = line, reply, partial, note, False

    def cancel(self):
        self.cancelled = True
        self.note("cancelled", json.loads(self.line).get("id"))


class Service:
    def __init__(self, settings, on_fault):
        self.settings, self.on_fault, self.folder = settings, on_fault, Path(settings.target)
        print("a library prints")
        os.write(1, b"and so does its C code\n")
        self.note("pids", os.getpid())
        self.wait_while("hold-loading")
        if (self.folder / "warn-loading").exists():
            logging.warning("loading is slow")
        if (self.folder / "broken").exists():
            raise StartupError("the checkpoint is broken")
        info = replies.ModelInfo.model_validate(
            dict(name="scripted", format="chat", backend="duoscore", scheme="fp32", random_weights=True, context=8192)
            | dict(classes={}, dtypes={}, parameter_bytes=0, patches=[], skipped_patches={}, depends_on="question")
        )
        if (self.folder / "classifier").exists():
            info = info.model_copy(update=dict(format="classifier", labels=["=short", "long"]))
        self.ready = replies.Ready.model_validate(
            dict.fromkeys(replies.Ready.model_fields)
            | dict(ready=True, pid=os.getpid(), autotuner_guard=True, mode="duo", scheme="fp32", k=info, u=info)
            | dict(cache_parity_max_abs=0, patches=[], load_s=0, warm_up_s=0)
            | dict(default_kind="cascade" if settings.drafter else "concurrent", calibrated=False)
        )
        self.jobs, self.stalled = queue.Queue(), 0.0
        threading.Thread(target=self.run, daemon=True).start()

    def submit(self, line, reply, partial=None, client=None):
        job = Job(line, reply, partial, self.note)
        self.jobs.put(job)
        return job

    def stalled_s(self):
        return self.stalled

    def close(self):
        self.jobs.join()

    def note(self, name, value):
        with (self.folder / name).open("a") as file:
            file.write(json.dumps(value) + "\n")

    def wait_while(self, name):
        while (self.folder / name).exists():
            time.sleep(0.005)

    def run(self):
        while job := self.jobs.get():
            if not job.cancelled:
                self.answer(job)
            self.jobs.task_done()

    def answer(self, job):
        id, fields = None, {}
        try:
            fields = lines.decode(job.line, self.settings)
            id = requests.echoed_id(fields, self.settings)
            request = requests.validate(fields, self.settings)
            if (self.folder / "note-options").exists():
                self.note("options", [id, request.model_dump(by_alias=True, exclude={"images", "questions"})])
            if request.kind == "explain":
                return job.reply(replies.Explained(id=id, K=replies.Prompts(prompts={}), U=None).line())
            self.note("started", id)
            model = self.perform(script_of(fields))
            is_other = request.kind != "rerank" and (request.kind == "classify") != bool(self.ready.k.labels)
            if is_other or request.kind in ("embed", "graph_probe"):
                raise InvalidRequest(f"the model cannot serve {request.kind}", "_kind")
            if request.kind in ("rerank", "classify"):
                self.note("received", fields)
            if request.kind == "generate":
                if isinstance(request.prompt, list):
                    raise InvalidRequest("no script answers token ids", "prompt")
                self.note("generations", request.model_dump(by_alias=True, exclude={"images"}))
                return threading.Thread(target=self.generate, args=[job, request], daemon=True).start()
            others = {"loglikelihood": self.weighed, "stats": self.stats}
            others |= {"rerank": self.reranked, "classify": self.classified}
            reply = (others[request.kind](request) if request.kind in others else self.scored(request, model)).line()
        except DuoscoreError as error:
            reply = replies.ErrorReply.of(error, id).line()
        except (TypeError, ValueError) as error:
            reply = replies.ErrorReply.of(InvalidRequest(f"no script answers it: {error!s:.200}"), id).line()
        if script_of(fields) == "be overtaken":
            threading.Thread(target=lambda: (self.wait_while("hold"), job.reply(reply)), daemon=True).start()
        else:
            job.reply(reply)

    def perform(self, script):
        """Does what a request says. What it finds out is sent back as Duo's model name."""
        match script:
            case "hold":
                self.wait_while("hold")
            case "slow":
                time.sleep(1)
            case "die":
                self.wait_while("hold")
                os._exit(1)
            case "fault":
                self.wait_while("hold")
                self.on_fault(RuntimeError("device-side assert triggered\nand advice"))
                threading.Event().wait()
            case "hang":
                self.stalled = 1e6
                threading.Event().wait()
            case "environment":
                return json.dumps(dict(os.environ))
            case "socket":
                try:
                    socket.socket().close()
                except OSError as error:
                    return type(error).__name__
            case str() if script in ERRORS:
                raise ERRORS[script]("as scripted")
        return "scripted"

    def generate(self, job, request):
        """`hold`, `die` and an error's code act before the first token; with `then ` before them, after it."""
        prompt = request.prompt if request.messages is None else request.messages[-1].content
        text = ("x" * 10**6 if prompt == "go on" else prompt)[: request.max_tokens]

        def ids(text):
            return list(map(ord, text)) if request.return_token_ids else None

        try:
            self.perform(prompt)
            for place, token in enumerate(text):
                if job.cancelled:
                    return
                if request.stream and job.partial:
                    job.partial(replies.Partial(id=request.id, text=token, token_ids=ids(token)).line())
                if place == 0 and prompt.startswith("then "):
                    self.perform(prompt.removeprefix("then "))
        except DuoscoreError as error:
            return job.reply(replies.ErrorReply.of(error, request.id).line())
        reply = replies.Generated(
            **dict(id=request.id, text=text, token_ids=ids(text), prompt_token_ids=ids(prompt), drafted=0, accepted=0),
            finish_reason="stop" if text == prompt else "length",
            usage=replies.Usage(input_tokens=len(prompt), output_tokens=len(text)),
            warnings=warnings_for(prompt),
            **self.figures(request),
        )
        self.note("finished", len(text))
        job.reply(reply.line())

    def weighed(self, request):
        results = [
            replies.Likelihood(logprob=-len(request.context) - len(text) / 100, is_greedy=not text, tokens=len(text))
            for text in request.continuations
        ]
        return replies.Weighed(id=request.id, K=replies.Likelihoods(results=results), U=None, **self.figures(request))

    def reranked(self, request):
        def ranking(scale):
            scores = [scale * len(text[: request.max_tokens_per_doc or None]) / 1000 for text in request.documents]
            ranks = [dict(index=index, relevance_score=score) for index, score in enumerate(scores)]
            best = sorted(ranks, key=lambda rank: -rank["relevance_score"])[: request.top_n or None]
            return dict(results=best, usage=dict(input_tokens=scale, output_tokens=0))

        more = self.figures(request) | dict(warnings=warnings_for(request.query))
        return replies.Reranked(id=request.id, K=ranking(3), U=ranking(1), Duo=ranking(2), **more)

    def classified(self, request):
        labels, results = self.ready.k.labels, []
        for text in [each.text for each in request.input] or [chat[-1].content for chat in request.chats.values()]:
            logit = min(len(text) - 5, 20)
            long = 1 / (1 + math.exp(-logit))
            results.append(dict(label=labels[logit > 0], probs=[1 - long, long], logits=[0, logit]))
        k = dict(labels=labels, results=results, usage=dict(input_tokens=len(results), output_tokens=0))
        return replies.Classified(id=request.id, K=k, U=None, **self.figures(request))

    def stats(self, request=None):
        tier = dict.fromkeys(replies.Tier.model_fields, 0)
        return replies.Stats(
            id=request and request.id,
            queue=dict(waiting=self.jobs.qsize(), running=0),
            memory=dict.fromkeys(replies.MemoryStats.model_fields, 0),
            cache=dict(device=tier, host=tier, misses=0, cached_tokens=0),
        )

    def scored(self, request, model):
        def opinion(power):
            given = {}
            for name, question in request.questions.items():
                weights = [(rank + 1) ** power for rank in range(len(question.options))]
                if question.type == "choice":
                    weights = [
                        x * (9 if text == "good" else 1)
                        for x, text in zip(weights, question.criteria.values(), strict=True)
                    ]
                given[name] = answers.answer(question, [weight / sum(weights) for weight in weights])
            return replies.ModelAnswers(answers=given, usage=replies.Usage(input_tokens=power, output_tokens=1))

        k = None if request.kind == "single_u" else opinion(1)
        u = None if request.kind == "single_k" else opinion(2)
        mixed = k and u and replies.Mix(model=model, answers=answers.mix(request.questions, [k.answers, u.answers]))
        more = dict(peak_bytes=None, peak_reserved_bytes=None, options=answer_options(request) or None)
        more |= self.figures(request) | dict(warnings=warnings_for(request.state))
        if (request.kind or self.ready.default_kind) == "cascade":
            # With a threshold, K answers the first question.
            more["escalated"] = list(request.questions)[: bool(request.threshold)]
            checked = {name: k.answers[name] for name in more["escalated"]}
            k = replies.ModelAnswers(answers=checked, usage=k.usage) if checked else None
            mixed = replies.Mix(model=model, answers=u.answers | checked)
        if request.uncalibrated:
            more["uncalibrated"] = {role: x.answers for role, x in (("K", k), ("U", u)) if x}
        k, u, mixed = (
            x and x.model_copy(update={"answers": folded(request.questions, x.answers)}) for x in (k, u, mixed)
        )
        return replies.Scored(id=request.id, K=k, U=u, Duo=mixed, **more)

    def figures(self, request):
        optimization = replies.Optimization.model_validate(
            dict.fromkeys(replies.Optimization.model_fields)
            | dict(name=str(request.opt), patches=[], miner_ba_patched_modules=0, compile_norm_modules=0)
            | dict(batch_requests=1 + self.jobs.qsize())
        )
        return dict(timings_ms=replies.Timings(K=0, U=0, Duo=0), optimization=optimization)
