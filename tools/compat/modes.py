"""torch's stacks of function and dispatch modes, which have no public API."""

from typing import Any

import torch
from torch.utils import _python_dispatch

from ...refs.compat.missing_api import uses_private_api


@uses_private_api
def entered_modes() -> list[Any]:
    """Each stack from its bottom. A default device is one of them."""
    return [
        *torch.overrides._get_current_function_mode_stack(),
        *_python_dispatch._get_current_dispatch_mode_stack(),
    ]
