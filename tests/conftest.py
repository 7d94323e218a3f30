import os
import shutil

import pytest

import private_slurm
from chromium_page import new_page
from dsrepro.launch.machine import devices
from dsrepro.system.cache import cache_folder


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="Run the tests that need a GPU on the CPU.")


@pytest.fixture(scope="session", autouse=True)
def empty_cache(tmp_path_factory):
    """Every test session starts with no stored runs. It shares only installed releases and built kernels."""
    cache = tmp_path_factory.mktemp("cache")
    for slow in ("releases", "kernels"):
        (cache / slow).symlink_to(cache_folder(slow))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DSREPRO_CACHE", str(cache))
        yield


@pytest.fixture(scope="session")
def gpu(request):
    """The device for a test that needs a GPU. A rehearsal finds the test's own faults without one."""
    if request.config.getoption("rehearse"):
        return "cpu"
    if not devices.gpus():
        pytest.skip("needs a GPU")
    return "cuda"


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "cuda" else "cpu"


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with private_slurm.running(tmp_path_factory.mktemp("slurm")):
        yield


@pytest.fixture(scope="session")
def chromium():
    """The arguments that launch it."""
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        assert not os.environ.get("CI"), "CI must install Chromium"
        pytest.skip("no chromium on PATH; install it to check reports and JupyterLab in a browser")
    quiet = ["gpu", "quic", "background-networking", "component-update"]
    return {"executable_path": path, "args": [f"--disable-{name}" for name in quiet]}


CUT_OFF = """[...document.querySelectorAll("main *")]
    .filter(each => each.getBoundingClientRect().right > innerWidth + 1
        || (each.clientWidth && each.scrollWidth > each.clientWidth + 1))
    .map(each => each.outerHTML.slice(0, 100))"""
DEAD_LINKS = """[...document.querySelectorAll("a[href^='#']")]
    .map(link => link.getAttribute("href")).filter(name => document.querySelectorAll(name).length != 1)"""


@pytest.fixture(scope="session")
def browser(chromium):
    def inspect(file, width):
        """Opens the page, and gives its requests, refusals by its policy, text, and what does not fit."""
        with new_page(chromium) as page:
            page.set_viewport_size({"width": width, "height": 800})
            seen = {"requests": [], "console": []}
            page.on("request", lambda request: seen["requests"].append(request.url))
            page.on("console", lambda message: seen["console"].append(message.text))
            page.goto(file.absolute().as_uri(), wait_until="load")
            seen["text"] = page.inner_text("body")
            page.evaluate("document.querySelectorAll('details').forEach(fold => { fold.open = true })")
            seen["cut off"], seen["dead links"] = page.evaluate(CUT_OFF), page.evaluate(DEAD_LINKS)
            seen["broken"] = page.evaluate("[...document.images].filter(image => !image.naturalWidth).length")
            seen["active"] = page.locator("script, iframe, link, object, embed").count()
            return seen

    return inspect
