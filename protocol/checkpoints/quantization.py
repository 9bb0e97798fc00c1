"""How a checkpoint says that its weights are stored. Each key is read, or known not to change their meaning."""

from dataclasses import dataclass
from typing import Any

from .folder import GPTQ_CONFIG, Contents

GPTQ_GROUP = 128
GPTQ_READ = f"only 4 bits in groups of {GPTQ_GROUP} are read"
_ADVICE = "use an unquantized, FP8 or GPTQ checkpoint"

# The rows and columns that share a scale. None stands for all of them.
Block = tuple[int | None, int | None]
_UNBLOCKED: tuple[Block, ...] = ((None, None), (1, None))

# Besides the keys that are read, these name which modules are quantized, which the tensors show; how activations
# and the KV cache are quantized, which the scheme decides; and how the weights were calibrated or are to be run.
_GPTQ_KEYS = """
    quant_method method bits group_size checkpoint_format format is_marlin_format pack_dtype model_file_base_name
    desc_act static_groups sym lm_head dynamic modules_in_block_to_quantize modules_to_not_convert
    block_name_to_quantize module_name_preceding_first_block to_quant_block_names quant_block_list
    meta version provider model_name_or_path damp_percent damp_auto_increment true_sequential act_group_aware hyb_act
    mse v2 v2_alpha dataset tokenizer batch_size pad_token_id model_seqlen cache_block_outputs max_input_length
    device backend pack_impl parallel_packing use_cuda_fp16 use_exllama disable_exllama exllama_config
    autoround_version iters lr minmax_lr nsamples n_samples seqlen train_bs gradient_accumulate_steps amp data_type
    scale_dtype low_gpu_mem_usage enable_minmax_tuning enable_quanted_input enable_norm_bias_tuning
"""
_FP8_KEYS = """
    quant_method weight_block_size fmt expert_dtype scale_fmt weight_per_tensor modules_to_not_convert
    modules_to_convert ignored_layers activation_scheme act_per_tensor kv_cache_scheme dequantize
"""
_COMPRESSED_KEYS = """
    quant_method format config_groups sparsity_config ignore kv_cache_scheme quantization_status
    global_compression_ratio version
"""
_GROUP_KEYS = "weights format targets input_activations output_activations"
_WEIGHTS_KEYS = """
    type num_bits symmetric strategy block_structure group_size actorder dynamic observer observer_kwargs
    scale_dtype zp_dtype
"""
_FP8_FORMATS = ("float-quantized", "naive-quantized")


@dataclass(frozen=True)
class Fp8:
    # Those that the checkpoint states. Without any, a weight's scales must divide it evenly.
    blocks: tuple[Block, ...] = ()


@dataclass(frozen=True)
class Gptq:
    # The first format stores each zero point less one.
    offset_zeros: bool
    # Whether inputs are grouped by activation order, so that a module cannot be read without its `g_idx`.
    ordered: bool


def quantization_of(contents: Contents) -> Fp8 | Gptq | None:
    """Raises for a method, a variant or a key that is not read."""
    configs = (contents.config, contents.config.get("text_config") or {})
    stated = [config.get(key) for config in configs for key in ("quantization_config", "compression_config")]
    config = next(filter(None, stated), {})
    try:
        if GPTQ_CONFIG in contents.files and config.get("quant_method", "gptq") == "gptq":
            own = contents.read(GPTQ_CONFIG)
            config = own | {"quant_method": own.get("quant_method") or own.get("method") or "gptq"} | config
        if not config:
            return None
        method = config.get("quant_method") or "a method that config.json does not name"
        if method not in _METHODS:
            raise ValueError(f"it is quantized with {method}; {_ADVICE}")
        return _METHODS[method](config)
    except (AttributeError, TypeError):
        raise contents.refusal("the quantization_config in config.json is malformed") from None
    except ValueError as error:
        raise contents.refusal(str(error)) from None


def _account(config: dict[str, Any], known: str) -> None:
    for key, value in config.items():
        if value and key not in known.split():
            raise ValueError(
                f"its quantization sets {key}, which is not implemented; "
                "if that only records how the checkpoint was made, use a copy without the key"
            )


def _gptq(config: dict[str, Any]) -> Gptq:
    """Each tool has its own names, and leaves its defaults out."""
    bits, group = config.get("bits"), config.get("group_size", GPTQ_GROUP)
    stated = config.get("checkpoint_format") or config.get("format") or "gptq"
    layout = "marlin" if config.get("is_marlin_format") else str(stated).lower()
    words = str(config.get("pack_dtype", "int32")).removeprefix("torch.")
    for unread, reason in (
        (bits != 4, f"has {bits} bits; {GPTQ_READ}"),
        (group != GPTQ_GROUP, f"has {'one group a row' if group == -1 else f'groups of {group}'}; {GPTQ_READ}"),
        (layout not in ("gptq", "gptq_v2"), f"is in the {layout} format; only gptq and gptq_v2 are read"),
        (words != "int32", f"is packed in {words}; only int32 is read"),
        (config.get("rotation"), "needs its activations rotated, which is not implemented"),
        (config.get("adapter"), "needs an adapter, which is not implemented"),
    ):
        if unread:
            raise ValueError(f"this GPTQ checkpoint {reason}")
    _account(config, _GPTQ_KEYS)
    return Gptq(layout == "gptq", ordered=bool(config.get("desc_act") and not config.get("static_groups")))


def _fp8(config: dict[str, Any]) -> Fp8:
    _account(config, _FP8_KEYS)
    for key, read in (("fmt", "e4m3"), ("expert_dtype", "fp8")):
        if (config.get(key) or read) != read:
            raise ValueError(f"its quantization has the {key} {config[key]}, and only {read} is read")
    block = config.get("weight_block_size")
    return Fp8((_block(block), *_UNBLOCKED) if block else ())


def _compressed_tensors(config: dict[str, Any]) -> Fp8:
    if (sparse := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise ValueError(f"its weights are stored as {sparse}; {_ADVICE}")
    blocks: list[Block] = []
    for group in (config.get("config_groups") or {}).values():
        _account(group, _GROUP_KEYS)
        if not (weights := group.get("weights")):
            continue
        kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
        layout = group.get("format") or config.get("format")
        if kind != "float8" or layout not in _FP8_FORMATS:
            raise ValueError(f"it is quantized with compressed-tensors, to {kind} as {layout}; {_ADVICE}")
        _account(weights, _WEIGHTS_KEYS)
        match weights.get("strategy"):
            case "block":
                blocks.append(_block(weights.get("block_structure")))
            case "group":
                blocks.append(_block([1, weights.get("group_size")]))
            case "tensor" | "channel" | None:
                blocks += _UNBLOCKED
            case strategy:
                raise ValueError(f"its weights are quantized by the strategy {strategy}, which is not implemented")
    _account(config, _COMPRESSED_KEYS)
    return Fp8(tuple(blocks))


def _block(stated: Any) -> Block:
    """From `[128, 128]`, or from compressed-tensors' older `"128x128"`."""
    match [int(size) for size in (stated.split("x") if isinstance(stated, str) else stated)]:
        case [height, width] if height > 0 and width > 0:
            return height, width
    raise ValueError(f"its quantization has the block size {stated}, which is not two positive numbers")


_METHODS = {"gptq": _gptq, "fp8": _fp8, "compressed-tensors": _compressed_tensors}
