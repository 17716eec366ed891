"""What is minimised: each objective runs the forward passes, and declares its denominator."""
