"""The dashboard, in a real browser."""

import shutil
import socket

import pytest
from playwright.sync_api import expect, sync_playwright

import tierstore
from tests.data import LAYOUT, prompt
from tests.web import SERVER, url

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")

MODEL, TENANT = '<img src=x onerror="document.title=1">', "</bdi><script>document.title=2</script>"


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    options = ["--no-proxy-server", "--host-resolver-rules=MAP lan.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=options)


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        yield page


def test_page_follows_the_daemon_keeps_names_as_text_and_shows_tenants_only_to_the_admin(serve, page):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    daemon, requests, errors = serve(server=SERVER | {"http": address}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
    page.goto(url(daemon))
    expect(page.locator("#history")).to_contain_text("No loads")

    with tierstore.connect(daemon.address) as client:
        cache, (tokens, kv) = client.cache(MODEL, LAYOUT, tenant=TENANT), prompt(1, 192)
        cache.store(tokens, kv)
        cache.evict(tokens, "dram")
        cache.load([*tokens, *range(64)])
    expect(page.locator("#totals")).to_contain_text("75.0%")
    expect(page.locator("#legend")).to_contain_text("disk 75.0%")
    assert page.locator("#history i:last-child").last.bounding_box()["height"] > 100
    expect(page.locator("#tiers")).to_contain_text("192 KiB of 64 MiB")
    for part, text in {"flows": "disk → dram", "latencies": "load from disk", "misses": "new", "models": MODEL}.items():
        expect(page.locator(f"#{part}")).to_contain_text(text)

    for token, text in (("wrong", "not the admin token"), (" sesame ", TENANT)):
        assert "document.title=2" not in page.content()
        page.fill("#token", token)
        page.press("#token", "Enter")
        expect(page.locator("#tenants")).to_contain_text(text)
    assert (page.title(), page.locator("main img, main script").count()) == ("tierstore", 0)

    daemon.stop()
    expect(page.locator("#status")).to_contain_text("does not answer")
    daemon.start()
    expect(page.locator("#history")).to_contain_text("No loads")
    assert all(each.startswith(url(daemon)) and "sesame" not in each for each in requests)
    assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie.length") == 0
    assert errors == []
    with pytest.raises(Exception, match="TrustedHTML"):  # The page could not turn text into markup if it tried.
        page.evaluate("document.body.innerHTML = '<p>'")


def test_page_takes_no_token_that_the_network_could_read(serve, page):
    page.goto(url(serve(server=SERVER)).replace("127.0.0.1", "lan.test"))
    expect(page.locator("#tenants")).to_contain_text("only over HTTPS")
    expect(page.locator("#token")).to_be_hidden()
