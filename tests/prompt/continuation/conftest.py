import pytest

from qmlxd.prompt.continuation import planner
from tests.support import prose, scripted
from tools import scripted_model
from tools.process import Daemon

BODY = [f" w{n:03}" for n in range(60)]
SCRIPTS = scripted_model.SCRIPTS | {
    "CUE_WRITE": (
        ["Write it", " down."],
        [
            "<tool_call>", "\n<function=write>\n<parameter=path>\nout.txt\n</parameter>\n<parameter=text>\nw",
            *BODY, "\n</parameter>\n</function>\n", "</tool_call>",
        ],
    ),
    "CUE_LINE": (["A line", " has come."], ["I see", " the new line."]),
    "CUE_TOOL": (["A tool", " has come."], ["I see", " the new tool."]),
}  # fmt: skip
del SCRIPTS["CUE_LONG"]
RULES = "\n\n".join(prose(100, seed) for seed in range(3))


@pytest.fixture
def short_bounds(monkeypatch):
    """Give conversations of a few hundred tokens the update messages that long ones get."""
    monkeypatch.setattr(planner, "MIN_SAVING", 500)


def build(folder, odd_cuts=False, template=None):
    scripted.build(folder, SCRIPTS, odd_cuts=odd_cuts)
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return build(tmp_path_factory.mktemp("continuing"))


@pytest.fixture(scope="module")
def daemon(model, tmp_path_factory):
    """The other tests' has another model."""
    with Daemon(model, tmp_path_factory.mktemp("home")) as it:
        yield it


@pytest.fixture(scope="session")
def odd_model(tmp_path_factory):
    """Its replies tokenise otherwise than they were sampled."""
    return build(tmp_path_factory.mktemp("odd-cuts"), odd_cuts=True)
