"""Text, chats, token ids and images, turned into the tokens that the model sees and the checkpoints among them."""

from hybridlm.inputs.encoder import PromptEncoder, TokenizedPrompt
from hybridlm.inputs.images import PreprocessedImage
from hybridlm.inputs.prompt import Prompt
from hybridlm.inputs.tokenizer import Tokenizer, load_tokenizer

__all__ = ["PreprocessedImage", "Prompt", "PromptEncoder", "TokenizedPrompt", "Tokenizer", "load_tokenizer"]
