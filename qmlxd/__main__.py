import sys

from qmlxd.util import stderr_log

if "--launchd" in sys.argv:
    stderr_log.trim()  # before the imports that may fail at every restart

from qmlxd.cli import main

main()
