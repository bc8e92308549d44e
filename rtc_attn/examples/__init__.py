"""The data and the helpers of the demo and the notebooks."""
