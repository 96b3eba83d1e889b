"""Names a model by everything that its cached pages and states depend on.

Saved caches carry this name. Changing how it is computed takes a new format version.
"""

import hashlib
import json

import jax
import numpy as np
from flax import nnx

from hybridlm.layers.attention import AttentionConfig
from hybridlm.layers.vision import VisionTower
from hybridlm.models.decoder import Decoder
from hybridlm.models.weights import parameters


def fingerprint(model: Decoder) -> str:
    """Reads every weight."""
    mixers = [
        [mixer.heads, mixer.kv_heads, mixer.rotary_size, mixer.rotary_base]
        if isinstance(mixer, AttentionConfig)
        else [mixer.key_heads, mixer.value_heads]
        for mixer in model.config.mixers
    ]
    return _digest([model.config.norm_eps, mixers], model)


def vision_fingerprint(model: Decoder, tower: VisionTower) -> str:
    """What the states after an image depend on, besides that. Preprocessing is part of each image's own key."""
    sections = [mixer.rotary_sections for mixer in model.config.mixers if isinstance(mixer, AttentionConfig)]
    return _digest([tower.config.heads, tower.config.rotary_base, sections], tower)


def _digest(settings: list[object], model: nnx.Module) -> str:
    digest = hashlib.sha256(json.dumps(settings).encode())
    for name, param in sorted((".".join(map(str, path)), param) for path, param in parameters(model)):
        weight = param.get_value()
        if jax.default_backend() != "cpu":  # through a passing copy, as JAX keeps the host's view of what it reads
            weight = jax.device_put(weight, weight.sharding.with_memory_kind("pinned_host"))
        digest.update(f"{name}{weight.shape}".encode())
        digest.update(np.asarray(weight).view(np.uint8).data)
    return digest.hexdigest()
