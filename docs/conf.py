"""Sphinx's settings for `make docs`. The source is the whole checkout, so that a link means the same on the site."""

from pygments.lexers.special import TextLexer
from sphinx.application import Sphinx

from ucl_dist import __version__

project = "ucl-dist"
release = __version__
html_title = f"ucl-dist {release}"
html_theme = "furo"
html_show_copyright = False

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["*.md", "docs", "docs/*.md"]
exclude_patterns = [".*", "site", "data", "runs", "shards"]  # large folders, which need not be walked
myst_heading_anchors = 3

default_role = "code"  # docstrings mark code as Markdown does
autodoc_default_options = {"members": True, "member-order": "bysource", "exclude-members": "Options, forward"}
autodoc_preserve_defaults = True
autodoc_inherit_docstrings = False
python_use_unqualified_type_names = True
maximum_signature_line_length = 90


def setup(app: Sphinx) -> None:
    app.add_lexer("crontab", TextLexer)
