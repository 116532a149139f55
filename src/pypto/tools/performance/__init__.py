"""What `openpto profile` and `openpto explain` are made of."""
