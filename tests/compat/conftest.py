import pytest

import stepscope

stepscope.compat.install()


@pytest.fixture(autouse=True)
def _hooks_are_closed(monkeypatch):
    """Programs leave that to the interpreter's exit."""
    from smdebug.core import singleton_utils

    made, set_hook = [], singleton_utils.set_hook
    monkeypatch.setattr(singleton_utils, "set_hook", lambda hook: (made.append(hook), set_hook(hook)))
    yield
    singleton_utils.del_hook()
    for hook in made:
        hook.close()
