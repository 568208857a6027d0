"""What a paper adds to the plain streaming policy. Each method has a deployed half and a training-only half."""
