"""Training texts: one listing followed by many questions, as plain completions or as a chat.

Chats are written out here and not by the chat template, which keeps the think block of the last turn only and would
leave one turn a listing to learn from. Evaluation goes through the template, so it notices if the two disagree.
"""

from dataclasses import dataclass
from random import Random

from scripts.demo_model import catalog, stock_tool
from scripts.demo_model.catalog import ATTRIBUTES, UNKNOWN
from scripts.demo_model.listings import Listing, gibberish, make_listing, make_question, plain_form, usual_question

END_OF_TEXT = "<|endoftext|>"
END_OF_TURN = "<|im_end|>"


@dataclass(frozen=True)
class Exchange:
    """Text that the model reads, then text that it learns to write, then the token with which it should stop.

    The stop token is a target only. The next exchange's prompt starts with what a caller would put in its place.
    """

    prompt: str
    reply: str
    stop: str


@dataclass(frozen=True)
class _Query:
    question: str
    thought: str
    answer: str


def _queries(rng: Random, listing: Listing, count: int) -> list[_Query]:
    stated = [attribute for attribute in ATTRIBUTES if attribute.name in listing.facts]
    missing = [attribute for attribute in ATTRIBUTES if attribute.name not in listing.facts]
    # Repeats are rare because their answer can be copied from the earlier one without reading the listing.
    asked = stated + rng.sample(missing, min(len(missing), 1 + len(stated) // 4))
    if rng.random() < 0.2:
        asked.append(rng.choice(ATTRIBUTES))
    queries = [_Query(make_question(rng, a), f"Look up the {a.name}.", listing.answer(a)) for a in asked]
    if rng.random() < 0.3:
        queries.append(_off_topic(rng))
    return rng.sample(queries, min(count, len(queries)))


def _off_topic(rng: Random) -> _Query:
    questions = (
        usual_question(rng.choice(catalog.OTHER_TOPICS)),
        usual_question(gibberish(rng, 1)),
        gibberish(rng, rng.randint(1, 5)),
        rng.choice(catalog.SMALL_TALK),
        stock_tool.make_stock_question(rng, None)[0],
    )
    return _Query(rng.choice(questions), "That is not listed.", UNKNOWN)


def plain_dialogue(rng: Random, listing: Listing, count: int) -> list[Exchange]:
    lead = (f"{rng.choice(catalog.INSTRUCTIONS)}\n" if rng.random() < 0.15 else "") + listing.text
    lead += "\n" if rng.random() < 0.15 else ""
    exchanges = []
    for query in _queries(rng, listing, count):
        exchanges.append(Exchange(lead + plain_form(query.question), f" {query.answer}", END_OF_TEXT))
        lead = "\n"
    return exchanges


def _turn(rng: Random, lead: str, thought: str, answer: str, *, bare_share: float) -> Exchange:
    """An assistant turn after the user text `lead`. A bare one has no think block, like a turn of the history."""
    prompt = f"{lead}{END_OF_TURN}\n<|im_start|>assistant\n"
    if rng.random() < bare_share:
        return Exchange(prompt, answer, END_OF_TURN)
    if rng.random() < 0.5:
        return Exchange(f"{prompt}<think>\n\n</think>\n\n", answer, END_OF_TURN)
    return Exchange(f"{prompt}<think>\n", f"{thought}\n</think>\n\n{answer}", END_OF_TURN)


def _opening(rng: Random, listing: Listing | None, *, with_tool: bool) -> str:
    """Everything before the first question."""
    system = [rng.choice(catalog.INSTRUCTIONS)] if rng.random() < 0.25 else []
    user = ""
    if listing and rng.random() < 0.5:
        system.append(listing.text.strip())
    elif listing:
        user = listing.text.strip() + rng.choice(("\n", "\n", "\n\n", " "))
    blocks = [rng.choice(("\n", "\n\n", " ")).join(system)] if system else []
    if with_tool:
        blocks.insert(0, f"Call a tool when you need one.\n<tools>\n{stock_tool.varied_json(rng)}\n</tools>")
    head = "<|im_start|>system\n" + "\n\n".join(blocks) + f"{END_OF_TURN}\n" if blocks else ""
    return f"{head}<|im_start|>user\n{user}"


def chat_dialogue(rng: Random, listing: Listing | None, count: int, *, with_tool: bool) -> list[Exchange]:
    queries: list[_Query | None] = [*_queries(rng, listing, count)] if listing else [_off_topic(rng)]
    if with_tool:
        # None marks a stock question. With the tool at hand, no such question is off topic.
        queries = [q for q in queries if q and "stock" not in q.question and "available" not in q.question]
        for _ in range(rng.randint(1, 2) if listing else 1):
            queries.insert(rng.choice((0, rng.randint(0, len(queries)))), None)
    lead, next_lead = _opening(rng, listing, with_tool=with_tool), f"{END_OF_TURN}\n<|im_start|>user\n"
    exchanges: list[Exchange] = []
    for query in queries:
        bare_share = 0.35 if exchanges else 0.15
        if query:
            question = plain_form(query.question) if rng.random() < 0.1 else query.question
            exchanges.append(_turn(rng, lead + question, query.thought, query.answer, bare_share=bare_share))
        else:
            question, product = stock_tool.make_stock_question(rng, listing)
            result, reply = stock_tool.make_result(rng)
            response = f"{next_lead}<tool_response>\n{result}\n</tool_response>"
            call = stock_tool.call_text(product)
            exchanges.append(_turn(rng, lead + question, "I need the tool.", call, bare_share=0.15))
            exchanges.append(_turn(rng, response, "The tool has answered.", reply, bare_share=0.15))
        lead = next_lead
    return exchanges


def make_dialogue(rng: Random, largest: int, chat_share: float) -> list[Exchange]:
    """A dialogue about a training listing of at most `largest` attributes."""
    size = rng.randint(1, min(6, largest)) if rng.random() < 0.35 else rng.randint(largest // 2, largest)
    listing = make_listing(rng, size, held_out=False)
    if rng.random() >= chat_share:
        return plain_dialogue(rng, listing, 24)
    with_tool = rng.random() < 0.3
    about = None if rng.random() < (0.2 if with_tool else 0.04) else listing
    return chat_dialogue(rng, about, 4 if with_tool else 10, with_tool=with_tool)
