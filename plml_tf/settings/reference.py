"""Formats the table of settings for `--help` and for docs/settings.md.

`python -m plml_tf.settings.reference docs/settings.md` updates that page.
"""

import re
import sys
import textwrap
from pathlib import Path

from ml_collections import ConfigDict

from plml_tf.settings.defaults import flatten_dict
from plml_tf.settings.table import SECTIONS, SETTINGS, Section, Setting

_BEGIN_MARKER = "<!-- Generated from plml_tf/settings/table.py by plml_tf.settings.reference. -->"
_END_MARKER = "<!-- End of the generated reference. -->"
_MARKDOWN_LINK = re.compile(r"\[([^]]*)\]\([^)]*\)")
_HELP_WRAPPER = textwrap.TextWrapper(100, initial_indent=" " * 6, subsequent_indent=" " * 6)


def format_settings_help(config: ConfigDict) -> str:
    """Returns each setting's flag, value in `config`, help and constraint, as plain text."""
    values = flatten_dict(config.to_dict())
    lines = ["Settings (None selects the default of the stage's method):"]
    for name in dict.fromkeys([*SETTINGS, *values]):  # A plug-in's settings come last.
        lines.append(f"  --config.{name}={values.get(name)!r}")
        if setting := SETTINGS.get(name):
            text = _MARKDOWN_LINK.sub(r"\1", setting.help).replace("`", "")
            lines.append(_HELP_WRAPPER.fill(f"{text} [{_describe_values(setting)}]"))
    return "\n".join(lines)


def update_reference(page: str) -> str:
    """Returns the Markdown `page` with the reference regenerated between its two markers."""
    before, after = page[: page.index(_BEGIN_MARKER)], page[page.index(_END_MARKER) :]
    return "\n\n".join([before + _BEGIN_MARKER, *map(_format_section, SECTIONS), after])


def _format_section(section: Section) -> str:
    lines = [
        f"### {section.title}",
        "",
        "| Setting | Default | Values | Meaning |",
        "|---" * 4 + "|",
    ]
    for setting in section.settings:
        names = ", ".join(f"`{prefix}{setting.name}`" for prefix in section.prefixes)
        default = "by method" if setting.default is None else f"`{setting.default!r}`"
        lines.append(f"| {names} | {default} | {_describe_values(setting)} | {setting.help} |")
    return "\n".join(lines)


def _describe_values(setting: Setting) -> str:
    type_name = setting.type.__name__
    return f"{type_name}, {setting.constraint.description}" if setting.constraint else type_name


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(update_reference(path.read_text(encoding="utf-8")), encoding="utf-8")
