"""Takes the benchmark's measurements. Each method is one step, and `run.py` chooses which to take.

Requests are greedy, with thinking off. `workload.py` has their sizes.

- Prefill and decode: one cold prompt at each context. Its reply is generated again without drafts.
- Warm turn: the first token of a turn that adds about 32 tokens; the median of three.
- Switch: the same after another conversation's turn, so that the daemon restores from files. One more is timed once the
  system has dropped those files from memory, and is absent if it kept them.
- Drafts: a file is rewritten with one name changed, with and without them. That is their best case.
- Streams: see `streams.py`. Times include the first token.
- Agents: three take turns at once. A turn adds a sixteenth of the context, from 32 to 1,000 tokens.
- Peak memory: MLX's arrays against the plan, both without the buffer pool and the write queue. In a cluster, rank 0's.
"""

import time
from concurrent.futures import as_completed
from statistics import median

from qmlxd.ctl.bench import streams, workload
from qmlxd.ctl.bench.chat import Reply, thread_pool
from qmlxd.ctl.bench.estimate import Speeds
from qmlxd.ctl.bench.report import AgentsResult, ContextResult, EditResult, RestoreCheck, StreamsResult, TurnResult
from qmlxd.ctl.bench.servers import Daemon, Server
from qmlxd.ctl.bench.workload import NUM_AGENTS, NUM_SAMPLES, TURN_REPLY_TOKENS, TURN_TOKENS, BenchConversation, Mode

_PROBE_TOKENS = 200
_PROBE_REPLY_TOKENS = 8
_USUAL_TOKEN_CHARACTERS = 3.5  # until the server has counted some
_PAUSE_SECONDS = 0.2  # before a timed turn, as for a quick tool: any server may still be storing the last one
_MISS_SHARE = 0.7  # of the cold time. A turn that takes longer is planned for as a miss


class Steps:
    """Measures one server. `calibrate` comes first."""

    def __init__(self, server: Server, mode: Mode) -> None:
        self.num_short_replies = 0
        self.longest_context = 0
        self._measured: list[Speeds] = []  # the shortest context first
        self._chat = server.chat
        self._daemon = server.daemon
        self._mode = mode
        self._can_compare_drafts = bool(server.daemon and server.daemon.model.drafts)
        self._token_characters = _USUAL_TOKEN_CHARACTERS
        self._num_template_tokens = 0  # of a prompt with no code

    def speeds_for(self, context: int) -> Speeds:
        """Return the speeds at the shortest measured context that is as long as this, or else at the longest."""
        return next((speeds for speeds in self._measured if speeds.context >= context), self._measured[-1])

    def calibrate(self) -> None:
        """Warm the server up, and learn its speeds and the length of its tokens."""
        conversation = BenchConversation(seed=0)
        conversation.ask_for_review(0)
        self._num_template_tokens = self._chat.first_chat(conversation.messages, _PROBE_REPLY_TOKENS).prompt_tokens or 0
        _, reply = self._begin_conversation(_PROBE_TOKENS, _PROBE_REPLY_TOKENS)
        decode_token_seconds = _token_seconds(reply, _PROBE_REPLY_TOKENS)
        self._measured.append(Speeds(_PROBE_TOKENS, reply.ttft / _PROBE_TOKENS, decode_token_seconds))

    def context(self, result: ContextResult) -> None:
        """Prefill a new conversation, decode, and take turns in it. `result` gains each figure as it comes."""
        max_tokens = self._mode.reply_tokens
        conversation, cold = self._begin_conversation(result.context, max_tokens)
        result.prompt_tokens = cold.prompt_tokens
        result.cold_first_token_seconds = cold.ttft
        if num_computed := cold.computed_tokens or cold.prompt_tokens:
            result.prefill_tokens_per_second = num_computed / cold.ttft
        result.decode_tokens_per_second = cold.decode_speed
        last = cold
        if self._can_compare_drafts:
            last = self._send(conversation, max_tokens, drafts=False)
            result.plain_decode_tokens_per_second = last.decode_speed
        conversation.messages.append(last.message)

        result.warm_turn = _median_turn([self._turn(conversation) for _ in range(NUM_SAMPLES)])
        if not result.switch_skipped:
            result.switch = _median_turn([self._switch(conversation) for _ in range(NUM_SAMPLES)])
            if self._daemon:
                result.cold_switch = self._switch(conversation, evict_pages=True)

        speeds = self._measured[-1].at(result.context, cold.ttft, _token_seconds(last, max_tokens))
        turn_seconds = (result.switch or result.warm_turn).first_token_seconds
        speeds.turn_seconds = turn_seconds + _PAUSE_SECONDS
        speeds.misses_turns = turn_seconds > _MISS_SHARE * cold.ttft
        self._measured.append(speeds)

    def edit(self) -> EditResult:
        """Have a file rewritten with a small change, which is where drafts gain most."""
        max_tokens = self._mode.edit_tokens
        conversation = BenchConversation(seed=1)
        conversation.ask_for_edit(1.5 * max_tokens * self._token_characters)
        speed = self._send(conversation, max_tokens).decode_speed
        plain = self._send(conversation, max_tokens, drafts=False).decode_speed if self._can_compare_drafts else None
        return EditResult(None, speed, plain, speed / plain if speed and plain else None)

    def streams(self, size: streams.Size) -> StreamsResult:
        """Time the same replies with more and more at once. The daemon's limit follows, for these requests alone."""

        def send(conversation: BenchConversation, num_streams: int) -> Reply:
            return self._send(conversation, size.reply_tokens, **self._limit(num_streams))

        conversations = [BenchConversation(10 + number) for number in range(streams.NUM_CONVERSATIONS)]
        for conversation in conversations:
            conversation.ask_for_review(self._characters(size.context - self._num_template_tokens))
            self._send(conversation, 1)
        time.sleep(_PAUSE_SECONDS)
        rates = [streams.measure(self._chat, conversations, num_streams, send) for num_streams in streams.NUM_STREAMS]
        return StreamsResult(
            size.context, size.reply_tokens, None, rates, streams.recommend(rates) if self._daemon else None
        )

    def agents(self, context: int) -> AgentsResult:
        """Give each agent its context, of which a quarter is their common system text. Then time their turns."""
        num_shared = context // 4
        system_text = (
            f"{workload.new_system_text()}\n{BenchConversation(seed=2).take_code(self._characters(num_shared))}"
        )
        conversations = [BenchConversation(3 + number, system_text) for number in range(NUM_AGENTS)]
        for conversation in conversations:
            conversation.ask_for_review(self._characters(context - num_shared - self._num_template_tokens))
            conversation.messages.append(self._send(conversation, TURN_REPLY_TOKENS).message)
        time.sleep(_PAUSE_SECONDS)
        started = time.perf_counter()
        replies = self._work_at_once(conversations, workload.agent_turn_tokens(context))
        return AgentsResult(
            context=context,
            turns=len(replies),
            wall_seconds=time.perf_counter() - started,
            median_first_token_seconds=median(reply.ttft for reply in replies),
            slowest_first_token_seconds=max(reply.ttft for reply in replies),
            prompt_tokens=_total([reply.prompt_tokens for reply in replies]),
            computed_tokens=_total([reply.computed_tokens for reply in replies]),
            generated_tokens=_total([reply.generated_tokens for reply in replies]),
        )

    def _work_at_once(self, conversations: list[BenchConversation], num_turn_tokens: int) -> list[Reply]:
        def work(conversation: BenchConversation) -> list[Reply]:
            turns = range(self._mode.num_agent_turns)
            return [self._follow_up(conversation, num_turn_tokens, self._mode.agent_reply_tokens) for _ in turns]

        with thread_pool(self._chat, len(conversations)) as pool:
            agents = [pool.submit(work, conversation) for conversation in conversations]
            return [reply for agent in as_completed(agents) for reply in agent.result()]

    def _begin_conversation(self, context: int, max_tokens: int) -> tuple[BenchConversation, Reply]:
        conversation = BenchConversation(seed=0)
        length = conversation.ask_for_review(self._characters(context - self._num_template_tokens))
        reply = self._send(conversation, max_tokens)
        num_code_tokens = (reply.prompt_tokens or 0) - self._num_template_tokens
        if length and num_code_tokens > 0:
            self._token_characters = length / num_code_tokens
        return conversation, reply

    def _turn(self, conversation: BenchConversation, **more: object) -> TurnResult:
        time.sleep(_PAUSE_SECONDS)
        reply = self._follow_up(conversation, TURN_TOKENS, TURN_REPLY_TOKENS, **more)
        return TurnResult(reply.ttft, reply.computed_tokens)

    def _switch(self, conversation: BenchConversation, evict_pages: bool = False) -> TurnResult:
        """Take a turn after another conversation's. The daemon then holds none of it but in files."""
        other = BenchConversation(seed=0)
        other.ask_for_review(0)
        one_cache = self._limit(1)  # at a higher limit, the conversation would stay in memory
        self._send(other, 1, **one_cache)
        share = self._daemon.call("flush", evict_pages=evict_pages)["page_cache_share"] if self._daemon else None
        turn = self._turn(conversation, **one_cache)
        turn.page_cache_share = share
        return turn

    def _limit(self, max_num_seqs: int) -> dict[str, int]:
        """The field that gives one request a `max_num_seqs` of its own, which only the daemon takes."""
        return {"max_num_seqs": max_num_seqs} if self._daemon else {}

    def _follow_up(self, conversation: BenchConversation, num_tokens: int, max_tokens: int, **more: object) -> Reply:
        conversation.ask_follow_up(self._characters(num_tokens))
        reply = self._send(conversation, max_tokens, **more)
        conversation.messages.append(reply.message)
        return reply

    def _send(self, conversation: BenchConversation, max_tokens: int, **more: object) -> Reply:
        reply = self._chat.chat(conversation.messages, max_tokens, **more)
        self.longest_context = max(self.longest_context, (reply.prompt_tokens or 0) + max_tokens)
        if reply.generated_tokens and reply.generated_tokens < max_tokens:
            self.num_short_replies += 1
        return reply

    def _characters(self, num_tokens: int) -> float:
        return num_tokens * self._token_characters


def check_restore(daemon: Daemon, seconds: float | None) -> RestoreCheck:
    """Run the check of `qmlxctl doctor --check-restore`."""
    answer = daemon.call("check", seconds)
    if "failure" in answer:
        return RestoreCheck("failed")
    check = RestoreCheck("exact", largest_difference=answer["largest_difference"])
    if not answer["equal"]:
        check.result = "quantized" if answer["quantizes_kv"] else "differs"
    if answer["drafts"]:
        check.drafts_within_rounding = answer["drafts"]["within_rounding"]
    return check


def _token_seconds(reply: Reply, max_tokens: int) -> float:
    return (reply.seconds - reply.ttft) / max((reply.generated_tokens or max_tokens) - 1, 1)


def _median_turn(turns: list[TurnResult]) -> TurnResult:
    return sorted(turns, key=lambda turn: turn.first_token_seconds)[len(turns) // 2]


def _total(counts: list[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if len(known) == len(counts) else None
