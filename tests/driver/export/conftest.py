from tests.runtime.conftest import simulator  # noqa: F401
