"""The model, sampling, memory, and caches to and from bytes. The only importer of MLX."""

from qmlxd.engine.blas import prefer_openblas

OPENBLAS = prefer_openblas()
