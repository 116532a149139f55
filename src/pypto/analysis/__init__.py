"""Questions about programs, whose answers the passes and the back ends act on."""
