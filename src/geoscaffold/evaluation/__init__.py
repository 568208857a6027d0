"""Closed-loop rollouts, their metrics and their report."""
