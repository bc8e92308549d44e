"""Bridges to other libraries. Each imports its library, so import the one that you need by name."""
