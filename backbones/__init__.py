"""Networks that are picked by name: the Video-LLM families, and the registry that outside packages add to."""
