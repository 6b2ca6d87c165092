"""Labels in any script are drawn as text, whichever fonts are installed."""

from xml.etree import ElementTree

import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager, get_data_path
from matplotlib.image import imread

from flagprompt import Task
from flagprompt.predictors.analysis import draw_confusion

# matplotlib warns of each letter that it draws as a box.
pytestmark = pytest.mark.filterwarnings("error")
LABELS = ("$5 or $6", "退款", "物流")


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    """The files of the system's fonts. There are none at first."""
    files, manager = [], font_manager.fontManager
    monkeypatch.setattr(manager, "ttflist", [font for font in manager.ttflist if get_data_path() in font.fname])
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: files)
    return files


def font_with(letters, path):
    """Each letter is a bar of another height."""
    builder, glyphs = FontBuilder(1000), {}
    for height, name in enumerate([".notdef", *(f"uni{ord(letter):X}" for letter in letters)], 1):
        pen = TTGlyphPen(None)
        pen.moveTo((100, 0))
        for point in ((100, 150 * height), (900, 150 * height), (900, 0)):
            pen.lineTo(point)
        pen.closePath()
        glyphs[name] = pen.glyph()
    builder.setupGlyphOrder(list(glyphs))
    builder.setupCharacterMap(dict(zip(map(ord, letters), list(glyphs)[1:], strict=True)))
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 100)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": path.stem, "styleName": "Regular", "psName": path.stem})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)
    return str(path)


def draw(path, labels=LABELS):
    draw_confusion(Task(name="topics", fields=("text",), labels=labels), [[2, 1, 0], [0, 3, 0], [1, 0, 2]], path)
    return path


def test_installed_fonts_fill_in_the_letters(installed, tmp_path, caplog):
    installed += [font_with("退款", tmp_path / "Refunds.ttf"), font_with("物流", tmp_path / "Parcels.ttf")]
    swapped = draw(tmp_path / "swapped.png", ("$5 or $6", "款退", "物流"))
    assert (imread(draw(tmp_path / "matrix.png")) != imread(swapped)).any()
    assert b"Parcels" in draw(tmp_path / "matrix.pdf").read_bytes()
    assert caplog.messages == []


@pytest.mark.parametrize("suffix", ["png", "pdf"])
def test_with_no_such_font_a_picture_numbers_the_labels(tmp_path, caplog, suffix):
    assert draw(tmp_path / f"matrix.{suffix}").stat().st_size
    assert caplog.messages[-1].endswith("numbers them: [2] 退款, [3] 物流")


def test_an_svg_keeps_text_as_text(tmp_path):
    texts = {node.text for node in ElementTree.parse(draw(tmp_path / "matrix.svg")).findall(".//{*}text")}
    assert texts >= set(LABELS)
