"""The one `transformers.Trainer` subclass, and its parts. The engine knows no method by name."""
