"""A service without models, which starts at once and misbehaves on request.

The target is a folder that a test shares with it. Loading waits while `hold-loading` is there, and fails if `broken`
is. A request's `do` field is its script, and `started` and `cancelled` list the ids of requests.
"""

import json
import os
import queue
import socket
import threading
import time
from pathlib import Path

from duoscore.protocol import answers, lines, replies, requests
from duoscore.protocol.errors import ERRORS, DuoscoreError, StartupError


class Job:
    def __init__(self, line, reply, note):
        self.line, self.reply, self.note, self.cancelled = line, reply, note, False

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
        if (self.folder / "broken").exists():
            raise StartupError("the checkpoint is broken")
        info = replies.ModelInfo.model_validate(
            dict(name="scripted", format="chat", backend="duoscore", scheme="fp32", random_weights=True, context=8192)
            | dict(classes={}, dtypes={}, parameter_bytes=0, patches=[], skipped_patches={})
        )
        self.ready = replies.Ready.model_validate(
            dict.fromkeys(replies.Ready.model_fields)
            | dict(ready=True, pid=os.getpid(), autotuner_guard=True, mode="duo", scheme="fp32", k=info, u=info)
            | dict(cache_parity_max_abs=0, patches=[], load_s=0, warm_up_s=0)
        )
        self.jobs, self.stalled = queue.Queue(), 0.0
        threading.Thread(target=self.run, daemon=True).start()

    def submit(self, line, reply, partial=None):
        job = Job(line, reply, self.note)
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
            self.note("started", id)
            reply = self.scored(request, self.perform(fields.get("do"))).line()
        except DuoscoreError as error:
            reply = replies.ErrorReply.of(error, id).line()
        if fields.get("do") == "be overtaken":
            threading.Thread(target=lambda: (self.wait_while("hold"), job.reply(reply)), daemon=True).start()
        else:
            job.reply(reply)

    def perform(self, script):
        """Does what a request says. What it finds out is sent back as Duo's model name."""
        match script:
            case "hold":
                self.wait_while("hold")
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

    def scored(self, request, model):
        def opinion(power):
            given = {}
            for name, question in request.questions.items():
                weights = [(rank + 1) ** power for rank in range(len(question.options))]
                given[name] = answers.answer(question, [weight / sum(weights) for weight in weights])
            return replies.Opinion(answers=given, usage=replies.Usage(input_tokens=power, output_tokens=1))

        k = None if request.kind == "single_u" else opinion(1)
        u = None if request.kind == "single_k" else opinion(2)
        mixed = k and u and replies.Mix(model=model, answers=answers.mix(request.questions, [k.answers, u.answers]))
        optimization = replies.Optimization.model_validate(
            dict.fromkeys(replies.Optimization.model_fields)
            | dict(name=str(request.opt), patches=[], miner_ba_patched_modules=0, compile_norm_modules=0)
            | dict(batch_requests=1 + self.jobs.qsize())
        )
        timings = replies.Timings(K=0, U=0, Duo=0)
        memory = dict(peak_bytes=None, peak_reserved_bytes=None)
        return replies.Scored(
            id=request.id, K=k, U=u, Duo=mixed, timings_ms=timings, optimization=optimization, **memory
        )
