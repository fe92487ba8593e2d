"""The fonts for the PDF: matplotlib's DejaVu Sans, and this machine's for any script that it lacks."""

import contextlib
import unicodedata
from collections import defaultdict
from pathlib import Path

_EAST_ASIAN = ("CJK", "HANGUL", "HIRAGANA", "KATAKANA", "IDEOGRAPHIC", "FULLWIDTH", "HALFWIDTH")


def fonts_for(text: str) -> tuple[list[Path], list[str]]:
    """Font files that cover the text, and a warning for each font that would cover the rest."""
    import matplotlib
    from matplotlib.font_manager import findSystemFonts
    from matplotlib.ft2font import FT2Font

    folder = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
    fonts = [folder / f"DejaVuSans{style}.ttf" for style in ("", "-Bold", "-Oblique", "Mono")]

    def lacking_in(font: Path, wanted: set[str]) -> set[str]:
        with contextlib.suppress(RuntimeError, OSError):  # a broken file covers nothing
            face = FT2Font(str(font))
            return {sign for sign in wanted if not face.get_char_index(ord(sign))}
        return wanted

    missing = lacking_in(fonts[0], {sign for sign in text if unicodedata.category(sign)[0] not in "CZ"})
    # Regular sans faces first, to match the rest.
    installed = (
        sorted(findSystemFonts(), key=lambda name: ("Sans" not in name, "Regular" not in name)) if missing else []
    )
    for font in map(Path, installed):
        if missing and "LastResort" not in font.name and (left := lacking_in(font, missing)) != missing:
            fonts.append(font)
            missing = left
    examples = defaultdict(list)
    for sign in sorted(missing):
        script = unicodedata.name(sign, "Symbols").split()[0].split("-")[0]
        is_symbol = unicodedata.category(sign)[0] == "S"
        examples["CJK" if script in _EAST_ASIAN else "Symbols" if is_symbol else script.title()].append(sign)
    return fonts, [
        f"The PDF shows boxes for {len(signs)} {script} characters, since no font here has them. Install Noto Sans "
        f"{script} and run `segbench render`, or use the HTML."
        for script, signs in examples.items()
    ]
