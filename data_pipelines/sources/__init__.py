"""One module for each layout on disk, each with a `source(settings)` function."""
