"""What macOS denies is named: the local network, and a folder that cannot be read."""

import errno
import os
import socket
from pathlib import Path

import mlx.core as mx
import pytest
from huggingface_hub import constants

from qmlxd.core.errors import TransientError, UserError
from qmlxd.engine.loading.parallel import Shard
from qmlxd.models.locate import locate
from qmlxd.settings import settings
from qmlxd.util.system import volumes


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def test_no_route_to_a_hub_mirror_names_local_network_access(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "ENDPOINT", "http://127.0.0.1:9")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(socket, "create_connection", raising(OSError(65, "No route to host")))
    with pytest.raises(TransientError, match=r"No route to host.*Local Network"):
        locate("some/model")


@pytest.mark.parametrize("number", [65, 61])
def test_only_no_route_to_a_rank_names_local_network_access(monkeypatch, number):
    monkeypatch.setattr(mx.distributed, "init", raising(RuntimeError(f"[ring] Couldn't connect (error: {number})")))
    with pytest.raises(TransientError) as caught:
        Shard("pipeline", "ring")
    assert ("Local Network" in str(caught.value)) == (number == 65)


def test_a_folder_that_cannot_be_read_is_not_taken_for_an_empty_one(monkeypatch, tmp_path):
    """Or the daemon would start without its config, and so without its key."""

    def denied_inside(function):
        def call(path, *arguments, **options):
            if tmp_path in Path(path).parents:
                raise PermissionError(errno.EACCES, "Permission denied")
            return function(path, *arguments, **options)

        return call

    monkeypatch.setenv("QMLXD_HOME", str(tmp_path))
    with monkeypatch.context() as disk:
        disk.setattr(os, "stat", denied_inside(os.stat))
        assert settings.config_path(None, {}) == tmp_path / "config.toml"
        with pytest.raises(UserError, match="Permission denied"):
            volumes.probe_volume(tmp_path / "cache")
