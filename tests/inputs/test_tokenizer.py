import shutil
import subprocess
import sys

import pytest

from hybridlm.inputs import load_tokenizer
from tests.inputs.support import DEMO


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
import hybridlm.detokenizer, hybridlm.inputs
assert "transformers" not in sys.modules
before = {name for name in os.environ if "TRANSFORMERS" in name}
hybridlm.inputs.load_tokenizer(pathlib.Path(sys.argv[1]), trust_remote_code=False)
assert before == {name for name in os.environ if "TRANSFORMERS" in name}
logging.getLogger("transformers").warning("PyTorch was not found, says the user")
"""
    result = subprocess.run([sys.executable, "-c", script, DEMO], capture_output=True, text=True, check=True)
    assert result.stderr.count("PyTorch was not found") == result.stderr.count("says the user") == 1
