import os
import shutil

import pytest
from support import LOSS_STUDY, UPSTREAM, fabrepro

# No test may reach the internet. The authors' data is used where a copy lies beside the checkout.
os.environ["FABREPRO_OFFLINE"] = "1"
if UPSTREAM.is_dir():
    os.environ["FABREPRO_DATA"] = str(UPSTREAM)


@pytest.fixture(scope="session")
def finished_record(tmp_path_factory):
    """A real record of a small study, beside its study.yaml. Tests that change it take `record`."""
    folder = tmp_path_factory.mktemp("finished")
    (folder / "study.yaml").write_text(LOSS_STUDY)
    fabrepro("reproduce", "study.yaml", "--out", "record", "--jobs", "2", cwd=folder)
    return folder / "record"


@pytest.fixture
def record(finished_record, tmp_path):
    shutil.copytree(finished_record.parent, tmp_path, dirs_exist_ok=True)
    return tmp_path / "record"


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))
