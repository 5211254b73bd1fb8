"""Standard parts of a block, computed in fewer passes and keeping less for the backward pass."""
