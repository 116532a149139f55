"""Passes from the tile IR to the tile IR. The interpreter can run the result of each."""
