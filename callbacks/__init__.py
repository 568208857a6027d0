"""Lightning callbacks: checkpoints, export, closed-loop validation and geometry pictures."""
