"""Failures whose message is written for the user."""


class UserError(Exception):
    """Something that the operator must fix. It is shown as one line, with no traceback."""


class TransientError(UserError):
    """A failure to start that may pass by itself, such as a network that is not up yet."""


class RequestError(Exception):
    """A request that is refused or cannot be finished. Each protocol gives it its own shape."""

    def __init__(self, message: str, *, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.code = code
        self.param = param


def refuse(field: str, why: str) -> RequestError:
    """Build the error for a field that would change the result and that we cannot honour."""
    return RequestError(f"`{field}` is not supported: {why}", code="unsupported_parameter", param=field)


def too_long(tokens: int, most: int) -> RequestError:
    """Build the overflow error, in the words by which agent clients know it."""
    return RequestError(f"prompt is too long: {tokens} tokens > {most} maximum", code="context_length_exceeded")


def one_line(error: BaseException) -> str:
    """Shorten an error's message to one line."""
    return " ".join(str(error).split())[:400] or type(error).__name__


def with_network_advice(reason: str) -> str:
    """Add the likely cause to macOS's "No route to host", which Python and MLX both give by its number."""
    if "[Errno 65]" not in reason and "(error: 65)" not in reason:
        return reason
    return (
        f"{reason}. If that host is up, macOS may be blocking a program under launchd or tmux: "
        "allow Python in System Settings, Privacy & Security, Local Network"
    )


def printable(value: object) -> str:
    """Spell out control characters, so that the text is safe on a terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(value))
