"""The short causal convolution in front of a recurrent layer, over packed tokens."""

import jax
from flax import nnx

from hybridlm.layers.batch import StepContext
from hybridlm.layers.weight import parameter
from hybridlm.parallel.collectives import num_devices
from hybridlm.parallel.split import Section
from pallas_kernels import convolution


class CausalConvolution(nnx.Module):
    """With its SiLU. The heads of the first `len(lengths)` sections, all of one size, are scaled to those lengths."""

    def __init__(
        self, channels: tuple[Section, ...], width: int, *, bias: bool = False, lengths: tuple[float, ...] = ()
    ) -> None:
        self.channels = channels
        self.lengths = lengths
        self.weight = parameter(channels, 1, width)
        self.bias = parameter(channels) if bias else None

    def __call__(self, x: jax.Array, pool: jax.Array, context: StepContext) -> tuple[list[jax.Array], jax.Array]:
        """x: [T, C]; pool: [slots, width - 1, C]. Returns [T, heads, size] for each section, and the updated pool."""
        widths = tuple(section.part_length(num_devices()) for section in self.channels)
        parts = convolution.Parts(widths, self.channels[0].width, self.lengths)
        operands = x, self.weight[...][:, 0], None if self.bias is None else self.bias[...], pool
        batch = context.batch
        if batch.prefill is None:
            out, pool = convolution.decode(*operands, batch.decode.slots, parts=parts, backend=context.backend)
        else:
            out, pool = convolution.prefill(*operands, batch.prefill.windows, parts=parts, backend=context.backend)
        return [part.reshape(len(x), -1, section.width) for part, section in zip(out, self.channels, strict=True)], pool
