"""From a plan to text: the project's templates, device_config.h and the build record."""
