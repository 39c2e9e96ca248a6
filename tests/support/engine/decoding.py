"""Runs an engine's decode commands on one cache."""

from qmlxd.engine.protocol import ForwardItem, SampleItem, only


def forward_one(engine, cache, token, draft, mtp_depth):
    return only(engine.forward([ForwardItem(cache, token, draft, mtp_depth)]))


def sample_one(engine, cache, constraint, feed):
    return only(engine.sample([SampleItem(cache, constraint, feed)]))
