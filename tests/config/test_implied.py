"""Keys that follow from others, and text that is no config."""

import io
import logging
from pathlib import Path

import pytest

from ucl_dist.experiments.loading import load_config
from ucl_dist.runtime import console
from ucl_dist.runtime.errors import UserError, alike


@pytest.mark.parametrize(
    ("keys", "side"),
    [([], 512), (["data.size=32"], 512), (["data.size=518"], 1184), (["data.size=518", "data.max_side=600"], 600)],
)
def test_images_are_not_shrunk_below_what_the_size_needs_unless_the_user_says_so(keys, side):
    assert load_config(["folder_seq"], keys).data.max_side == side


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25))


@pytest.mark.parametrize("text", ["seed: " + "[" * 2000 + "]" * 2000, "data: &a {read: *a}", LAUGHS], ids=range(3))
def test_an_endless_file_is_refused(text):
    Path("my.yaml").write_text(text)
    with pytest.raises(UserError, match="nested too deeply"):
        load_config(["folder_seq", "my.yaml"], [])


def test_a_name_that_the_terminal_cannot_show_is_escaped(monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr("sys.stdout", terminal)
    console.show_messages(True)
    logging.getLogger("ucl_dist").info("café")
    assert terminal.buffer.getvalue() == b"caf\\xe9\n"


def test_a_thousand_errors_alike_are_one_line():
    reasons = {f"{n:04}.png": f"cut short by {n} bytes" for n in range(1000)} | {"a.png": "No such file"}
    assert alike(reasons) == [
        "  0000.png, 0001.png, 0002.png and 997 more: cut short by 0 bytes",
        "  a.png: No such file",
    ]
