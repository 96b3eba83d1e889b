"""Questions on a real document, for a released model. Standard library only: the recording script uses it too."""

from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 6
TERMS = (
    *("License", "Licensor", "Legal Entity", "Source", "Object", "Work"),
    *("Derivative Works", "Contribution", "submitted", "Contributor"),
)


def conversations():
    """On the definitions in the Apache License."""
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    document = text[: text.index("2. Grant of Copyright License")]
    questions = ["What is the name of this license?", *(f'What does "{term}" mean here?' for term in TERMS)]
    return [[{"role": "user", "content": f"{document}\n\n{question}"}] for question in questions]
