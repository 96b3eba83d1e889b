"""Text, chats and token ids, turned into the tokens that the model sees and the checkpoints among them."""

from hybridlm.inputs.encoder import PromptEncoder, TokenizedPrompt
from hybridlm.inputs.prompt import Prompt
from hybridlm.inputs.tokenizer import Tokenizer, load_tokenizer

__all__ = ["Prompt", "PromptEncoder", "TokenizedPrompt", "Tokenizer", "load_tokenizer"]
