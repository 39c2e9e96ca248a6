"""Names this Python for files that outlast an upgrade, such as the plist."""

import re
import sys
from pathlib import Path

_IN_A_KEG = re.compile(r"(?P<prefix>.*)/Cellar/(?P<formula>[^/]+)/[^/]+/libexec/bin/[^/]+")


def lasting_path() -> str:
    """Return `sys.executable`, or under Homebrew its link in `opt/`: an upgrade deletes the version's own folder."""
    if keg := _IN_A_KEG.fullmatch(sys.executable):
        linked = Path(keg["prefix"], "opt", keg["formula"], "libexec/bin/python")
        if linked.exists():
            return str(linked)
    return sys.executable
