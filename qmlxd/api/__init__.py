"""Each wire protocol, to and from the one request type and the one event stream."""
