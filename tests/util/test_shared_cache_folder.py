"""What a user's own `weights.json` in the cache folder costs a daemon, which fingerprints a model several times."""

from structlog.testing import capture_logs

from qmlxd.models import fingerprint


def test_each_file_is_hashed_once_and_there_is_one_warning(tmp_path, monkeypatch):
    names = ["config.json", "model.safetensors"]
    for name in names:
        (tmp_path / name).write_text(name)
    theirs = tmp_path / "weights.json"
    theirs.write_text('{"alice": 61.5}')
    hashed = []
    hash_of = fingerprint._hash_of
    monkeypatch.setattr(fingerprint, "_hash_of", lambda path: hashed.append(path.name) or hash_of(path))

    with capture_logs() as logs:
        first = fingerprint.fingerprints(tmp_path, theirs)
        assert fingerprint.fingerprints(tmp_path, theirs) == first
        assert hashed == names
        (tmp_path / "model.safetensors").write_text("other weights")
        assert fingerprint.fingerprints(tmp_path, theirs) != first
    assert [line["file"] for line in logs] == [str(theirs)]
