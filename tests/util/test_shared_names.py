"""In a cache folder that holds other things too, the user's files with our names keep their bytes."""

import json

import pytest

from qmlxd.core.errors import UserError
from qmlxd.daemon.models.profile_cache import ProfileCache
from qmlxd.models.fingerprint import fingerprints
from qmlxd.store.admin.session_settings import SessionSettings
from tests.support import Local, user

THEIRS = [
    '{"rent": {"may": 1200}}',
    "[0.25, 0.75]",
    '\ufeff{\r\n  "bias": "low"\r\n}\r\n',
    '// by month\n{"may": 1200,}',
    '{"may": 1200}\n{"june": 1250}\n',
    '{}\n{"june": 1250}\n',
    '{"unit": "1,000,000 tokens", "price": 3}',
    '{"todo":{"priority":1}}',
]


@pytest.mark.parametrize("text", THEIRS)
def test_a_daemon_serves_beside_them_and_replaces_none(model, tmp_path, text):
    files = [tmp_path / "shared" / name for name in ("weights.json", "costs.json", "sessions.json")]
    files.append(tmp_path / "shared/weights.tmp")
    files[0].parent.mkdir()
    for file in files:
        file.write_bytes(text.encode())
    with Local(model, tmp_path / "shared") as local:
        assert local.ask([user("CUE_HELLO")]).text
        served = local.served_model
        ProfileCache(files[1], "weights", served.model_info)._write(served.jobs.latency_profile)
    with pytest.raises(UserError, match=r"sessions\.json"):
        SessionSettings(tmp_path / "shared").change("one", pinned=True)
    assert [file.read_bytes() for file in files] == [text.encode()] * len(files)


@pytest.mark.parametrize("text", ["", "\0\0\0", '{"/models/con', "{}", '{"/gone": "635 17987 17987 3990123 96e6"}'])
def test_our_own_is_replaced_when_it_is_damaged_or_a_releases(model, tmp_path, text):
    file = tmp_path / "weights.json"
    file.write_text(text)
    fingerprints(model, file)
    assert str((model / "config.json").resolve()) in json.loads(file.read_text())
