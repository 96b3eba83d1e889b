"""Three tasks ask about one listing at once. The listing is computed once, and no task blocks the event loop."""

import asyncio

from hybridlm import AsyncLLM, SamplingParams

LISTING = "Product: chair\nColor: blue\nMaterial: oak\nPrice: $60\n<|mamba_checkpoint|>"


async def ask(llm: AsyncLLM, question: str) -> str:
    params = SamplingParams(temperature=0, stop="\n")
    async for output in llm.generate(f"{LISTING}Question: {question}\nAnswer:", params):
        answer = output.outputs[0].text  # the whole answer so far
    return f"{answer.strip()} ({output.num_cached_tokens} prompt tokens cached)"


async def main(llm: AsyncLLM) -> None:
    questions = ("What is the color?", "What is it made of?", "How much does it cost?")
    for line in await asyncio.gather(*(ask(llm, question) for question in questions)):
        print(line)


llm = AsyncLLM("demo", enforce_eager=True)
asyncio.run(main(llm))
llm.shutdown()
# blue (0 prompt tokens cached)
# oak (22 prompt tokens cached)
# $60 (20 prompt tokens cached)
