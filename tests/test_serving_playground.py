"""The playground, in headless Chromium."""

import json
import os
import shutil
import subprocess

import pytest
import tiny
from served import running

webdriver = pytest.importorskip("selenium.webdriver")
if not (shutil.which("chromium") and shutil.which("chromedriver")):
    pytest.skip("needs chromium and chromedriver", allow_module_level=True)

FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
)
STATE = 'It\'s "true": $HOME `id` \\ null <b>été</b>'


@pytest.fixture(scope="module")
def model():
    return tiny.model()


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in FLAGS.split():
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        browser.implicitly_wait(30)
        yield browser


def find(within, selector):
    return within.find_element("css selector", selector)


def write(within, selector, text):
    find(within, selector).clear()
    find(within, selector).send_keys(text)


def decide(browser):
    find(browser, "#decide").click()
    find(browser, "#decide:enabled")
    return find(browser, "#error").text


def test_a_question_gets_bars_and_code_that_runs(browser, model, capsys):
    criteria = {"<img src=x>": "a: b", "2": None}
    expected = model.decide(STATE, [{"type": "choice", "instructions": "Which?", "criteria": criteria}])[0]
    with running(model) as server:
        browser.get(server.url)
        write(browser, "#state", STATE)
        find(browser, ".remove").click()
        find(browser, "#add").click()
        card = find(browser, ".question:last-child")
        find(card, "option[value=choice]").click()
        write(card, ".instructions", "Which?")
        write(card, ".criteria", "<img src=x>: a: b\n\n2")
        assert decide(browser) == ""

        rows = browser.find_elements("css selector", ".answer:last-child .option")
        widths = {
            find(row, ".name").text: find(row, ".bar").rect["width"] / find(row, ".track").rect["width"] for row in rows
        }
        assert widths == pytest.approx(expected["probabilities"], abs=0.01)

        curl = subprocess.run(find(browser, "#code").text, shell=True, capture_output=True, check=True).stdout
        find(browser, "#language option:last-child").click()
        exec(find(browser, "#code").text, {})
        for output in (curl, capsys.readouterr().out):
            answers = json.loads(output)["answers"]
            assert list(answers) == ["anger", "refund", "question_3"]
            assert answers["question_3"]["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-4)

        browser.execute_cdp_cmd(
            "Browser.grantPermissions", {"permissions": ["clipboardReadWrite", "clipboardSanitizedWrite"]}
        )
        find(browser, "#copy").click()
        assert browser.execute_script("return navigator.clipboard.readText()") == find(browser, "#code").text
        fetched = browser.execute_script("return performance.getEntriesByType('resource').map((entry) => entry.name)")
        assert fetched and all(url.startswith(server.url) for url in fetched)


def test_errors_are_shown_and_a_key_is_asked_for(browser, model):
    with running(model, api_key="secret") as server:
        browser.get(server.url)
        find(browser, "#key-field:not([hidden])")
        assert "key is missing or wrong" in decide(browser)
        write(browser, "#key", "secret")
        assert decide(browser) == ""
        assert "$OPENJEV_API_KEY" in find(browser, "#code").text and "secret" not in find(browser, "#code").text

        find(browser, "#as-json").click()
        assert "not valid JSON" in decide(browser)
        write(browser, "#state", '{"order": 1}')
        write(browser, ".criteria", " ")
        assert "no options" in decide(browser)
        write(browser, ".criteria", "a\na")
        assert "duplicate" in decide(browser)
