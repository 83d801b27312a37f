"""What every other part uses, and nothing about GPUs or projects."""
