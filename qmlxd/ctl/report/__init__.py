"""Builds `qmlxctl report`, which is meant to be published.

Nothing is scrubbed out of it. It is put together from numbers and from text that qmlxd's own source holds, so what a
user or a client wrote cannot get in.
"""
