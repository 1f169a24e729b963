"""Settings, as plain dataclasses in groups. They check themselves, and import neither torch nor transformers."""
