"""The memory estimate and the dry run."""
