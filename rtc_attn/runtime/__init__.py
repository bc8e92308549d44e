"""Sources, compilers, the disk cache, devices and array libraries."""
