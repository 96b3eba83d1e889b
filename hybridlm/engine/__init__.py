"""The one way into the engine. `serving` imports this package and `hybridlm`, and nothing below them."""

from hybridlm.decisions.answers import InputTokensDetails
from hybridlm.decisions.inputs import as_inputs, read_input
from hybridlm.decisions.prompts import with_question
from hybridlm.decisions.questions import MAX_OPTIONS, MAX_QUESTIONS, Option, Question, read_question, read_questions
from hybridlm.decisions.wording import BRIEFLY
from hybridlm.engine.arguments import (
    Conversation,
    ParamsPerPrompt,
    as_candidates,
    as_conversations,
    as_prompts,
    build_each,
)
from hybridlm.engine.call import Call, SlowReader, Submission, Update
from hybridlm.engine.constraints.matching import RefusedConstraint
from hybridlm.engine.constraints.schema_check import SchemaChecker
from hybridlm.engine.core import Engine
from hybridlm.engine.deltas import Completions, Delta
from hybridlm.engine.factory import RequestFactory
from hybridlm.engine.model_info import ModelInfo
from hybridlm.engine.request import Request
from hybridlm.engine.startup import start
from hybridlm.engine.thread import EngineStopped
from hybridlm.engine.tool_choice import constrains_calls
from hybridlm.inputs import Prompt, Tokenizer, items
from hybridlm.inputs.breakpoints import take_from_message
from hybridlm.inputs.budget import Budget
from hybridlm.inputs.chat import read_chat
from hybridlm.inputs.images import PreprocessedImage
from hybridlm.inputs.images.photos import as_file
from hybridlm.inputs.images.prepared import PreparedImage
from hybridlm.inputs.items import check_count, full_name
from hybridlm.inputs.messages import prepare_message, take_images
from hybridlm.inputs.prompt import (
    check_cache_salt,
    check_vocabulary,
    read_fields,
    read_images,
    read_positions,
    read_token_ids,
)
from hybridlm.inputs.text import TextEncoder
from hybridlm.inputs.validation import FieldError, boolean, describe, integer, number, summarize, unsupported, utf8
from hybridlm.loading.convert import convert_model
from hybridlm.loading.model_files import DEMO_FOLDER
from hybridlm.options import Options
from hybridlm.outputs import MissReason
from hybridlm.replies import (
    CallSyntax,
    Content,
    Reasoning,
    ReplyParser,
    SyntaxReader,
    ToolCall,
    check_parser_names,
)
from hybridlm.sampling_params import MAX_COMPLETIONS
from hybridlm.saved_cache.folder import check_is_ours, holds_a_save
