"""The step from the tile IR to the buffer IR: fusion, and the choice of what lives in memory."""
