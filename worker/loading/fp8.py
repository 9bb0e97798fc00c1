"""Checkpoints stored in FP8: which block of a weight each scale belongs to."""

from torch import Tensor

from ...patches.linear import StoredFp8
from ...protocol.checkpoints.quantization import Fp8

# A weight's scales have its name and one of these. Both multiply the stored values.
SCALE_SUFFIXES = ("_scale_inv", "_scale")
# transformers' block size for a checkpoint that states none.
_DEFAULT_BLOCK = (128, 128)


def with_scales(name: str, values: Tensor, scales: Tensor, stored: Fp8) -> StoredFp8:
    """`values` is `[outputs, inputs]`. `scales` is one number, one for each output, or a grid."""
    if values.dim() != 2 or scales.dim() > 2 or not scales.is_floating_point():
        raise ValueError(f"{name} has {scales.dim()}-dimensional scales in {scales.dtype}, which are not read")
    scales = scales.float() if scales.dim() == 2 else scales.float().reshape(-1, 1)
    (rows, columns), grid = values.shape, tuple(scales.shape)
    blocks = [(height or rows, width or columns) for height, width in stored.blocks or [_DEFAULT_BLOCK]]
    fitting = [(height, width) for height, width in blocks if (-(-rows // height), -(-columns // width)) == grid]
    if not fitting and not stored.blocks and rows % grid[0] == columns % grid[1] == 0:
        fitting = [(rows // grid[0], columns // grid[1])]
    # Blocks that reach past the weight's edge cover the same values.
    if len({(min(height, rows), min(width, columns)) for height, width in fitting}) != 1:
        raise ValueError(
            f"{name} is {rows} x {columns} with {grid[0]} x {grid[1]} scales, "
            f"which fit {'several' if fitting else 'none'} of the block sizes in config.json"
        )
    return StoredFp8(values, scales, *fitting[0])
