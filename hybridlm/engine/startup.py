"""From options to an engine. The cheap checks come first, the weights and the warm-up last."""

import os
from functools import cache

from hybridlm.engine.core import Engine
from hybridlm.engine.detokenizer import token_text
from hybridlm.engine.factory import RequestFactory
from hybridlm.engine.model_info import ModelInfo
from hybridlm.engine.saver import CacheSaver
from hybridlm.engine.speculation import Speculation
from hybridlm.inputs import load_tokenizer
from hybridlm.loading.draft import find_draft_layer
from hybridlm.loading.formats import narrow_as_planned, narrow_as_stored, number_to_round_to, stored_numbers
from hybridlm.loading.model_files import ModelFiles, sampling_defaults
from hybridlm.loading.vision import Vision, find_vision
from hybridlm.loading.weights import load_weights, num_parameters, parameters, randomize_weights, stored_share
from hybridlm.models.decoder import Decoder
from hybridlm.options import Options
from hybridlm.parallel.split import check_devices
from hybridlm.runner.device import enable_compilation_cache, find_device, find_group
from hybridlm.runner.runner import Runner
from hybridlm.runner.sizing import check_fit, fit_limits
from hybridlm.runner.verifier import Verifier
from hybridlm.self_check import check_kernels
from hybridlm.speculation.drafter import Drafter
from hybridlm.speculation.policy import Costs


def start(options: Options, *, allow_image_paths: bool = True, tokenizer_needed_by: str | None = None) -> Engine:
    """A server turns `allow_image_paths` off, so that no client can have a file opened. No URL is ever fetched."""
    files = ModelFiles(options.model, options.revision, options.download_dir, options.hf_overrides)
    generation_config = files.read_json("generation_config.json") if options.generation_config == "auto" else {}
    defaults = sampling_defaults(os.fspath(options.model), generation_config)
    number = number_to_round_to(options, files)
    device = find_device(options.gpu_share, options.tensor_parallel_size)
    model = Decoder(files.config, device.dtype(options.dtype))
    check_devices((param.split for param in parameters(model).values()), options.tensor_parallel_size)
    group = find_group(options.tensor_parallel_size)
    found = find_vision(files, options, model.dtype)
    vision, tower = (found, found.tower) if isinstance(found, Vision) else (None, None)
    config = options.speculation
    draft = find_draft_layer(files, model) if config is not None and config.method == "mtp" else None
    backend = device.backend(options.kernel_backend)
    if options.load_format == "dummy" or not stored_numbers(files):
        narrow_as_planned(options, files, model, tower, draft, backend)
    else:
        if files.on_hub:  # a model that is too large is refused before its download
            narrow_as_planned(options, files, model, tower, draft, backend)
            check_fit(options, model, device, vision, draft)
        narrow_as_stored(files, model, tower, draft, group.size, backend, options.load_format)
    limits = fit_limits(options, model, device, vision, draft)

    tokenizer = load_tokenizer(files.folder, trust_remote_code=options.trust_remote_code)
    if tokenizer is None and tokenizer_needed_by:
        raise ValueError(f"{tokenizer_needed_by} needs a tokenizer, and the model's folder has none.")
    vocab_size = files.config.vocab_size
    # The config names the end of a text, and the tokenizer the end of a chat turn.
    eos_token_ids = {*files.end_token_ids(), None if tokenizer is None else tokenizer.eos_token_id}
    info = ModelInfo(
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        eos_token_ids=frozenset(token for token in eos_token_ids if token is not None and 0 <= token < vocab_size),
        max_model_len=limits.max_model_len,
        max_logprobs=options.max_logprobs,
        share_prefixes=options.enable_prefix_caching,
        token_text=cache(lambda token: None if tokenizer is None else token_text(tokenizer, token)),
        images=found.settings if isinstance(found, Vision) else found,
        sampling_defaults=defaults,
        max_num_seqs=limits.max_num_seqs,
        dtype=model.dtype.name,
        kv_cache_dtype=options.kv_cache_dtype,
        folder=files.folder,
        model_type=files.model_type,
        architectures=tuple(files.architectures),
        name=os.fspath(options.model),
    )
    marker = options.checkpoint_marker
    factory = RequestFactory(
        info, marker, options.seed, find_boundary=limits.reserves_boundaries, allow_image_paths=allow_image_paths
    )

    enable_compilation_cache()
    check_kernels(model, tower, limits, backend, devices=group.size, max_logprobs=options.max_logprobs, draft=draft)
    if options.load_format == "dummy":
        for offset, module in enumerate((model, tower, draft)):
            if module is not None:
                randomize_weights(module, options.seed + offset, group, rounded=number is not None)
    else:
        load_weights(model, tower, files, options.load_format, group, draft=draft)
    runner = Runner(
        model,
        group,
        limits,
        backend,
        max_logprobs=options.max_logprobs,
        on_gpu=device.is_gpu,
        vision=vision,
        draft=draft,
    )
    if not options.enforce_eager:
        runner.warm_up(in_background=options.compile_in_background and limits.room_to_compile)
    saver = CacheSaver(model, tower, caching=options.enable_prefix_caching, draft=draft)
    if config is None:
        return Engine(runner, limits, factory, saver)
    verifier, head = Verifier(runner), vocab_size * model.config.hidden_size
    shares = stored_share(model), stored_share(model.lm_head or model.embed_tokens, draft)
    costs = Costs.estimate(
        num_parameters(model), head + num_parameters(draft), on_gpu=device.is_gpu, stored_shares=shares
    )
    return Engine(runner, limits, factory, saver, Speculation(Drafter(config, costs, verifier.ready_sizes), verifier))
