"""Describes how a model family's messages and thinking options reach its chat template, and how it is sampled.

The template itself is never edited. `prompt/template.py` learns most of its habits by rendering small conversations,
so an adapter holds only what such a probe cannot find.
"""

from collections.abc import Callable
from typing import Literal

from qmlxd.core.request import Json, Sampling

NEUTRAL_SAMPLING = Sampling(temperature=1.0, top_p=1.0, top_k=0)
# No request can hold a lone surrogate, and this one is removed before a prompt is encoded. So it hides a string from a
# template's comparisons, or makes an empty one count as present.
INVISIBLE = "\udc01"

ApplyTemplate = Callable[[list[Json], list[Json] | None], str]  # renders messages and tools


def hidden(marker: str) -> str:
    """Spell a marker so that the template does not recognise it, and it is still encoded as its tokens."""
    return marker[0] + INVISIBLE + marker[1:]


def without(message: Json, *fields: str) -> Json:
    return {key: value for key, value in message.items() if key not in fields}


class TemplateAdapter:
    """Passes OpenAI's message shapes to the template as they are. A family overrides what its template wants otherwise.

    General code knows three options: `enable_thinking`, `reasoning_effort`, and `preserve_thinking`, which says that
    earlier turns keep their reasoning.
    """

    sampling = NEUTRAL_SAMPLING  # what the vendor recommends
    # The template wants one system message, then alternating turns.
    alternates = False
    # The template changes a reply once another follows. To keep it as it was generated, each is rendered on its own.
    renders_by_reply = False
    # A marker in an assistant's text or arguments is encoded as the token, and not spelled out.
    markers_stay_tokens = True
    # The template looks for these in a message's text, so they are hidden from it.
    reserved: tuple[str, ...] = ()
    # How calls are written between their markers, for a template that drops them. None asks the model's parser.
    call_syntax: Literal["json", "python"] | None = None
    drops_reasoning_option = ""  # the template's own variable that, if true, drops earlier turns' reasoning

    def __init__(self, source: str = "") -> None:
        """`source` is the template's text, in Jinja or in Python."""
        self.source = source

    def sampling_defaults(self, generation_config: Json) -> Sampling:
        """Choose each sampling parameter from `generation_config.json`, else the family's, else the neutral one."""
        own = Sampling()
        for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty"):
            value = generation_config.get(name)
            if isinstance(value, int | float):
                setattr(own, name, int(value) if name == "top_k" else float(value))
        return own.over(self.sampling).over(NEUTRAL_SAMPLING)

    def read_kwargs(self, kwargs: Json) -> Json:
        """Translate the family's own names in a request's `chat_template_kwargs` to the general options."""
        drops = kwargs.get(self.drops_reasoning_option)
        if self.drops_reasoning_option and drops is True:
            return {"preserve_thinking": False} | kwargs
        return kwargs

    def variables(self, options: Json) -> Json:
        """Choose the template's variables for a request's options."""
        return options

    def thinking_instruction(self, apply: ApplyTemplate) -> str:
        """Return what must follow a client's system text for the model to think, if anything must."""
        return ""

    def render(self, apply: ApplyTemplate, messages: list[Json], tools: list[Json] | None, options: Json) -> str:
        """Render messages and tools in the shape that the template wants. Their control tokens are already escaped."""
        return apply(messages, tools)
