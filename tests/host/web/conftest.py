import pytest
from playwright.sync_api import expect, sync_playwright

from support.commands import require_program

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require_program("chromium", "chromium"))
