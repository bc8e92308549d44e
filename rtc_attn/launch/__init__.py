"""Pure decisions that need no GPU: specs, tiles, grids, scratch and parameter structs."""
