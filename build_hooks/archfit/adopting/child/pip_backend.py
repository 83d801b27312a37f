"""The build backend that pip calls for every source tree. It passes each call on to archfit."""

import os
from collections.abc import Callable

from .channel import ask


def _hook(topic: str, editable: bool) -> Callable[..., str]:
    def call(directory: str, config_settings: object = None, *_: object, **__: object) -> str:
        how = {"editable": editable, "config": config_settings or {}}
        return str(ask(topic, source=os.getcwd(), directory=directory, **how))

    return call


prepare_metadata_for_build_wheel = _hook("metadata", editable=False)
prepare_metadata_for_build_editable = _hook("metadata", editable=True)
build_wheel = _hook("wheel", editable=False)
build_editable = _hook("wheel", editable=True)
