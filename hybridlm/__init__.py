"""A JAX serving engine for hybrid language models that computes each shared prefix once."""

from hybridlm.llm import LLM
from hybridlm.outputs import CompletionOutput, RequestOutput
from hybridlm.sampling_params import SamplingParams

__all__ = ["LLM", "CompletionOutput", "RequestOutput", "SamplingParams"]
