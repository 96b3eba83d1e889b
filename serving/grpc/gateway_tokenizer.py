"""The tokenizer's files as a gateway gets them.

The SMG gateway guesses from a template's source whether a chat that names no setting thinks. It takes any template with
a switch for one that does, and then reports a plain answer as reasoning. A comment that it looks for corrects that.
"""

import io
import zipfile
from pathlib import Path

from hybridlm.engine import Tokenizer
from serving.grpc.open_thought import render_question

_FILES = ("*.jinja", "*config.json", "tokenizer.json", "special_tokens_map.json", "vocab.json", "merges.txt")
# Jinja drops the line break after a comment, so no prompt changes.
_THINKING_IS_OFF = "{# set thinking = false #}\n"


def corrected_template(tokenizer: Tokenizer | None) -> str | None:
    """None unless the template has a switch for thinking, and that is off when a chat leaves it out."""
    if tokenizer is None:
        return None
    try:
        default = render_question(tokenizer)
        on, off = (render_question(tokenizer, enable_thinking=value) for value in (True, False))
    except ValueError:
        return None
    return _THINKING_IS_OFF + tokenizer.get_chat_template() if default == off != on else None


def zip_tokenizer(folder: Path, template: str | None) -> bytes:
    """`template` takes the place of the folder's own."""
    files = {path.name: path.read_bytes() for pattern in _FILES for path in folder.glob(pattern)}
    if template is not None:
        files["chat_template.jinja"] = template.encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in sorted(files.items()):
            # Without a date, every replica gives the same digest.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
