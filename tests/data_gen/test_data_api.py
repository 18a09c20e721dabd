import asyncio
import os
import signal

import pytest

import data_gen
from data_gen import records
from data_gen.common.blocking import blocking


@pytest.mark.parametrize("package", [data_gen, records])
def test_every_public_name_exists_and_is_described(package):
    assert all(getattr(package, name).__doc__ for name in package.__all__)


def test_a_dataset_can_be_made_where_an_event_loop_is_running(tmp_path):
    async def notebook():
        return data_gen.make_dataset(data_gen.load_config("quickstart"), tmp_path, stages=["norms"])

    assert asyncio.run(notebook()).counts["norms"] == 12


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_in_a_notebook_cancels_the_work_and_waits_for_it():
    events = []

    @blocking
    async def work():
        try:
            await asyncio.sleep(0.05)
            os.kill(os.getpid(), signal.SIGINT)
            await asyncio.sleep(10)
        except asyncio.CancelledError:
            await asyncio.sleep(0.01)
            events.append("cleaned up")
            raise

    async def notebook():
        with pytest.raises(KeyboardInterrupt):
            work()

    loop = asyncio.new_event_loop()
    try:
        loop.run_until_complete(notebook())
    finally:
        loop.close()
    assert events == ["cleaned up"]


@pytest.mark.parametrize("name", ["data_config", "mining_config", "conversation_config"])
def test_a_mistyped_key_in_a_config_file_is_refused(name):
    with pytest.raises((KeyError, AttributeError), match="modle"):
        getattr(data_gen, name)().llm.update(modle="m")


def test_another_commands_config_is_refused(tmp_path):
    with pytest.raises(data_gen.InputError, match="needs --config default"):
        data_gen.make_dataset(data_gen.mining_config(), tmp_path)
