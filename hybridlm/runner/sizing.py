"""Fits the options that were left open to the model and the device, before any weight is loaded.

All bytes are one device's, except the host tier's.
"""

import contextlib
import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import psutil
from flax import nnx

from hybridlm.cache.host_tier import HostBudget
from hybridlm.layers.batch import PoolSizes
from hybridlm.layers.narrow_weight import NarrowWeight
from hybridlm.layers.recurrent import RecurrentConfig
from hybridlm.layers.weight import Parameter
from hybridlm.loading.vision import Vision
from hybridlm.loading.weights import parameters, size_in_bytes, weight_bytes_per_device
from hybridlm.models.decoder import Decoder, DecoderConfig
from hybridlm.models.draft_layer import DraftLayer
from hybridlm.options import Options
from hybridlm.parallel.group import bytes_per_device
from hybridlm.parallel.split import Split
from hybridlm.runner.device import PINNED_LIMIT_VARIABLE, Device, pinned_limit
from hybridlm.runner.mover import MAX_STAGED_BYTES
from hybridlm.runner.programs import describe_pools
from hybridlm.runner.tower_programs import TowerPrograms
from hybridlm.scheduler import Limits
from hybridlm.scheduler.loading import LOAD_BYTES_PER_STEP

logger = logging.getLogger(__name__)

_GIB = 1 << 30
_CPU_POOL_BYTES = _GIB
_WORKSPACE_SHARE = 0.3
"""The most of the memory beside the weights that a step's temporaries get."""
_RUNNING_SHARE = 0.5
"""Of the pools' memory, what the running sequences get."""
_MANY_GPU_ROWS, _MOST_RUNNING_SHARE = 128, 2 / 3
"""They get up to this share if that lets so many run. A GPU pads a step of somewhat fewer rows to that size anyway."""
_SNAPSHOT_SHARE = 0.4
"""Of the rest, what snapshots get. Pages get the remainder."""
_FEW_GPU_ROWS = 32
"""A GPU's decode step costs little more for this many rows than for one, so fewer waste the card."""
_FEW_CPU_ROWS = 16
"""A CPU's throughput rises steeply up to this many rows, and little beyond."""
_FEWEST_SNAPSHOTS = 4
"""What stays when snapshots give way to running sequences."""
_PAGES_KEPT = 0.85
"""Room to compile in the background is not worth more of the pages than the rest."""
_PINNED_MARGIN = 17 / 16
"""Pinned memory also has gaps between blocks, and carries every other copy to and from the device."""
_EMBEDDED_STEPS = 4
"""The embedding pool holds the longest prompt, and at least this many full steps, so that images fill a batch."""
_WITHOUT_TOWER = "limit_mm_per_prompt={'image': 0}"


def fit_limits(
    options: Options, model: Decoder, device: Device, vision: Vision | None = None, draft: DraftLayer | None = None
) -> Limits:
    limits = _fit(options, model, device, vision, draft)
    if device.is_gpu and options.compile_in_background and not options.enforce_eager:
        limits = _with_room_to_compile(limits, options, model, device, vision, draft)
    if options.max_model_len and limits.max_model_len < options.max_model_len:
        logger.warning(
            "max_model_len is lowered from %d to kv_cache_tokens, %d.", options.max_model_len, limits.kv_cache_tokens
        )
    if limits.max_num_seqs < _wanted_rows(options, device, limits.max_num_batched_tokens):
        _warn_of_few_rows(limits)
    _check_host(limits.host)
    logger.info("Running on %s in %s with %s.", device.name, model.dtype, limits)
    return limits


def check_fit(
    options: Options, model: Decoder, device: Device, vision: Vision | None, draft: DraftLayer | None
) -> None:
    """Raises what `fit_limits` would for a model that does not fit, and logs nothing."""
    _fit(options, model, device, vision, draft)


def _with_room_to_compile(
    limits: Limits, options: Options, model: Decoder, device: Device, vision: Vision | None, draft: DraftLayer | None
) -> Limits:
    """XLA times a product on operands of its own while it compiles. The largest are the head's, with the logits.

    Before the first step they find room in the idle workspaces. Beside running steps they need memory of their own.
    The Pallas kernels take a narrow head, and what XLA then times is no larger than a table as it is stored.
    """
    devices, tables = options.tensor_parallel_size, [model.embed_tokens, model.lm_head]
    stored = max(weight_bytes_per_device(table, devices) for table in tables if table is not None)
    reserve = stored + widening_bytes(tables, devices) + 4 * limits.max_num_seqs * model.config.vocab_size // devices
    with contextlib.suppress(ValueError):
        smaller = _fit(options, model, device._replace(free_bytes=device.free_bytes - reserve), vision, draft)
        if smaller.kv_cache_tokens >= _PAGES_KEPT * limits.kv_cache_tokens:
            return smaller
    logger.warning(
        "Every program is compiled before the first answer, as %s cannot spare the %.1f GiB that compiling in the "
        "background needs.",
        device.name,
        reserve / _GIB,
    )
    return replace(limits, room_to_compile=False)


def _fit(options: Options, model: Decoder, device: Device, vision: Vision | None, draft: DraftLayer | None) -> Limits:
    config, devices = model.config, options.tensor_parallel_size
    if options.max_model_len and options.max_model_len > config.max_positions:
        raise ValueError(
            f"max_model_len={options.max_model_len} is above the model's {config.max_positions} positions."
        )
    page_bytes = pool_bytes(model, PoolSizes(pages=1, kv_cache_dtype=options.kv_cache_dtype), devices, draft)
    slot_bytes = pool_bytes(model, PoolSizes(slots=1), devices, draft)
    takes_snapshots = options.enable_prefix_caching and not config.stateless
    reserves = takes_snapshots and options.mamba_save_last_snapshot
    max_drafts = options.speculation.num_speculative_tokens if options.speculation else 0
    ring_length = 0 if config.stateless else _ring_length(options, max_drafts)
    longest = options.max_model_len or config.max_positions
    # Beside its slots and its ring, a running sequence has a row in the page table and in the sampler's two tables.
    own_sizes = PoolSizes(slots=1 + reserves, ring_rows=2 if max_drafts else 1, ring_length=ring_length)
    row_bytes = pool_bytes(model, own_sizes, devices, draft) + 4 * longest + 8 * config.vocab_size
    rows, pages = options.max_num_seqs, options.kv_cache_tokens
    snapshots = options.num_snapshot_slots if takes_snapshots else 0
    given = (rows or 0) * row_bytes + (1 + (snapshots or 0)) * slot_bytes
    given += (pages or options.max_model_len or 0) * page_bytes

    tower_bytes = _tower_bytes(options, device, vision, min(longest, pages or longest))
    spare = _bytes_beside_weights(options, model, device, vision) - tower_bytes
    spare -= 0 if draft is None else weight_bytes_per_device(draft, devices)
    spare -= widening_bytes([model, draft, vision and vision.tower], devices) if device.is_gpu else 0
    if options.host_cache_bytes and device.is_gpu:
        _check_pinned(options.host_cache_bytes, devices)
        spare -= MAX_STAGED_BYTES + 2 * LOAD_BYTES_PER_STEP
    batched_tokens, most_rows = _fit_step(options, config, device, int((spare - given) * _WORKSPACE_SHARE))
    spare -= workspace_bytes(config, batched_tokens, most_rows, devices)
    run_tokens = _most_run_tokens(max_drafts, batched_tokens, most_rows, device)
    spare -= _run_bytes(model, run_tokens, devices)

    # The embedding pool has a row for each page, up to `most_embeddings`.
    most_embeddings = 0 if vision is None else max(longest, _EMBEDDED_STEPS * batched_tokens)
    embedding_bytes = config.hidden_size * model.dtype.itemsize
    given_embeddings = min(pages or options.max_model_len or 0, most_embeddings)
    given += given_embeddings * embedding_bytes

    budget = free = spare - given
    if not device.is_gpu:
        usual = _CPU_POOL_BYTES // devices
        budget = min(budget, max(usual - given, usual // 2))
    if rows is None:
        rows = _clamp(int(budget * _RUNNING_SHARE) // row_bytes, 1, most_rows)
        if device.is_gpu and rows < _MANY_GPU_ROWS <= min(most_rows, int(budget * _MOST_RUNNING_SHARE) // row_bytes):
            rows = _MANY_GPU_ROWS
        # A CPU's usual pools leave memory unused. More rows come from that, so that the cache keeps its size.
        more = _clamp(int((free - budget) * _RUNNING_SHARE) // row_bytes, 0, min(_FEW_CPU_ROWS, most_rows) - rows)
        budget -= rows * row_bytes
        rows += more
    most_prefixes = 16 * most_rows if device.is_gpu else 128
    if snapshots is None:
        share = budget if pages else int(budget * _SNAPSHOT_SHARE)
        snapshots = _clamp(share // slot_bytes, 1, most_prefixes)
        budget -= snapshots * slot_bytes
    # A budget that is spent still leaves room for one request.
    fewest = options.max_model_len or min(longest, 2048)
    lacking = max((0 if pages or options.max_model_len else fewest * (page_bytes + embedding_bytes)) - budget, 0)
    wanted_rows = _wanted_rows(options, device, batched_tokens)
    if rows < wanted_rows or (lacking and device.is_gpu):
        # A roomy card keeps two margins that this one cannot afford. The sampler had workspace for rows that did not
        # fit. And the tower and a step run in turn, so they can share theirs, but for the residual stream.
        sampler_bytes = workspace_bytes(config, 0, 1)
        step_bytes = workspace_bytes(config, batched_tokens, 0, devices) - 4 * batched_tokens * config.hidden_size
        margins = (most_rows - rows) * sampler_bytes + min(tower_bytes, step_bytes)
        yielding = max(snapshots - _FEWEST_SNAPSHOTS, 0) if options.num_snapshot_slots is None else 0
        affordable = (margins - lacking + yielding * slot_bytes) // (row_bytes + sampler_bytes)
        more = _clamp(affordable, 0, min(wanted_rows, most_rows) - rows)
        snapshots -= _clamp(
            math.ceil((more * (row_bytes + sampler_bytes) + lacking - margins) / slot_bytes), 0, yielding
        )
        rows += more
        spare += margins - more * sampler_bytes
    if pages is None:
        # A small model would never fill its share.
        other_embeddings = (most_embeddings - given_embeddings) * embedding_bytes
        affordable = max(budget // (page_bytes + embedding_bytes), (budget - other_embeddings) // page_bytes)
        prefixes = most_prefixes if config.stateless and options.enable_prefix_caching else snapshots
        pages = _clamp((options.max_model_len or 0) + affordable, fewest, (rows + prefixes) * longest)

    limits = Limits(
        max_model_len=min(longest, pages),
        max_num_seqs=rows,
        max_num_batched_tokens=batched_tokens,
        kv_cache_tokens=pages,
        num_snapshot_slots=snapshots,
        reserves_boundaries=reserves,
        snapshot_interval=options.mamba_state_cache_interval if takes_snapshots else 0,
        ring_length=ring_length,
        host=HostBudget(options.host_cache_bytes, devices * page_bytes, devices * slot_bytes * (not config.stateless)),
        embedding_rows=min(pages, most_embeddings),
        stateless=config.stateless,
        max_drafts=max_drafts,
        max_run_tokens=min(run_tokens, rows * (max_drafts + 1)),
        kv_cache_dtype=options.kv_cache_dtype,
    )
    needed = rows * row_bytes + (1 + snapshots) * slot_bytes + pages * page_bytes
    needed += limits.embedding_rows * embedding_bytes
    if needed > spare:
        raise ValueError(
            f"The model and its pools are too large for the device: {device.name} has {max(spare, 0) / _GIB:.1f} GiB "
            f"of memory left beside the weights and the workspace, and {limits} needs {needed / _GIB:.1f} GiB. "
            f"Lower those options{', or raise gpu_memory_utilization' if device.is_gpu else ''}."
            + _narrower(options, model, pages=True)
            + (f" Images take less with a lower max_pixels, and nothing with {_WITHOUT_TOWER}." if vision else "")
            + _held_by_others(options, device)
        )
    return limits


def _ring_length(options: Options, max_drafts: int) -> int:
    """Speculation needs the ring. With room for fewer than three runs, flushing would move more bytes than it saves."""
    length = options.linear_replayssm_cache_len
    return max(length, 3 * (max_drafts + 1) + 1) if max_drafts else length * options.enable_linear_replayssm


def _most_run_tokens(max_drafts: int, batched_tokens: int, rows: int, device: Device) -> int:
    """In a larger step than this, the arithmetic for a draft costs about what that for a token of its own does."""
    if max_drafts >= batched_tokens:
        raise ValueError(
            f"num_speculative_tokens={max_drafts} needs max_num_batched_tokens of at least {max_drafts + 1}, "
            f"and that is {batched_tokens}."
        )
    return min(256 if device.is_gpu else 32, batched_tokens, rows * (max_drafts + 1)) if max_drafts else 0


def _run_bytes(model: Decoder, tokens: int, devices: int) -> int:
    """For a step that verifies drafts: the sampler's workspace and tables for each token, and what a commit reads."""
    config = model.config
    channels = sum(Split(0, m.channels).part_length(devices) for m in config.mixers if isinstance(m, RecurrentConfig))
    return workspace_bytes(config, 0, tokens) + tokens * (8 * config.vocab_size + channels * model.dtype.itemsize)


def _wanted_rows(options: Options, device: Device, batched_tokens: int) -> int:
    return min(_FEW_GPU_ROWS, batched_tokens) if device.is_gpu and options.max_num_seqs is None else 0


def _bytes_beside_weights(options: Options, model: Decoder, device: Device, vision: Vision | None) -> int:
    usable = device.free_bytes
    weight_bytes = weight_bytes_per_device(model, options.tensor_parallel_size) + size_in_bytes(vision and vision.tower)
    if device.is_gpu and options.gpu_share is not None:
        usable = min(usable, int(options.gpu_share * device.total_bytes))
    if weight_bytes >= usable:
        remedies = [
            "Choose a smaller model",
            *(["dtype=bfloat16"] if model.dtype != "bfloat16" else []),
            *([_WITHOUT_TOWER] if vision else []),
            *(["a higher gpu_memory_utilization", "a higher tensor_parallel_size"] if device.is_gpu else []),
        ]
        raise ValueError(
            f"The model is too large for the device: its weights need {weight_bytes / _GIB:.1f} GiB of its memory in "
            f"{model.dtype}, and {device.name} has {usable / _GIB:.1f} GiB to use. "
            f"{', '.join(remedies)} or a larger device.{_narrower(options, model, pages=False)}"
            + _held_by_others(options, device)
        )
    return usable - weight_bytes


def _tower_bytes(options: Options, device: Device, vision: Vision | None, longest: int) -> int:
    if vision is None:
        return 0
    backend = device.backend(options.kernel_backend)
    return TowerPrograms(vision, longest, on_gpu=device.is_gpu, backend=backend).workspace_bytes


def _warn_of_few_rows(limits: Limits) -> None:
    remedies = [
        "a higher gpu_memory_utilization or tensor_parallel_size",
        *([_WITHOUT_TOWER] if limits.embedding_rows else []),
        *(["mamba_save_last_snapshot=False"] if limits.reserves_boundaries else []),
    ]
    logger.warning(
        "Memory allows only %d sequences at once. More fit with %s.", limits.max_num_seqs, ", or ".join(remedies)
    )


def _narrower(options: Options, model: Decoder, *, pages: bool) -> str:
    """A sentence for an error, with the options that would still save memory, or nothing."""
    remedies = [
        *([] if _narrow_weights([model]) else ['quantization="int8" or "fp8"']),
        *(['kv_cache_dtype="fp8"'] if pages and options.kv_cache_dtype == "auto" else []),
    ]
    return f" Less memory is needed with {', and with '.join(remedies)}." if remedies else ""


def _held_by_others(options: Options, device: Device) -> str:
    """A sentence for an error, or nothing."""
    if not device.is_gpu or device.free_bytes >= options.gpu_memory_utilization * device.total_bytes:
        return ""
    return (
        f" Only {device.free_bytes / _GIB:.1f} of its {device.total_bytes / _GIB:.1f} GiB are free: another process or "
        "engine holds the rest, or JAX started with a lower XLA_PYTHON_CLIENT_MEM_FRACTION."
    )


def _fit_step(options: Options, config: DecoderConfig, device: Device, budget: int) -> tuple[int, int]:
    """The most tokens and rows in a step. Those left open are halved, up to four times, until the workspace fits."""
    for halvings in range(5):
        tokens = options.max_num_batched_tokens or (8192 if device.is_gpu else 512) >> halvings
        rows = options.max_num_seqs or min((256 if device.is_gpu else 32) >> halvings, tokens)
        if workspace_bytes(config, tokens, rows, options.tensor_parallel_size) <= budget:
            break
    return tokens, rows


def workspace_bytes(config: DecoderConfig, tokens: int, rows: int, devices: int = 1) -> int:
    """A bound on the temporaries of the largest forward pass and the sampler, and on the residual stream."""
    mixer = max((mixer.floats_per_token(devices) for mixer in config.mixers), default=0)
    mlp = max((mlp.floats_per_token(config.hidden_size, devices) for mlp in config.mlps), default=0)
    return 4 * (tokens * (5 * config.hidden_size + mixer + mlp) + 8 * rows * config.vocab_size)


def widening_bytes(modules: Sequence[nnx.Module | None], devices: int) -> int:
    """On a GPU, the XLA back end writes out a narrow matrix, or one expert's, before it multiplies by it."""
    by_xla = (param for param in _narrow_weights(modules) if param.backend == "xla")
    return max((4 * math.prod(param.split.part_shape(param.shape, devices)[-2:]) for param in by_xla), default=0)


def _narrow_weights(modules: Sequence[nnx.Module | None]) -> list[Parameter]:
    params = (param for module in modules if module is not None for param in parameters(module).values())
    return [param for param in params if isinstance(param.get_value(), NarrowWeight)]


def pool_bytes(model: Decoder, sizes: PoolSizes, devices: int = 1, draft: DraftLayer | None = None) -> int:
    """At least 1, as a model may lack one kind of layer."""
    return max(1, bytes_per_device(*describe_pools(model, draft, sizes), devices))


def _check_pinned(host_bytes: int, devices: int) -> None:
    """Past JAX's limit an offload would fail, long after the start."""
    needed, limit = host_bytes * _PINNED_MARGIN / devices, pinned_limit()
    if needed > limit:
        raise ValueError(
            f"host_cache_bytes={host_bytes} needs {needed / _GIB:.1f} GiB of pinned memory for each GPU, and JAX "
            f"allows {limit // _GIB}. Set {PINNED_LIMIT_VARIABLE}={math.ceil(needed / _GIB)} before JAX starts, or "
            f"lower host_cache_bytes to {int(limit * devices / _PINNED_MARGIN)}."
        )


def _check_host(host: HostBudget) -> None:
    if host.capacity > (total := psutil.virtual_memory().total):
        raise ValueError(f"host_cache_bytes={host.capacity} is more than this machine's {total} bytes of memory.")
    if 0 < host.capacity < host.prefix_bytes(1):
        logger.warning("host_cache_bytes=%d holds nothing: one state takes %d bytes.", host.capacity, host.slot_bytes)


def _clamp(value: int, lowest: int, highest: int) -> int:
    return max(lowest, min(value, highest))
