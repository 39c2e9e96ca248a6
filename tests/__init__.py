import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # tests run side by side

import qmlxd.engine  # noqa: F401 - it chooses the BLAS, before anything imports MLX
