"""Finding, checking and decoding videos and images."""
