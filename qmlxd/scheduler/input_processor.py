"""Turns a request into a job. This renders and tokenises, so it runs on the threads that prepare requests."""

import secrets
from collections.abc import Iterable

import structlog

from qmlxd.core.errors import RequestError, refuse
from qmlxd.core.monitoring.progress import Progress
from qmlxd.core.request import Request, Sampling
from qmlxd.core.tokens import NO_TOKENS, PRIVATE, Tokens
from qmlxd.engine.protocol import ModelInfo
from qmlxd.prompt import closing_note, title
from qmlxd.prompt.continuation import planner
from qmlxd.prompt.documents import DocumentEnd, document_ends
from qmlxd.prompt.images import processor
from qmlxd.prompt.prompt import Prompt
from qmlxd.prompt.renderer import PromptRenderer, within
from qmlxd.reply.answer_logprobs import AnswerLogprobs
from qmlxd.reply.grammar.constraint import constraint_of, has_call_grammar
from qmlxd.reply.grammar.matcher import Grammar, GrammarCompiler
from qmlxd.reply.grammar.strict import StrictCalls
from qmlxd.reply.parser import StreamParser
from qmlxd.reply.processor import OutputProcessor, SpecialTokens
from qmlxd.scheduler.cache import placement
from qmlxd.scheduler.grammar_process import write_safely
from qmlxd.scheduler.job import CacheSalt, Emit, Job

log = structlog.get_logger()
MAX_PREDICTION_CHARACTERS = 500_000  # the rest makes no drafts


class InputProcessor:
    """Validates a request, and builds its prompt, grammar, sampling settings and output processor."""

    def __init__(
        self,
        model_info: ModelInfo,
        renderer: PromptRenderer,
        special_tokens: SpecialTokens,
        grammars: GrammarCompiler,
        model_defaults: Sampling,
        store: planner.TurnLookup,
        loop_guard: bool,
    ) -> None:
        self._renderer = renderer
        self._model_info = model_info
        self._max_context = model_info.plan.context
        self._vocab_size = model_info.vocab_size
        self._output_format = renderer.output_format
        self._special_tokens = special_tokens
        self._grammars = grammars
        self._model_defaults = model_defaults
        self._store = store
        self._loop_guard = loop_guard

    def count_tokens(self, request: Request, limit: int) -> int:
        return len(self._prompt(request, limit).prompt.tokens)

    def make_job(self, request: Request, request_id: str, arrived: float, emit: Emit) -> Job:
        """Build a job that is ready to be queued. Raises RequestError."""
        self._check_token_ids("logit_bias", request.sampling.logit_bias or {})
        if isinstance(request.raw, list):
            self._check_token_ids("prompt", request.raw)
        planned = self._prompt(request, self._max_context)
        prompt = planned.prompt
        reply = self._output_processor(request, prompt, self._grammar(request, request_id), planned.withdrawn)
        session = prompt.session(request)
        progress = Progress(
            id=request_id,
            session=session,
            prompt_tokens=len(prompt.tokens),
            tail_tokens=len(prompt.tokens) - prompt.generation_start,
            max_tokens=reply.max_tokens,
            arrived=arrived,
            model=request.model,
            client=request.client,
            lineage=prompt.lineage,
            is_benchmark=request.benchmark is not None,
            cached_on_arrival=self._store.prefix_len(prompt.tokens),
            kept=planned.kept,
            not_kept=planned.not_kept,
        )
        sampling = request.sampling.over(request.defaults.sampling).over(self._model_defaults)
        if sampling.seed is None:
            sampling = Sampling(seed=secrets.randbits(63)).over(sampling)
        return Job(
            progress=progress,
            prompt=prompt,
            reply=reply,
            sampling=sampling,
            logprobs=request.logprobs,
            emit=emit,
            may_draft=request.benchmark is None or request.benchmark.drafts,
            answer_logprobs=AnswerLogprobs(self._output_format.eos) if request.answer_logprobs_only else None,
            prediction=self._prediction(request),
            first_words=self._first_words(planned, progress.cached_on_arrival),
            has_prediction=request.prediction is not None,
            cache_salt=self._cache_salt(prompt),
            pending_turn=None if request.prewarm else planned.pending_turn,
            documents=self._documents(prompt, progress.cached_on_arrival),
            images=processor.place(prompt.images, prompt.tokens),
        )

    def _prompt(self, request: Request, limit: int) -> planner.PlannedPrompt:
        """Render the prompt, splice it onto its conversation's last where that is allowed, and add its closing note."""
        sent = self._renderer.build_roughly_within(request, limit)
        if request.must_continue and not sent.continued and sent.messages and sent.messages[-1].role == "assistant":
            raise refuse("continue_final_message", "a message that holds only reasoning cannot be continued")
        try:
            result = planner.splice_previous(request, sent, self._renderer, self._store, self._max_context)
        except Exception:  # the cache can fail, and a request cannot fail because of it
            log.exception("could not go on from the last prompt; it is rendered as sent")
            result = planner.PlannedPrompt(sent)
        within(limit, result.prompt)
        note = closing_note.text_for(request, has_call_grammar(self._output_format))
        return closing_note.add(note, sent, result, self._renderer.tokenizer, self._max_context)

    def _documents(self, prompt: Prompt, num_cached: int) -> list[DocumentEnd]:
        """Find the ends of documents that lie far enough past the cached prefix to deserve a state."""
        sizes = self._model_info.sizes
        after = num_cached + placement.min_document_tokens(sizes.interval)
        if not sizes.state or prompt.generation_start < after:
            return []
        return document_ends(prompt, self._renderer.tokenizer, after)

    def _prediction(self, request: Request) -> Tokens:
        if not (request.prediction and self._model_info.can_draft):
            return NO_TOKENS
        return self._renderer.tokenizer.encode(request.prediction[:MAX_PREDICTION_CHARACTERS])

    def _first_words(self, planned: planner.PlannedPrompt, num_cached: int) -> tuple[int, int] | None:
        """Locate the words that `qmlxctl sessions` shows, or return None to leave those of an earlier turn.

        A later turn that is mostly cached leaves them, unless no turn before it is recorded.
        """
        if planned.kept:
            return None
        prompt = planned.prompt
        has_replies = any(message.role == "assistant" for message in prompt.messages)
        is_first_recorded = planned.pending_turn is not None and not planned.pending_turn.turn_record.parent
        if has_replies and num_cached > len(prompt.tokens) // 2 and not is_first_recorded:
            return None
        return title.first_words(prompt, self._renderer.tokenizer)

    def _cache_salt(self, prompt: Prompt) -> CacheSalt | None:
        windowed_from = self._model_info.windowed_from
        if windowed_from is None:
            return None
        return CacheSalt(max(windowed_from, len(prompt.tokens)), PRIVATE + secrets.randbelow(PRIVATE))

    def _check_token_ids(self, field: str, tokens: Iterable[int]) -> None:
        last = self._vocab_size - 1
        for token in tokens:
            if not 0 <= token <= last:
                raise RequestError(f"`{field}` holds token {token}; this model's run from 0 to {last}", param=field)

    def _grammar(self, request: Request, request_id: str) -> Grammar | None:
        """Compile the request's constraint, if it has one. A free answer is served even if that fails."""
        constraint = constraint_of(request, self._output_format)
        if not constraint:
            return None
        try:
            lark = write_safely(constraint)
            grammar = self._grammars.compile(lark, drafts=self._model_info.can_draft)
        except RequestError as error:
            if request.constrained:
                raise
            # The model may never call a strict tool, and a call that it does make is still checked at its end.
            log.warning("strict tools have no grammar", id=request_id, reason=error.message)
            return None
        if lark.unenforced:
            log.warning("parts of a schema are left unenforced", id=request_id, keywords=lark.unenforced[:20])
        return grammar

    def _output_processor(
        self, request: Request, prompt: Prompt, grammar: Grammar | None, withdrawn: frozenset[str]
    ) -> OutputProcessor:
        strict_calls = None
        if grammar and not request.constrained:
            strict_calls = StrictCalls(grammar, self._output_format)
            grammar = None
        choice = request.tool_choice
        may_call = choice.mode == "required" or (choice.mode == "auto" and self._output_format.has_calls)
        parser = StreamParser(
            self._output_format,
            request.tools if may_call else [],
            request.stop,
            in_reasoning=prompt.in_reasoning,
            may_think=prompt.may_think,
            continued=prompt.continued,
            raw=request.raw is not None,
            one_call=not choice.parallel,
            constrained=grammar is not None,
        )
        num_free = self._max_context - len(prompt.tokens)
        limit = 0 if request.prewarm else max(min(request.max_tokens or num_free, num_free), 1)
        budget = 0 if prompt.thinking_off else request.thinking.budget  # some templates cannot turn it off
        no_calls = choice.mode == "none" or bool(withdrawn and not request.tools)
        return OutputProcessor(
            self._special_tokens.ending_at(prompt.end_tokens),
            parser,
            limit,
            grammar,
            budget,
            no_calls,
            withdrawn.union(request.withdrawn_tools),
            strict_calls=strict_calls,
            loop_guard=self._loop_guard and request.raw is None,
            allowed_tools=frozenset(choice.names),
            min_tokens=request.min_tokens,
            ignore_eos=request.ignore_eos,
        )
