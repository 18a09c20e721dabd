import pytest
from scripted_agents import build_dataset

from data_gen.common.errors import InputError
from data_gen.records import Demonstration, ScoredScenario, find_records, read_records
from data_gen.records.schemas import FILE_NAMES


@pytest.mark.slow
def test_tfds_holds_the_same_records_and_opens_by_name(tmp_path):
    import tensorflow_datasets as tfds

    build_dataset(tmp_path, norms=6, overrides=["output.tfds=True"])
    for kind in FILE_NAMES.keys() - {Demonstration}:
        assert read_records(tmp_path / "tfds", kind) == read_records(tmp_path, kind)

    first = next(s for s in read_records(tmp_path, ScoredScenario) if s.split == "test")
    row = tfds.data_source("crisp_scored", data_dir=tmp_path / "tfds", split="test")[0]
    assert list(row["responses"]["score"]) == [response.score for response in first.responses]

    folder = find_records(tmp_path / "tfds", ScoredScenario)
    assert (
        find_records(folder, ScoredScenario)
        == find_records(folder.parent, ScoredScenario)
        == folder
    )
    next(folder.glob("*train.array_record*")).write_bytes(b"damaged")
    with pytest.raises(InputError, match="is damaged"):
        read_records(folder, ScoredScenario)
    info = folder / "dataset_info.json"
    info.write_text(info.read_text().replace('"1.0.0"', '"2.0.0"'))
    with pytest.raises(InputError, match="Upgrade"):
        read_records(folder, ScoredScenario)
