"""The one request type. Every protocol is translated to it."""

from typing import Any, Literal

from msgspec import Struct, field, structs

Json = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool"]
HarnessChanges = Literal["safe", "append", "recompute"]
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class Call(Struct):
    id: str
    name: str
    arguments: Json


class PartEnd(Struct):
    """Where a part of a message's content ends."""

    offset: int  # in its message's text
    marked: bool  # by `cache_control`


class ImagePart(Struct):
    """An image in a message. The text has a stand-in at its place, which is all that a text-only model gets."""

    source: str  # as it was sent: a data URL, base64 alone, or anything else
    start: int  # of the stand-in in the text, with the gaps that were put around it
    end: int


class Message(Struct):
    role: Role
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = []
    call_id: str = ""
    index: int | None = None  # its place in the client's list; None for a top-level system field
    part_ends: list[PartEnd] = []
    images: list[ImagePart] = []


class Tool(Struct):
    name: str
    description: str = ""
    parameters: Json = {}
    deferred: bool = False  # may be called, but is left out of the preamble
    strict: bool = False  # a call is held to the schema, whatever the tool choice

    def spec(self) -> Json:
        """Return the tool in the shape that chat templates and mlx-lm's parsers expect."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


class Sampling(Struct):
    """Sampling parameters. None stands for the server's default."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    logit_bias: dict[int, float] | None = None

    def over(self, defaults: "Sampling") -> "Sampling":
        """Fill the parameters that are None from `defaults`."""
        given = {name: value for name, value in structs.asdict(self).items() if value is not None}
        return structs.replace(defaults, **given)


class Defaults(Struct):
    """The operator's defaults for the model or preset that a request has asked for."""

    sampling: Sampling = field(default_factory=Sampling)
    thinking: str | None = None  # as `default_thinking` has it
    harness_changes: HarnessChanges | None = None
    max_num_seqs: int | None = None


class Thinking(Struct):
    enabled: bool | None = None  # None: the request did not say
    effort: str | None = None
    budget: int | None = None
    unasked: bool | None = None  # the protocol's default for `enabled`; None leaves it to the template


class ToolChoice(Struct):
    mode: Literal["auto", "none", "required"] = "auto"
    names: list[str] = []  # the tools that a call may use; empty means any
    parallel: bool = True


class BenchmarkOptions(Struct):
    """Marks a request of `qmlxctl bench`. No field or header can: only the admin socket sets it."""

    drafts: bool = True
    max_num_seqs: int | None = None  # in place of the setting


class Request(Struct):
    messages: list[Message] = []
    raw: str | list[int] | None = None  # a prompt that takes no chat template
    suffix: str | None = None  # the text after the reply, which then fills in the middle; it may be empty
    continue_last: bool = False  # go on with a last assistant message instead of starting a turn
    must_continue: bool = False  # and refuse the request if that message has no answer to go on with
    tools: list[Tool] = []
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    withdrawn_tools: list[str] = []  # among `tools`, so that the preamble stays, but no longer to be called
    schema: Json | None = None  # the answer must be JSON that fits it
    schema_label: str = ""  # its name and what it is for
    reminders: list[str] = []  # system text for this reply alone, which the next request will not show
    thinking: Thinking = field(default_factory=Thinking)
    template_kwargs: Json = {}
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    min_tokens: int = 0  # the model may not end its turn sooner, and no stop string counts
    ignore_eos: bool = False  # the model may not end its turn at all
    prewarm: bool = False  # the prompt is computed and saved, and nothing is generated
    stop: list[str] = []
    logprobs: int | None = None  # how many top logprobs to report for each token; None reports nothing
    answer_logprobs_only: bool = False  # none for reasoning, calls or markup
    prediction: str | None = None  # what the client expects the reply to be; it only makes drafts
    session: str | None = None  # named by a header or by metadata
    cache_key: str | None = None  # `prompt_cache_key`: a routing hint, which strangers may share
    client: str = "unknown"  # the program that sent it
    model: str = ""  # one of the daemon's own names
    defaults: Defaults = field(default_factory=Defaults)
    store: bool = True  # whether its documents' text may be written to disk
    large: bool = False  # it came in a large body, so it may be slow to prepare
    benchmark: BenchmarkOptions | None = None

    @property
    def images(self) -> list[ImagePart]:
        return [image for message in self.messages for image in message.images]

    @property
    def is_keystroke(self) -> bool:
        """Whether this is an editor's autocompletion, of which nothing may be written to the SSD."""
        return self.suffix is not None

    @property
    def constrained(self) -> bool:
        """Whether the whole answer is held to a grammar."""
        return self.schema is not None or self.tool_choice.mode == "required"

    @property
    def allowed_names(self) -> list[str]:
        """The tools that a call under `auto` is limited to. It is empty if nothing limits them."""
        choice = self.tool_choice
        if choice.mode != "auto" or not (choice.names or self.withdrawn_tools):
            return []
        names = set(choice.names or (tool.name for tool in self.tools))
        return sorted(names.difference(self.withdrawn_tools))

    @property
    def needs_grammar(self) -> bool:
        """Whether the answer, or a call within it, is held to a grammar."""
        has_strict_tool = any(tool.strict for tool in self.tools)
        return self.constrained or bool(self.allowed_names) or (has_strict_tool and self.tool_choice.mode == "auto")
