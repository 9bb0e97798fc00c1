"""From settings to loaded, checked and warm models, and the ready line that describes them."""

import gc
import logging
import os
import time
from dataclasses import dataclass
from importlib.util import find_spec

import torch
import transformers

from ...patches import card
from ...protocol.calibration import Calibration
from ...protocol.errors import InvalidRequest, StartupError
from ...protocol.provenance import ModelProvenance
from ...protocol.replies import Ready
from ...protocol.settings import Settings
from ..engine.memory import Memory, pin_host_tier, set_limit
from ..engine.runner import Runner
from ..models.passes import CHUNK_ROWS
from .load import load_runner, loading, open_model
from .warmup import warm_up

GPU_BATCH_TOKENS = 8192


@dataclass(frozen=True)
class Started:
    runners: list[Runner]
    memory: Memory
    calibration: Calibration | None
    ready: Ready


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name.lower() if name else "cuda" if torch.cuda.is_available() else "cpu")
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise StartupError(f"--device: {name!r} is not cpu, cuda or cuda:N")
    if device.type == "cpu":
        return device
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise StartupError(f"--device: there is no {name}; torch sees {count} CUDA devices")
    if not find_spec("triton"):
        raise StartupError("a GPU needs Triton, which this torch came without; install it, or use --device cpu")
    return torch.device("cuda", device.index or 0)


def batch_tokens(settings: Settings, device: torch.device) -> int:
    """A GPU is at its best on large passes. A CPU gains nothing from them, and its replies would come in bursts."""
    return settings.batch_tokens or (GPU_BATCH_TOKENS if device.type == "cuda" else 512)


def start(settings: Settings) -> Started:
    """Call on the thread that will launch the passes: cuBLAS and autograd keep their state by thread."""
    # Passes of ever new sizes would otherwise strand memory in blocks that fit none of them.
    if not os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    # Run the garbage collector rarely. Repeated scans of the tokenizer and the queued rows would cost seconds.
    gc.set_threshold(200_000)
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    device = choose_device(settings.device)
    gpu = device.type == "cuda"
    if gpu:
        torch.cuda.set_device(device)
        # cuDNN plans its attention anew for each length, which can take a second.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if settings.small_tiles or settings.triton_gemm:
        card.forced = card.Forced(settings.small_tiles, settings.triton_gemm)

    calibration = Calibration.load(settings.calibration) if settings.calibration else None
    limit = set_limit(settings.memory_limit, device)
    host_tier = pin_host_tier(settings, device)

    began = time.perf_counter()
    models, runners = [open_model(spec, settings, device) for spec in settings.models()], []
    gc.freeze()  # The collection below is for tensors. Scanning the libraries and tokenizers too takes a second.
    for opened in models:
        runners.append(load_runner(opened, settings, device))
        if gpu:
            torch.cuda.empty_cache()  # What one stream has freed, the other cannot use.
    loaded, peak = time.perf_counter(), torch.cuda.max_memory_allocated() if gpu else None
    if calibration:
        specs = zip(settings.models(), runners, strict=True)
        k, *u = (ModelProvenance.of(spec, settings).confirmed(runner.info()) for spec, runner in specs)
        calibration.check_models(k, u[0] if u else None)
    for runner in runners:
        warm_up(runner, settings.graph_tokens, batch_tokens(settings, device))
    if settings.vision == "preload":
        _load_towers(runners)
    gc.collect()
    memory = Memory(limit, runners, host_tier.result(), settings)
    if gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    # A full collection over all that the libraries have allocated would stall a request for a tenth of a second.
    gc.freeze()

    infos = [runner.info() for runner in runners]
    ready = Ready(
        pid=os.getpid(),
        autotuner_guard=True,  # No kernel is launched through an autotuner.
        mode="duo" if len(runners) == 2 else "single",
        default_kind="cascade" if settings.draft_model else "concurrent",
        calibrated=calibration is not None,
        scheme=",".join(dict.fromkeys(info.scheme for info in infos)),
        gpu=torch.cuda.get_device_name() if gpu else None,
        cache_parity_max_abs=max(runner.parity for runner in runners),
        k=infos[0],
        u=infos[1] if len(infos) == 2 else None,
        allocated=torch.cuda.memory_allocated() if gpu else None,
        reserved=torch.cuda.memory_reserved() if gpu else None,
        peak_load_bytes=peak,
        mlp_scratch_bytes=sum(map(_scratch_bytes, runners)),
        patches=sorted({patch for info in infos for patch in info.patches}),
        load_s=loaded - began,
        warm_up_s=time.perf_counter() - loaded,
    )
    return Started(runners, memory, calibration, ready)


def _load_towers(runners: list[Runner]) -> None:
    """One model with a tower is enough, since `_kind` can choose that model."""
    causes = []
    for runner in runners:
        with loading(runner.name), runner.on():
            try:
                runner.need_tower().place()
            except InvalidRequest as error:
                causes.append(str(error).removeprefix("images: "))
    if len(causes) == len(runners):
        raise StartupError(f"--vision preload: {causes[0]}")
    for cause in causes:
        logging.warning("%s", cause)


def _scratch_bytes(runner: Runner) -> int:
    """The pool that all its graphs share or, without graphs, what one chunk of rows takes."""
    if runner.graphs:
        return runner.graphs.scratch_bytes
    return runner.footprint.scratch_bytes(CHUNK_ROWS) if runner.footprint else 0
