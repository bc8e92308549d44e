"""Attention over the blocks of keys that each token lists."""
