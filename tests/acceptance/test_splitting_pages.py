"""The examples on the pages about splitting work and about the ready flows."""

import pytest

from manual_scripts import run_page


@pytest.mark.slow
@pytest.mark.usefixtures("prefect_server")
@pytest.mark.parametrize("page", ["splitting.md", "flows.md"])
def test_the_pages_examples_run_as_they_stand(page, tmp_path):
    run_page(page, tmp_path)
