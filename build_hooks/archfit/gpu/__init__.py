"""GPU targets, what each offers, and which code runs on which GPU."""
