import pytest

from curate_train.trainers import trainer


@pytest.fixture(scope="module")
def no_reports():
    """Drawing the curves would take longer than these runs do."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer, "reporters", lambda *_: [])
        yield
