"""A JAX serving engine for hybrid language models that computes each shared prefix once."""

from hybridlm.async_llm import AsyncLLM
from hybridlm.decisions.answers import (
    ChoiceAnswer,
    ChoiceProbability,
    Decision,
    DecisionUsage,
    LevelProbability,
    PredicateAnswer,
    ScoreAnswer,
)
from hybridlm.llm import LLM
from hybridlm.outputs import CandidateScore, CompletionOutput, Logprob, RequestMetrics, RequestOutput, Stats
from hybridlm.sampling_params import SamplingParams
from hybridlm.structured_outputs import StructuredOutputsParams

__all__ = [
    "LLM",
    "AsyncLLM",
    "CandidateScore",
    "ChoiceAnswer",
    "ChoiceProbability",
    "CompletionOutput",
    "Decision",
    "DecisionUsage",
    "LevelProbability",
    "Logprob",
    "PredicateAnswer",
    "RequestMetrics",
    "RequestOutput",
    "SamplingParams",
    "ScoreAnswer",
    "Stats",
    "StructuredOutputsParams",
]
