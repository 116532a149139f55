"""A module for each family. Its `CASES` lists functions `(size, dtype) -> Case`, named for rows."""
