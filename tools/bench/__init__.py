"""The benchmark. Run `python -m tools.bench --help`."""
