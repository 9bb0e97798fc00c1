"""5 questions about a one-megapixel image, and new questions about the same image, against transformers."""

import base64
import io
from collections.abc import Iterator
from statistics import median
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..protocol.errors import InvalidRequest, StartupError
from ..protocol.requests import QuestionRequest, validate
from ..worker.requests.scoring import prompts_of
from .baselines import images_ms
from .report import Row
from .studies import Study
from .workloads import Workload

_SIDE = 1024
_ASKED = Workload("image", state=12, questions=5, question=30)


def images(study: Study) -> Iterator[Row]:
    """Both sides' times include decoding and processing the file, once for a request."""
    session, spec, requests = study.session, study.settings.models()[0], study.workload.requests
    runner, *others = session.runners
    if others:
        raise StartupError("--study images needs one model")

    def request(photo: int, questions: int) -> dict[str, Any]:
        own = {"state": _ASKED.request(session.prose, photo)["state"], "images": [files[photo]]}
        return _ASKED.request(session.prose, questions) | own

    try:
        tower = runner.need_tower()
    except InvalidRequest as error:
        raise StartupError(f"--study {error}") from None
    photos = [_photo(seed) for seed in range(requests + 1)]
    files = [base64.b64encode(photo).decode() for photo in photos]
    # The first image moves the tower to the device, and warms it up.
    _, *cold = [session.send(request(seed, seed)) for seed in range(requests + 1)]
    again = [session.send(request(requests, requests + 1 + seed)) for seed in range(requests)]
    sample = validate(request(1, 1), study.settings)
    assert isinstance(sample, QuestionRequest)
    asked = prompts_of(runner.format.ask_all([sample])[0])
    prompts = [
        shown.plain(np.concatenate([prompt.state, prompt.rest])).tolist()
        for _, prompt, shown in asked
        if shown and not prompt.constant
    ]

    def pixels() -> dict[str, Any]:
        inputs = tower.processor(Image.open(io.BytesIO(photos[1])), return_tensors="pt")
        return {name: x for name, x in inputs.items() if torch.is_tensor(x) and name != "num_soft_tokens_per_image"}

    theirs = images_ms(spec, str(runner.device), prompts, pixels) if study.baselines else None
    for name, sent in (("new", cold), ("cached", again)):
        times, replies = zip(*sent, strict=True)
        routes = [reply["optimization"]["k_route"] for reply in replies]
        yield {
            "image": name,
            "computed tokens": median(route["computed_tokens"] for route in routes),
            "tower runs": median(route["computed_images"] for route in routes),
            "graph": all(route["graph"] for route in routes),
            "ms": median(times),
            "device ms": median(reply["timings_ms"]["K"] for reply in replies),
            "transformers": theirs,
            "times as fast": theirs and theirs / median(times),
        }


def _photo(seed: int) -> bytes:
    """A JPEG of about a photograph's size in bytes."""
    coarse = np.random.default_rng(seed).integers(0, 256, (_SIDE // 8, _SIDE // 8, 3), np.uint8)
    Image.fromarray(coarse).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()
