"""Checks against random schemas, the SDKs' types and other clients."""
