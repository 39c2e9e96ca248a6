"""The fill-in-the-middle (FIM) formats, by which a model writes what belongs between a prefix and a suffix. Pure.

A model's format is the first whose markers are all among its tokenizer's added tokens.
"""

from collections.abc import Container
from typing import NamedTuple


class FimFormat(NamedTuple):
    """The markers that stand before the prefix, before the suffix, and before the reply."""

    prefix: str
    suffix: str
    middle: str = ""
    suffix_first: bool = False
    ends: tuple[str, ...] = ()  # tokens that end the middle, though a tokenizer may not mark them as special

    @property
    def markers(self) -> list[str]:
        """The markers, in the prompt's order."""
        first, second = (self.suffix, self.prefix) if self.suffix_first else (self.prefix, self.suffix)
        return [first, second, self.middle] if self.middle else [first, second]


FORMATS = (
    FimFormat("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    FimFormat("<fim_prefix>", "<fim_suffix>", "<fim_middle>", ends=("<fim_pad>", "<file_sep>")),  # StarCoder, Granite 3
    FimFormat("<fim-prefix>", "<fim-suffix>", "<fim-middle>", ends=("<fim-pad>",)),  # SantaCoder
    FimFormat("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek
    FimFormat("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    FimFormat("▁<PRE>", "▁<SUF>", "▁<MID>", ends=("▁<EOT>",)),  # Code Llama
    FimFormat("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", suffix_first=True),  # Seed-Coder
    FimFormat("[PREFIX]", "[SUFFIX]", suffix_first=True, ends=("[MIDDLE]",)),  # Codestral
)


def format_of(added_tokens: Container[str]) -> FimFormat | None:
    return next((each for each in FORMATS if all(marker in added_tokens for marker in each.markers)), None)


def is_formatted(prompt: str) -> bool:
    """Whether a client has put the markers into its prompt itself, as editors do that send no `suffix`."""
    for each in FORMATS:
        is_framed = prompt.endswith(each.middle) if each.middle else prompt.startswith(each.markers[0])
        if is_framed and all(marker in prompt for marker in each.markers):
            return True
    return False
