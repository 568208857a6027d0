"""Generated houses with route instructions."""
