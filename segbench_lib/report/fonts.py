"""The fonts for the PDF: matplotlib's DejaVu Sans, and this machine's for any script that it lacks."""

import importlib.util
import re
import unicodedata
from collections import Counter
from pathlib import Path

EAST_ASIAN = ("CJK", "HANGUL", "HIRAGANA", "KATAKANA", "IDEOGRAPHIC", "FULLWIDTH", "HALFWIDTH")
# DejaVu Sans has all of Latin and the usual punctuation. So most reports need not import matplotlib to ask.
BEYOND_LATIN = re.compile("[^\x00-\u024f\u2000-\u2027]")


def fonts_for(text: str) -> tuple[list[Path], list[str]]:
    """Return font files that cover the text, and a warning for each font that would cover the rest."""
    matplotlib = importlib.util.find_spec("matplotlib")
    assert matplotlib and matplotlib.origin
    folder = Path(matplotlib.origin).with_name("mpl-data") / "fonts" / "ttf"
    fonts = [folder / f"DejaVuSans{style}.ttf" for style in ("", "-Bold", "-Oblique", "Mono")]
    visible = {char for char in BEYOND_LATIN.findall(text) if unicodedata.category(char)[0] not in "CZ"}
    missing = visible and _lacking(fonts[0], visible)
    if not missing:
        return fonts, []

    from matplotlib.font_manager import findSystemFonts

    # Regular sans faces first, to match the rest.
    for font in map(Path, sorted(findSystemFonts(), key=lambda name: ("Sans" not in name, "Regular" not in name))):
        if missing and "LastResort" not in font.name:
            still_missing = _lacking(font, missing)
            if still_missing != missing:
                fonts.append(font)
                missing = still_missing
    return fonts, [
        f"The PDF shows boxes for {count} {script} characters, since no font here has them. Install Noto Sans "
        f"{script} and run `segbench render`, or use the HTML."
        for script, count in Counter(map(_script, sorted(missing))).items()
    ]


def _lacking(font: Path, wanted: set[str]) -> set[str]:
    """Return the characters that a font does not have. A broken file has none."""
    from matplotlib.ft2font import FT2Font

    try:
        face = FT2Font(str(font))
    except (RuntimeError, OSError):
        return wanted
    return {char for char in wanted if not face.get_char_index(ord(char))}


def _script(char: str) -> str:
    """Name a character's script as the Noto fonts do."""
    script = re.split("[ -]", unicodedata.name(char, "Symbols"))[0]
    if script in EAST_ASIAN:
        return "CJK"
    return "Symbols" if unicodedata.category(char)[0] == "S" else script.title()
