"""Finds stop strings in a reply's text. Pure."""


class StopMatcher:
    """Finds stop strings, in the same way however the text is cut."""

    def __init__(self, strings: list[str]) -> None:
        self._strings = [string for string in strings if string]
        self._held = ""
        self.matched: str | None = None
        self.is_active = True  # while it is not, text passes unread

    def feed(self, text: str) -> str:
        """Add text, and return as much as can no longer be part of a stop string."""
        if self.matched is not None:
            return ""
        if not self.is_active:
            return text
        text = self._held + text
        found = [stop for stop in self._strings if stop in text]
        if found:
            self.matched = _first_to_end(found, text)
            self._held = ""
            return text[: text.index(self.matched)]
        safe = min((partial_marker_start(text, stop) for stop in self._strings), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Release the text that was held back."""
        held = self._held
        self._held = ""
        return held


def _first_to_end(stops: list[str], text: str) -> str:
    """Pick the stop string that ends first in the text, and the longest of those that end together."""
    longest_first = sorted(stops, key=len, reverse=True)
    return min(longest_first, key=lambda stop: text.index(stop) + len(stop))


def partial_marker_start(text: str, marker: str) -> int:
    """Find where the end of `text` begins to spell `marker`. Return the text's length if it does not."""
    at = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at
