"""Lets a plugin be loaded from a file in which a library has saved its Trainer's arguments."""

import importlib.util

import torch

from precision_plugin._hosts.lightning.mailbox import Mailbox
from precision_plugin._shims.imports import after_import

_allowed: list[type] = [Mailbox]


def allow_loading(plugin_class: type) -> None:
    """Put the class on the list of `weights_only=True`. That is safe, since a plugin's pickle holds only plain data."""
    _allowed.append(plugin_class)
    torch.serialization.add_safe_globals([*_allowed])
    if importlib.util.find_spec("darts"):  # darts does not ask torch's list, but keeps one of its own
        after_import("darts.utils.serialization", lambda module: module.add_safe_globals(_allowed))
