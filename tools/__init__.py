"""Development tools. Run each with `python -m tools.NAME` from the root of the checkout."""
