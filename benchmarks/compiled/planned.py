"""An engine's programs as it would define them on an absent GPU, from a model's small files alone."""

from dataclasses import replace
from typing import Any, NamedTuple

from benchmarks.compiled.absent_gpu import CARDS, absent_gpus
from benchmarks.gpu.models import model_folder, narrow_options
from hybridlm.loading.draft import find_draft_layer
from hybridlm.loading.formats import narrow_as_planned
from hybridlm.loading.model_files import ModelFiles
from hybridlm.loading.vision import Vision, find_vision
from hybridlm.models.decoder import Decoder, DecoderConfig
from hybridlm.models.draft_layer import DraftLayer
from hybridlm.options import Options
from hybridlm.parallel.group import DeviceGroup
from hybridlm.runner.device import Device
from hybridlm.runner.programs import Programs
from hybridlm.runner.sizing import fit_limits
from hybridlm.runner.tower_programs import TowerPrograms


class Planned(NamedTuple):
    gpu: str
    options: Options
    model: Decoder
    vision: Vision | None
    draft: DraftLayer | None
    programs: Programs

    @property
    def usable_bytes(self) -> int:
        return int(self.options.gpu_memory_utilization * CARDS[self.gpu].memory_gb * 10**9)


def plan(gpu: str, shape: str, weights: str | None, *, each_kind: int | None = None, **given: Any) -> Planned:
    """`given` are options. With `each_kind`, only so many layers of each kind, within the whole model's limits."""
    with model_folder(shape, toy=False) as folder:
        options = Options(model=folder, **narrow_options(weights) | given)
        files = ModelFiles(folder, None, hf_overrides=options.hf_overrides)
        memory, devices = CARDS[gpu].memory_gb * 10**9, options.tensor_parallel_size
        device = Device(gpu, True, memory, memory)
        backend, found = device.backend(options.kernel_backend), find_vision(files, options, "bfloat16")
        vision = found if isinstance(found, Vision) else None

        def build(config: DecoderConfig) -> tuple[Decoder, DraftLayer | None]:
            model = Decoder(config, "bfloat16")
            draft = find_draft_layer(files, model) if options.speculation else None
            narrow_as_planned(options, files, model, vision and vision.tower, draft, backend)
            return model, draft

        model, draft = build(files.config)
        limits = fit_limits(options, model, device, vision, draft)
        if each_kind:
            model, draft = build(replace(files.config, layers=each_kind * tuple(dict.fromkeys(files.config.layers))))
    tower = vision and TowerPrograms(vision, limits.max_model_len, on_gpu=True, backend=backend)
    group = DeviceGroup(absent_gpus(gpu, devices))
    programs = Programs(model, group, limits, backend, options.max_logprobs, tower, draft)
    return Planned(gpu, options, model, vision, draft, programs)
