"""Renders self-contained HTML pages from the Jinja templates in this directory."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)


def render_page(template_name: str, **values: Any) -> str:
    """Renders a template with `values`, escaping every string that is not `Markup`."""
    return _ENVIRONMENT.get_template(template_name).render(**values)


def encode_thumbnail(pixels: np.ndarray, size: int = 64) -> str:
    """Returns a JPEG data URI of uint8 `pixels` `[height, width, 3]`, at most `size` per side."""
    image, encoded = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((size, size))
    image.save(encoded, "JPEG", quality=88)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
