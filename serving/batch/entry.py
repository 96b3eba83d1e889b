"""A line, read as a request or as the reason why it is none."""

from dataclasses import dataclass

from serving.batch.body import Body, read_fields
from serving.batch.envelope import KEYS, parse, read_body, read_custom_id
from serving.batch.lines import Line


@dataclass
class Entry:
    """Holds what was read before any fault."""

    content: Body | Exception
    in_format: bool = False
    """Whether it was meant as a batch request at all."""
    custom_id: str | None = None
    model: object = None


def read_entry(line: Line) -> Entry:
    in_format, custom_id = False, None
    try:
        envelope = parse(line)
        in_format = not envelope.keys().isdisjoint(KEYS)
        custom_id = read_custom_id(envelope)
        is_chat, fields = read_body(line, envelope)
        return Entry(read_fields(is_chat, fields), in_format, custom_id, fields.get("model"))
    except (ValueError, RecursionError) as error:
        return Entry(error.with_traceback(None), in_format, custom_id)  # its frames would keep the line alive
