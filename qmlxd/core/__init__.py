"""The plain types that pass between packages, and the few helpers that all of them need."""
