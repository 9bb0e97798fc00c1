"""For each family of checkpoints: transformers' image processor and tower, and the tokens around an image."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from . import qwen_tower
from .image import Pixels


class Processed(NamedTuple):
    # With the checkpoint's own id for each of the image's tokens.
    tokens: list[int]
    pixels: Pixels
    # The most patches in one call of the tower, and the elements of that call's attention mask.
    patches: int
    mask: int = 0
    grid: tuple[int, int] | None = None


class Family(ABC):
    # The processors that need only Pillow. Those for torchvision resize a little differently.
    # Each is named by its model's package and its class.
    processor_class: ClassVar[tuple[str, str]]
    # Whether an image that starts a turn follows the role's colon without a space.
    drops_space: ClassVar[bool] = False
    # Whether an image's tokens see each other in the sliding layers.
    bidirectional = False

    def __init__(self, config: Any, encode: Callable[[str], list[int]]) -> None:
        """`config` is the whole checkpoint's. `encode` takes text that may spell control tokens."""
        self.config, self._encode, self.token = config, encode, config.image_token_id

    @property
    def written(self) -> list[int]:
        """What the chat template writes for an image, before a processor expands it."""
        return [self.token]

    @abstractmethod
    def modules(self) -> dict[str, nn.Module]:
        """By their names in a checkpoint."""

    @abstractmethod
    def process(self, processor: Any, picture: Any) -> Processed: ...

    @abstractmethod
    def embed(self, modules: Mapping[str, nn.Module], **pixels: Tensor) -> Tensor:
        """`[tokens, hidden]`, for one item of `Pixels`."""

    def axes(self) -> list[int]:
        """If images have a grid: for each rotary frequency, whether it turns with time (0), height or width."""
        return []


class Qwen3_5(Family):
    processor_class = "qwen2_vl", "Qwen2VLImageProcessorPil"

    @property
    def written(self) -> list[int]:
        return [self.config.vision_start_token_id, self.token, self.config.vision_end_token_id]

    def modules(self) -> dict[str, nn.Module]:
        tower: Any = transformers.MODEL_MAPPING[type(self.config.vision_config)]
        return {"visual": tower(self.config.vision_config)}

    def process(self, processor: Any, picture: Any) -> Processed:
        """Only resizes. The processor's other steps are left to the device, as on the host they outlast decoding."""
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        merge, patch, area = processor.merge_size, processor.patch_size, processor.size
        if processor.do_resize:
            size = smart_resize(picture.height, picture.width, merge * patch, area.shortest_edge, area.longest_edge)
            picture = picture if picture.size == size[::-1] else picture.resize(size[::-1], processor.resample)
        height, width = picture.height // (merge * patch), picture.width // (merge * patch)
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
        scale = 1 / torch.tensor(std)
        pixels = {
            "values": torch.from_numpy(np.array(picture).reshape(height, merge, patch, width, merge, patch, 3)),
            "scale": scale * (processor.rescale_factor if processor.do_rescale else 1),
            "offset": -scale * torch.tensor(mean),
        }
        (start, token, end), count = self.written, height * width
        return Processed([start, *[token] * count, end], [pixels], count * merge**2, 0, (height, width))

    def embed(self, modules: Mapping[str, nn.Module], **pixels: Tensor) -> Tensor:
        return qwen_tower.embed(modules["visual"], (pixels["values"] * pixels["scale"]).add_(pixels["offset"]))

    def axes(self) -> list[int]:
        text = self.config.text_config
        pairs = int(text.head_dim * text.rope_parameters.get("partial_rotary_factor", 1.0)) // 2
        sections = text.rope_parameters.get("mrope_section", [11, 11, 10])
        return [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs)]


class Gemma4(Family):
    processor_class = "gemma4", "Gemma4ImageProcessorPil"

    def __init__(self, config: Any, encode: Callable[[str], list[int]]) -> None:
        super().__init__(config, encode)
        self.bidirectional = config.text_config.use_bidirectional_attention == "vision"

    def modules(self) -> dict[str, nn.Module]:
        from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder, Gemma4VisionModel

        vision, text = self.config.vision_config, self.config.text_config
        return {"vision_tower": Gemma4VisionModel(vision), "embed_vision": Gemma4MultimodalEmbedder(vision, text)}

    def process(self, processor: Any, picture: Any) -> Processed:
        inputs = processor(picture, return_tensors="pt")
        count, patches = int(inputs.num_soft_tokens_per_image[0]), inputs.pixel_values.shape[1]
        tokens = [self.config.boi_token_id, *[self.token] * count, self.config.eoi_token_id]
        pixels = {"pixel_values": inputs.pixel_values, "pixel_position_ids": inputs.image_position_ids}
        return Processed(tokens, [pixels], patches, patches**2)

    def embed(self, modules: Mapping[str, nn.Module], **pixels: Tensor) -> Tensor:
        return modules["embed_vision"](modules["vision_tower"](**pixels).last_hidden_state)


class Idefics3(Family):
    """SmolVLM. An image is cut into square tiles, after which comes the whole of it as one more."""

    processor_class = "idefics3", "Idefics3ImageProcessorPil"
    drops_space = True
    # The tiles in one call of the tower. Other requests can run between two calls.
    _TILES = 4

    def modules(self) -> dict[str, nn.Module]:
        from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

        tower = Idefics3VisionTransformer(self.config.vision_config)
        return {"vision_model": tower, "connector": Idefics3Connector(self.config)}

    def process(self, processor: Any, picture: Any) -> Processed:
        # Tiles are all of one size, so nothing needs padding or a mask.
        inputs = processor(picture, return_row_col_info=True, do_pad=False)
        tiles, rows, columns = torch.stack([*map(torch.as_tensor, inputs.pixel_values[0])]), inputs.rows, inputs.cols
        patches = (tiles.shape[-1] // self.config.vision_config.patch_size) ** 2
        edge, tile = "<fake_token_around_image>", "<image>" * (patches // self.config.scale_factor**2)
        lines = [
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns[0][0])) + "\n"
            for row in range(rows[0][0])
        ]
        tokens = self._encode("".join(lines) + "\n" * bool(lines) + f"{edge}<global-img>{tile}{edge}")
        pixels = [{"tiles": some} for some in tiles.split(self._TILES)]
        return Processed(tokens, pixels, patches * len(pixels[0]["tiles"]))

    def embed(self, modules: Mapping[str, nn.Module], **pixels: Tensor) -> Tensor:
        tower: Any = modules["vision_model"]
        return modules["connector"](tower(pixels["tiles"].to(tower.dtype)).last_hidden_state).flatten(0, 1)


# By the `model_type` of the whole checkpoint.
FAMILIES: dict[str, type[Family]] = {"qwen3_5": Qwen3_5, "qwen3_5_moe": Qwen3_5, "gemma4": Gemma4, "idefics3": Idefics3}
