"""Sampling replies: the decoding loop, its key-value cache and its CUDA graphs."""
