import shutil
from dataclasses import asdict, replace

import pytest

from evolens import Inspector

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")

DROP_FILE = """([name, bytes]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


@pytest.fixture(scope="module")
def url(serving, grey_model):
    with serving(grey_model, "--token", "12345") as (url, _):
        yield url


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser, url):
    """The page, which must raise no error and request nothing from another host."""
    page, addresses, errors = browser.new_page(), [], []
    page.on("request", lambda request: addresses.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(url)
    yield page
    page.close()
    assert not errors
    assert all(address.startswith((url, "data:")) for address in addresses)


def choose_files(page, files):
    """Send `files`, a dict of name to bytes."""
    payloads = [{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()]
    page.set_input_files("#files", payloads)


def submit_token(page, token="12345"):
    page.fill("#token", token)
    page.press("#token", "Enter")


def test_dropped_frames_get_their_verdicts(page, encoded):
    page.evaluate(DROP_FILE, ["<i>x</i>.tif", list(encoded(210, "TIFF"))])
    submit_token(page, "wrong")
    page.wait_for_selector("text=Wrong token")
    submit_token(page)
    choose_files(page, {"good.png": encoded(120), "text.png": b"text"})
    page.wait_for_selector("article.error")

    assert page.locator(".verdict").all_inner_texts() == ["Error", "Pass", "Reject"]
    assert "not a" in page.inner_text("article.error")
    assert "正常 normal" in page.inner_text("article.pass h2")
    assert page.locator(".pass figcaption").all_inner_texts() == ["Frame"]
    assert page.inner_text(".reject .label") == "<b>bright</b>"
    assert page.inner_text(".reject .file") == "<i>x</i>.tif"
    assert "evidence for “<b>bright</b>”" in page.inner_text(".reject .note")
    assert page.inner_text(".reject .regions").startswith("<b>bright</b>: x ")
    assert page.inner_text(".reject .details").startswith("score 0.9")
    assert page.locator(".reject li").count() == 3
    heatmap = page.locator(".reject img[alt='Heat map']")
    assert heatmap.evaluate("image => image.decode().then(() => image.naturalWidth)") == 16


def test_an_unfamiliar_card_names_no_class(page, grey_model, encoded):
    verdict = replace(Inspector(grey_model)(encoded(30)), unfamiliar=True, novelty=2.5)
    content = asdict(verdict) | {"heatmap": "data:,"}
    page.route("**/predict*", lambda route: route.fulfill(json=content))
    choose_files(page, {"a.png": encoded(30)})
    text = page.inner_text("article.unfamiliar")
    assert "Unlike the training images" in text and "novelty 2.50" in text
    assert not any(word in text for word in ("dark", "%", "Heat map"))


def test_every_result_stays_reachable_through_filters_and_paging(page, encoded):
    choose_files(page, {"first.png": encoded(30)})
    submit_token(page)
    page.wait_for_selector("article.reject")
    page.evaluate("for (let i = 0; i < 200; i++) addResult(`${i}.png`, { error: 'unreadable' })")
    choose_files(page, {"last.png": encoded(120)})
    page.wait_for_selector("article.pass")
    assert page.inner_text("#shown-count") == "Showing the newest 200 of 202."
    page.click("text=1 reject")
    assert page.locator("article .file").all_inner_texts() == ["first.png"]
    page.click("text=All 202")
    page.click("text=Show more")
    assert page.locator("article").count() == 202
    assert page.is_hidden("#pagination")


def test_an_outage_pauses_the_queue_until_a_retry(page, encoded):
    page.route("**/predict*", lambda route: route.abort())
    choose_files(page, {"a.png": encoded(120), "b.png": encoded(30), "c.png": encoded(120)})
    page.click("#skip")
    page.wait_for_selector("text=Paused at b.png")
    assert page.inner_text("#progress") == "2 waiting"
    page.unroute("**/predict*")
    page.click("#retry")
    submit_token(page)
    page.wait_for_selector("article.pass")
    assert page.locator(".verdict").all_inner_texts() == ["Pass", "Reject", "Error"]
