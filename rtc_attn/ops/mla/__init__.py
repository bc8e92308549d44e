"""Multi-head latent attention, dense and sparse, and the append to its cache."""
