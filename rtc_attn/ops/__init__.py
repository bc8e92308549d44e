"""One module per operation: check the arguments, then launch kernels or run the reference."""
