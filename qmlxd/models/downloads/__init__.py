"""Fetches models from the hub, records what `pull` fetched, and removes it again."""
