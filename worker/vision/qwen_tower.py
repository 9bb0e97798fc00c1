"""The pass through Qwen3.5's vision tower, on the weights of transformers' module.

That module's own pass waits for the device in every layer, and has cuDNN plan a convolution for each new size of
image. Together those take several times as long as the arithmetic.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def embed(visual: Any, picture: Tensor) -> Tensor:
    """`[tokens, hidden]`, from a normalised picture as `[rows, merge, patch, columns, merge, patch, channels]`."""
    config, (rows, merge, _, columns, *_), device = visual.config, picture.shape, picture.device
    height, width, dim = rows * merge, columns * merge, config.hidden_size // config.num_heads

    def by_patch(grid: Tensor) -> Tensor:
        """From `[values, height, width]` to `[patches, values]`, with the patches of each token together."""
        return grid.reshape(-1, rows, merge, columns, merge).permute(1, 3, 2, 4, 0).flatten(0, 3)

    # `[patches, channels, frames, patch, patch]`. A still picture stands in every frame.
    patches = picture.to(visual.dtype).permute(0, 3, 1, 4, 6, 2, 5).flatten(0, 3)[:, :, None]
    patches, first = patches.expand(-1, -1, config.temporal_patch_size, -1, -1), visual.patch_embed.proj
    x = F.linear(patches.flatten(1), first.weight.flatten(1), first.bias)
    learned = visual.pos_embed.weight.float().unflatten(0, (1, visual.num_grid_per_side, -1)).permute(0, 3, 1, 2)
    x += by_patch(F.interpolate(learned, (height, width), mode="bilinear", align_corners=True)[0]).to(x.dtype)

    # Half of the rotary frequencies turn with a patch's row, and half with its column.
    places = torch.meshgrid(torch.arange(height, device=device), torch.arange(width, device=device), indexing="ij")
    frequencies = config.rope_parameters["rope_theta"] ** (torch.arange(0, dim // 2, 2, device=device) / -(dim // 2))
    angles = (by_patch(torch.stack(places))[:, :, None] * frequencies).flatten(1)[:, None, None]
    cos, sin = angles.cos().repeat(1, 1, 1, 2), torch.cat([-angles.sin(), angles.sin()], -1)
    for block in visual.blocks:
        qkv = block.attn.qkv(block.norm1(x)).unflatten(1, (3, -1, dim))
        torch.addcmul(qkv[:, :2] * cos, qkv[:, :2].roll(dim // 2, -1), sin, out=qkv[:, :2])
        q, k, v = qkv.permute(1, 2, 0, 3)[:, None]
        x += block.attn.proj(F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1))
        x += block.mlp(block.norm2(x))
    return visual.merger(x)
