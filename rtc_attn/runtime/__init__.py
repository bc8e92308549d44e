"""Runs operations: array libraries, devices, streams, graphs and torch.compile."""
