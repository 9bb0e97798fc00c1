"""Weights of 4 bits: their quantization, and the layout that the kernels read, in plain torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

# The inputs that a kernel unpacks at a time. A block holds one, two or four groups.
BLOCK = 128
# The outputs that the reference unpacks at a time.
_SLAB = 1024


@dataclass(frozen=True)
class Packed:
    """A weight `[outputs, inputs]`, in groups of inputs that share a grid: `weight = (code - zero) * scale`.

    `codes` is `[blocks, outputs, 64]` bytes, and `grids` is `[blocks, outputs, groups in a block]`.
    A grid is the bits of an fp32 scale, with the zero point in the last four, which no 16-bit scale uses.
    Under activation order a group's inputs lie apart, and `order` lists the inputs group by group.
    """

    codes: Tensor
    grids: Tensor
    inputs: int
    order: Tensor | None = None

    def __len__(self) -> int:
        return self.codes.shape[1]

    def __getitem__(self, outputs: slice) -> "Packed":
        return replace(self, codes=self.codes[:, outputs], grids=self.grids[:, outputs])

    def slabs(self, height: int) -> Iterator[tuple[slice, "Packed"]]:
        """Views of consecutive runs of outputs."""
        for start in range(0, len(self), height):
            span = slice(start, min(start + height, len(self)))
            yield span, self[span]

    def joins(self, other: "Packed") -> bool:
        """Whether both have groups of one size, and take their inputs in one order."""
        if self.grids.shape[2] != other.grids.shape[2]:
            return False
        if self.order is None or other.order is None:
            return self.order is other.order
        return torch.equal(self.order, other.order)


def pack(codes: Tensor, scales: Tensor, zeros: Tensor, order: Tensor | None = None, group: int = BLOCK) -> Packed:
    """`codes` is `[outputs, inputs]` bytes, group by group; `scales` and `zeros` are `[outputs, groups]`.

    A tensor core hands the pair of inputs at `8 * i + 2 * t` to thread `t` of four. So each thread's codes lie
    together in 16 bytes, with a pair 16 bits apart in a word, where one mask lifts it out.
    """
    outputs, inputs = codes.shape
    # The axes are block, output, thread, word, half of the word, byte and nibble.
    nibbles = F.pad(codes, (0, -inputs % BLOCK)).view(outputs, -1, 4, 2, 2, 4, 2).permute(1, 0, 5, 2, 6, 3, 4)
    pairs = (nibbles[..., 0] | nibbles[..., 1] << 4).flatten(2)
    grids = scales.float().view(torch.int32) & ~15 | zeros.int()
    grids = F.pad(grids, (0, -grids.shape[1] % (BLOCK // group))).unflatten(1, (-1, BLOCK // group))
    return Packed(pairs.contiguous(), grids.transpose(0, 1).contiguous(), inputs, order)


def join(weights: Sequence[Packed]) -> Packed:
    """One above the other, in the order of inputs that they share."""
    codes, grids = torch.cat([w.codes for w in weights], 1), torch.cat([w.grids for w in weights], 1)
    return replace(weights[0], codes=codes, grids=grids)


def quantize(weight: Tensor) -> Packed:
    """Rounds to the nearest of 16 steps from each group's least weight to its greatest, with zero as one of them."""
    inputs = weight.shape[1]
    groups = F.pad(weight.float(), (0, -inputs % BLOCK)).unflatten(1, (-1, BLOCK))
    low, high = groups.amin(2, keepdim=True).clamp_(max=0), groups.amax(2, keepdim=True).clamp_(min=0)
    # In bf16, so that the kernels lose nothing of it; and not zero, so that it can be divided by.
    scales = ((high - low) / 15).clamp_(min=1e-20).bfloat16().float()
    zeros = (-low / scales).round_()
    codes = (groups / scales).round_().add_(zeros).clamp_(0, 15).to(torch.uint8)
    return pack(codes.flatten(1)[:, :inputs], scales[..., 0], zeros[..., 0])


def _unpack(weight: Packed) -> tuple[Tensor, Tensor, Tensor]:
    """The codes `[outputs, groups, group]`, and the zero points and scales `[outputs, groups, 1]`."""
    blocks, outputs, _ = weight.grids.shape
    pairs = weight.codes.view(blocks, outputs, 4, 4, 2, 2).permute(1, 0, 3, 5, 2, 4)
    grids = weight.grids.transpose(0, 1).reshape(outputs, -1, 1)
    codes = torch.stack([pairs & 15, pairs >> 4], 4).view(outputs, grids.shape[1], -1)
    return codes, grids & 15, (grids & ~15).view(torch.float32)


def dequantize(weight: Packed) -> Tensor:
    """`[outputs, inputs]` in fp32, with the inputs in their own order."""
    codes, zeros, scales = _unpack(weight)
    values = codes.float().sub_(zeros).mul_(scales).flatten(1)[:, : weight.inputs]
    return values if weight.order is None else values[:, weight.order.argsort()]


@dataclass(frozen=True)
class ForCpu:
    """A weight as torch's CPU GEMM takes it: `(code - 8) * scale + offset`, with outputs padded to a multiple of 16.

    That GEMM is fast for a few rows, and half as fast as `matmul` for many.
    """

    codes: Tensor
    grids: Tensor
    order: Tensor | None

    @classmethod
    def of(cls, weight: Packed) -> "ForCpu":
        codes, zeros, scales = (F.pad(part, (0, 0, 0, 0, 0, -len(weight) % 16)) for part in _unpack(weight))
        grids = torch.cat([scales, (8 - zeros) * scales], 2).transpose(0, 1).bfloat16().contiguous()
        return cls(torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.flatten(1).int(), 1), grids, weight.order)

    def matmul(self, x: Tensor, out: Tensor) -> None:
        x = F.pad(x if self.order is None else x[:, self.order], (0, -x.shape[1] % BLOCK)).bfloat16().contiguous()
        group = x.shape[1] // len(self.grids)
        out.copy_(torch.ops.aten._weight_int4pack_mm_for_cpu(x, self.codes, group, self.grids)[:, : out.shape[1]])


def matmul(x: Tensor, weight: Packed, out: Tensor) -> None:
    """Writes `x @ weight.T` to `out`, `[tokens, outputs]`. The kernels' reference, and the CPU's GEMM for many rows."""
    x = x.float()
    for span, slab in weight.slabs(_SLAB):
        out[:, span] = F.linear(x, dequantize(slab))


def workspace_bytes(weight: Packed) -> int:
    """A slab in fp32, twice under activation order, and its codes."""
    return 10 * min(len(weight), _SLAB) * len(weight.grids) * BLOCK
