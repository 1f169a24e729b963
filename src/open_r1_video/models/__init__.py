"""Everything that knows one model family from another: prompts, vision features, hidden states, LoRA."""
