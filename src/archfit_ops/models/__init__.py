"""The steps on whole models that `convert`, `freeze` and `sensitivity` share."""
