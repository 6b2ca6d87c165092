"""Figures whose text is readable in any script."""

import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from flagprompt.errors import require
from flagprompt.utils.reporting import log

_DEFAULT_FONT = "DejaVu Sans"  # comes with matplotlib
_NOTE = "No installed font has the letters of the names in brackets. The log says what they stand for."


@contextmanager
def drawing(path: Path, size: tuple[float, float], names: Iterable[str]) -> Iterator[tuple[Any, dict[str, str]]]:
    """Yield a matplotlib figure of `size` inches, and the text to draw for each of the user's `names`. Then save it.

    Installed fonts fill in the letters that the default one lacks. Where none can, an SVG leaves the text to its
    viewer's fonts, and other pictures show the name's number.
    """
    matplotlib = require("matplotlib", "plots")
    shown = {name: re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", name) for name in names}
    fonts, missing = _fonts_for(set("".join(shown.values())))
    keeps_text = path.suffix.lower() == ".svg"
    numbered = {name: f"[{n}]" for n, name in enumerate(shown, 1) if missing & set(shown[name]) and not keeps_text}
    # A name with dollar signs in it is no formula.
    settings = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}
    with matplotlib.rc_context(settings | {"font.family": [*fonts, "sans-serif"]}), warnings.catch_warnings():
        if keeps_text:
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = require("matplotlib.figure", "plots").Figure(figsize=size, layout="constrained")
        yield figure, shown | numbered
        if numbered:
            figure.supxlabel(_NOTE, fontsize=7, wrap=True)
        figure.savefig(path)
    if numbered:
        key = ", ".join(f"{number} {shown[name]}" for name, number in numbered.items())
        log.warning("no installed font (such as Noto Sans) can draw some names, so the picture numbers them: %s", key)


def _fonts_for(letters: set[str]) -> tuple[list[str], set[str]]:
    """Font families that cover the letters, picked greedily, and the letters that none has."""
    chosen, missing = [_DEFAULT_FONT], letters - _covered(_DEFAULT_FONT, letters)
    offers = {family: _covered(family, missing) for family in _installed_families()} if missing else {}
    while any(offer & missing for offer in offers.values()):
        chosen.append(max(offers, key=lambda family: len(offers[family] & missing)))
        missing -= offers[chosen[-1]]
    return chosen, missing


def _installed_families() -> list[str]:
    from matplotlib.font_manager import findSystemFonts, fontManager

    # matplotlib lists the fonts once, on its first use, and so misses any that were installed since.
    for file in set(findSystemFonts()) - {font.fname for font in fontManager.ttflist}:
        with suppress(OSError, RuntimeError, ValueError):  # damaged, or bitmaps only
            fontManager.addfont(file)
    # Last Resort has every letter, each as a box. TeX's cm fonts put symbols in the places of letters.
    return sorted({font.name for font in fontManager.ttflist if not re.match(r"\.?Last ?Resort|cm\w+10", font.name)})


def _covered(family: str, letters: set[str]) -> set[str]:
    from matplotlib.font_manager import fontManager
    from matplotlib.ft2font import FT2Font

    def distance_from_regular(face: Any) -> tuple[bool, int, bool]:
        weight = face.weight if isinstance(face.weight, int) else 400
        return face.style != "normal", abs(weight - 400), face.stretch != "normal"

    regular = min((face for face in fontManager.ttflist if face.name == family), key=distance_from_regular)
    try:
        font = FT2Font(regular.fname)
    except OSError, RuntimeError:  # it was removed since it was listed
        return set()
    return {letter for letter in letters if font.get_char_index(ord(letter))}
