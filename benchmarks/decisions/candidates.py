"""The wordings that were tried. They take what `cases` asks: one text as instructions, and options that are words."""

from dataclasses import dataclass
from string import ascii_uppercase

from hybridlm.decisions.questions import Question
from hybridlm.decisions.wording import Phrase, Wording


@dataclass(frozen=True)
class Listed(Wording):
    """For choices and scores. `item` and `reply` may name an option's `{value}`, `{Value}` or `{letter}`."""

    form: str
    item: str = '"{value}"'
    between: str = ", "
    reply: str = "{value}"
    opening: str = ""

    def phrase(self, question: Question) -> Phrase:
        items, replies = [], []
        for letter, (value, description) in zip(ascii_uppercase, question.options, strict=False):
            names = {"value": value, "Value": str(value).capitalize(), "letter": letter}
            items.append(self.item.format(**names) + (f" ({description})" if description else ""))
            replies.append(self.reply.format(**names))
        text = self.form.format(question=question.instructions[0], options=self.between.join(items))
        return Phrase([text], replies, self.opening)


@dataclass(frozen=True)
class YesOrNo(Wording):
    form: str
    replies: tuple[str, str] = ("Yes", "No")
    opening: str = ""

    def phrase(self, question: Question) -> Phrase:
        return Phrase([self.form.format(question=question.instructions[0])], list(self.replies), self.opening)


_BEFORE = "Options: {options}\n{question}"

FOR_OPTIONS: dict[str, Wording] = {
    "chosen": Wording(),
    "list": Listed(_BEFORE),
    "list-after": Listed("{question}\nOptions: {options}"),
    "list-bare": Listed(_BEFORE, "{value}"),
    "list-lines": Listed("Options:\n{options}\n{question}", "- {value}", "\n"),
    "list-letters": Listed("{options}\n{question} Answer with the letter.", "{letter}. {value}", "\n", "{letter}"),
    "list-one-of": Listed("Answer with one of {options}.\n{question}"),
    "list-capital": Listed(_BEFORE, reply="{Value}"),
    "list-opening": Listed(_BEFORE, reply=' "{value}".', opening="The answer is"),
    "brief": Listed("Answer briefly.\n{question}"),
    "alone": Listed("{question}"),
    "capital": Listed("{question}", reply="{Value}"),
    "opening": Listed("{question}", reply=' "{value}".', opening="The answer is"),
}
FOR_PREDICATES: dict[str, Wording] = {
    "chosen": Wording(),
    "after": YesOrNo("{question}\nAnswer Yes or No."),
    "alone": YesOrNo("{question}"),
    "lower-case": YesOrNo("Answer yes or no.\n{question}", ("yes", "no")),
    "short": YesOrNo("Yes or No?\n{question}"),
    "true-false": YesOrNo("True or False?\n{question}", ("True", "False")),
    "opening": YesOrNo("Answer Yes or No.\n{question}", (" yes.", " no."), "The answer is"),
}
