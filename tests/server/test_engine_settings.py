"""Sampling settings in `hybridlm.v1`: the model's defaults, long lists, and the prompt's log-probabilities."""

import json
import shutil

import pytest

from hybridlm import SamplingParams
from hybridlm.loading.model_files import DEMO_FOLDER
from serving.grpc.client_messages import Group
from serving.grpc.engine_requests import CallSettings
from serving.proto import hybridlm_pb2 as pb
from serving.proto.hybridlm_pb2_grpc import EngineStub
from tests.server.support import GREEDY, status

PROMPT = "Product:"


def test_a_message_gets_the_models_defaults_for_what_it_leaves_unset():
    def read(message):
        return CallSettings([], {"top_k": 1, "temperature": 9.0, "max_tokens": 2}).params_of(message)

    assert read(pb.GenerateRequest()) == SamplingParams(top_k=1, temperature=9, max_tokens=None)
    assert read(pb.GenerateRequest(sampling_params={"top_k": 0})) == SamplingParams(temperature=9, max_tokens=None)
    group, default = Group(), SamplingParams(top_k=1, max_tokens=2)
    given = [SamplingParams(), SamplingParams(max_tokens=None)]
    for params in (*given, None):
        group.add({"text": "a"}, params)
    assert list(map(read, group.message(lambda: default).requests)) == [*given, default]


@pytest.mark.slow
def test_a_server_has_the_defaults_of_its_models_folder(launch, llm, tmp_path):
    model = shutil.copytree(DEMO_FOLDER, tmp_path / "model")
    defaults = {"top_k": 1, "temperature": 9.0}
    (model / "generation_config.json").write_text(json.dumps({**defaults, "max_new_tokens": 2}))
    server = launch(model=str(model)).ready()
    [greedy] = llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=6, ignore_eos=True), use_tqdm=False)
    greedy = greedy.outputs[0].token_ids

    assert server.client.get_default_sampling_params() == SamplingParams(**defaults, max_tokens=2)
    own = SamplingParams(temperature=3, seed=1, max_tokens=6, ignore_eos=True)
    without, exact = (result.outputs[0].token_ids for result in server.client.generate([PROMPT] * 2, [None, own]))
    assert without == greedy[:2] == list(server.client.stream(PROMPT))[-1].outputs[0].token_ids
    assert exact == llm.generate(PROMPT, own, use_tqdm=False)[0].outputs[0].token_ids != greedy

    # Clients leave max_tokens unset to ask for no limit.
    request = pb.GenerateRequest(text=PROMPT, sampling_params={"ignore_eos": True})
    tokens = []
    for response in (call := server.engine.Generate(request)):
        tokens += response.outputs[0].token_ids
        if len(tokens) >= 6:
            break
    call.cancel()
    assert tokens[:6] == greedy


def test_a_model_without_defaults_has_those_of_sampling_params(server):
    assert server.client.get_default_sampling_params() == SamplingParams()


def test_a_seed_of_minus_one_is_no_seed(server):
    def distinct_answers(seed):
        params = SamplingParams(temperature=3, seed=seed, max_tokens=4, ignore_eos=True)
        return len({tuple(result.outputs[0].token_ids) for result in server.client.generate([PROMPT] * 4, params)})

    assert distinct_answers(-1) > distinct_answers(2**64 - 1) == 1


def test_an_ordinary_call_has_no_field_that_the_first_release_lacks():
    group = Group()
    for params in (GREEDY, GREEDY, None):
        group.add({"text": "a"}, params)
    message = group.message(SamplingParams)
    assert not message.shared_sampling_params
    assert max(field.number for each in message.requests for field, _ in each.sampling_params.ListFields()) <= 19


@pytest.mark.parametrize("name", ["stop_token_ids", "allowed_token_ids", "logit_bias"])
def test_a_long_list_is_sent_once_and_read_once(name):
    values = dict.fromkeys(range(49_000), 1.0) if name == "logit_bias" else list(range(49_000))
    group, params = Group(), SamplingParams(**{name: values})
    for _ in range(400):
        group.add({"text": "a"}, params)
    message = group.message(SamplingParams)
    [shared] = message.shared_sampling_params
    assert message.ByteSize() < shared.ByteSize() + 400 * 20

    repeated = [pb.GenerateRequest(sampling_params=shared) for _ in range(2)]
    for requests in (message.requests, repeated):
        settings = CallSettings(message.shared_sampling_params, {})
        first, *others = map(settings.params_of, requests)
        assert all(each is first for each in others) and sorted(getattr(first, name)) == sorted(values)


def test_shared_settings_reach_their_own_requests(server):
    low, high = (SamplingParams(n=2, max_tokens=3, allowed_token_ids=range(at, at + 600)) for at in (0, 600))
    results = server.client.generate([PROMPT] * 5, [low, high, GREEDY, low, high])
    assert [len(result.outputs) for result in results] == [2, 2, 1, 2, 2]
    del results[2]
    halves = [{token // 600 for output in result.outputs for token in output.token_ids} for result in results]
    assert halves == [{0}, {1}, {0}, {1}]

    with status("INVALID_ARGUMENT", "the call has 0 shared_sampling_params"):
        list(server.engine.Generate(pb.GenerateRequest(text="a", shared_sampling_params_index=0)))
    both = {"text": "a", "shared_sampling_params_index": 0, "sampling_params": {"n": 1}}
    with status("INVALID_ARGUMENT", "Give one of them"):
        list(server.engine.GenerateGroup(pb.GenerateGroupRequest(requests=[both], shared_sampling_params=[{}])))


def test_a_stream_has_the_prompts_logprobs_with_every_output(server):
    params = SamplingParams(prompt_logprobs=1, max_tokens=4, ignore_eos=True)
    for output in (outputs := list(server.client.stream(PROMPT, params))):
        assert output.outputs[0].token_ids and len(output.prompt_logprobs) == len(output.prompt_token_ids)
    assert outputs[-1].finished


def test_a_long_prompts_logprobs_come_once_and_in_parts_that_any_client_takes(server):
    ids = [token % 1500 for token in range(3200)]
    settings = {"prompt_logprobs": 20, "n": 2, "max_tokens": 3, "ignore_eos": True}
    request = pb.GenerateRequest(token_ids={"ids": ids}, sampling_params=settings, return_prompt_token_ids=True)
    limit = (1 << 20) + 20_000
    with server.new_channel(max_receive_message_length=limit) as channel:
        responses = list(EngineStub(channel).Generate(request))
    assert sum(response.ByteSize() for response in responses) > limit
    kinds = [(bool(response.prompt_logprobs), bool(response.outputs)) for response in responses]
    assert kinds == [(True, False)] * 2 + [(False, True)] * (len(responses) - 2)
    assert [list(response.prompt_token_ids) for response in responses if response.prompt_token_ids] == [ids]
    first, *steps = (step for response in responses for step in response.prompt_logprobs)
    assert not first.entries and [step.entries[0].token_id for step in steps] == ids[1:]
