"""Real JupyterLab in Chromium: a reader works each widget with mouse and keyboard.

After each move the page must show, byte for byte, the picture that a twin of the widget draws in this process.
Set LABLIB_SCREENSHOTS to a folder to keep a screenshot of each view in both themes.
"""

import io
import os
import re
from pathlib import Path

import ipywidgets as w
import pytest
from driver import PATIENCE, execute, open_page, serving, shows, write_notebook
from gallery import NOT_VIEWS, STILLS, UNPREDICTABLE, VISITS, move
from PIL import Image

from lablib import widgets
from lablib.widgets.number_control import Number

SOURCES = {name: f"VISITS[{name!r}].make()" for name in VISITS} | {
    name: f"STILLS[{name!r}]()" for name in STILLS
}


@pytest.fixture(scope="module")
def address(chromium, tmp_path_factory):
    home = tmp_path_factory.mktemp("lab")
    first = "from gallery import *\ndecoder(), decoding_ranks()"  # these may report downloads and compiling
    write_notebook(home / "gallery.ipynb", first, *SOURCES.values())
    command = "jupyterlab --no-browser --allow-root --ip=127.0.0.1 --port=0"
    with serving(home, *command.split()) as server:
        yield server.address("lab/tree/gallery.ipynb")


@pytest.fixture(scope="module")
def opened(chromium, address):
    page, errors = open_page(chromium, address)
    page.set_default_timeout(4 * PATIENCE * 1000)
    execute(page, "notebook:run-all-cells")
    complaints = [cell.locator("[data-mime-type$='stderr']") for cell in page.locator(".jp-CodeCell").all()]
    texts = [text for complaint in complaints for text in complaint.all_inner_texts()]
    assert len(texts) == complaints[0].count() and "Traceback" not in "".join(texts), texts
    page.set_default_timeout(PATIENCE * 1000)
    yield page, errors
    page.close()


@pytest.fixture
def page(opened):
    page, errors = opened
    yield page
    seen, errors[:] = list(errors), []
    assert not seen, "the browser's console has errors"


def output_of(page, name):
    cell = page.locator(".jp-CodeCell").nth(1 + list(SOURCES).index(name))
    output = cell.locator(".jp-OutputArea-output").first
    output.evaluate("element => element.scrollIntoView({block: 'center'})")
    return output


def operate(element, twin, before):
    """Do on the page what it takes to give `element` its twin's value."""
    if isinstance(twin, w.Text | w.Textarea | w.IntText | w.FloatText | w.BoundedIntText):
        element.locator("input, textarea").fill(str(twin.value))
        element.locator("input, textarea").blur()
    elif isinstance(twin, w.Dropdown | w.Select):
        element.locator("select").select_option(index=twin.index)
    elif isinstance(twin, w.Checkbox):
        element.locator("input").set_checked(twin.value)
    elif isinstance(twin, w.ToggleButtons | w.RadioButtons):
        element.locator("button, input").nth(twin.index).click()
    elif isinstance(twin, Number) and twin.value in twin.options:
        drag(element, 0, twin.index / (len(twin.options) - 1))
    elif isinstance(twin, Number):
        operate(element, twin._box, None)
    elif isinstance(twin, w.IntRangeSlider):
        for handle in (0, 1):
            if twin.value[handle] != before[handle]:
                drag(element, handle, (twin.value[handle] - twin.min) / (twin.max - twin.min))
    else:
        drag(element, 0, (twin.value - twin.min) / (twin.max - twin.min))


def drag(slider, handle, fraction):
    track, mouse = slider.locator(".noUi-base").bounding_box(), slider.page.mouse
    slider.locator(".noUi-handle").nth(handle).hover()
    mouse.down()
    mouse.move(track["x"] + fraction * track["width"], track["y"], steps=3)
    mouse.up()


def controls_of(output):
    return output.locator(".widget-hbox").first.locator("> *")


def test_every_public_view_is_in_the_gallery():
    assert {*SOURCES, *NOT_VIEWS} == set(widgets.__all__)


@pytest.mark.parametrize("name", VISITS)
def test_each_control_changes_the_picture_as_it_should(page, name):
    twin, output = VISITS[name].make(), output_of(page, name)
    moved = {key for key, _, _ in VISITS[name].moves} | UNPREDICTABLE.get(name, set())
    assert moved == set(twin.controls), "a control is never moved"
    assert shows(output, twin.picture.png)
    for key, value, words in VISITS[name].moves:
        before, picture = twin.controls[key].value, twin.picture
        move(twin.controls[key], value)
        assert words in twin.picture.caption and twin.picture.png != picture.png
        operate(controls_of(output).nth(list(twin.controls).index(key)), twin.controls[key], before)
        assert shows(output, twin.picture.png), f"after {key} = {value}"


def test_the_play_button_steps_through_a_plan(page):
    twin, output = VISITS["reshard_player"].make(), output_of(page, "reshard_player")
    twin.controls["step"].value = 2
    output.locator(".widget-play button").first.click()
    assert shows(output, twin.picture.png)


def test_the_prompt_box_samples_and_shows_typing_as_text(page):
    output = output_of(page, "prompt_box")
    prompt, temperature, tokens, answer = (controls_of(output).nth(i) for i in range(4))
    operate(prompt, w.Text("<i>Once</i>"), None)
    drag(tokens, 0, 0.2)
    answer.get_by_text("<i>Once</i>").first.wait_for()
    seen = set()
    for fraction in 1, 0.9, 0.8:  # a greedy answer would be the same each time
        before = output.locator("img").get_attribute("src")
        drag(temperature, 0, fraction)
        output.locator(f"img:not([src='{before}'])").wait_for()
        seen.add(answer.inner_text())
    assert len(seen) > 1 and not answer.locator("i").count()
    before = output.locator("img").get_attribute("src")
    prompt.locator("input").press("Enter")  # the same prompt, and another sample
    output.locator(f"img:not([src='{before}'])").wait_for()


def test_pointing_at_a_block_tells_about_it(page):
    output = output_of(page, "layout_explorer")
    image = output.locator("img").bounding_box()
    assert output.locator(".lablib-spot").first.bounding_box() == pytest.approx(image, abs=1)
    page.mouse.move(image["x"] + image["width"] * 0.17, image["y"] + image["width"] * 0.3)
    assert re.match(
        r"(?s)ranks? \d.*rows \d+:\d+.* bytes", output.locator(".lablib-tip:visible").inner_text()
    )
    if folder := os.environ.get("LABLIB_SCREENSHOTS"):
        page.screenshot(path=Path(folder) / "pointing.png")


def test_bad_typing_is_explained_as_text(page):
    output = output_of(page, "layout_explorer")
    field, problem = output.locator("input").first, output.locator("pre")
    good = field.input_value()
    field.fill("<img src=x>")
    field.press("Enter")
    assert "got '<img src=x>'" in problem.inner_text() and output.locator("img").count() == 1
    field.fill(good)
    field.press("Enter")
    problem.wait_for(state="detached")


def test_still_views_are_shown(page):
    for name, make in STILLS.items():
        view, output = make(), output_of(page, name)
        assert shows(output, view.png) if hasattr(view, "png") else str(view).strip() in output.inner_text()


@pytest.mark.parametrize("theme", ["Light", "Dark"])
def test_views_fit_a_laptop_and_take_the_theme(page, theme):
    page.evaluate(f"jupyterapp.commands.execute('apputils:change-theme', {{theme: 'JupyterLab {theme}'}})")
    page.wait_for_selector(f"body[data-jp-theme-name='JupyterLab {theme}']", state="attached")
    page.wait_for_selector("#jupyterlab-splash", state="detached")
    for name in SOURCES:
        output = output_of(page, name)
        spilling = "all => all.filter(e => e.scrollWidth > e.clientWidth + 1).map(e => e.innerText)"
        assert not output.evaluate_all(spilling), f"{name} needs a scroll bar"
        assert not output.locator(".widget-label, .widget-readout").evaluate_all(spilling), (
            f"{name} cuts words off"
        )
        for track in output.locator(".noUi-base").all():
            assert track.bounding_box()["width"] >= 100, f"{name} has a slider too short to aim"
        if folder := os.environ.get("LABLIB_SCREENSHOTS"):
            output.screenshot(path=Path(folder) / f"{name}-{theme.lower()}.png")
        if name in VISITS:  # the controls' strip has the page's colour, not a white box of its own
            strip = Image.open(io.BytesIO(output.locator(".widget-hbox").first.screenshot())).convert("L")
            assert (max(strip.getcolors())[1] > 128) == (theme == "Light")
