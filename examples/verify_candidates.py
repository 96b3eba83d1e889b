"""Check claims about a listing by scoring candidate answers. Nothing is generated."""

import math

from hybridlm import LLM

LISTING = "Product: lamp\nColor: green\nMaterial: glass\nPrice: $20\n"
CLAIMS = {"color": "green", "material": "wood"}
VALUES = {"color": ["red", "green", "blue", "white"], "material": ["steel", "wood", "glass", "plastic"]}

llm = LLM("demo", enforce_eager=True)
for name, claim in CLAIMS.items():
    prompt = f"{LISTING}<|mamba_checkpoint|>Question: What is the {name}?\nAnswer:"
    scores = llm.score(prompt, [f" {value}" for value in VALUES[name]])  # each with its leading space
    chances = {value: math.exp(score.logprob) for value, score in zip(VALUES[name], scores, strict=True)}
    verdict = "holds" if chances[claim] > 0.5 else f"is wrong: it is {max(chances, key=chances.__getitem__)}"
    print(f"{name} = {claim} {verdict}")
# color = green holds
# material = wood is wrong: it is glass
