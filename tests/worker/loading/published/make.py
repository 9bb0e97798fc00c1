"""Makes the checkpoints beside it: a tiny random Llama, packed by AutoAWQ (0.2.9) and by ModelOpt (0.49.0).

Both are too heavy to install for a test. Where they are installed, run this file with `tests` on PYTHONPATH.
`digests.json` holds a hash of each weight in fp16, as the library itself dequantizes it.
"""

import hashlib
import json
from pathlib import Path

import modelopt.torch.quantization as mtq
import tiny
import torch
from awq.models._config import AwqConfig
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.quantize.quantizer import AwqQuantizer
from awq.utils.packing_utils import dequantize_gemm
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

SHAPE = dict(
    vocab_size=16, hidden_size=128, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2,
    num_key_value_heads=1, head_dim=32, tie_word_embeddings=True, architectures=["LlamaForCausalLM"],
)  # fmt: skip
HERE = Path(__file__).parent


def llama(**options):
    config = AutoConfig.for_model("llama", **SHAPE | options)
    return tiny.randomise(AutoModelForCausalLM.from_config(config, dtype=torch.float16))


def finish(folder, weights):
    (folder / "generation_config.json").unlink(missing_ok=True)
    digests = {
        # Adding zero turns -0 into 0.
        path.rpartition(".")[2]: hashlib.sha256((weight.half() + 0).contiguous().numpy().tobytes()).hexdigest()
        for path, weight in weights.items()
    }
    (folder / "digests.json").write_text(json.dumps(digests, indent=2) + "\n")


@torch.no_grad()
def make_awq(name, group):
    """AutoAWQ's rounding and packing. Its search for scales changes the weights before that, and not their layout."""
    model, weights, quantizer = llama(), {}, AwqQuantizer.__new__(AwqQuantizer)
    quantizer.w_bit, quantizer.group_size, quantizer.zero_point = 4, group, True
    for path, linear in [(path, module) for path, module in model.named_modules() if path.endswith("_proj")]:
        linear.weight.data, scales, zeros = quantizer.pseudo_quantize_tensor(linear.weight.data)
        packed = WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        model.set_submodule(path, packed)
        weights[path] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, group).T
    model.config.quantization_config = AwqConfig(q_group_size=group).to_transformers_dict()
    model.save_pretrained(HERE / name)
    finish(HERE / name, weights)


def make_modelopt(name, settings, **options):
    model = mtq.quantize(llama(**options), settings, lambda model: model(torch.arange(16)[None]))
    export_hf_checkpoint(model, export_dir=HERE / name)
    tensors, weights = load_file(HERE / name / "model.safetensors"), {}
    for path in [key.removesuffix(".weight") for key in tensors if key.endswith("_proj.weight")]:
        values, scale = tensors[f"{path}.weight"], tensors[f"{path}.weight_scale"]
        if values.dtype == torch.uint8:
            stored = NVFP4QTensor(torch.Size([len(values), 2 * values.shape[1]]), torch.float32, values)
            scales = dict(scale=scale, double_scale=tensors[f"{path}.weight_scale_2"], block_sizes={-1: 16})
        else:
            stored, scales = FP8QTensor(values.shape, torch.float32, values), dict(scale=scale)
            if scale.dim() == 4:
                scales = dict(scale=scale.squeeze(1, 3), block_sizes={-1: 128, -2: 128})
        weights[path] = stored.dequantize(**scales)
    finish(HERE / name, weights)


if __name__ == "__main__":
    make_awq("awq-32", 32)
    make_awq("awq-64", 64)
    make_modelopt("modelopt-fp8", mtq.FP8_DEFAULT_CFG)
    blocks = mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG
    make_modelopt("modelopt-fp8-blocks", blocks, intermediate_size=256, num_attention_heads=1, head_dim=128)
    make_modelopt("modelopt-nvfp4", mtq.NVFP4_DEFAULT_CFG)
