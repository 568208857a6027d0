"""VEME: frames grounded in geometry, a learned world embedding, and an episodic memory of points and actions."""
