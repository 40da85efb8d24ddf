import pytest

from tests.support.outside import require_module
from tests.support.processes import run_script

require_module("threadpoolctl")


@pytest.mark.parametrize("modules", ["threadpoolctl, tilewright", "tilewright, threadpoolctl"])
def test_the_pool_is_seen_and_limited_even_before_its_first_use(modules):
    script = f"""
        import {modules}
        from tests.support.workload import work, work_until_shared

        def seen():
            pools = [p for p in threadpoolctl.threadpool_info() if p["user_api"] == "tilewright"]
            return [(pool["num_threads"], pool["version"]) for pool in pools]

        assert seen() == [(3, tilewright.__version__)]
        with threadpoolctl.threadpool_limits(1):
            assert seen() == [(1, tilewright.__version__)]
            assert all(work(rounds=20_000) == 1 for _ in range(20))
        with threadpoolctl.threadpool_limits(1, user_api="blas"):
            assert tilewright.get_threads() == 3
        assert work_until_shared()
        with threadpoolctl.threadpool_limits(1, user_api="tilewright"):
            assert all(work(rounds=20_000) == 1 for _ in range(20))
    """
    run_script(script, TILEWRIGHT_THREADS=3)


def test_it_is_not_imported_unasked_and_looking_for_it_does_no_harm():
    run_script("""
        import importlib.util, sys, tilewright
        assert importlib.util.find_spec("threadpoolctl").origin
        assert "threadpoolctl" not in sys.modules
        import threadpoolctl
        assert len(threadpoolctl.ThreadpoolController().select(user_api="tilewright")) == 1
    """)
