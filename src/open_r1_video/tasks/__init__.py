"""A file for each kind of answer. Training metrics, rewards and evaluation all grade through `grading.py`."""
