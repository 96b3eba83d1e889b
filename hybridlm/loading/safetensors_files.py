"""Finds a parameter's tensors in a model's safetensors files, and puts them together."""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from jax.typing import DTypeLike

from hybridlm.loading.model_files import DRAFT_PREFIX, ModelFiles, module_kind
from hybridlm.loading.narrow_format import NarrowFormat, common_format, copy_into
from hybridlm.loading.quantization.configs import ADVICE, MODELOPT_FILE
from hybridlm.loading.quantization.layouts import code_names, find_narrow
from hybridlm.loading.quantization.scheme import Kind, Scheme
from hybridlm.loading.safetensors_headers import FLOATS, Stored, StoredTensors
from hybridlm.loading.storage import NarrowReading, Reading, missing_tensor, narrow_reading
from hybridlm.models.sources import EACH_EXPERT, Source
from pallas_kernels.narrow_matmul import NarrowMatrix

_READERS = 4
"""Experts that are repacked at once. Each holds a file open for each of its few tensors."""


class SafetensorsFiles:
    """A tensor's header tells whether it is narrow, and the config what its codes mean."""

    def __init__(self, files: ModelFiles, *, draft: bool = False) -> None:
        self._files = files
        self._stored = StoredTensors(files.shards(draft=draft))
        if draft and not any(name.startswith(DRAFT_PREFIX) for name in self._stored):
            raise files.lacks_draft_layer()
        if smoothing := next((name for name in self._stored if name.endswith("pre_quant_scale")), None):
            raise ValueError(f"The tensor {smoothing} scales a layer's inputs, which is not supported. {ADVICE}")

    def find(self, name: str, shape: tuple[int, ...]) -> Reading:
        """Checks names, shapes and dtypes, and reads no weight yet."""
        sources = self._files.tensor_sources(name)
        first_names = [source.name.replace(EACH_EXPERT, "0") for source in sources]
        found = [pair for pair in zip(sources, first_names, strict=True) if self._holds(pair[1])]
        if not found:
            raise missing_tensor(" or ".join(first_names))
        source, first = found[0]
        if EACH_EXPERT not in source.name:
            return self._reading(source, shape, module_kind(name))
        # The config's rules are slow to apply to every expert, and seldom tell one from another.
        usual = self._files.quantization.scheme_of(first) if self._files.quantization else None
        experts = (source._replace(name=source.name.replace(EACH_EXPERT, str(index))) for index in range(shape[0]))
        return _stacked([self._reading(expert, shape[1:], "Linear", usual) for expert in experts], shape)

    def check_head_is_tied(self) -> None:
        """Fine-tuning tools can save a head of its own and leave the config as it was."""
        config = self._files.config
        if self._holds("lm_head.weight"):
            shape = config.vocab_size, config.hidden_size
            head, embeddings = (self.find(f"{name}.weight", shape) for name in ("lm_head", "embed_tokens"))
            if not np.array_equal(head.read(np.float32), embeddings.read(np.float32)):
                raise ValueError(
                    "config.json ties the embeddings, but lm_head.weight differs from them. "
                    "Set tie_word_embeddings to false there."
                )

    def _holds(self, name: str) -> bool:
        return any(own in self._stored for own in code_names(name))

    def _reading(self, source: Source, shape: tuple[int, ...], kind: Kind, usual: Scheme | None = None) -> Reading:
        entries, shape = self._stored[self._stored.first_of(code_names(source.name))], source.stored_shape(shape)
        if len(shape) < 2 or entries.dtype in FLOATS:
            tensor = self._stored.checked(source.name, FLOATS, shape)
            return Reading(entries.shard.name, lambda _: source.select(tensor.read()))
        narrow = self._narrow(source.name, entries, shape, kind, usual)
        return narrow_reading(entries.shard.name, narrow._replace(read=lambda: narrow.read().map_rows(source.select)))

    def _narrow(
        self, name: str, entries: Stored, shape: tuple[int, ...], kind: Kind, usual: Scheme | None
    ) -> NarrowReading:
        if (quantization := self._files.quantization) is None:
            raise ValueError(
                f"The tensor {entries.name} is stored as {entries.dtype}, but the model names no quantization. Check "
                f"that config.json has its quantization_config, or that {MODELOPT_FILE} lies beside it."
            )
        if usual is not None:
            with contextlib.suppress(ValueError):  # the expert's own scheme decides below
                return find_narrow(self._stored, name, shape, usual)
        # The lists of wide layers are loose, so a narrow tensor that they name may have any of the config's schemes.
        own = quantization.scheme_of(name, kind)
        *others, last = [own] if own else sorted(quantization.schemes, key=lambda scheme: not scheme.zero_points)
        for scheme in others:
            with contextlib.suppress(ValueError):
                return find_narrow(self._stored, name, shape, scheme)
        return find_narrow(self._stored, name, shape, last)


def _stacked(experts: list[Reading], shape: tuple[int, ...]) -> Reading:
    narrow = [expert.narrow for expert in experts if expert.narrow]
    if len(narrow) < len(experts) or (form := common_format([own.format for own in narrow])) is None:
        return Reading(experts[0].file, partial(_stack, [expert.read for expert in experts]), mixed=bool(narrow))
    key = " ".join(str(own.order_key) for own in narrow) if form.order else None
    return narrow_reading(experts[0].file, NarrowReading(form, partial(_stack_narrow, narrow, form, shape), key))


def _stack(readers: list[Callable[[DTypeLike], np.ndarray]], dtype: DTypeLike) -> np.ndarray:
    """One at a time, as each mapped tensor holds a file open, and there may be more than the process is allowed."""
    first = readers[0](dtype)
    stacked = np.empty((len(readers), *first.shape), first.dtype)
    for index, read in enumerate(readers):
        tensor = read(dtype) if index else first
        if tensor.dtype != stacked.dtype:
            stacked = stacked.astype(np.float32, copy=False)
        stacked[index] = tensor
    return stacked


def _stack_narrow(experts: list[NarrowReading], form: NarrowFormat, shape: tuple[int, ...]) -> NarrowMatrix:
    stacked = form.allocate(shape)
    with ThreadPoolExecutor(_READERS) as threads:
        list(threads.map(lambda index: copy_into(stacked, index, experts[index].read()), range(len(experts))))
    return stacked
