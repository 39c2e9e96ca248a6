"""No field of the installed SDKs' request types is passed over in silence."""

from typing import Literal

from typing_extensions import TypedDict

from qmlxd.api.openai import chat
from qmlxd.api.openai.chat import Chat
from tools.checks import sdk_fields


def test_every_field_is_honoured_refused_or_listed(capsys):
    assert sdk_fields.main() == 0, capsys.readouterr().out


def test_the_check_finds_a_new_field_and_one_that_is_no_longer_refused(monkeypatch):
    class Mood(TypedDict):
        role: Literal["user"]
        content: str
        mood: str

    class Newer(TypedDict):
        messages: list[Mood]
        temperature: float
        n: int
        creativity: int

    body, _ = sdk_fields.ROUTES[Chat]
    assert sdk_fields.Prober(Chat, body).passed_over([Newer]) == ["creativity", "messages<user>.mood"]
    monkeypatch.delitem(chat._REFUSED, "n")
    assert "n" in sdk_fields.Prober(Chat, body).passed_over([Newer])
