"""The robot server. It imports no training code."""
