"""The words that listings and questions are made of."""

from dataclasses import dataclass

UNKNOWN = "unknown"


@dataclass(frozen=True)
class Attribute:
    """One fact of a listing. No word is a value of two attributes, which lets a very small model tell them apart."""

    name: str
    values: tuple[str, ...]
    sentence: str
    """States the value, which replaces `{}`."""
    question: str
    """Asks for the value, as an alternative to "What is the <name>?"."""


def _words(name: str, values: str, sentence: str, question: str) -> Attribute:
    return Attribute(name, tuple(values.split()), sentence, question)


PRODUCT = _words(
    "product",
    "kettle lamp chair table backpack mug jacket blanket clock vase desk shelf rug mirror bottle basket",
    "This {} is for sale.",
    "What is for sale?",
)
BRAND = _words(
    "brand",
    "Norvask Quillo Brenmo Tavrin Oskelo Zembri Halvex Mirlow Pendra Wexlo Yarvo Kelbin",
    "It is sold by {}.",
    "Who makes it?",
)
ATTRIBUTES = (
    PRODUCT,
    BRAND,
    _words(
        "color",
        "red blue green black white yellow orange purple pink brown gray silver gold beige navy teal",
        "It comes in {}.",
        "What color is it?",
    ),
    _words(
        "material",
        "steel wood glass cotton leather plastic ceramic wool bamboo oak copper aluminum linen nylon",
        "It is made of {}.",
        "What is it made of?",
    ),
    _words("size", "tiny small medium large huge compact", "We offer it in a {} size.", "How big is it?"),
    Attribute("price", tuple(f"${n}" for n in range(5, 100)), "It costs {}.", "How much does it cost?"),
    Attribute("weight", tuple(f"{n} kg" for n in range(1, 10)), "It weighs {}.", "How heavy is it?"),
    Attribute(
        "warranty",
        ("1 year", "2 years", "3 years", "4 years", "5 years", "lifetime"),
        "The warranty period is {}.",
        "How long is the warranty?",
    ),
    Attribute("rating", ("1 star", *(f"{n} stars" for n in range(2, 6))), "Buyers give it {}.", "How is it rated?"),
    _words(
        "origin",
        "Portugal Japan Canada Italy Sweden Mexico India Vietnam Germany France China Brazil",
        "It was made in {}.",
        "Where is it made?",
    ),
    _words("condition", "new used refurbished damaged repaired", "It is in {} condition.", "What condition is it in?"),
    _words("finish", "matte glossy satin brushed polished textured", "It has a {} finish.", "How is it finished?"),
    _words("pattern", "plain striped dotted floral checked marbled", "It has a {} pattern.", "What pattern is on it?"),
    _words("shape", "round square oval rectangular tapered curved", "It is {} in shape.", "What shape is it?"),
    _words("style", "modern classic rustic vintage industrial minimal", "It has a {} look.", "What style is it?"),
    _words(
        "room",
        "kitchen bedroom office bathroom hallway garden garage",
        "It belongs in the {}.",
        "Which room is it for?",
    ),
    _words("season", "spring summer autumn winter", "It is part of our {} range.", "Which season is it for?"),
    _words("packaging", "box bag crate tube tin carton", "It arrives in a {}.", "How is it packed?"),
    _words("shipping", "free standard express overnight freight pickup", "Delivery is {}.", "How does it ship?"),
    _words("care", "wipe rinse dust wash vacuum soak", "Just {} it to keep it clean.", "How do I clean it?"),
)

LABELLED = ("{Name}: {value}", "{name}: {value}", "- {Name}: {value}", "{Name} = {value}", "The {name} is {value}.")
QUESTIONS = ("What's the {}?", "What is its {}?", "Tell me the {}.", "Which {}?", "what is the {}?", "what is the {}")

# None of these contains an attribute's value.
SALES_TALK = (
    "A favorite with our customers, and easy to see why.",
    "Every piece is inspected before it leaves the workshop.",
    "Built to last through daily use.",
    "It makes a fine gift for a friend or for yourself.",
    "No assembly is needed, so you can enjoy it right away.",
    "Photos may differ a little from the item you receive.",
    "Write to us if you would like to know more.",
    "We have refined the design over many editions.",
    "Order today and tell us what you think.",
    "Thank you for visiting our shop.",
)
INSTRUCTIONS = (
    "You are a helpful assistant.",
    "Answer questions about this product listing.",
    "Read the listing and answer briefly.",
    "Here is a listing:",
)
# Things that no listing states, and messages that ask for no attribute.
OTHER_TOPICS = ("voltage", "height", "width", "length", "capacity", "battery", "age", "name", "time", "weather")
SMALL_TALK = ("Hello", "Hi", "Hello!", "Thanks.", "How are you?", "Who are you?", "Tell me a story.")

STOCK_QUESTIONS = ("Is {} in stock?", "Do you have {} in stock?", "Is {} available?", "Check the stock of {}.")
IN_STOCK_RESULTS = ('{"in_stock": true}', '{"in_stock":true}', "in stock", "true", "yes")
SOLD_OUT_RESULTS = ('{"in_stock": false}', '{"in_stock":false}', "sold out", "out of stock", "false", "no")
IN_STOCK_REPLY = "Yes, it is in stock."
SOLD_OUT_REPLY = "No, it is sold out."
