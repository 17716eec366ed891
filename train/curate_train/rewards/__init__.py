"""What tells a good completion from a bad one."""
