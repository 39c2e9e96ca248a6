"""Each family's parrot model, and its tokenizer alone. Each is built once in a process, so do not change one."""

import tempfile
from functools import cache
from pathlib import Path

from qmlxd.engine.loading.tokenizer import load_tokenizer_bundle
from tests.support import DATA
from tools.synthetic import parrot_model
from tools.synthetic.parrot_model import FAMILIES

__all__ = ["FAMILIES"]

_ROOT = tempfile.TemporaryDirectory(prefix="parrots-")


def template_of(name):
    """The vendor's template if QMLXD_TEST_DATA has it, or else a bare one."""
    family = FAMILIES[name]
    return (DATA / "templates" / family["template"]).read_text() if DATA else parrot_model.sketch_template(family)


@cache
def tokenizer_folder(name, template=None):
    """A model's folder with no weights."""
    folder = Path(tempfile.mkdtemp(dir=_ROOT.name))
    family = FAMILIES[name]
    parrot_model.write_tokenizer(folder, family, list(family["replies"]), template or template_of(name))
    return folder


@cache
def bundle(name, template=None):
    return load_tokenizer_bundle(tokenizer_folder(name, template))


def model_folder(name, replies=None, template=None):
    """A model that says `replies`, by cue. The default is CUE_CALL and CUE_ANSWER."""
    return _model_folder(name, tuple((replies or FAMILIES[name]["replies"]).items()), template or template_of(name))


@cache
def _model_folder(name, replies, template):
    folder = Path(tempfile.mkdtemp(dir=_ROOT.name))
    parrot_model.build(folder, FAMILIES[name], dict(replies), template)
    return folder
