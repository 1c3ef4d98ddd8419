"""The Jinja environment, assets and Content Security Policy of self-contained HTML pages."""

import hashlib
import re
from base64 import b64encode
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, pass_context
from jinja2.runtime import Context
from markupsafe import Markup, escape

from offab.report import messages, numbers

TEMPLATES = Path(__file__).with_name("templates")


def render_template(template: str | Path, **context: Any) -> str:
    """Render `template`: a name in TEMPLATES, or the path of a file that extends "page.html".

    Values are HTML-escaped, and using an undefined name raises `jinja2.UndefinedError`.
    """
    path = TEMPLATES / template
    return create_environment(path.parent).get_template(path.name).render(**context)


def build_content_security_policy() -> str:
    """Return a policy that allows only the inline page.css and page.js, by their hashes."""
    style_hash, script_hash = (
        b64encode(hashlib.sha256(_read_asset(name).encode()).digest()).decode()
        for name in ("page.css", "page.js")
    )
    return (
        f"default-src 'none'; style-src 'sha256-{style_hash}'; script-src 'sha256-{script_hash}'; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )


def render_inline_code(message: str) -> Markup:
    """Return `message` escaped, with each span between backticks in a <code> element."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(message))))


@pass_context
def _render_message(context: Context, message: str) -> Markup:
    return render_inline_code(
        messages.replace_options_with_form_fields(message)
        if context.get("is_airflow_run")
        else message
    )


@cache
def _read_asset(name: str) -> Markup:
    return Markup((TEMPLATES / name).read_text(encoding="utf-8"))


@cache
def create_environment(template_directory: Path) -> Environment:
    environment = Environment(
        loader=FileSystemLoader([template_directory, TEMPLATES]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        read_asset=_read_asset, build_content_security_policy=build_content_security_policy
    )
    environment.filters.update(
        format_number=numbers.format_number,
        format_percent=numbers.format_percent,
        format_count=numbers.format_count,
        format_probability=numbers.format_probability,
        render_message=_render_message,
        get_first_line=messages.get_first_line,
    )
    environment.tests.update(finite=numbers.is_finite)
    return environment
