"""The recording form, which needs no source: a loop's body runs again for each of its paths."""
