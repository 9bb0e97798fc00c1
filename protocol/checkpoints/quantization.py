"""How a checkpoint says that its weights are stored. Each key is read, or known not to change their meaning."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from .folder import GPTQ_CONFIG, Contents

INT4_GROUPS = (128, 64, 32)
INT4_READ = "only 4 bits in groups of 32, 64 or 128, or in one group a row, are read"
_ADVICE = (
    "use its unquantized original with --scheme int4 or fp8, "
    "or a copy in AWQ, GPTQ, FP8, NVFP4, MXFP4 or compressed-tensors' W4A16 or W8A8"
)
_MODELOPT_CONFIG = "hf_quant_config.json"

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
_MODELOPT_KEYS = """
    quant_method quant_library producer quant_algo group_size quantized_layers config_groups exclude_modules ignore
    kv_cache_quant_algo kv_cache_scheme kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported
"""
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4")
# The formats in which compressed-tensors' weights of each type are read.
_COMPRESSED_FORMATS = {
    "float8": ("float-quantized", "naive-quantized"),
    "int8": ("int-quantized", "naive-quantized", "pack-quantized"),
    "int4": ("pack-quantized",),
    "float4": ("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
}


@dataclass(frozen=True)
class Quantization:
    """What the tensors themselves do not show. The default is that of a checkpoint that states nothing."""

    method: str | None = None
    # The scheme that keeps its integer weights as they are, if it has any.
    scheme: Literal["int4", "int8-block"] | None = None
    # The blocks of its 8-bit weights. Without any, a weight's scales must divide it evenly.
    blocks: tuple[Block, ...] = ()
    # The smallest group of its 4-bit integers.
    group: int = 128
    # Whether inputs are grouped by activation order, so that a module has a `g_idx`.
    ordered: bool = False
    # GPTQ's first format stores each zero point minus one.
    offset_zeros: bool = False


def quantization_of(contents: Contents) -> Quantization:
    """Raises for a method, a variant or a key that is not read."""
    configs = (contents.config, contents.config.get("text_config") or {})
    keys = ("quantization_config", "compression_config", "quantization")
    config: dict[str, Any] = next(filter(None, (config.get(key) for config in configs for key in keys)), {})
    try:
        if GPTQ_CONFIG in contents.files and config.get("quant_method", "gptq") == "gptq":
            own = contents.read(GPTQ_CONFIG)
            config = own | {"quant_method": own.get("quant_method") or own.get("method") or "gptq"} | config
        elif "quant_algo" in config or (_MODELOPT_CONFIG in contents.files and "quant_method" not in config):
            config = contents.read(_MODELOPT_CONFIG) | config | {"quant_method": "modelopt"}
        if config.get("quant_method") == "modelopt":  # Its own file has the settings under `quantization`.
            config = (config.get("quantization") or {}) | config | {"quantization": None}
        if not config:
            return Quantization()
        method = config.get("quant_method") or "a method that config.json does not name"
        if method not in _METHODS:
            raise ValueError(f"it is quantized with {method}; {_ADVICE}")
        read, keys = _METHODS[method]
        found = read(config)
        _account(config, keys)
        return replace(found, method=method)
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


def _group(bits: Any, group: Any) -> int:
    """Of 4-bit integers. -1 and None stand for a whole row, whose scale is repeated for every 128 inputs."""
    if bits != 4 or group not in (*INT4_GROUPS, -1, None):
        found = f"{bits!r} bits" if bits != 4 else f"groups of {group!r}"
        raise ValueError(f"its weights have {found}, and {INT4_READ}; {_ADVICE}")
    return group if group in INT4_GROUPS else 128


def _gptq_or_awq(config: dict[str, Any]) -> Quantization:
    """Each tool has its own names, and leaves its defaults out."""
    awq = config["quant_method"] == "awq"
    formats = ("gemm",) if awq else ("gptq", "gptq_v2")
    stated = (awq and config.get("version")) or config.get("checkpoint_format") or config.get("format") or formats[0]
    layout = "marlin" if config.get("is_marlin_format") else str(stated).lower()
    words = str(config.get("pack_dtype", "int32")).removeprefix("torch.")
    for unread, reason in (
        (layout not in formats, f"is in the {layout} format, and not in {' or '.join(formats)}"),
        (config.get("backend") == "llm-awq", "is in llm-awq's format, and not in gemm"),
        (words != "int32", f"is packed in {words}, and not in int32"),
        (config.get("rotation"), "needs its activations rotated, which is not implemented"),
        (config.get("adapter"), "needs an adapter, which is not implemented"),
    ):
        if unread:
            raise ValueError(f"this {config['quant_method'].upper()} checkpoint {reason}; {_ADVICE}")
    # `dynamic` gives some modules settings of their own.
    every = [config | (own or {}) for own in ({}, *(config.get("dynamic") or {}).values())]
    group = min(_group(each.get("bits"), each.get("group_size", 128)) for each in every)
    ordered = not awq and bool(config.get("desc_act") and not config.get("static_groups"))
    return Quantization(scheme="int4", group=group, ordered=ordered, offset_zeros=layout == "gptq")


def _fp8(config: dict[str, Any]) -> Quantization:
    for key, read in (("fmt", "e4m3"), ("expert_dtype", "fp8")):
        if (config.get(key) or read) != read:
            raise ValueError(f"its quantization has the {key} {config[key]}, and only {read} is read; {_ADVICE}")
    block = config.get("weight_block_size")
    return Quantization(blocks=(_block(block), *_UNBLOCKED) if block else ())


def _compressed_tensors(config: dict[str, Any]) -> Quantization:
    if (sparse := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise ValueError(f"its weights are stored as {sparse}; {_ADVICE}")
    found = Quantization()
    for group in (config.get("config_groups") or {}).values():
        _account(group, _GROUP_KEYS)
        if not (weights := group.get("weights")):
            continue
        kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
        layout, strategy = group.get("format") or config.get("format"), weights.get("strategy")
        if kind != "int4" and weights.get("symmetric") is False:
            kind = f"asymmetric {kind}"
        if layout not in _COMPRESSED_FORMATS.get(kind, ()):
            raise ValueError(f"it is quantized with compressed-tensors, to {kind} as {layout}; {_ADVICE}")
        _account(weights, _WEIGHTS_KEYS)
        ordered = weights.get("actorder") in (True, "group", "dynamic")
        match kind, strategy:
            case "int4", "group" | "channel":
                size = min(found.group, _group(4, weights.get("group_size")))
                found = replace(found, scheme="int4", group=size, ordered=found.ordered or ordered)
            case "float4", "group" | "tensor_group":
                pass
            case "float8" | "int8", "block" | "group" | "tensor" | "channel" | None if not ordered:
                stated = {"block": weights.get("block_structure"), "group": [1, weights.get("group_size")]}
                blocks = (_block(stated[strategy]),) if strategy in stated else _UNBLOCKED
                scheme = found.scheme or ("int8-block" if kind == "int8" else None)
                found = replace(found, scheme=scheme, blocks=found.blocks + blocks)
            case _:
                how = f"the strategy {strategy}{' in activation order' * ordered}"
                raise ValueError(f"its {kind} weights are quantized by {how}, which is not implemented; {_ADVICE}")
    return found


def _modelopt(config: dict[str, Any]) -> Quantization:
    mixed = config.get("quant_algo") == "MIXED_PRECISION"
    for each in (config.get("quantized_layers") or {}).values() if mixed else [config]:
        # Without an algorithm, only the KV cache was quantized.
        if (algorithm := each.get("quant_algo")) and algorithm.upper() not in _MODELOPT_ALGORITHMS:
            raise ValueError(f"it is quantized with ModelOpt's {algorithm}; {_ADVICE}")
    return Quantization()


def _block(stated: Any) -> Block:
    """From `[128, 128]`, or from compressed-tensors' older `"128x128"`."""
    match [int(size) for size in (stated.split("x") if isinstance(stated, str) else stated)]:
        case [height, width] if height > 0 and width > 0:
            return height, width
    raise ValueError(f"its quantization has the block size {stated}, which is not two positive numbers")


# By `quant_method`: what reads its settings, and the keys that it may have.
_METHODS = {
    "gptq": (_gptq_or_awq, _GPTQ_KEYS),
    "awq": (_gptq_or_awq, f"{_GPTQ_KEYS} zero_point do_fuse fuse_max_seq_len modules_to_fuse"),
    "fp8": (_fp8, _FP8_KEYS),
    "compressed-tensors": (_compressed_tensors, _COMPRESSED_KEYS),
    "modelopt": (_modelopt, _MODELOPT_KEYS),
    "mxfp4": (lambda _: Quantization(), "quant_method modules_to_not_convert dequantize"),
}
