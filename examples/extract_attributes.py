"""Extract a listing's attributes as JSON. Each is a question of its own, and the listing is computed once.

The embedded model knows no JSON, so each value is constrained by itself. A real model can also fill a whole schema in
one answer: see docs/structured-outputs.md.
"""

import json

from hybridlm import LLM, SamplingParams, StructuredOutputsParams

LISTING = "Product: kettle\nIt comes in red.\nMaterial: steel\nPrice: $35\nOrigin: Portugal\n"
ATTRIBUTES = {
    "color": StructuredOutputsParams(choice=["red", "green", "blue", "unknown"]),
    "material": StructuredOutputsParams(choice=["steel", "glass", "wood", "unknown"]),
    "price": StructuredOutputsParams(regex=r"\$\d{1,4}|unknown"),
    "weight": StructuredOutputsParams(regex=r"\d{1,3} kg|unknown"),
}

llm = LLM("demo", enforce_eager=True)
chats = [[{"role": "user", "content": f"{LISTING}<|mamba_checkpoint|>What is the {name}?"}] for name in ATTRIBUTES]
params = [SamplingParams(temperature=0, structured_outputs=form) for form in ATTRIBUTES.values()]
results = llm.chat(chats, params, use_tqdm=False)
print(json.dumps({name: result.outputs[0].text for name, result in zip(ATTRIBUTES, results, strict=True)}))
# {"color": "red", "material": "steel", "price": "$35", "weight": "unknown"}

schema = {
    "type": "object",
    "properties": {"color": {"enum": ["red", "green", "blue"]}, "in_stock": {"type": "boolean"}},
    "required": ["color", "in_stock"],
    "additionalProperties": False,
}
whole = SamplingParams(temperature=0, max_tokens=64, structured_outputs=StructuredOutputsParams(json=schema))
(result,) = llm.chat([{"role": "user", "content": f"{LISTING}Describe it in JSON."}], whole, use_tqdm=False)
print(list(json.loads(result.outputs[0].text)))  # always of this form, though this model only guesses the values
# ['color', 'in_stock']
