"""Types, views, targets and argument checks: the vocabulary that every other layer uses."""
