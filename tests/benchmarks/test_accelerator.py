import re

import pytest

from benchmarks import accelerator
from crisp_jax.models.pack import Pack

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def one_device(monkeypatch):
    devices = accelerator.jax.devices()[:1]
    monkeypatch.setattr("jax.devices", lambda: devices)


@pytest.mark.long
def test_a_sound_machine_passes_and_is_timed(capsys):
    assert accelerator.main(["--tiny"]) == 0
    shown = capsys.readouterr().out
    errors = [float(error) for error in re.findall(r"error ([\d.]+)  ok", shown)]
    assert len(errors) == 5
    assert min(errors[:4]) > 1e-4  # So the two sides really differ in precision.
    assert len(re.findall(r"[1-9][\d,]* tokens/s", shown)) == 2


@pytest.mark.long
def test_a_kernel_that_hides_the_prompt_fails(capsys, monkeypatch):
    spans = Pack.spans.fget
    blind = property(lambda pack: spans(pack)._replace(prompt_end=spans(pack).prompt_start))
    monkeypatch.setattr(Pack, "spans", blind)
    try:
        assert accelerator.main(["--tiny"]) == 1
    finally:
        accelerator.jax.clear_caches()
    assert re.search("packed attention .* FAILED", capsys.readouterr().out)
