"""Build a release into dist/ and check it. It publishes nothing.

    make release ARGS="[--tag v1.2.3] [--repository URL] [--build-only] [-- PYTEST_ARGUMENTS]"

It builds the source archive, and the wheel from that, and compares the files of both with what git tracks. It then
installs the wheel in a new environment, and runs `tools.smoke` and the archive's tests where no other qmlxd can be
imported.

It also fills in the Homebrew formula, as dist/qmlxd.rb. With --repository that names the archive among the assets of
the tag's GitHub release, and otherwise the one in dist/.
"""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from qmlxd import __version__

ROOT = Path(__file__).resolve().parent.parent
DIST = ROOT / "dist"
NAME = f"qmlxd-{__version__}"
TAG = f"v{__version__}"
ARCHIVE = DIST / f"{NAME}.tar.gz"
WHEEL = DIST / f"{NAME}-py3-none-any.whl"
UV = os.environ.get("UV") or "uv"


def run(*command, **options):
    if status := subprocess.run(command, **options).returncode:
        sys.exit(f"release: status {status} from {' '.join(map(str, command))}")


def check_version(tag):
    if tag not in (None, TAG):
        sys.exit(f"release: the tag is {tag}, but qmlxd/__init__.py makes it {TAG}")
    if f"## {__version__}" not in (ROOT / "CHANGELOG.md").read_text().splitlines():
        sys.exit(f"release: CHANGELOG.md has no section for {__version__}")


def check_files():
    """Fail if either package lacks a file, or holds one that git does not track."""
    tracked = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")[:-1]
    with tarfile.open(ARCHIVE) as archive:
        in_archive = {name.removeprefix(f"{NAME}/") for name in archive.getnames()}
    with zipfile.ZipFile(WHEEL) as wheel:
        in_wheel = set(wheel.namelist())

    for_archive = {name for name in tracked if not name.startswith((".github/", ".ci/"))} | {"PKG-INFO"}
    for_wheel = {name for name in tracked if name.startswith("qmlxd/")} | {"qmlxd/ctl/launchd/dev.qmlxd.plist"}
    metadata = ("METADATA", "RECORD", "WHEEL", "entry_points.txt", "licenses/LICENSE")
    for_wheel |= {f"{NAME}.dist-info/{name}" for name in metadata}
    for package, found, wanted in ((ARCHIVE, in_archive, for_archive), (WHEEL, in_wheel, for_wheel)):
        if found != wanted:
            sys.exit(f"release: {package.name} lacks {sorted(wanted - found)}, and adds {sorted(found - wanted)}")
        print(f"{package.name}: {len(found)} files, {package.stat().st_size / 1e6:.1f} MB", flush=True)


def write_formula(repository):
    text = (ROOT / "deploy/homebrew/qmlxd.rb").read_text()
    values = {
        "@HOMEPAGE@": repository or ROOT.as_uri(),
        "@URL@": f"{repository}/releases/download/{TAG}/{ARCHIVE.name}" if repository else ARCHIVE.as_uri(),
        "@SHA256@": hashlib.sha256(ARCHIVE.read_bytes()).hexdigest(),
    }
    for blank, value in values.items():
        text = text.replace(blank, value)
    (DIST / "qmlxd.rb").write_text(text)


def check_installed_wheel(scratch, pytest_arguments):
    source = scratch / NAME
    run("tar", "-xzf", ARCHIVE, "-C", scratch)
    shutil.rmtree(source / "qmlxd")
    python = scratch / "venv/bin/python"
    inside = {"cwd": source, "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}
    run(UV, "venv", "--quiet", "--python", sys.executable, scratch / "venv")
    install = [UV, "pip", "install", "--quiet", "--python", python, f"{WHEEL}[vlm]", "--group", "dev"]
    run(*install, **inside)
    origin = subprocess.check_output([python, "-c", "import qmlxd; print(qmlxd.__file__)"], text=True, **inside)
    if not Path(origin).resolve().is_relative_to((scratch / "venv").resolve()):
        sys.exit(f"release: qmlxd comes from {origin.strip()}, and not from the wheel")
    run(python, "-m", "tools.smoke", **inside)
    run(python, "-m", "pytest", *pytest_arguments, **inside)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tag", help="the tag that is being built, which must match the version")
    parser.add_argument("--repository", metavar="URL", help="the project's page on GitHub")
    parser.add_argument("--build-only", action="store_true", help="skip the checks, which take many minutes")
    parser.add_argument("pytest", nargs="*", default=["-n", "4", "--dist", "worksteal"], metavar="PYTEST_ARGUMENTS")
    options = parser.parse_args()
    check_version(options.tag)
    shutil.rmtree(DIST, ignore_errors=True)
    run(UV, "build", "--quiet", "--python", sys.executable, "--out-dir", DIST, ROOT)
    write_formula(options.repository)
    if not options.build_only:
        check_files()
        with tempfile.TemporaryDirectory() as scratch:
            check_installed_wheel(Path(scratch), options.pytest)
    print(f"{TAG} is in {DIST}")


if __name__ == "__main__":
    main()
