"""Files to samples to frames. This file imports nothing, so that the decoder process starts without torch."""
