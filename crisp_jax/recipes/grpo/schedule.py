"""How far through its data and its budget a GRPO run is after each step."""

from crisp_jax.config.training import GrpoConfig
from crisp_jax.workdir.lineage import Branch


class Schedule:
    """A branch counts on from its origin, whose batches may have had another size.

    Attributes:
        branch: as given.
        last_step: the step after which the run ends.
        own_steps: how many of those it takes itself.
        steps: the length of the schedules of the learning rate and the rewards' weights.
    """

    def __init__(self, grpo: GrpoConfig, branch: Branch | None = None) -> None:
        self.branch = branch
        self._grpo, self._origin = grpo, branch or Branch("", step=0, prompts=0, responses=0)
        left = grpo.responses - self._origin.responses
        budget_steps = self._origin.step - (-left // (grpo.batch_size * grpo.group_size))
        self.last_step = grpo.steps or budget_steps
        self.own_steps = max(self.last_step - self._origin.step, 0)
        self.steps = max(budget_steps, self.last_step)

    def prompts_after(self, step: int) -> int:
        return self._origin.prompts + (step - self._origin.step) * self._grpo.batch_size

    def responses_after(self, step: int) -> int:
        own_prompts = self.prompts_after(step) - self._origin.prompts
        return self._origin.responses + own_prompts * self._grpo.group_size
