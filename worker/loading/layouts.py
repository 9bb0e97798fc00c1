"""How quantized weights are stored: the table of layouts, each of which turns a module's tensors into a `Weight`.

In the shapes here, a weight has N outputs and K inputs, in groups of G inputs.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...patches import int4
from ...patches.linear import StoredFp8, Weight
from ...patches.quantized import FP8
from ...protocol.checkpoints.quantization import INT4_GROUPS, INT4_READ, Quantization

# transformers' block size for an FP8 checkpoint that states none.
_DEFAULT_BLOCK = (128, 128)
# What a 4-bit float's code stands for.
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
# Which nibble of an AWQ word holds each of its eight outputs.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
_PACKED_NAME = re.compile(r"(?<=\.)q(?=weight$)|(?<=weight)_packed$|(?<=_proj)(_blocks|_packed)$")


def plain_name(key: str) -> str:
    """What a stored tensor would be called if it were not packed."""
    return _PACKED_NAME.sub("", key)


@dataclass(frozen=True)
class Stored:
    """The tensors of the weight `name`. A part is named by what follows `name` ("_scale") or its module (".qzeros")."""

    name: str
    values: Tensor
    quantization: Quantization
    holds: Callable[[str], bool]
    read: Callable[[str], Tensor]

    def _key(self, part: str) -> str:
        return (self.name.removesuffix(".weight") if part.startswith(".") else self.name) + part

    def has(self, part: str) -> bool:
        return self.holds(self._key(part))

    def part(self, part: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        tensor = self.read(key := self._key(part))
        if shape and tensor.shape != shape:
            raise ValueError(f"{key} has the shape {tuple(tensor.shape)}, where its weight needs {shape}")
        if dtype and tensor.dtype != dtype:
            raise ValueError(f"{key} is stored in {tensor.dtype}; only {dtype} is read")
        return tensor


def _nibbles(words: Tensor) -> Tensor:
    """From `[rows, n]` words to `[rows, 8 * n]` bytes, lowest bits first."""
    pairs = words.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)


def _int4(stored: Stored, codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor | None) -> Weight:
    """`codes` is `[N, K]`, and `scales` and `zeros` are `[N, K/G]`. If given, `groups` has each input's group."""
    (outputs, inputs), count = codes.shape, scales.shape[1]
    # A checkpoint may give some modules other groups than the rest.
    size = next((size for size in (*INT4_GROUPS, inputs) if -(-inputs // size) == count), None)
    if not size or (size not in INT4_GROUPS and count > 1) or len(scales) != outputs:
        raise ValueError(f"{stored.name} is {outputs} x {inputs} with {len(scales)} x {count} scales; {INT4_READ}")
    order = None
    if groups is not None:
        ranked, order = groups.long().sort(stable=True)
        if not torch.equal(ranked, torch.arange(inputs, device=groups.device) // size):
            raise ValueError(f"the g_idx of {stored.name} does not put {size} inputs in each group")
        codes, order = (codes, None) if torch.equal(ranked, groups.long()) else (codes[:, order], order)
    if count == 1:
        size, scales = int4.BLOCK, scales.expand(-1, -(-inputs // int4.BLOCK))
    return int4.pack(codes, scales, zeros, order, size)


def _gptq(stored: Stored) -> Weight:
    """The values are `[K/8, N]` words, the zero points `[K/G, N/8]` words, and the scales `[K/G, N]`."""
    codes, scales = _nibbles(stored.values.T), stored.part(".scales")
    zeros = stored.part(".qzeros", len(scales), -(-len(codes) // 8), dtype=torch.int32)
    # GPTQModel subtracts the offsets from a whole word at once, so a zero point of 0 borrows from its neighbour.
    zeros = _nibbles(zeros + 0x11111111 if stored.quantization.offset_zeros else zeros)[:, : len(codes)]
    groups = stored.part(".g_idx") if stored.has(".g_idx") or stored.quantization.ordered else None
    return _int4(stored, codes, scales.T, zeros.T, groups)


def _awq(stored: Stored) -> Weight:
    """The values are `[K, N/8]` words, the zero points `[K/G, N/8]` words, and the scales `[K/G, N]`."""
    scales = stored.part(".scales")
    words = stored.values, stored.part(".qzeros", len(scales), stored.values.shape[1], dtype=torch.int32)
    codes, zeros = (_nibbles(each).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1).T for each in words)
    return _int4(stored, codes.contiguous(), scales.T, zeros, None)


def _pack_quantized(stored: Stored) -> Weight:
    """Signed codes plus 8, in `[N, K/8]` words; or plus 128, in `[N, K/4]`. Zero points are packed along N."""
    inputs, scales = int(stored.part("_shape")[-1]), stored.part("_scale")
    if stored.values.shape[1] == -(-inputs // 4):
        return _scaled(stored, (stored.values.view(torch.int8) ^ -128)[:, :inputs])
    if stored.values.shape[1] != -(-inputs // 8):
        raise ValueError(f"{stored.name} is packed in neither 4 nor 8 bits")
    zeros = torch.full_like(scales, 8)
    if stored.has("_zero_point") and stored.part("_zero_point").dtype == torch.int32:
        zeros = _nibbles(stored.part("_zero_point", -(-len(scales) // 8), scales.shape[1]).T).T[: len(scales)]
    elif stored.has("_zero_point"):  # Older versions did not pack them.
        zeros += stored.part("_zero_point", *scales.shape)
    groups = stored.part("_g_idx") if stored.has("_g_idx") else None
    return _int4(stored, _nibbles(stored.values)[:, :inputs], scales, zeros, groups)


def _scaled(stored: Stored, values: Tensor | None = None) -> Weight:
    """FP8 or INT8 values `[N, K]`, with one scale, one for each output, or a grid. Under either name they multiply."""
    values = stored.values if values is None else values
    name, scales = stored.name, stored.part("_scale_inv" if stored.has("_scale_inv") else "_scale")
    scales = scales.squeeze(1, 3) if scales.dim() == 4 else scales  # ModelOpt's blocks.
    if values.dim() != 2 or scales.dim() > 2 or not scales.is_floating_point():
        raise ValueError(f"{name} has {scales.dim()}-dimensional scales in {scales.dtype}, which are not read")
    scales = scales.float() if scales.dim() == 2 else scales.float().reshape(-1, 1)
    (rows, columns), grid, stated = values.shape, tuple(scales.shape), stored.quantization.blocks
    blocks = [(height or rows, width or columns) for height, width in stated or [_DEFAULT_BLOCK]]
    fitting = [(height, width) for height, width in blocks if (-(-rows // height), -(-columns // width)) == grid]
    if not fitting and not stated and rows % grid[0] == columns % grid[1] == 0:
        fitting = [(rows // grid[0], columns // grid[1])]
    # Blocks that reach past the weight's edge cover the same values.
    if len({(min(height, rows), min(width, columns)) for height, width in fitting}) != 1:
        raise ValueError(
            f"{name} is {rows} x {columns} with {grid[0]} x {grid[1]} scales, "
            f"which fit {'several' if fitting else 'none'} of the block sizes in config.json"
        )
    return StoredFp8(values, scales, *fitting[0])


def _fp4(stored: Stored, part: str, group: int, decode: Callable[[Tensor], Tensor]) -> Tensor:
    """4-bit floats in `[N, K/2]` bytes, the even input in the low nibble, times `decode` of their scales `[N, K/G]`."""
    codes, floats = stored.values.flatten(1), torch.tensor(_E2M1, device=stored.values.device)
    scales = stored.part(part, len(codes), 2 * codes.shape[1] // group, dtype=FP8 if group == 16 else torch.uint8)
    pairs = F.embedding(codes.int(), torch.cartesian_prod(floats, floats).flip(1))
    return pairs.view(*scales.shape, group).mul_(decode(scales.float())[..., None]).flatten(1)


def _nvfp4(stored: Stored) -> Weight:
    """ModelOpt's global scale multiplies, and compressed-tensors' divides."""
    if stored.quantization.method == "modelopt":
        return _fp4(stored, "_scale", 16, lambda scales: scales * stored.part("_scale_2"))
    return _fp4(stored, "_scale", 16, lambda scales: scales / stored.part("_global_scale"))


def _mxfp4(stored: Stored, part: str = "_scale") -> Tensor:
    return _fp4(stored, part, 32, lambda exponents: (exponents - 127).exp2())


# The first row that fits a module reads it, since one checkpoint may mix layouts. A row has the `quant_method` (None
# for any), the type of the values, and a part that tells it from the rows below.
_LAYOUTS: tuple[tuple[str | None, torch.dtype, str | None, Callable[[Stored], Weight]], ...] = (
    (None, FP8, None, _scaled),
    ("gptq", torch.int32, None, _gptq),
    ("awq", torch.int32, None, _awq),
    ("compressed-tensors", torch.int8, "_scale", _scaled),
    ("compressed-tensors", torch.int32, None, _pack_quantized),
    ("compressed-tensors", torch.uint8, "_global_scale", _nvfp4),
    ("compressed-tensors", torch.uint8, None, _mxfp4),
    ("modelopt", torch.uint8, None, _nvfp4),
    # gpt-oss multiplies by its experts' weights untransposed.
    ("mxfp4", torch.uint8, None, lambda stored: _mxfp4(stored, "_scales").T),
)


def decode(stored: Stored) -> Weight:
    """Raises for integers that no layout explains, which must never be converted as though they were the weights."""
    for method, dtype, part, read in _LAYOUTS:
        fits = method in (None, stored.quantization.method) and dtype == stored.values.dtype
        if fits and (not part or stored.has(part)):
            return read(stored)
    if not stored.values.is_floating_point():
        raise ValueError(f"{stored.name} is stored in {stored.values.dtype}, which its quantization does not explain")
    return stored.values
