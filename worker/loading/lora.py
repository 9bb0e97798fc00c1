"""A LoRA adapter, merged into each of the base's tensors as that is read, in fp32 and before quantizing.

The result is the model that peft runs with the adapter loaded and not merged.
"""

import math
import re
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from ...protocol.checkpoints.folder import ADAPTER_CONFIG, ADAPTER_FILE, Contents

EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|embed_in|wte|word_embeddings)\.weight")
CLASSIFIER = re.compile(r"(score|classifier|pre_classifier)\..*")
_PART = re.compile(r"(.*)\.(?:lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?|token_adapter\.(\w+))")
# What stands before a module's own path, which depends on the class that loaded the model; and peft's wrappers.
_WRAPPERS = re.compile(r"^((base_model|model|language_model|transformer)\.)*|\.(base_layer|modules_to_save)(?=\.|$)")
# From the names in published mixtures to those that transformers gives them as it loads, and that peft saves.
_RENAMED = {
    ".block_sparse_moe.": ".mlp.",
    ".input_linear.weight": ".experts.gate_up_proj",
    ".output_linear.weight": ".experts.down_proj",
    ".router.layer.": ".router.",
}
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(?:(gate_proj|w1)|(up_proj|w3)|down_proj|w2)\.weight")


def path_of(key: str) -> str:
    """A tensor's name without what differs between a checkpoint, transformers' module and an adapter."""
    key = _WRAPPERS.sub("", key)
    for old, new in _RENAMED.items():
        key = key.replace(old, new)
    return key


def resize(config: Any, adapter: Contents) -> None:
    """Gives the base's config the tokens and the labels that the adapter was trained with."""
    adapter.need_weights([ADAPTER_FILE])
    for path, tensor in Lora(adapter).whole.items():
        if EMBEDDING.fullmatch(path):
            config.get_text_config().vocab_size = len(tensor)
        elif re.fullmatch(r"(score|classifier(\.out_proj)?)\.weight", path) and len(tensor) != config.num_labels:
            config.num_labels = len(tensor)


class Lora:
    """With `transposed_experts`, the base's stacks of experts are `[experts, inputs, outputs]`."""

    def __init__(self, adapter: Contents, transposed_experts: bool = False) -> None:
        self.name, self._config = adapter.name, adapter.read(ADAPTER_CONFIG)
        self._transposed_experts = transposed_experts
        # By the path of the base's tensor: its name in the adapter's config, and the factors of its update.
        self._updates: dict[str, tuple[str, dict[str, Tensor]]] = {}
        # Tensors that were trained whole, such as biases and `modules_to_save`.
        self.whole: dict[str, Tensor] = {}
        # By the path of an embedding or a head: the tokens that were trained, and their new rows.
        self._rows: dict[str, tuple[list[int], Tensor]] = {}
        for key, tensor in load_file(adapter.folder / ADAPTER_FILE).items():
            if not (found := _PART.fullmatch(key)):
                if ".original_module." not in key:
                    self.whole[path_of(key)] = tensor
            elif found[2]:
                name, path = self._target(found[1].removeprefix("base_model.model."))
                self._updates.setdefault(path, (name, {}))[1][found[2]] = tensor
            else:
                tokens = self._config.get("trainable_token_indices") or []
                if isinstance(tokens, dict):
                    tokens = next((own for module, own in tokens.items() if found[1].endswith(module)), [])
                self._rows[f"{path_of(found[1])}.weight"] = tokens, tensor
        self.unused = {*self._updates, *self.whole, *self._rows}
        if not self.unused:
            raise ValueError(f"the adapter {self.name} holds no tensors")

    def _target(self, module: str) -> tuple[str, str]:
        """The name and the path of what a module's factors change.

        peft wraps a module once for each of its `target_parameters`, in their order, so the last is the outermost.
        """
        name, depth = module.replace(".base_layer", ""), module.count(".base_layer")
        targets = tuple(f".{target}" for target in self._config.get("target_parameters") or ())
        parameters = ("down_proj", "up_proj", "gate_up_proj") if name.endswith(".experts") else ("weight",)
        own = [f"{name}.{each}" for each in parameters if f".{name}.{each}".endswith(targets)]
        return (own[depth], path_of(own[depth])) if depth < len(own) else (name, f"{path_of(name)}.weight")

    def tie(self, embedding: str, head: str) -> None:
        """The base has one matrix for both. A saved copy of it and trained tokens reach both; an update does not."""
        embedding, head = path_of(embedding), path_of(head)
        if embedding in self._rows:
            self._rows.setdefault(head, self._rows[embedding])
        trained_apart = tuple(f"{module}.weight" for module in self._config.get("modules_to_save") or ())
        for one, other in ((embedding, head), (head, embedding)):
            if one in self.whole and (
                self._config.get("ensure_weight_tying") or not f"model.{one}".endswith(trained_apart)
            ):
                self.whole.setdefault(other, self.whole[one])

    def changes(self, key: str) -> bool:
        path = self._in_stack(key)[0]
        return path in self._updates or path in self.whole or path in self._rows

    def _in_stack(self, key: str) -> tuple[str, int | None, int | None]:
        """For an expert's weight whose stack was trained: the stack's path, the expert, and which half of it."""
        if found := _ONE_EXPERT.fullmatch(path := path_of(key)):
            half = 0 if found[3] else 1 if found[4] else None
            stack = f"{found[1]}.{'down_proj' if half is None else 'gate_up_proj'}"
            if stack in self._updates or stack in self.whole:
                return stack, int(found[2]), half
        return path, None, None

    def merged(self, key: str, base: Tensor, expert: int | None = None) -> Tensor:
        """The base's tensor `key`, or one `expert`'s slice of it, with the adapter's change, in fp32."""
        path, number, half = self._in_stack(key)
        expert = number if expert is None else expert
        self.unused.discard(path)

        def own(rows: Tensor) -> Tensor:
            return (rows if half is None else rows.chunk(2)[half]).to(base.device, torch.float32, copy=True)

        weight = base.to(torch.float32, copy=True)
        if path in self.whole:
            weight = own(self.whole[path] if expert is None else self.whole[path][expert])
            # An embedding or a head may have gained tokens or labels. The caller checks them against the config.
            self._check_shape(key, weight.shape[1:], base.shape[1:])
        if path in self._rows:
            tokens, rows = self._rows[path]
            self._check_shape(key, rows.shape, (sum(token < len(weight) for token in tokens), weight.shape[1]))
            weight[tokens] = own(rows)
        if path not in self._updates:
            return weight
        name, stored = self._updates[path]
        parts = {part.removeprefix("embedding_"): tensor for part, tensor in stored.items()}
        if parts.keys() != {"A", "B", *(["magnitude_vector"] if self._config.get("use_dora") else [])}:
            raise ValueError(f"the adapter {self.name} has only {', '.join(stored)} for {name}")
        a, b = parts["A"].flatten(1), parts["B"].flatten(1)
        # Embeddings and GPT-2's linear layers are stored as `[inputs, outputs]`.
        transposed = "embedding_A" in stored or (self._config.get("fan_in_fan_out") and "lm_head" not in path)
        if expert is not None:  # A is `[experts * rank, inputs]`, and B is `[outputs, rank * experts]`.
            rank, transposed = self._setting("rank_pattern", "r", name), self._transposed_experts
            a, b = a.split(int(rank))[expert], b[:, expert :: len(a) // int(rank)]
        shape, weight = weight.shape, (weight.T if transposed else weight).flatten(1)
        update = own(b) @ a.to(base.device, torch.float32)
        self._check_shape(key, update.shape, weight.shape)
        scale = self._setting("alpha_pattern", "lora_alpha", name)
        weight = update.mul_(scale / (math.sqrt(len(a)) if self._config.get("use_rslora") else len(a))).add_(weight)
        if "magnitude_vector" in parts:
            weight *= (own(parts["magnitude_vector"]).flatten() / weight.norm(dim=1))[:, None]
        return (weight.T if transposed else weight).reshape(shape).contiguous()

    def _setting(self, patterns: str, default: str, name: str) -> float:
        stated = (self._config.get(patterns) or {}).items()
        own = (value for pattern, value in stated if re.fullmatch(rf"(.*\.)?({pattern})", name))
        return next(own, self._config.get(default, 8))

    def _check_shape(self, key: str, ours: tuple[int, ...], base: tuple[int, ...]) -> None:
        if tuple(ours) != tuple(base):
            raise ValueError(
                f"the adapter {self.name} has sizes {tuple(ours)} for {key}, where its base has {tuple(base)}; "
                "name the base that it was trained on"
            )
