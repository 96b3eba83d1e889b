import json
import shutil
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, processors

from hybridlm.inputs import load_tokenizer
from hybridlm.inputs.tokenizer import token_bytes
from tests.inputs.support import DEMO, ids_of, make_encoder

OWN_CODE = """
from transformers import TokenizersBackend

class ShopTokenizer(TokenizersBackend):
    pass
"""


def write_folder(folder, backend, model_type="qwen3_5_text", **settings):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    settings = json.loads((DEMO / "tokenizer_config.json").read_text()) | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    backend.save(str(folder / "tokenizer.json"))
    return folder


def demo_backend():
    return Tokenizer.from_file(str(DEMO / "tokenizer.json"))


@pytest.mark.parametrize("trust_remote_code", [False, True])
@pytest.mark.parametrize("name", ["Qwen2Tokenizer", "GPT2Tokenizer", "LlamaTokenizerFast"])
def test_tokenizer_json_is_followed_whatever_class_is_named(tmp_path, name, trust_remote_code):
    """Qwen3.5's pattern keeps a vowel sign with its word, where that of Qwen2Tokenizer cuts the word there."""
    backend, text = demo_backend(), "हिन्दी विकिपीडिया"
    folder = write_folder(tmp_path, backend, tokenizer_class=name)
    tokenizer = load_tokenizer(folder, trust_remote_code=trust_remote_code)
    pieces = tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)
    assert [token_bytes(piece).decode() for piece, _ in pieces] == ["हिन्दी", " विकिपीडिया"]
    text += " e\u0301 123<|im_start|><think>"
    assert tokenizer.encode(text) == backend.encode(text).ids


def test_a_first_token_is_added_to_text_and_not_doubled_in_a_chat(tmp_path):
    backend = demo_backend()
    backend.add_special_tokens(["<|begin|>"])
    begin = backend.token_to_id("<|begin|>")
    backend.post_processor = processors.TemplateProcessing("<|begin|> $A", special_tokens=[("<|begin|>", begin)])
    template = "{{ bos_token }}{{ messages[0].content | trim }}"
    folder = write_folder(tmp_path, backend, "llama", bos_token="<|begin|>", chat_template=template)
    encoder, expected = make_encoder(load_tokenizer(folder, trust_remote_code=False)), [begin, *ids_of("red")]
    assert encoder.encode("red").token_ids == expected
    assert encoder.encode_chat([{"role": "user", "content": "red"}]).token_ids == expected


def test_tokens_that_only_the_settings_add_are_kept(tmp_path):
    backend = demo_backend()
    added = {str(backend.get_vocab_size()): {"content": "<|shop|>", "special": True}}
    tokenizer = load_tokenizer(write_folder(tmp_path, backend, added_tokens_decoder=added), trust_remote_code=False)
    assert tokenizer.encode("<|shop|>") == [backend.get_vocab_size()]


def test_a_vocabulary_and_merges_do_without_tokenizer_json(tmp_path):
    demo_backend().model.save(str(tmp_path))
    (tmp_path / "config.json").write_text('{"model_type": "qwen3"}')
    tokenizer = load_tokenizer(tmp_path, trust_remote_code=False)
    assert tokenizer.encode("What is the color?") == ids_of("What is the color?")


@pytest.mark.parametrize(("trusted", "expected"), [(True, "ShopTokenizer"), (False, "TokenizersBackend")])
def test_a_tokenizers_own_code_runs_only_if_trusted(tmp_path, monkeypatch, trusted, expected):
    (tmp_path / "shop.py").write_text(OWN_CODE)
    classes = {"AutoTokenizer": [None, "shop.ShopTokenizer"]}
    folder = write_folder(tmp_path, demo_backend(), tokenizer_class="ShopTokenizer", auto_map=classes)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path)  # restores the path that transformers extends
    assert type(load_tokenizer(folder, trust_remote_code=trusted)).__name__ == expected


def test_a_folder_with_only_a_config_has_no_tokenizer(tmp_path):
    shutil.copy(DEMO / "config.json", tmp_path)
    assert load_tokenizer(tmp_path, trust_remote_code=False) is None


@pytest.mark.parametrize("contents", [None, "", "{}", '{"model": '])
def test_broken_files_are_refused_with_the_folders_name(tmp_path, contents):
    for name in ("config.json", "tokenizer_config.json"):
        shutil.copy(DEMO / name, tmp_path)
    if contents is not None:
        (tmp_path / "tokenizer.json").write_text(contents)
    with pytest.raises(ValueError, match=tmp_path.name):
        load_tokenizer(tmp_path, trust_remote_code=False)


def test_transformers_is_imported_late_and_quietly():
    script = """
import logging, os, pathlib, sys
import hybridlm.engine.detokenizer, hybridlm.inputs
assert "transformers" not in sys.modules
before = {name for name in os.environ if "TRANSFORMERS" in name}
hybridlm.inputs.load_tokenizer(pathlib.Path(sys.argv[1]), trust_remote_code=False)
assert before == {name for name in os.environ if "TRANSFORMERS" in name}
logging.getLogger("transformers").warning("PyTorch was not found, says the user")
"""
    result = subprocess.run([sys.executable, "-c", script, DEMO], capture_output=True, text=True, check=True)
    assert result.stderr.count("PyTorch was not found") == result.stderr.count("says the user") == 1
