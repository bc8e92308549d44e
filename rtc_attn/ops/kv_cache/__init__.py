"""A paged KV cache: its layouts, and the operations that write, read and address it."""
