"""The shipped recipes and overlays."""
