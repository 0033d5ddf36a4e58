"""The benchmark cases, with a file for each family, and how they are timed and reported."""
