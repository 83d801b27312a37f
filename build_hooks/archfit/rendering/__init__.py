"""Renders a plan as text: the project's templates, device_config.h and the build record."""
