"""`attention` and `paged_attention`, on the decode and the prefill kernels."""
