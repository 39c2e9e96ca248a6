"""Appends a note that holds for one reply only, such as its response schema, after the last message. Pure.

The next request will not hold that note. So it counts as part of the generation prompt: the turn's checkpoint stands
before it, and the next turn resumes there. A retry resumes at another, after the note.

A response schema is not shown if it would take over half of the free context.
"""

from dataclasses import replace

import numpy as np
import structlog

from qmlxd.core.request import Json, Request
from qmlxd.core.tokens import Tokens, common_length
from qmlxd.prompt.continuation.planner import PlannedPrompt
from qmlxd.prompt.prompt import Prompt, RenderInput
from qmlxd.prompt.tokenizer import Tokenizer
from qmlxd.util import jsontext

log = structlog.get_logger()
_MAX_SHARE = 0.5  # of the context that the prompt leaves free; the rest is the reply's
_SAYS_NOTHING: tuple[Json | None, ...] = (None, {}, {"type": "object"})


def text_for(request: Request, has_call_grammar: bool) -> str:
    """Write a request's note, which may be empty. It lists the allowed tools only if no grammar enforces them."""
    paragraphs = list(request.reminders)
    choice = request.tool_choice
    excludes_a_tool = any(tool.name not in choice.names for tool in request.tools)
    if choice.mode == "auto" and choice.names and excludes_a_tool and not has_call_grammar:
        paragraphs.append(f"In this reply you may call only these tools: {', '.join(choice.names)}.")
    if request.schema not in _SAYS_NOTHING and choice.mode != "required":
        about = f" ({request.schema_label})" if request.schema_label else ""
        paragraphs.append(f"Give your answer as JSON that fits this schema{about}:\n{jsontext.dumps(request.schema)}")
    return "\n\n".join(paragraphs)


def add(note: str, sent: Prompt, planned: PlannedPrompt, tokenizer: Tokenizer, context: int) -> PlannedPrompt:
    """Put a note at the end of a planned prompt. One that would crowd out the reply is left out, and logged."""
    if not (note and sent.source):
        return planned
    note = tokenizer.escape(note)
    max_note_tokens = int((context - len(planned.prompt.tokens)) * _MAX_SHARE)
    if tokenizer.min_num_tokens([note], max_note_tokens) <= max_note_tokens:
        text = _render(note, sent.source, sent.generation_prompt)
        noted = _with_ending(text, sent, planned, tokenizer)
        if len(noted.prompt.tokens) - len(planned.prompt.tokens) <= max_note_tokens:
            return noted
    log.warning("the context has no room to show the model its response schema or reminders")
    return planned


def _render(note: str, source: RenderInput, generation_prompt: str) -> str:
    """Render the prompt with the note as a system message, before a turn that is continued.

    The note joins the last message instead if the template would take it for a new user turn, and so might drop
    earlier reasoning, or if the reply would then open in another way.
    """
    place = len(source.turns) - source.continued
    before = source.turns[:place]
    after = source.turns[place:]
    as_system = [*before, {"role": "system", "content": note}, *after]
    if not before or before[-1]["role"] == "assistant":
        return source.text(as_system)
    if not source.bound_template.template.joins_neighbours:
        text = source.text(as_system)
        if text.endswith(generation_prompt):
            return text
    last = before.pop()
    return source.text([*before, last | {"content": f"{last['content']}\n\n{note}"}, *after])


def _with_ending(text: str, sent: Prompt, planned: PlannedPrompt, tokenizer: Tokenizer) -> PlannedPrompt:
    """Change the end of the planned prompt in the way that `text` differs from the prompt as sent."""
    tokens = tokenizer.encode(text)
    num_shared = min(common_length(sent.tokens, tokens), sent.generation_start)
    ending = tokens[num_shared:]
    old_ending = sent.tokens[num_shared:]
    if not np.array_equal(planned.prompt.tokens[-len(old_ending) :], old_ending):  # a splice reaches into that end
        planned = PlannedPrompt(sent, withdrawn=planned.withdrawn)
    prompt = planned.prompt
    start = len(prompt.tokens) - len(old_ending)
    shared_text = text[: common_length(_code_points(sent.text), _code_points(text))]
    noted = replace(
        prompt,
        tokens=np.concatenate([prompt.tokens[:start], ending]),
        generation_start=start,
        text=prompt.text.removesuffix(sent.text.removeprefix(shared_text)) + text.removeprefix(shared_text),
        note_end=start + len(ending) - (len(sent.tokens) - sent.generation_start),
    )
    holds_whole_turn = start == prompt.generation_start  # a turn's record points at those tokens
    return planned._replace(prompt=noted, pending_turn=planned.pending_turn if holds_whole_turn else None)


def _code_points(text: str) -> Tokens:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
