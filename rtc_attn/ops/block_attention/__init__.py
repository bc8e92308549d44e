"""`block_attention`: from a fused QKV to the cache and the layer's attention output."""
