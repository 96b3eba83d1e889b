"""The commands `demo`, `generate` and `chat`."""

import io
import re
import shutil

import pytest

from hybridlm import SamplingParams
from hybridlm.loading.model_files import DEMO_FOLDER
from serving.cli import main
from serving.cli.chat import run_chat
from tests.demo import EXAMPLE, GREEDY, KETTLE, LIMIT_FLAGS, demo_llm


def test_the_demo_command(capsys):
    assert main(["demo", *LIMIT_FLAGS]) == 0
    out = capsys.readouterr().out
    assert "Qwen/Qwen3.5-0.8B" in out
    assert all(re.search(rf"\? +{re.escape(answer)}\n", out) for answer in EXAMPLE["answers"])
    shared, apart = (int(re.search(rf"\n{name} sharing +(\d+)", out)[1]) for name in ("with", "without"))
    assert apart > 10 * shared


@pytest.mark.usefixtures("unoptimized")
def test_the_generate_command(capsys):
    """With the sizes that the engine fits by itself."""
    prompts = [f"{KETTLE}Question: What is the {name}?\nAnswer:" for name in ("color", "price")]
    assert main(["generate", "demo", *prompts, "--max-tokens", "8", "--no-enable-prefix-caching"]) == 0
    assert capsys.readouterr().out.split() == ["red", "$35"]


def test_the_chat_command_keeps_its_history_and_outlives_a_bad_turn(capsys, monkeypatch):
    lines = ["What is the color?", "word " * 5000, "", "What is it made of?"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    assert main(["chat", "demo", "--system-prompt", KETTLE, *LIMIT_FLAGS]) == 0
    captured = capsys.readouterr()
    assert captured.out.split() == ["red", "steel"]
    assert "max_model_len" in captured.err


@pytest.mark.parametrize(
    ("thinking", "template_obeys", "thought"), [(True, True, True), (False, True, False), (False, False, True)]
)
def test_the_chat_command_keeps_a_thought_apart(monkeypatch, thinking, template_obeys, thought):
    llm = demo_llm()
    tokenizer, stream, sent = llm.get_tokenizer(), llm.stream, []
    if not template_obeys:
        monkeypatch.setattr(tokenizer, "chat_template", tokenizer.chat_template.replace("enable_thinking", "unset"))
    monkeypatch.setattr(llm, "stream", lambda messages, *a, **k: (sent.append(messages), stream(messages, *a, **k))[1])
    monkeypatch.setattr("sys.stdin", io.StringIO("What is the color?\nWhat is the price?"))
    run_chat(llm, GREEDY, KETTLE, [], thinking=thinking)
    reasoning = {"reasoning_content": "Look up the color."} if thought else {}
    assert sent[1][2] == {"role": "assistant", "content": "red", **reasoning}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], {"temperature": 1, "top_k": 20, "max_tokens": 7}),
        (["--temperature=0", "--top-k=0", "--top-p=0.5"], {"temperature": 0, "top_p": 0.5, "max_tokens": 7}),
        (["--generation-config=vllm"], {"temperature": 0, "max_tokens": 512}),
    ],
)
def test_sampling_flags_that_are_left_out_come_from_the_model(tmp_path, monkeypatch, flags, expected):
    folder, used = shutil.copytree(DEMO_FOLDER, tmp_path / "model"), []
    (folder / "generation_config.json").write_text('{"temperature": 1.0, "top_k": 20, "max_new_tokens": 7}')
    monkeypatch.setattr("serving.cli.commands.run_chat", lambda llm, params, *rest, **keywords: used.append(params))
    assert main(["chat", str(folder), *LIMIT_FLAGS, *flags]) == 0
    assert used == [SamplingParams(**expected)]


def test_a_bad_sampling_flag_is_refused_before_the_model_is_looked_for(capsys, tmp_path):
    assert main(["generate", str(tmp_path), "a", "--top-p=2"]) == 2
    assert "top_p" in capsys.readouterr().err


def test_a_command_reports_bad_input_in_one_line(capsys):
    assert main(["generate", "demo", "a", "--max-num-seqs", "0"]) == 2
    assert capsys.readouterr().err == "hybridlm: error: max_num_seqs must be an integer of at least 1, got 0.\n"
