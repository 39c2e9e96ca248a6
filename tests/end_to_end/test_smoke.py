"""The tool loop of `tools.smoke`, which a Mac runs on a real model."""

import shutil

import pytest

from tools import scripted_model, smoke
from tools.process import Daemon

NEVER_CALLS = {"CUE_READ": (["No."], ["I would", " rather not"]), "CUE_DONE": (["Hm."], ["Bananas", " again"])}


@pytest.fixture(autouse=True)
def short_texts(monkeypatch):
    """The tool's own are sized for a GPU's chunk. These pass a CPU's, and what a warm turn may compute again."""
    lines = smoke.lines
    monkeypatch.setattr(smoke, "lines", lambda subject, count: lines(subject, 15))


class Forgetful(Daemon):
    def stop(self, *arguments):
        status = super().stop(*arguments)
        shutil.rmtree(self.cache)
        return status


def test_a_model_that_answers_oddly_passes(tmp_path, capsys):
    scripted_model.build(tmp_path / "model", scripted_model.TEMPLATE, NEVER_CALLS, True, scripted_model.SMALL)
    with Daemon(tmp_path / "model", tmp_path / "home") as daemon:
        smoke.converse(daemon)
    assert "First call, only when required" in capsys.readouterr().out


def test_a_cold_turn_after_the_restart_fails(model, tmp_path):
    with Forgetful(model, tmp_path) as daemon, pytest.raises(smoke.SmokeError, match="cold: 0 of the last"):
        smoke.converse(daemon)
