"""Makes a prompt continue the very tokens of its conversation's last one, where a fresh rendering would not.

Such a prompt is an earlier prompt, then the reply that we generated, then the rest as it was sent. If the preamble
has changed, an update message in that rest says how. By default that is allowed only while the model sees nothing
that the request lacks, but for an old date and the tools that `tools: []` has turned off.

The history must hold a reply of ours. To keep a changed preamble, it must also go on from the conversation's last
turn, or from the one before in case the last was a side question. A token count has no output limit to leave
room for, so near the end of the context it may hold an update message that the request itself will not.

`splice_previous` runs on the threads that prepare requests, and `PendingTurn.with_reply` on the worker's.

The prompt is rendered as sent, with no update message, when:

- that is cheap: the conversation has under 2,000 tokens, or an update would save under 200 (2,000 for a rewrite);
- the change is large: over 20 lines or 2,000 characters, or over a quarter of the tokens saved;
- the prompt has 8 updates already, or the reply would be left too little room.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Protocol

import msgspec
import numpy as np
from msgspec.structs import replace as replace_fields

from qmlxd.core.monitoring.progress import Changed, Kept, NotKept
from qmlxd.core.request import Message, Request
from qmlxd.core.tokens import Tokens
from qmlxd.core.turns import GeneratedReply, Preamble, PreambleInfo, TurnIndex, TurnIndexKey, TurnRecord
from qmlxd.prompt.continuation import canonical, dates
from qmlxd.prompt.continuation.canonical import MessageHasher, PrefixHashes
from qmlxd.prompt.continuation.preamble_diff import PreambleDiff
from qmlxd.prompt.continuation.splice import Splice, Splicer
from qmlxd.prompt.continuation.turns import TurnMatcher
from qmlxd.prompt.prompt import Prompt
from qmlxd.prompt.renderer import PromptRenderer

MIN_SAVING = 2000  # tokens, for an update that leaves removed text visible; no shorter conversation gets any update
MIN_SAFE_SAVING = 200
MAX_UPDATES = 8
MAX_UPDATE_SHARE = 0.25  # of the tokens that it saves
AMPLE_ROOM = 8192  # tokens, for a reply
_ROOM_SHARE = 0.9  # of the room as sent, for a reply whose limit would not fit either way


class TurnLookup(Protocol):
    """What the planner asks of the store."""

    def turn_index(self, key: TurnIndexKey) -> TurnIndex: ...

    def tokens_at(self, turn_record: TurnRecord) -> Tokens | None: ...

    def prefix_len(self, tokens: Tokens) -> int: ...


@dataclass(frozen=True)
class PendingTurn:
    """A turn that will be recorded once it has its reply."""

    key: TurnIndexKey
    preamble: Preamble
    turn_record: TurnRecord
    _hasher: MessageHasher
    _splicer: Splicer

    def with_reply(self, message: Message, generated: Tokens) -> TurnRecord:
        """Add the reply to the turn's record, with its tokens if the next prompt could hold them in its place."""
        turn_record = replace_fields(self.turn_record, answers=[self._hasher.answer_hash_of(message)])
        tokens = self._splicer.own_tokens(message, generated)
        if tokens is None:
            return turn_record
        opening = self._splicer.generation_prompt
        reply = GeneratedReply(
            self._hasher.hash_of(message), self._hasher.called_by(message), opening, tokens.tobytes()
        )
        return replace_fields(turn_record, replies=[reply])


class PlannedPrompt(NamedTuple):
    """The prompt that will run, and how it differs from the one that was sent."""

    prompt: Prompt
    pending_turn: PendingTurn | None = None
    kept: Kept | None = None  # None: the prompt is as it was sent
    not_kept: NotKept | None = None  # why a changed preamble is computed again
    withdrawn: frozenset[str] = frozenset()  # tools that the conversation once had, and that cannot be called


class _SplicePlan(NamedTuple):
    turn_record: TurnRecord
    preamble: Preamble  # what the model will have been told of
    change: PreambleDiff | None  # None: the model needs no update
    splice: Splice
    is_safe: bool

    @property
    def num_updates(self) -> int:
        return self.turn_record.num_updates + bool(self.change)


def splice_previous(
    request: Request, sent: Prompt, renderer: PromptRenderer, store: TurnLookup, context: int
) -> PlannedPrompt:
    """Continue the conversation's last prompt where that is allowed and pays, or else keep `sent`."""
    mode = request.defaults.harness_changes or renderer.settings.harness_changes
    if sent.source is None or mode == "recompute":
        return PlannedPrompt(sent)
    return _Planner(request, sent, renderer, store, context, may_append=mode == "append").result()


def _digest_of(preamble: Preamble) -> str:
    """Hash a preamble, however its text is cut into parts. The keys are those of stored digests."""
    return canonical.digest({"system": preamble.system, "frame": preamble.frame, "tools": preamble.tools})


class _Planner:
    """Plans one request's prompt."""

    def __init__(
        self,
        request: Request,
        sent: Prompt,
        renderer: PromptRenderer,
        store: TurnLookup,
        context: int,
        may_append: bool,
    ) -> None:
        """With `may_append`, an update may also tell of text that has gone, which the model then still sees."""
        assert sent.source
        self._request = request
        self._sent = sent
        self._source = sent.source
        self._tokenizer = renderer.tokenizer
        self._keeps_order = renderer.settings.keep_system_order
        self._may_append = may_append
        self._store = store
        self._context = context
        self._today = dates.today()
        self._splicer = Splicer(sent, renderer.tokenizer, renderer.output_format)
        self._callable = {tool.name for tool in request.tools}
        self._hasher = MessageHasher({tool.name: tool.parameters for tool in request.tools})

        frame, style = self._source.bound_template.fingerprint(has_system=bool(self._source.lead))
        tools = {tool["function"]["name"]: canonical.digest(tool) for tool in self._source.shown_tools}
        self._preamble = Preamble.of(self._source.system_parts, renderer.tokenizer.without_controls(frame), tools)
        self._preamble_digest = _digest_of(self._preamble)
        spelling = msgspec.json.encode([self._preamble_digest, self._source.shown_tools])
        self._preamble_as_sent = canonical.digest_as_spelled(spelling)
        self._history = PrefixHashes(self._source.messages, self._hasher, canonical.digest(style))
        self._key = TurnIndexKey(sent.session(request), self._history.opening)
        turn_index = store.turn_index(self._key) if self._history.has_replies else TurnIndex()
        self._turns = TurnMatcher(turn_index, self._history, self._preamble_digest)

    def result(self) -> PlannedPrompt:
        nearest = self._turns.nearest(lambda old: self._diff(old, self._preamble_after(old)).size)
        if nearest is None:
            return self._as_sent(None)
        is_ours = self._turns.follows_own_reply(nearest)
        if nearest.preamble != self._preamble_digest and not (is_ours and self._turns.is_continued(nearest)):
            return self._as_sent(None)
        plan = self._plan(nearest) if is_ours or self._is_unadapted(nearest) else None
        if not isinstance(plan, _SplicePlan):
            return self._as_sent(nearest, plan)
        reason = self._why_not_worth_it(plan)
        if reason:
            return self._as_sent(nearest, reason)
        return self._kept(plan)

    def _is_unadapted(self, turn_record: TurnRecord) -> bool:
        """Whether that turn was stored before its family had a template adapter, and holds only what was sent."""
        if not self._source.bound_template.template.adapter.renders_by_reply:
            return False
        earlier = self._store.tokens_at(turn_record)
        return earlier is not None and self._splicer.is_unadapted_rendering(earlier, turn_record.messages)

    def _preamble_after(self, old: Preamble) -> Preamble:
        """Return the request's preamble. Under `tools: []` it keeps the old tools, as `tool_choice: "none"` does."""
        return self._preamble if self._callable else replace_fields(self._preamble, tools=old.tools)

    def _diff(self, old: Preamble, new: Preamble) -> PreambleDiff:
        return PreambleDiff.between(old, new, self._source.effort, self._today)

    def _plan(self, nearest: TurnRecord) -> _SplicePlan | NotKept | None:
        """Plan from the nearest turn, or else from the last user message before it."""
        plan = self._plan_from(nearest)
        if plan is not None:
            return plan
        # A template that drops reasoning has rewritten the history since an earlier user message.
        messages = self._history.messages
        for earlier in self._turns.ancestors(nearest):
            if earlier.messages and messages[earlier.messages - 1].role == "user":
                return self._plan_from(earlier)
        return None

    def _plan_from(self, turn_record: TurnRecord) -> _SplicePlan | NotKept | None:
        """Plan to continue this turn's tokens. Returns the reason if that is refused, and None if it cannot be done."""
        old = self._preamble_of(turn_record)
        earlier = self._store.tokens_at(turn_record)
        if old is None or earlier is None:
            return None
        preamble = self._preamble_after(old)
        change = self._diff(old, preamble)
        if refusal := self._why_not_kept(change):
            return refusal
        needs_a_name = change.parts or turn_record.num_updates or preamble.tools != self._preamble.tools
        if needs_a_name and not self._request.session:
            return "the client did not name the session"
        was_safe = (turn_record.is_safe and self._keeps_order) or self._proves_safe(turn_record, earlier)
        if not was_safe and not (self._may_append and turn_record.num_updates):
            return "its earlier prompt differs from what the client sent"
        told = change if change.parts else None
        splice = self._splicer.splice(earlier, turn_record.messages, self._turns.reply_after(turn_record), told)
        if splice is None:
            return None
        return _SplicePlan(turn_record, preamble, told, splice, is_safe=was_safe and not change.why_unsafe())

    def _preamble_of(self, turn_record: TurnRecord) -> Preamble | None:
        known = self._turns.preamble_of(turn_record)
        return self._preamble if known is None and turn_record.preamble == self._preamble_digest else known

    def _why_not_kept(self, change: PreambleDiff) -> NotKept | None:
        """Return why the settings do not allow this change, if they do not."""
        if change.system.blocks_moved and not self._keeps_order:
            return "system text was rearranged"
        if self._callable.intersection(change.withdrawn_tools):  # it is deferred now
            return "a tool was changed"
        unsafe = None if self._may_append else change.why_unsafe()
        return unsafe or change.why_no_update()

    def _proves_safe(self, turn_record: TurnRecord, tokens: Tokens) -> bool:
        """Whether a turn's tokens hold a preamble as it was sent, and each update since tells of a safe change.

        The turn may have been stored under `append`, or by version 0.1.0.
        """
        preambles = []
        for each in (turn_record, *self._turns.ancestors(turn_record)):
            preamble = self._preamble_of(each)
            if preamble is None:
                return False
            preambles.append(preamble)
            if not each.num_updates:
                break
        else:
            return False
        rendered = self._tokenizer.decode(tokens[: max(turn_record.origin.prefixes, default=0)])
        if preambles[-1].system.strip() not in rendered:
            return False
        changes = [self._diff(old, new) for new, old in pairwise(preambles)]
        return not any(change.why_unsafe() or self._why_not_kept(change) for change in changes)

    def _why_not_worth_it(self, plan: _SplicePlan) -> NotKept | None:
        """Return why an allowed plan is not worth using, if it is not."""
        tokens = plan.splice.tokens
        if self._context - len(tokens) < self._room_wanted():
            return "the reply would have too little room"
        if plan.change is None and plan.preamble.tools == self._preamble.tools:
            return None
        if plan.change and plan.turn_record.num_updates >= MAX_UPDATES:
            return "notes have piled up"
        saving = self._to_compute(self._sent.tokens) - (self._to_compute(tokens) - plan.splice.num_update_tokens)
        min_saving = MIN_SAFE_SAVING if plan.is_safe else MIN_SAVING
        if saving < min_saving or plan.turn_record.position < MIN_SAVING:
            return "computing it again is cheap"
        if plan.splice.num_update_tokens > MAX_UPDATE_SHARE * saving:
            return "the change is large"
        return None

    def _room_wanted(self) -> float:
        """Return how many tokens of the context must stay free for the reply."""
        room_as_sent = self._context - len(self._sent.tokens)
        limit = self._request.max_tokens
        if limit and limit <= room_as_sent:
            return min(limit, AMPLE_ROOM)
        return min(_ROOM_SHARE * room_as_sent, AMPLE_ROOM) if room_as_sent > 0 else room_as_sent

    def _to_compute(self, tokens: Tokens) -> int:
        return len(tokens) - self._store.prefix_len(tokens)

    def _as_sent(self, nearest: TurnRecord | None, not_kept: NotKept | None = None) -> PlannedPrompt:
        pending_turn = self._pending_turn(self._sent, nearest, plan=None)
        return PlannedPrompt(self._sent, pending_turn, not_kept=not_kept, withdrawn=self._uncallable(nearest))

    def _kept(self, plan: _SplicePlan) -> PlannedPrompt:
        sent = self._sent
        splice = plan.splice
        if np.array_equal(splice.tokens, sent.tokens):
            return self._as_sent(plan.turn_record)
        origin = plan.turn_record.origin
        prompt = replace(
            sent,
            tokens=splice.tokens,
            generation_start=sent.generation_start + len(splice.tokens) - len(sent.tokens),
            text=splice.text,
            lineage=origin.lineage,
            prefixes=origin.prefixes,
            tools_end=origin.tools_end,
        )
        pending_turn = self._pending_turn(prompt, plan.turn_record, plan)
        return PlannedPrompt(prompt, pending_turn, self._report(plan), withdrawn=self._uncallable(plan.turn_record))

    def _withdrawn_since(self, turn_record: TurnRecord | None) -> list[str]:
        """List the tools that a named conversation once had, and that the request's preamble lacks."""
        if not (turn_record and self._request.session and self._turns.follows_own_reply(turn_record)):
            return []
        old = self._turns.preamble_of(turn_record) or self._preamble
        return sorted({*turn_record.withdrawn, *old.tools} - self._preamble.tools.keys())

    def _uncallable(self, turn_record: TurnRecord | None) -> frozenset[str]:
        """Return the tools whose calls the client must not get. It can answer any other with an error."""
        if self._callable and not self._may_append:
            return frozenset()
        return frozenset(self._withdrawn_since(turn_record)) - self._callable

    def _report(self, plan: _SplicePlan) -> Kept:
        """Describe the plan for `why`. Only this turn's changes count as saved: one recompute would mend the rest."""
        changed: list[Changed] = plan.change.parts if plan.change else []
        otherwise_reused = None
        if plan.turn_record.preamble_as_sent != self._preamble_as_sent:
            if plan.preamble.tools != self._preamble.tools:
                changed.append("tools")
            changed = changed or ["order"]
            otherwise_reused = self._store.prefix_len(self._sent.tokens)
        if plan.splice.reply_differs:
            changed.append("reply")
            if otherwise_reused is None:
                otherwise_reused = plan.turn_record.position
        return Kept(changed, plan.num_updates, plan.splice.update_message, otherwise_reused)

    def _pending_turn(self, prompt: Prompt, nearest: TurnRecord | None, plan: _SplicePlan | None) -> PendingTurn | None:
        """Build the record of this turn. With no plan, the prompt is as it was sent."""
        if not self._splicer.ends_with_generation_prompt:
            return None
        preamble = plan.preamble if plan else self._preamble
        digest = self._preamble_digest if preamble is self._preamble else _digest_of(preamble)
        count = len(self._history.messages)
        parent = nearest
        if nearest and nearest.messages == count:  # another try at the same turn
            parent = next(self._turns.ancestors(nearest), None)
        before = parent or nearest
        turn_record = TurnRecord(
            id=canonical.digest_as_spelled(digest.encode() + prompt.tokens[: prompt.generation_start].tobytes()),
            parent=parent.id if parent else "",
            first_step=self._history.up_to(parent.messages + 1) if parent else None,
            messages=count,
            history=self._history.up_to(count),
            preamble=digest,
            preamble_as_sent=self._preamble_as_sent,
            preamble_changed=before is not None and before.preamble != digest,
            num_updates=plan.num_updates if plan else 0,
            withdrawn=self._withdrawn_since(nearest),
            origin=PreambleInfo(prompt.lineage, prompt.prefixes, prompt.tools_end),
            position=prompt.generation_start,
            follows_own_reply=nearest is not None and self._turns.follows_own_reply(nearest),
            is_safe=plan.is_safe if plan else True,
        )
        return PendingTurn(self._key, preamble, turn_record, self._hasher, self._splicer)
