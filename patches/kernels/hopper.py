"""What the Gluon kernels for Hopper share: rings of buffers in shared memory, and TMA.

Gluon is Triton's lower-level language. In its kernels some warps only load tiles into a ring, and warpgroups multiply
them at their own pace.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

# Triton 3.9 has only the first name of each, and 3.6 only the second.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
gather_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


def blocks(x: Tensor, height: int, width: int) -> TensorDescriptor:
    """`x` as a matrix of `len(x)` rows, loaded in blocks that are zero past its end."""
    layout = gl.NVMMASharedLayout(128, 8 * x.itemsize, 2)
    return TensorDescriptor(x, [len(x), x.numel() // len(x)], [x.stride(0), 1], [height, width], layout)


@gluon.jit
def barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr):
    """Allocate only barriers that the warps go on to use.

    Triton gives an unused barrier's memory to a buffer. When the GPU then switches to another process, it writes the
    barrier's state over that buffer's values.
    """
    words = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(words.index(stage), count=ARRIVALS)
    return words


@gluon.jit
def ring(source, STAGES: gl.constexpr, LOADS: gl.constexpr):
    """Buffers for blocks of `source`, used in turn. Each has a barrier for its `LOADS`, and one for both warpgroups."""
    shape: gl.constexpr = [STAGES, source.block_type.shape[0], source.block_type.shape[1]]
    return gl.allocate_shared_memory(source.dtype, shape, source.layout), barriers(STAGES, LOADS), barriers(STAGES, 2)


@gluon.jit
def claim(ring, step):
    """Waits until both warpgroups have released the buffer of this step. Returns it, and the barrier for its loads."""
    STAGES: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[2].index(step % STAGES), (step // STAGES + 1) % 2)
    return ring[0].index(step % STAGES), ring[1].index(step % STAGES)


@gluon.jit
def take(ring, step):
    """Waits until the buffer of this step is loaded."""
    STAGES: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[1].index(step % STAGES), step // STAGES % 2)
    return ring[0].index(step % STAGES)


@gluon.jit
def release(ring, step):
    mbarrier.arrive(ring[2].index(step % ring[0].shape[0]))
