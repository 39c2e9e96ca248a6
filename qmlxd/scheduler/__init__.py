"""Who runs next, and the worker that runs it."""
