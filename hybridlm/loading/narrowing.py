"""The option `quantization`: chooses the matrices of a wide model that are rounded while it loads."""

from flax import nnx

from hybridlm.layers.narrow_weight import narrow
from hybridlm.layers.weight import Weight
from hybridlm.loading.weights import parameters
from pallas_kernels import Backend
from pallas_kernels.narrow_matmul import NarrowMatrix, Number

_STEERING = ("router.weight", "shared_gate.weight", "in_proj_a.weight", "in_proj_b.weight", "in_proj_dt.weight")


def steers(name: str) -> bool:
    """Routers and gates stay wide. They have few rows, an error in them goes far, and the gates' kernels need it so."""
    return name.endswith(_STEERING)


def narrow_while_loading(module: nnx.Module, number: Number, devices: int, backend: Backend) -> None:
    """`module` has only shapes so far. Each row of a matrix gets one scale."""
    for name, param in parameters(module).items():
        if type(param.get_value()) is Weight and not steers(name):
            narrow(param, NarrowMatrix.describe(param.get_value().shape, number), devices, backend)
