"""Questions about videos: reading them, answering them and scoring the answers."""
