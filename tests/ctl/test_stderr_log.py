"""The service's stderr file stays small, and keeps its newest text."""

import sys

from qmlxd.ctl.launchd import diagnose
from qmlxd.ctl.launchd.installed import Installed
from qmlxd.util.stderr_log import KEPT_BYTES, MAX_BYTES
from tests.support import wait_until
from tools.process import PATIENCE, Daemon, environment, spawn

OLD_ERRORS = "OldError: 很久以前\n" * (MAX_BYTES // 20)


def test_a_crash_loop_in_the_imports_trims_it_and_is_still_explained(tmp_path):
    file = tmp_path / "stderr.log"
    service = Installed(sys.executable, [], {"QMLXD_HOME": str(tmp_path)}, None, False, file)

    def start(broken_dependency):
        """Run the service's command as launchd does, on a full file. Return how qmlxctl explains its end."""
        (tmp_path / "structlog.py").write_text(broken_dependency)
        with file.open("a") as stderr:
            print(OLD_ERRORS + "OldError: the newest", file=stderr, flush=True)
            since = diagnose.stderr_size(file)
            env = environment(tmp_path, PYTHONPATH=str(tmp_path), PYTHONDONTWRITEBYTECODE="1")
            spawn([sys.executable, "-P", "-m", "qmlxd", "serve", "--launchd"], env=env, stderr=stderr).wait(PATIENCE)
        assert KEPT_BYTES <= file.stat().st_size < KEPT_BYTES + 10_000
        assert "OldError: the newest\n" in file.read_text()
        return diagnose.explain(service, since)

    assert "is: ImportError: broken." in start("raise ImportError('broken')")
    assert "wrote nothing" in start("import os; os._exit(1)")


def test_a_long_run_trims_it(model, tmp_path):
    with Daemon(model, tmp_path, "--launchd") as daemon, daemon.stderr.open("a") as stderr:
        print(OLD_ERRORS + "the newest", file=stderr, flush=True)
        wait_until(lambda: daemon.stderr.stat().st_size == KEPT_BYTES)
        print("and more", file=stderr, flush=True)
        assert daemon.stderr.read_text().endswith("the newest\nand more\n")
    assert '"version"' in (tmp_path / "logs/qmlxd.log").read_text().partition("\n")[0]
