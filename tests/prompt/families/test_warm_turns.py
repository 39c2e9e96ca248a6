"""A tool loop with each family's parrot model, counting the tokens that are computed."""

from datetime import datetime, timedelta

import pytest
from transformers.utils import chat_template_utils

from qmlxd.prompt.template import BoundTemplate
from tests.prompt.families.cases import EDIT, Case, assistant, each_case, tool
from tests.support import DATA, Local, distance, prose, system, user
from tests.support.replies import parrots
from tests.support.replies.family_replies import in_hermes

ON = {"tools": [EDIT], "enable_thinking": True}
RESTARTED = ("gpt-oss", "gemma4", "ministral-reasoning")  # the others' turns are only read back from disk
ORIGINS = ["vendor", "python"] if DATA else ["vendor", "small", "python"]  # one template for each family


def after(reply, messages, words="CUE_ANSWER", reasoning=True):
    """The conversation with a reply sent back, and then its calls' results or the user's next words."""
    message = reply.message if reasoning else reply.message | {"reasoning_content": None}
    results = [tool(call["id"], words) for call in message.get("tool_calls", [])]
    return [*messages, message, *(results or [user(words)])]


def num_repeated(earlier, reply):
    """Count the tokens of an earlier prompt and its reply that were not reused."""
    return earlier.prompt + earlier.generated - reply.cached


@each_case(origins=ORIGINS)
def test_a_turn_computes_only_what_the_client_added(case, tmp_path):
    model = case.model_folder()
    messages = [system("Rules."), user("CUE_CALL")]
    with Local(model, tmp_path / "cache") as local:
        call = parrots.FAMILIES[case.family]["replies"]["CUE_CALL"]
        called = local.ask(messages, prediction={"type": "content", "content": call}, **ON)  # in few passes
        answered = local.ask(messages := after(called, messages), **ON)
        assert (called.finish, answered.text) == ("tool_calls", "The file is edited.")
        assert num_repeated(called, answered) == 0

        local.settle()
        if case.family in RESTARTED:
            local.unload()
            local.load(model)
        asked_again = local.ask(messages := after(answered, messages), **ON)
        if case.family == "gpt-oss":  # an answer's last token comes back as another
            assert asked_again.cached == answered.job.prompt.generation_start
        else:
            assert num_repeated(answered, asked_again) == 0
        if case.family not in ("gpt-oss", "lfm2.5"):  # their templates spell a call otherwise than the model
            assert asked_again.job.prompt.tokens.tolist() == case.prompt(messages, **ON).tokens.tolist()

        # The model must not see reasoning that the client has dropped, so that reply alone is computed again.
        bare = local.ask(after(asked_again, messages, "On.", reasoning=False), max_tokens=1, **ON)
        assert bare.cached >= asked_again.job.prompt.generation_start
        assert "That worked." not in local.served_model.frontend.renderer.tokenizer.decode(
            bare.job.prompt.tokens[asked_again.job.prompt.generation_start :]
        )


@each_case("gemma4", origins=ORIGINS)
def test_with_thinking_off_a_reply_is_not_computed_again(case, tmp_path):
    model = case.model_folder({"CUE_ANSWER": "Edited.<turn|>"})
    messages = [user("CUE_ANSWER")]
    with Local(model, tmp_path / "cache") as local:
        first = local.ask(messages, enable_thinking=False)
        second = local.ask(messages := after(first, messages), enable_thinking=False)
    assert num_repeated(first, second) == 0
    with Local(model, tmp_path / "cold") as local:
        assert distance(second, local.ask(messages, enable_thinking=False)) < 1e-2


@each_case("qwen3", origins=ORIGINS)
def test_a_call_stays_warm_though_the_template_drops_its_empty_think_block(case, tmp_path):
    model = case.model_folder({"CUE_CALL": in_hermes([("edit", {"path": "a"})]) + "<|im_end|>"})
    off = ON | {"enable_thinking": False}
    messages = [user("CUE_CALL")]
    with Local(model, tmp_path / "cache") as local:
        earlier = local.ask(messages, **off)
        for _ in range(2):
            reply = local.ask(messages := after(earlier, messages, "CUE_CALL"), **off)
            assert (reply.finish, num_repeated(earlier, reply)) == ("tool_calls", 0)
            earlier = reply


def test_a_conversation_that_was_cached_before_its_family_had_an_adapter_stays_warm(tmp_path, monkeypatch):
    messages = [user("Hello."), assistant(prose(40)), user("CUE_ANSWER")]
    with Local(Case("gemma4", "small").model_folder(), tmp_path / "cache") as local:
        with monkeypatch.context() as patched:
            patched.setattr(BoundTemplate, "text", BoundTemplate.unadapted_text)
            old = local.ask(messages, max_tokens=1)
        new = local.ask([*messages, assistant("Not ours."), user("On.")], max_tokens=1)
    assert new.cached >= old.job.prompt.generation_start


@pytest.mark.parametrize("session", ["named", None])
def test_a_templates_own_date_is_updated_in_place_or_named_as_the_miss(session, tmp_path, monkeypatch):
    class Yesterday(datetime):
        @classmethod
        def now(cls):
            return datetime.now() - timedelta(days=1)

    monkeypatch.setattr("qmlxd.prompt.continuation.planner.MIN_SAVING", 200)
    messages = [system(prose(400)), user("CUE_ANSWER")]
    with Local(Case("gpt-oss", "small").model_folder(), tmp_path / "cache") as local:
        with monkeypatch.context() as patched:
            patched.setattr(chat_template_utils, "datetime", Yesterday)
            first = local.ask(messages, session)
        second = local.ask(after(first, messages), session, max_tokens=1)
    if session:
        assert second.cached == first.job.prompt.generation_start
        assert "Current date" in second.progress.kept.note
    else:
        assert second.progress.not_kept == "the client did not name the session"
