"""What was fused and what was not, which kernel runs each step, and where the time goes."""
