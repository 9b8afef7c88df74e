import gc

import pytest

from evolens.core.importing import pause_garbage_collection


def test_collector_is_enabled_again_after_a_failed_import():
    with pytest.raises(ImportError), pause_garbage_collection():
        assert not gc.isenabled()
        raise ImportError
    assert gc.isenabled()


def test_disabled_collector_stays_disabled():
    with pause_garbage_collection():
        with pause_garbage_collection():
            pass
        assert not gc.isenabled()
