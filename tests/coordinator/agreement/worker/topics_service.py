"""A scripted service whose answers can be learned. A state is `ticket N`, with perhaps more words after it.

N seeds a point in one of three clusters, which is the state's embedding. K sees that point and which cluster it is in,
and U sees it with noise. A state with `long` is too long to embed, and one with `bad` is refused. While the file
`stop-at` holds a number, the worker hangs before K's request of that number. `asked` lists what K has answered.
The file `slow` delays each request to embed.
"""

import time
import zlib
from base64 import b64encode
from random import Random
from struct import pack

import scripted_service
from duoscore.protocol import answers, replies
from duoscore.protocol.calibration import Calibration
from duoscore.protocol.combine import Combiner
from duoscore.protocol.errors import DuoscoreError, InvalidRequest
from duoscore.protocol.link import lines
from duoscore.protocol.requests import validate

USAGE = replies.Usage(input_tokens=1, output_tokens=0)


def point(state, noise=0.0):
    random = Random(zlib.crc32(str(state).encode()))
    topic = random.randrange(3)
    exact = [random.gauss(3.0 * (axis == topic), 1) for axis in range(48)]
    return [x + random.gauss(0, noise) for x in exact]


def opinion(request, noise):
    given, seen = {}, point(request.state, noise)
    for name, question in request.questions.items():
        logits = [seen[0], max(seen[1:3])] if question.type == "noul" else seen[: len(question.options)]
        weights = [
            9**logit * (1e9 if option == "always" else 1)
            for logit, option in zip(logits, question.options, strict=True)
        ]
        given[name] = answers.answer(question, [weight / sum(weights) for weight in weights])
    return given


class Service(scripted_service.Service):
    def __init__(self, settings, on_fault):
        super().__init__(settings, on_fault)
        format = "embedding" if (self.folder / "modules.json").exists() else "chat"
        depends_on = "request" if (self.folder / "joint").exists() else "question"
        k = self.ready.k.model_copy(update=dict(format=format, depends_on=depends_on))
        self.ready = self.ready.model_copy(update=dict(k=k, u=k if len(settings.models()) > 1 else None))
        self.calibration = settings.calibration and Calibration.load(settings.calibration)
        self.count, stop = 0, self.folder / "stop-at"
        self.stop_at = int(stop.read_text()) if stop.exists() else None

    def answer(self, job):
        fields = lines.decode(job.line, self.settings)
        try:
            request = validate(fields, self.settings)
            if request.kind == "explain":
                return super().answer(job)
            job.reply((self.embedded(request) if request.kind == "embed" else self.scored(request)).line())
        except DuoscoreError as error:
            job.reply(replies.ErrorReply.of(error, fields.get("id")).line())

    def embedded(self, request):
        time.sleep(0.5 * (self.folder / "slow").exists())
        vectors = (b64encode(pack("<48f", *point(text))).decode() for text in request.input)
        results = [
            dict(embedding=x, tokens=1, truncated="long" in text)
            for x, text in zip(vectors, request.input, strict=True)
        ]
        self.note("embedded", len(results))
        return replies.Embedded(id=request.id, K=dict(results=results, usage=USAGE), **self.figures(request))

    def scored(self, request):
        if "bad" in request.state:
            raise InvalidRequest("as scripted")
        kind, own = request.kind or self.ready.default_kind, {}
        combiner = Combiner(request, self.calibration, dict(K=None, U=None))
        if self.ready.u and kind != "single_k":
            own["U"] = opinion(request, 0.4)
        asked = combiner.unsure(own["U"]) if kind == "cascade" else [] if kind == "single_u" else request.questions
        if asked:
            self.count += 1
            if self.count == self.stop_at:
                self.note("stopped", True)
                time.sleep(600)
            self.note("asked", [request.state, list(asked)])
            own["K"] = {name: given for name, given in opinion(request, 0).items() if name in asked}
        final, _ = combiner.final(kind, own)
        return replies.Scored(
            id=request.id,
            **{role: dict(answers=final[role], usage=USAGE) if role in final else None for role in "KU"},
            Duo=dict(model="topics", answers=final["Duo"]) if "Duo" in final else None,
            escalated=asked if kind == "cascade" else None,
            peak_bytes=None,
            peak_reserved_bytes=None,
            **self.figures(request),
        )
