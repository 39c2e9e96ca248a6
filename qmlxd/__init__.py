"""qmlxd is used through its commands and its HTTP routes. It exports no Python names."""
