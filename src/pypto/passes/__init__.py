"""From the tile IR to the buffer IR. `pipeline` lists the passes in order."""
