"""Public benchmarks by name. `catalog.py` says what each one is; the other files do what it says."""
