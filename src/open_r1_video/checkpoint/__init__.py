"""Saving, resuming, resharding and the Hub. `upgrade.py` reads earlier formats."""
