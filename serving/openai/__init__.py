"""OpenAI's API, whatever carries it: a body becomes the engine's requests, and their outputs become a response."""
