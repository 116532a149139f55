"""Back ends turn a function of the tile IR into something callable."""
