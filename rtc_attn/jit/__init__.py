"""From a spec to a cached binary, and the program that lists a call's launches. None of it needs a GPU."""
