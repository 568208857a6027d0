"""Lightning callbacks: checkpoints, export, closed-loop validation, geometry pictures and throughput."""
