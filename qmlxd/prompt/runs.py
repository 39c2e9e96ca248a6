"""Renders a history in runs of messages, each as it stood when it was the newest. Pure.

Most templates drop earlier reasoning once the user has spoken again, which would have each new question compute the
last tool loop again. Many also refuse or drop a late system message. So a history is cut into runs, and the template
is asked what each run adds after a stand-in for the message before it. That takes linear time, but is right only for
a template whose turns do not depend on earlier ones, which `Template` probes for.
"""

import re
from functools import cached_property
from typing import NamedTuple, Protocol

from qmlxd.core.errors import RequestError
from qmlxd.core.request import Json
from qmlxd.prompt.reshape import as_user

TAG_OR_WORD = re.compile(r"<[^<>\s]*>|\w+|.", re.DOTALL)
_MARK = "STAND_IN"
_USER: Json = {"role": "user", "content": "\u00b6"}
_ANSWER: Json = {"role": "assistant", "content": _MARK, "reasoning_content": ""}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"x": "y"}}}
_RESULT: Json = {"role": "tool", "content": _MARK, "tool_call_id": "call00001", "name": "f"}
# By role, the shortest conversation that ends with such a message.
STAND_INS: dict[str, list[Json]] = {
    "user": [{"role": "user", "content": _MARK}],
    "assistant": [_USER, _ANSWER],
    "tool": [_USER, _ANSWER | {"content": "", "tool_calls": [_CALL]}, _RESULT],
}


class Render(Protocol):
    """Calls the template once."""

    def __call__(self, messages: list[Json], tools: list[Json] | None, generation: bool) -> str: ...


class Addition(NamedTuple):
    """How more messages change a rendering's end."""

    removed: str  # such as an end of text, which becomes an end of turn
    added: str


class Additions:
    """Finds what messages add to a conversation, given only the role of its last message."""

    def __init__(self, render: Render) -> None:
        self.render = render
        self._endings: dict[str, str] = {}
        self._generation_prompts: dict[str, Addition] = {}

    def after(self, role: str, messages: list[Json], generation: bool = False) -> Addition:
        """Render what `messages` add after a message of this role."""
        if role not in self._endings:
            self._endings[role] = self._after_stand_in(role, [], generation=False)
        ending = self._endings[role]
        followed = self._after_stand_in(role, messages, generation)
        num_shared = 0
        for piece in TAG_OR_WORD.findall(ending):
            if not followed.startswith(piece, num_shared):
                break
            num_shared += len(piece)
        return Addition(ending[num_shared:], followed[num_shared:])

    def generation_prompt(self, role: str) -> Addition:
        if role not in self._generation_prompts:
            self._generation_prompts[role] = self.after(role, [], generation=True)
        return self._generation_prompts[role]

    @cached_property
    def user_turn(self) -> str:
        return self.after("user", [_USER]).added

    def preamble(self, lead: list[Json], tools: list[Json] | None) -> str:
        """Render all that stands before the first user turn."""
        return self.render([*lead, _USER], tools, generation=False).removesuffix(self.user_turn)

    def _after_stand_in(self, role: str, messages: list[Json], generation: bool) -> str:
        _, found, rest = self.render([*STAND_INS[role], *messages], None, generation).partition(_MARK)
        if not found:
            raise RequestError(f"the model's chat template does not show a message of the role `{role}`")
        return rest


class RunRules(NamedTuple):
    """What decides where a history is cut, and how its runs are joined."""

    preserve_reasoning: bool  # earlier turns keep their reasoning
    alternates: bool  # so the history has no late system message, and starts with the user's turn
    by_reply: bool
    takes_late_system: bool
    takes_user_after_result: bool
    think_end: str


class RunRenderer:
    """Renders histories run by run, under one request's options."""

    def __init__(self, additions: Additions, quiet: Additions, rules: RunRules) -> None:
        """`quiet` renders with the options that add least to a system turn, so a late one repeats no effort."""
        self._additions = additions
        self._quiet = quiet
        self._rules = rules
        self._cuts_turns = rules.preserve_reasoning or rules.alternates or not rules.takes_user_after_result
        self._reply_openings: dict[str, str] = {}

    def text(self, messages: list[Json], tools: list[Json] | None) -> str:
        """Render the preamble, each run, and the generation prompt."""
        lead = [message for message in messages[:1] if message["role"] == "system"]
        runs = self._runs(messages[len(lead) :])
        if self._rules.alternates:
            first = runs.pop(0)
            parts = [self._additions.render([*lead, *first], tools, generation=False)]
            role = self._stand_in_role(first)
        else:
            parts = [self._additions.preamble(lead, tools)]
            role = "user"

        last_with_user = _last_with_user(runs)
        for place, run in enumerate(runs):
            if run[0]["role"] == "system":
                _append(parts, self._late_system(role, run[0]))
                role = "user"
            elif place < last_with_user and not self._cuts_turns:  # the template must see that the user speaks again
                _append(parts, self._before_a_user_turn(role, run))
                role = "user"
            else:
                _append(parts, self._run(role, run))
                role = self._stand_in_role(run)
        _append(parts, self._additions.generation_prompt(role))
        return "".join(parts)

    def _runs(self, messages: list[Json]) -> list[list[Json]]:
        """Cut a history around each system message and, where turns are cut, before each user message or reply."""
        starts_a_run = {"system"}
        if self._cuts_turns:
            starts_a_run |= {"user", "assistant"} if self._rules.by_reply else {"user"}
        runs: list[list[Json]] = []
        for message in messages:
            if not runs or message["role"] in starts_a_run or runs[-1][0]["role"] == "system":
                runs.append([])
            runs[-1].append(message)
        return runs

    def _stand_in_role(self, run: list[Json]) -> str:
        """Choose the stand-in for a run. Unless a history is cut by reply, the cheapest serves for all."""
        return str(run[-1]["role"]) if self._rules.by_reply else "user"

    def _run(self, role: str, run: list[Json]) -> Addition:
        first = run[0]
        if role == "tool" and first["role"] == "user" and not self._rules.takes_user_after_result:
            role = "assistant"
        addition = self._additions.after(role, run)
        is_bare_reply = first["role"] == "assistant" and not first.get("reasoning_content")
        if is_bare_reply and self._rules.preserve_reasoning and self._rules.by_reply:
            return self._with_empty_think_block(role, addition)
        return addition

    def _with_empty_think_block(self, role: str, reply: Addition) -> Addition:
        """With thinking off, start a reply with the generation prompt that it followed, as the template may not."""
        generation_prompt = self._additions.generation_prompt(role).added
        if not self._rules.think_end or self._rules.think_end not in generation_prompt:
            return reply
        if role not in self._reply_openings:
            self._reply_openings[role], _, _ = self._additions.after(role, [_ANSWER]).added.partition(_MARK)
        opening = self._reply_openings[role]
        if not reply.added.startswith(opening):
            return reply
        return Addition(reply.removed, generation_prompt + reply.added.removeprefix(opening))

    def _before_a_user_turn(self, role: str, run: list[Json]) -> Addition:
        removed, added = self._additions.after(role, [*run, _USER])
        return Addition(removed, added.removesuffix(self._additions.user_turn))

    def _late_system(self, role: str, message: Json) -> Addition:
        """Render a late system message in place: if need be, as it would stand at the start, or as the user's."""
        if self._rules.takes_late_system:
            return self._additions.after(role, [message])
        turn = self._quiet.preamble([message], None)
        if not turn.startswith(self._text_before_system):
            return self._run(role, [as_user(message)])
        removed, added = self._before_a_user_turn(role, [])
        return Addition(removed, added + turn.removeprefix(self._text_before_system))

    @cached_property
    def _text_before_system(self) -> str:
        """A BOS, or the template's own system text."""
        return self._quiet.preamble([], None)


def _append(parts: list[str], addition: Addition) -> None:
    parts[-1] = parts[-1].removesuffix(addition.removed)
    parts.append(addition.added)


def _last_with_user(runs: list[list[Json]]) -> int:
    for place in reversed(range(len(runs))):
        if any(message["role"] == "user" for message in runs[place]):
            return place
    return 0
