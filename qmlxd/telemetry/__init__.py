"""The log, metrics, request records and miss reports."""
