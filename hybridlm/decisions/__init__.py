"""OpenAI's Decisions: questions with fixed options about one input, their wording, and the answers' arithmetic."""
