"""Grids of variants, backbones and seeds: planning them, running them and comparing their results."""
