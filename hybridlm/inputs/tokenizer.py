"""Loads a model's tokenizer, and finds the bytes behind its tokens.

No other module imports transformers at run time.
"""

import json
import logging
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING

from hybridlm.inputs.validation import summarize

if TYPE_CHECKING:
    from transformers import TokenizersBackend

type Tokenizer = TokenizersBackend

_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt")
# A byte-level vocabulary spells each byte as one visible character.
# Visible Latin-1 characters stand for themselves. The other bytes take the code points from 256 on, in order.
_VISIBLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_BYTE_OF = MappingProxyType(
    {chr(byte): byte for byte in _VISIBLE}
    | {chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))}
)


def load_tokenizer(folder: Path, *, trust_remote_code: bool) -> Tokenizer | None:
    """The tokenizer in `folder`, or None if the folder has no tokenizer files."""
    if not any((folder / name).exists() for name in _FILES):
        return None

    # The import takes seconds, so it waits until it is needed.
    logger = logging.getLogger("transformers")
    logger.addFilter(_is_not_torch_notice)
    try:
        from transformers import AutoTokenizer, TokenizersBackend
    finally:
        logger.removeFilter(_is_not_torch_notice)

    try:
        # The class that AutoTokenizer picks replaces the normalizer and the pattern of tokenizer.json with its own.
        as_written = (folder / "tokenizer.json").is_file() and not (trust_remote_code and _names_own_code(folder))
        # Cleaning up spaces rewrites text that a stream has already shown.
        tokenizer = (TokenizersBackend if as_written else AutoTokenizer).from_pretrained(
            folder, trust_remote_code=trust_remote_code, clean_up_tokenization_spaces=False
        )
    except Exception as error:  # The Rust library raises plain Exception.
        raise ValueError(f"Cannot load the tokenizer in {folder}. {summarize(error)}") from error
    if not isinstance(tokenizer, TokenizersBackend):
        raise ValueError(f"The tokenizer in {folder} gives no character offsets. Add a tokenizer.json to the folder.")
    # Given settings but no vocabulary, transformers makes up a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise ValueError(f"The tokenizer in {folder} has no vocabulary. Add a tokenizer.json to the folder.")
    return tokenizer


def _names_own_code(folder: Path) -> bool:
    path = folder / "tokenizer_config.json"
    classes = json.loads(path.read_bytes()).get("auto_map") if path.is_file() else None
    return bool(classes.get("AutoTokenizer") if isinstance(classes, dict) else classes)


def _is_not_torch_notice(record: logging.LogRecord) -> bool:
    return "PyTorch was not found" not in record.getMessage()


def is_byte_level(tokenizer: Tokenizer) -> bool:
    return type(tokenizer.backend_tokenizer.decoder).__name__ == "ByteLevel"


def token_bytes(token: str) -> bytes:
    """For a token of a byte-level vocabulary."""
    try:
        return bytes([_BYTE_OF[character] for character in token])
    except KeyError:  # An added token may be plain text.
        return token.encode()
