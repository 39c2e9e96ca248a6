"""`suffix` on /v1/completions: each family's prompt, and where the reply ends."""

import json
import queue
import time

import pytest
from tokenizers import Tokenizer as HfTokenizer
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from qmlxd.api.openai.completions import Completions
from qmlxd.core.errors import RequestError
from qmlxd.core.events import Done, Failed, merged
from qmlxd.prompt.renderer import PromptRenderer
from qmlxd.prompt.tokenizer import Tokenizer
from qmlxd.settings.settings import Settings
from tests.support import Local
from tests.support.replies import parrots
from tools.process import PATIENCE
from tools.synthetic import parrot_model

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
# As their vendors write them, with P for the prefix and S for the suffix. Then a token that ends the middle.
LAYOUTS = {
    "qwen": ("<|fim_prefix|> P <|fim_suffix|> S <|fim_middle|>", "<|file_sep|>"),
    "codegemma": ("<|fim_prefix|> P <|fim_suffix|> S <|fim_middle|>", "<|file_separator|>"),
    "starcoder": ("<fim_prefix> P <fim_suffix> S <fim_middle>", "<file_sep>"),
    "santacoder": ("<fim-prefix> P <fim-suffix> S <fim-middle>", "<fim-pad>"),
    "deepseek": ("<\uff5cfim▁begin\uff5c> P <\uff5cfim▁hole\uff5c> S <\uff5cfim▁end\uff5c>", "<|EOT|>"),
    "glm": ("<|code_prefix|> P <|code_suffix|> S <|code_middle|>", "<|user|>"),
    "codellama": ("▁<PRE> P ▁<SUF> S ▁<MID>", "▁<EOT>"),
    "seed-coder": ("<[fim-suffix]> S <[fim-prefix]> P <[fim-middle]>", "<[fim-suffix]>"),
    "codestral": ("[SUFFIX] S [PREFIX] P", "[MIDDLE]"),
}


def renderer_of(added, sentencepiece=False):
    """A tokenizer of single bytes, whose added tokens are not marked as special, as Qwen's and DeepSeek's are not."""
    if sentencepiece:
        vocabulary = ["<s>", "▁", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
        backend = HfTokenizer(models.BPE({text: n for n, text in enumerate(vocabulary)}, [], byte_fallback=True))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    else:
        backend = HfTokenizer(models.BPE({text: n for n, text in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
    backend.add_tokens(added)
    bos = {"bos_token": "<s>", "add_bos_token": True} if sentencepiece else {}
    output_format = parrots.bundle("qwen3").output_format
    tokenizer = Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend, **bos), output_format)
    return PromptRenderer(tokenizer, None, output_format, Settings())


def prompt_of(renderer, **body):
    return renderer.build(Completions(body, "test").request, 1000)


def pieces(renderer, **body):
    return renderer.tokenizer.hf_tokenizer.convert_ids_to_tokens(prompt_of(renderer, **body).tokens.tolist())


@pytest.mark.parametrize("family", LAYOUTS)
def test_each_family_gets_its_own_layout_and_markers_in_code_stay_text(family):
    layout, end = LAYOUTS[family]
    markers = [each for each in layout.split() if len(each) > 1]
    renderer = renderer_of([*markers, end, "<think>"])
    assert pieces(renderer, prompt="P", suffix="S") == layout.split()
    assert pieces(renderer, prompt="P", suffix="") == layout.replace(" S", "", 1).split()
    assert pieces(renderer, prompt="", suffix="S") == layout.replace(" P", "", 1).split()
    assert pieces(renderer, prompt="P", suffix=None) == ["P"]

    code = f"x = '{''.join(markers)}{end}'"
    for suffix in (code, ""):
        assert [each for each in pieces(renderer, prompt=code, suffix=suffix) if len(each) > 1] == markers
    prompt = prompt_of(renderer, prompt=code, suffix=code)
    assert renderer.tokenizer.decode(prompt.tokens).count(code) == 2
    assert set(renderer.tokenizer.hf_tokenizer.convert_ids_to_tokens(list(prompt.end_tokens))) == {*markers, end}


def test_sentencepiece_gets_its_bos_and_a_space_before_the_prefix_alone():
    renderer = renderer_of(["▁<PRE>", "▁<SUF>", "▁<MID>"], sentencepiece=True)
    assert pieces(renderer, prompt="a", suffix="b a") == ["<s>", "▁<PRE>", "▁", "a", "▁<SUF>", "b", "▁", "a", "▁<MID>"]


def test_a_prompt_that_its_client_has_formatted_stays_as_it_is_and_is_a_keystroke():
    renderer = renderer_of(QWEN)
    expected = LAYOUTS["qwen"][0].split()
    ids = renderer.tokenizer.hf_tokenizer.convert_tokens_to_ids(expected)
    for body in ({"prompt": "".join(expected)}, {"prompt": "".join(expected), "suffix": ""}):
        assert pieces(renderer, **body) == expected
        assert Completions(body, "test").request.is_keystroke
    assert pieces(renderer, prompt=ids, suffix="") == expected
    assert pieces(renderer, prompt=[ids[1]], suffix="S") == expected
    assert not Completions({"prompt": "P"}, "test").request.is_keystroke


def test_a_model_without_the_tokens_refuses_a_suffix_unless_it_is_empty():
    renderer = renderer_of(QWEN[:2])
    with pytest.raises(RequestError, match="no fill-in-the-middle tokens") as caught:
        prompt_of(renderer, prompt="P", suffix="S")
    assert (caught.value.status, caught.value.param) == (400, "suffix")
    assert pieces(renderer, prompt="P", suffix="") == ["P"]


@pytest.mark.parametrize("length", [1000, 10**7])
def test_a_suffix_counts_against_the_context(length):
    with pytest.raises(RequestError, match="too long"):
        prompt_of(renderer_of(QWEN), prompt="P", suffix="S" * length)


def test_the_middle_ends_at_a_special_token_or_a_stop_string(tmp_path):
    def complete(**fields):
        adapter = Completions({"prompt": "CUE_SUM", "temperature": 0, "max_tokens": 50} | fields, "test")
        batches = queue.Queue()
        local.served_model.submit(adapter.request, adapter.id, time.monotonic(), batches.put)
        events = []
        while not (events and isinstance(events[-1], Done | Failed)):
            events += batches.get(timeout=PATIENCE)
        chunks = [chunk for event in events for chunk in adapter.sse_events(event)][:-1]
        streamed = "".join(json.loads(chunk.removeprefix(b"data: "))["choices"][0]["text"] for chunk in chunks)
        (choice,) = adapter.full_response(merged(events))["choices"]
        assert (streamed, choice["finish_reason"]) == (choice["text"], "stop")
        return choice

    with Local(parrot_model.build_coder(tmp_path / "coder"), tmp_path / "cache") as local:
        assert complete()["text"] == "return a + b<|fim_pad|>more"
        choice = complete(suffix="\n", logprobs=1)
        assert choice["text"] == "return a + b"
        assert "".join(choice["logprobs"]["tokens"]) == "return a + b<|fim_pad|>"  # as with any EOS
        assert complete(suffix="", stop=" +")["text"] == "return a"
