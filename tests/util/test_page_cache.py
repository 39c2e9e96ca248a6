import os

import psutil
import pytest

from qmlxd.util.system import page_cache


def test_a_files_pages_are_seen_and_can_be_dropped(tmp_path):
    files = [tmp_path / name for name in ("dropped", "kept", "empty", "gone")]
    for path, size in zip(files, (3 << 20, 1 << 20, 0), strict=False):
        path.write_bytes(os.urandom(size))
    assert page_cache.cached_share(files) == 1
    assert page_cache.cached_share(files[2:]) is None
    mounts = [each for each in psutil.disk_partitions(all=True) if tmp_path.is_relative_to(each.mountpoint)]
    if max(mounts, key=lambda each: len(each.mountpoint)).fstype not in ("ext4", "xfs", "btrfs", "apfs"):
        pytest.skip("this file system may keep its pages")
    page_cache.evict([files[0], *files[2:]])
    assert page_cache.cached_share(files) == pytest.approx(1 / 4, abs=0.05)
