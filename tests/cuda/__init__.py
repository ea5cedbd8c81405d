import pytest

pytest.register_assert_rewrite("tests.cuda.checks", "tests.cuda.watching")
