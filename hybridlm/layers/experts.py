"""A mixture of experts: a router, a few experts for each token, and one that all tokens share.

Every device holds a slice of every expert, so the load is even whatever the router does.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from hybridlm.layers.batch import StepContext
from hybridlm.layers.dense import Linear
from hybridlm.layers.mlp import MLP, MLPConfig
from hybridlm.layers.weight import matrix, parameter
from pallas_kernels import Backend


@dataclass(frozen=True)
class RouterConfig:
    experts: int
    active: int = 1
    sigmoid: bool = False
    """Scores are sigmoids, and a bias steers the choice but not the weights. Else they are a softmax."""
    groups: int = 1
    active_groups: int = 1
    """The choice is limited to the groups of experts whose two best score highest."""
    normalized: bool = True
    scale: float = 1.0


@dataclass(frozen=True)
class ExpertsConfig:
    router: RouterConfig
    expert: MLPConfig
    shared: MLPConfig
    shared_gate: bool = False
    latent_size: int | None = None
    """The routed experts work in a space of this size."""

    def build(self, hidden_size: int, dtype: DTypeLike) -> "Experts":
        return Experts(self, hidden_size, dtype)

    def floats_per_token(self, hidden_size: int, devices: int) -> int:
        per_choice = 2 * (self.latent_size or hidden_size) + self.expert.floats_per_token(hidden_size, devices)
        routed = max(self.router.active * per_choice, 4 * self.router.experts)
        return routed + self.shared.floats_per_token(hidden_size, devices)


class Router(nnx.Module):
    def __init__(self, config: RouterConfig, hidden_size: int, dtype: DTypeLike) -> None:
        self.config = config
        # The models with a sigmoid router were trained with it in float32.
        self.weight = matrix(config.experts, hidden_size, dtype=jnp.float32 if config.sigmoid else dtype)
        self.bias = parameter(config.experts) if config.sigmoid else None

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each token's experts and their weights, both [T, active]."""
        config = self.config
        logits = self.weight.matmul(x, jnp.float32)
        scores = jax.nn.sigmoid(logits) if config.sigmoid else jax.nn.softmax(logits)
        merits = logits if self.bias is None else scores + self.bias[...]
        if config.active_groups < config.groups:
            merits = _best_groups(merits.reshape(len(x), config.groups, -1), config.active_groups).reshape(len(x), -1)
        chosen = jax.lax.top_k(merits, config.active)[1]
        weights = jnp.take_along_axis(scores, chosen, axis=1)
        if config.normalized:
            weights /= weights.sum(axis=1, keepdims=True) + 1e-20
        return chosen, weights * config.scale


class Experts(nnx.Module):
    """Each device returns one term of the result."""

    def __init__(self, config: ExpertsConfig, hidden_size: int, dtype: DTypeLike) -> None:
        latent = config.latent_size
        self.router = Router(config.router, hidden_size, dtype)
        self.experts = MLP(config.expert, latent or hidden_size, dtype, stack=(config.router.experts,))
        self.shared = MLP(config.shared, hidden_size, dtype)
        self.shared_gate = Linear(hidden_size, 1, dtype) if config.shared_gate else None
        self.to_latent = Linear(hidden_size, latent, dtype) if latent else None
        self.from_latent = Linear(latent, hidden_size, dtype) if latent else None

    def __call__(self, x: jax.Array, context: StepContext) -> jax.Array:
        return self.mix(x, context.live, context.backend)

    def mix(self, x: jax.Array, live: ArrayLike, backend: Backend) -> jax.Array:
        """x: [T, hidden]; live: [T], false for padding."""
        shared = self.shared.through(x)
        inputs = x.astype(shared.dtype) if self.to_latent is None else self.to_latent(x)
        routed = self._routed(inputs, *self.router(x), jnp.asarray(live), backend)
        if self.from_latent is not None:
            routed = self.from_latent(routed, jnp.float32)
        gate = 1 if self.shared_gate is None else jax.nn.sigmoid(self.shared_gate(x, jnp.float32))
        return (routed + gate * shared).astype(shared.dtype)

    def _routed(
        self, x: jax.Array, chosen: jax.Array, weights: jax.Array, live: jax.Array, backend: Backend
    ) -> jax.Array:
        """One row for each token and choice, sorted by expert. Padding sorts last, where no expert computes it."""
        count, active = self.router.config.experts, chosen.shape[1]
        experts = jnp.where(live[:, None], chosen, count).ravel()
        order = jnp.argsort(experts)
        sizes = jnp.zeros(count, jnp.int32).at[experts].add(1, mode="drop")
        rows = x.at[order // active].get(mode="clip")
        rows = self.experts.through(rows, lambda stack, rows: stack.weight.grouped_matmul(rows, sizes, backend))
        places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
        results = rows.at[places.reshape(chosen.shape)].get(mode="clip")
        return jnp.where(live[:, None], (weights[:, :, None] * results).sum(axis=1), 0)


def _best_groups(merits: jax.Array, count: int) -> jax.Array:
    """`merits` [T, groups, experts in a group], with -inf outside each token's `count` best groups."""
    best = jax.lax.top_k(jax.lax.top_k(merits, 2)[0].sum(axis=2), count)[1]
    kept = (best[:, :, None] == jnp.arange(merits.shape[1])).any(axis=1)
    return jnp.where(kept[:, :, None], merits, -jnp.inf)
