"""Each way to get rows has a module with a function `source(settings)`."""
