"""Data files as rows, and the forms that rows come in."""
