"""Runs the models that embed and rerank. Start with `model.py`."""
