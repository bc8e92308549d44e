"""The lightning indexer and its top-k, which choose the keys for sparse attention."""
