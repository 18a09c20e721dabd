"""How a stage is declared. `workflows.stages` holds the table of them."""

from typing import NamedTuple


class Trains(NamedTuple):
    """The model that a stage trains.

    Attributes:
        title: in the report.
        base: the block that names its starting weights. Stages with one base follow on each other.
        labels: the outputs of its classifier head; 0 for a language model.
        stand_in: the config key that can name another model to score with in its place.
    """

    title: str
    base: str
    labels: int = 0
    stand_in: str = ""


class Stage(NamedTuple):
    """One step of the pipeline.

    Attributes:
        name: in `config.stages`.
        job: "module:Class" of the `Job` that does it, which is imported only when needed.
        reads: its blocks of the config, beside the shared ones. A trainer's own comes first.
        leaves: what it writes to the workdir. A model's folder also starts its figures' keys.
        needs: what other stages must have left.
        command: that runs it alone.
        summary: that command's help.
    """

    name: str
    job: str
    reads: tuple[str, ...]
    leaves: str
    trains: Trains | None = None
    needs: tuple[str, ...] = ()
    command: str = ""
    summary: str = ""
