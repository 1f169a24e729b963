"""`--lmbda` below 1: rows on which the student learns from the teacher's own greedy reply, in place of a rollout."""

from collections.abc import Sequence
from dataclasses import replace

from accelerate.utils import gather_object
from torch import Tensor

from open_r1_video.engine.step import Step
from open_r1_video.generation.rollout import Rollout
from open_r1_video.generation.sampling import rollout_draws
from open_r1_video.models.example_builder import Example
from open_r1_video.teacher.teacher import TEACHER

KEPT_BYTES = 2**31  # of hidden states in each rank's host memory; further rows are scored again in each epoch


class TeacherReplies:
    def __init__(self, step: Step, students_share: float) -> None:
        self.step, self.students_share = step, students_share
        # A frozen teacher's, by row. Every rank has them all, as a row may go to another rank in the next epoch.
        self._ids: dict[int, list[int]] = {}
        self._states: dict[int, Tensor] = {}
        self._bytes = 0

    def divide(self, examples: Sequence[Example], step_number: int) -> tuple[list[Example], list[Example]]:
        """The rows that the student answers, and those that the teacher does. No draw depends on the rank."""
        args, students, teachers = self.step.args, list[Example](), list[Example]()
        for example in examples:
            # The generations below this number are the rollouts' own.
            [draw] = rollout_draws(args.seed, step_number, example.origin.number, args.num_generations, 1)
            (students if draw < self.students_share else teachers).append(example)
        return students, teachers

    def rollouts(self, examples: Sequence[Example], keep: bool) -> list[Rollout]:
        """Each with the teacher's states. `keep` saves them for later epochs. All ranks must call this."""
        if self.students_share == 1:
            return []
        step, features = self.step, self.step.vision_features(examples)
        new = [example for example in examples if example.origin.number not in self._ids]
        written, teachers_features = step.greedy_replies(new, TEACHER, features)
        rows = [example.origin.number for example in examples]
        completions = {row: [written.get(row) or self._ids[row]] * step.args.num_generations for row in rows}
        rollouts = step.rollouts(examples, completions, features)

        unscored = [
            replace(each, features=teachers_features)
            for each in rollouts
            if each.generation == 0 and each.key[0] not in self._states
        ]
        states, size = dict[int, Tensor](), step.args.per_device_train_batch_size
        for part in (unscored[at : at + size] for at in range(0, len(unscored), size)):
            hidden = step.score(part, TEACHER, with_context=True).hidden.split([len(each.completion) for each in part])
            states.update(zip((each.key[0] for each in part), hidden, strict=True))
        found = [
            replace(each, teacher_states=states[row] if (row := each.key[0]) in states else self._states[row])
            for each in rollouts
        ]
        if keep:
            self._keep(written, states)
        return found

    def _keep(self, ids: dict[int, list[int]], states: dict[int, Tensor]) -> None:
        has_room = self._bytes < KEPT_BYTES
        own = {row: each.to("cpu", copy=True) for row, each in states.items() if has_room}
        for ranks_ids, ranks_states in gather_object([(ids, own)]):
            self._ids |= ranks_ids
            self._states |= ranks_states
            self._bytes += sum(each.nbytes for each in ranks_states.values())
