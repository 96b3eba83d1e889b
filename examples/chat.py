"""A chat of three turns. Each computes only what is new."""

from hybridlm import LLM, SamplingParams

LISTING = "Product: chair\nColor: blue\nMaterial: oak\nPrice: $60\n"

llm = LLM("demo", enforce_eager=True)
messages = [{"role": "system", "content": LISTING}]
for question in ("What is the color?", "What is it made of?", "How much does it cost?"):
    messages.append({"role": "user", "content": question})
    (result,) = llm.chat(
        messages, SamplingParams(temperature=0), chat_template_kwargs={"enable_thinking": False}, use_tqdm=False
    )
    answer = result.outputs[0].text
    messages.append({"role": "assistant", "content": answer})
    print(f"{answer} ({result.num_cached_tokens} of {len(result.prompt_token_ids)} prompt tokens cached)")
# blue (0 of 39 prompt tokens cached)
# oak (32 of 56 prompt tokens cached)
# $60 (49 of 73 prompt tokens cached)
