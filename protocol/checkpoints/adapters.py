"""Which of PEFT's adapters can be merged, told from `adapter_config.json`."""

from .folder import ADAPTER_CONFIG, Contents

# The options that the merge implements.
_READ = "peft_type r lora_alpha rank_pattern alpha_pattern use_rslora use_dora fan_in_fan_out bias modules_to_save"
# These only describe training, or which modules have tensors, which the adapter's file shows as well.
_WITHOUT_EFFECT = (
    "auto_mapping base_model_name_or_path revision task_type inference_mode peft_version lora_dropout target_modules "
    "exclude_modules layers_to_transform layers_pattern megatron_core qalora_group_size runtime_config eva_config "
    "init_lora_weights ensure_weight_tying"
)
# The other ways to start an adapter, such as PiSSA and LoftQ, change the base's weights too.
_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


def check_adapter(adapter: Contents) -> None:
    """Raises for any option that is set and not implemented, including those of later versions of PEFT."""
    if ADAPTER_CONFIG not in adapter.files:
        raise adapter.refusal(f"it has no {ADAPTER_CONFIG}; name the folder that PEFT saved")
    config = adapter.read(ADAPTER_CONFIG)
    known = f"{_READ} {_WITHOUT_EFFECT}".split()
    unknown = [key for key, value in config.items() if value and key not in known]
    if config.get("peft_type") != "LORA":
        unknown = [f"peft_type {config.get('peft_type')}"]
    elif (start := config.get("init_lora_weights", True)) not in _INITIALISATIONS:
        unknown = [f"init_lora_weights {start}"]
    if unknown:
        raise adapter.refusal(
            f"{ADAPTER_CONFIG} sets {unknown[0]}, which duoscore does not implement; "
            "merge it with peft's merge_and_unload(), and name the merged folder"
        )
