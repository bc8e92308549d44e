"""The operations, filed by family. A small one is a single file: API, problem, checks, launch and reference."""
