"""The benchmark. Run `python -m tools.bench --help`."""

import qmlxd.engine  # noqa: F401 - both sides get the BLAS that the daemon chooses
