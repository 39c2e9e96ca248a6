"""Development tools. Run each with `python -m tools.NAME` from the root of the checkout."""

import qmlxd.engine  # noqa: F401 - it chooses the BLAS, before anything imports MLX
