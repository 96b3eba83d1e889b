"""The bytes behind the tokens of a byte-level vocabulary, which spells each byte as one visible character."""

from types import MappingProxyType

from hybridlm.inputs.tokenizer import Tokenizer

# Visible Latin-1 characters stand for themselves. The other bytes take the code points from 256 on, in order.
_VISIBLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_BYTE_OF = MappingProxyType(
    {chr(byte): byte for byte in _VISIBLE}
    | {chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))}
)


def is_byte_level(tokenizer: Tokenizer) -> bool:
    return type(tokenizer.backend_tokenizer.decoder).__name__ == "ByteLevel"


def token_bytes(token: str) -> bytes:
    try:
        return bytes([_BYTE_OF[character] for character in token])
    except KeyError:  # An added token may be plain text.
        return token.encode()
