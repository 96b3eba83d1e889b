"""Images through both gRPC services and HTTP, against transformers' recorded outputs."""

import re
import socket
from pathlib import Path

import numpy as np
import openai
import pytest
from PIL import Image
from smg_grpc_proto import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated import common_pb2

from hybridlm import LLM, SamplingParams
from serving.proto import hybridlm_pb2 as pb
from tests.demo import LIMITS, MARKER
from tests.inputs.support import transformers_pixels
from tests.photos import (
    SLOT,
    data_url,
    file_bytes,
    image_part,
    image_prompt,
    photo,
    recorded_chat,
    recorded_image_prompts,
)
from tests.server import decisions
from tests.server.support import Server, status
from tests.vision_model import IMAGE_PAD, IMAGE_TEXT, write_vision_model

RECORDED = np.load(Path(__file__).parents[1] / "data" / "transformers_images.npz")
FORCED = {"temperature": 0, "max_tokens": 1, "logprobs": 0, "logit_bias": {7: 100}}
ONE_TOKEN = SamplingParams(**FORCED)
THINKING = {"enable_thinking": True}  # as the chat was recorded
FILE = file_bytes(photo(64, 96))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory, folder):
    flags = [
        "--enforce-eager",
        "--http-port=0",
        "--served-model-name=eyes",
        "--dtype=float32",
        "--max-message-bytes=2000000",
    ]
    server = Server(tmp_path_factory.mktemp("server"), *flags, '--limit-mm-per-prompt={"image": 11}', model=folder)
    try:
        yield server.ready()
    finally:
        server.kill()


def assert_recorded(name, logprob):
    assert logprob == pytest.approx(RECORDED[f"{name}.float32"][0, 7], abs=1e-3)


def logprob_of(result):
    return result.outputs[0].cumulative_logprob


def over_vllm(server, token_ids, **fields):
    request = vllm.GenerateRequest(tokenized={"input_ids": token_ids}, sampling_params=FORCED, **fields)
    [response] = server.vllm.Generate(request)
    return response.complete.output_logprobs.token_logprobs[0]


def tensor(array):
    return {"shape": array.shape, "dtype": array.dtype.name, "inline": array.tobytes()}


def over_http(server, *parts):
    return openai.OpenAI(base_url=server.base_url, api_key="unused", max_retries=0).chat.completions.create(
        model="eyes",
        messages=[{"role": "user", "content": list(parts)}],
        temperature=0,
        max_tokens=4,
        logprobs=True,
        extra_body={"chat_template_kwargs": {"enable_thinking": False}},
    )


def text(words):
    return {"type": "text", "text": words}


def test_our_service_takes_every_form_through_the_client(server, tmp_path):
    token_ids, (wide, tall, small) = recorded_image_prompts()["several"]
    tall.save(tmp_path / "tall.png")
    before = server.client.stats().images_encoded
    forms = [[wide, tmp_path / "tall.png", np.asarray(small)], [file_bytes(wide), data_url(file_bytes(tall)), small]]
    first, second = server.client.generate([image_prompt(token_ids, images) for images in forms], ONE_TOKEN)
    assert_recorded("several", logprob_of(first))
    assert_recorded("several", logprob_of(second))
    assert second.num_cached_tokens == len(second.prompt_token_ids) - 1
    assert server.client.stats().images_encoded - before == 3
    assert_recorded("chat", logprob_of(server.client.chat(recorded_chat(), ONE_TOKEN)[0]))
    assert_recorded("several", server.client.score(image_prompt(token_ids, forms[0]), [[7]])[0].logprob)
    assert_recorded("chat", server.client.score(recorded_chat(), [[7]], chat_template_kwargs=THINKING)[0].logprob)
    assert server.client.model_info().max_images == 11


def test_vllms_protocol_takes_data_urls_and_patches(server):
    token_ids, images = recorded_image_prompts()["several"]
    items = [{"modality": common_pb2.IMAGE, "url": data_url(file_bytes(image))} for image in images]
    assert_recorded("several", over_vllm(server, token_ids, media_refs={"items": items}))

    patches, grids = transformers_pixels(images)
    sizes = iter((grids.prod(axis=1) // 4).tolist())
    expanded = [each for token in token_ids for each in [token] * (next(sizes) if token == IMAGE_PAD else 1)]
    inputs = {
        "pixel_values": tensor(patches),
        "model_specific_tensors": {"image_grid_thw": tensor(grids)},
    }
    assert_recorded("several", over_vllm(server, expanded, mm_inputs=inputs))


def test_over_http_a_photo_is_shared_and_another_is_not(server):
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = image_part(data_url(file_bytes(photo(100, 170), "JPEG", exif=exif), "image/jpeg"))
    other = image_part(data_url(file_bytes(photo(170, 100, 1))))
    before = server.client.stats().images_encoded
    replies = [
        over_http(server, image, text(f"A kettle.{MARKER}{question}"))
        for image, question in [(turned, "Color?"), (turned, "Size?"), (other, "Size?")]
    ]
    hits = [reply.usage.prompt_tokens_details.cached_tokens for reply in replies]
    assert (hits[0], hits[1] > 15, hits[2] < 5) == (0, True, True)
    assert server.client.stats().images_encoded - before == 2

    # The parts keep their order.
    reply = over_http(server, text("A kettle."), turned, text("Color?"))
    messages = [{"role": "user", "content": [text("A kettle."), turned, text("Color?")]}]
    [direct] = server.client.chat(
        messages,
        SamplingParams(temperature=0, max_tokens=1),
        chat_template_kwargs={"enable_thinking": False},
        cache_salt="own",
    )
    assert reply.usage.prompt_tokens == len(direct.prompt_token_ids)
    assert reply.choices[0].logprobs.content[0].logprob == pytest.approx(logprob_of(direct), abs=1e-3)


def test_a_photo_that_many_prompts_have_is_sent_once(server):
    files = [file_bytes(photo(256, 256)) for _ in range(20)]
    assert sum(map(len, files)) > 2_000_000
    before = server.client.stats().images_encoded
    results = server.client.generate(
        [image_prompt([*SLOT, index], file) for index, file in enumerate(files)], ONE_TOKEN
    )
    assert sum(result.num_cached_tokens > 64 for result in results) == 19
    assert server.client.stats().images_encoded - before == 1


def over_messages(server, *sources):
    messages = [{"role": "user", "content": [{"type": "image", "source": source} for source in sources]}]
    return server.http("POST", "/v1/messages", {"model": "eyes", "messages": messages, "max_tokens": 1})


def test_http_and_the_gateway_take_as_many_images_as_the_engine(server):
    part = {"type": "image_url", "image_url": {"url": data_url(FILE), "max_long_side_pixel": 1120}}  # a field of SMG's
    assert over_http(server, *[part] * 11).usage.prompt_tokens > 11 * 6
    source = {"type": "base64", "media_type": "image/png", "data": data_url(FILE).partition(",")[2]}
    assert over_messages(server, *[source] * 11).json()["usage"]["input_tokens"] > 11 * 6


def test_a_response_takes_images_and_remembers_them(server):
    parts = [{"type": "input_text", "text": "A kettle."}, {"type": "input_image", "image_url": data_url(FILE)}]
    fields = {"model": "eyes", "max_output_tokens": 4, "reasoning": {"effort": "none"}}
    chat = over_http(server, text("A kettle."), image_part(data_url(FILE)))
    with server.openai() as client:
        first = client.responses.create(input=[{"role": "user", "content": parts}], **fields)
        second = client.responses.create(input="Color?", previous_response_id=first.id, **fields)
    assert first.usage.input_tokens == chat.usage.prompt_tokens
    shared = first.usage.input_tokens_details.cached_tokens  # which takes the chat's own pixels, in the same place
    assert second.usage.input_tokens_details.cached_tokens >= shared > chat.usage.prompt_tokens / 2


def test_no_url_is_fetched_and_no_path_opened(server, tmp_path):
    (tmp_path / "photo.png").write_bytes(FILE)
    with socket.create_server(("127.0.0.1", 0)) as site:
        for name in (
            f"http://127.0.0.1:{site.getsockname()[1]}/a.png",
            f"file://{tmp_path}/photo.png",
            f"{tmp_path}/photo.png",
        ):
            with status("INVALID_ARGUMENT", "never fetched|opens none"):
                over_vllm(server, SLOT, media_refs={"items": [{"url": name}]})
            for hints in ({}, {"max_long_side_pixel": 1120}):
                with pytest.raises(openai.BadRequestError):
                    over_http(server, {"type": "image_url", "image_url": {"url": name, **hints}}, text("a"))
            assert over_messages(server, {"type": "url", "url": name}).status == 400
            chat = [{"role": "user", "content": [image_part(name)]}]
            assert re.search(
                "never fetched|opens none", server.http("POST", "/tokenize", {"messages": chat}).error(400)
            )
        site.setblocking(False)
        with pytest.raises(BlockingIOError):
            site.accept()


GRID = {"image_grid_thw": tensor(np.array([[1, 2, 2]]))}
PATCHES = tensor(np.zeros((4, 1536), np.float32))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"media_refs": {"items": [{"modality": common_pb2.VIDEO, "url": "data:,"}]}}, "video"),
        ({"mm_inputs": {"modality": common_pb2.VIDEO}}, "video"),
        ({"mm_inputs": {"im_token_id": 1}}, "needs pixel_values"),
        ({"mm_inputs": {"pixel_values": {"shm": {}}, "model_specific_tensors": GRID}}, "shm"),
        ({"mm_inputs": {"pixel_values": PATCHES | {"dtype": "object"}, "model_specific_tensors": GRID}}, "dtype"),
        ({"mm_inputs": {"pixel_values": PATCHES | {"shape": [5]}, "model_specific_tensors": GRID}}, "do not match"),
        ({"mm_inputs": {"pixel_values": PATCHES, "model_specific_tensors": GRID | {"other": PATCHES}}}, "'other'"),
        ({"mm_inputs": {"im_token_id": 1}, "media_refs": {"items": [{}]}}, "both"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_media_on_vllms_protocol_is_named(server, fields, cause):
    with status("INVALID_ARGUMENT", cause):
        over_vllm(server, SLOT, **fields)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"text": IMAGE_TEXT, "images": [{"content": FILE[:200]}]}, "corrupt"),
        ({"text": IMAGE_TEXT, "images": [{"content": FILE}] * 2}, "placeholders"),
        ({"text": IMAGE_TEXT * 12, "images": [{"content": FILE}] * 12}, "limit_mm_per_prompt"),
        ({"text": IMAGE_TEXT, "images": [{"shared_index": 0}]}, "0 shared_images"),
        ({"chat": {"messages": [{"role": "user"}]}, "images": [{"content": FILE}]}, "part of a message"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_images_on_our_service_are_named(server, fields, cause):
    with status("INVALID_ARGUMENT", cause):
        list(server.engine.Generate(pb.GenerateRequest(**fields)))


def test_a_decision_with_images_is_the_same_over_http_over_grpc_and_in_process(server, folder, tmp_path):
    def asked(listing, sample):
        given = [{"role": "user", "content": [listing, {"type": "input_text", "text": "A kettle."}]}]
        parts = [{"type": "input_image", "image_url": sample}, {"type": "input_text", "text": "Is it this one?"}]
        return given, [decisions.ASKED[0], {"type": "predicate", "instructions": parts}]

    (path := tmp_path / "listing.png").write_bytes(FILE)
    sample, llm = photo(64, 96, seed=1), LLM(folder, enforce_eager=True, dtype="float32", **LIMITS)
    in_python = asked({"type": "image", "image": path}, sample)
    [local] = llm.decide(*in_python, use_tqdm=False)
    decisions.assert_same(server.client.decide(*in_python)[0], local)
    listing = {"type": "input_image", "image_url": data_url(FILE), "detail": "high"}
    decisions.assert_same(decisions.over_http(server, *asked(listing, data_url(file_bytes(sample)))), local)
    with pytest.raises(AssertionError):
        decisions.assert_same(decisions.over_http(server, *asked(listing, data_url(FILE))), local)

    for param, arguments in [
        ("input", asked(listing | {"image_url": str(path)}, data_url(FILE))),
        ("questions[1]", asked(listing, str(path))),
        ("questions[1]", asked(listing, f"{server.base_url}/models")),
    ]:
        with pytest.raises(openai.BadRequestError, match="data URL") as caught:
            decisions.over_http(server, *arguments)
        assert caught.value.param == param
