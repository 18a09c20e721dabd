import io

import pytest

from crisp_jax.cli.main import main as crisp
from data_gen.cli import main as crisp_data


@pytest.mark.parametrize("main", [crisp, crisp_data])
def test_a_character_that_the_locale_lacks_is_escaped(main, monkeypatch):
    screen = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr("sys.stdout", screen)
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    print("Türkiye", flush=True)
    assert rb"T\xfcrkiye" in screen.buffer.getvalue()
