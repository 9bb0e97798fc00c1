"""Makes the checkpoints beside it: a tiny random Llama, quantized and saved by GPTQModel (7.7.0).

GPTQModel is too heavy to install for a test. Where it is installed, run this file with `tests` on PYTHONPATH.
`digests.json` holds a hash of each weight as GPTQModel dequantizes it after loading the checkpoint again.
"""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import tiny
import torch
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
from transformers import AutoConfig, AutoModelForCausalLM

# A width of 160 is one whole group and a partial one.
SHAPE = dict(
    vocab_size=16, hidden_size=160, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2,
    num_key_value_heads=1, head_dim=32, tie_word_embeddings=True,
)  # fmt: skip
VARIANTS = {
    "symmetric": dict(sym=True, desc_act=False),
    "symmetric-ordered": dict(sym=True, desc_act=True),
    "asymmetric-v2": dict(sym=False, desc_act=False, format="gptq_v2"),
    "asymmetric-ordered": dict(sym=False, desc_act=True),
}


def make(name, options, scratch):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SHAPE), dtype=torch.float16)
    tiny.save(model, scratch / "plain")
    settings = QuantizeConfig(bits=4, group_size=128, act_group_aware=False, offload_to_disk=False, **options)
    model = GPTQModel.load(str(scratch / "plain"), settings, device="cpu")
    texts = torch.randint(3, 16, (8, 1, 64), generator=torch.Generator().manual_seed(0))
    model.quantize([dict(input_ids=ids, attention_mask=torch.ones_like(ids)) for ids in texts], backend=BACKEND.TORCH)
    model.save(str(scratch / name))

    folder = Path(__file__).parent / name
    folder.mkdir(exist_ok=True)
    for file in ("config.json", "model.safetensors"):
        shutil.copy(scratch / name / file, folder)
    loaded = GPTQModel.load(str(scratch / name), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16)
    digests = {
        # Adding zero turns -0 into 0.
        path.rpartition(".")[2]: hashlib.sha256((module.dequantize_weight().T + 0).numpy().tobytes()).hexdigest()
        for path, module in loaded.model.named_modules()
        if hasattr(module, "qweight")
    }
    (folder / "digests.json").write_text(json.dumps(digests, indent=2) + "\n")


if __name__ == "__main__":
    for name, options in VARIANTS.items():
        with tempfile.TemporaryDirectory() as scratch:
            make(name, options, Path(scratch))
