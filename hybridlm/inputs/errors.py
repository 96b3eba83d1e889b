"""Pieces of error messages. None of them grows with the prompt."""

_MAX_QUOTED = 200


def describe(value: object) -> str:
    """The value if it is a small scalar, else its type."""
    if isinstance(value, str):
        return repr(value[:40]) + ("..." if len(value) > 40 else "")
    if value is None or isinstance(value, float) or (isinstance(value, int) and value.bit_length() <= 64):
        return repr(value)
    return f"a value of type {type(value).__name__}"


def summarize(error: Exception) -> str:
    message = str(error)
    return f"{type(error).__name__}: {message[:_MAX_QUOTED]}{'...' if len(message) > _MAX_QUOTED else ''}"


def too_long(limit: int, count: int | None = None) -> ValueError:
    """`count` is None when counting stopped early."""
    size = f"more than {limit}" if count is None else count
    return ValueError(
        f"The prompt has {size} tokens, but max_model_len leaves room for {limit}. "
        "Shorten the prompt, or raise max_model_len if the model allows more."
    )


def utf8(text: str, name: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not valid Unicode: it has a lone surrogate at character {error.start}.") from None
