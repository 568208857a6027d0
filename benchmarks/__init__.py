"""`make bench`: our speed beside stock transformers, and that of the rest of the pipeline."""
