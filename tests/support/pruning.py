"""Compares what a dry run of `prune` foretells with what the real one does."""


def record_bytes(folder):
    return sum(path.stat().st_size for pattern in ("*/*.safetensors*", "*/memo-*") for path in folder.glob(pattern))


def assert_foretold(dry, real):
    """The dry run named the same sessions and models, and its estimate was at most a tenth too low."""
    assert 0.9 * real["freed_bytes"] <= dry["freed_bytes"] <= real["freed_bytes"]
    assert dry["bytes"] + dry["freed_bytes"] == real["bytes"] + real["freed_bytes"]
    assert real == dry | {"dry_run": False, "bytes": real["bytes"], "freed_bytes": real["freed_bytes"]}
