"""One rank in a plan for training: its seconds, the bytes that it sends, and its memory."""

from collections import Counter

from ..comm import Mesh
from .hardware import Hardware
from .levels import seconds_by_level
from .machinery.dealing import Load
from .machinery.recording import Recording
from .memory import Memory, activations_of, state_of
from .replicas import TRAFFIC, Replicated
from .timing import FORWARD_SHARE, pass_seconds, send_seconds


class PlannedRank:
    """`load` says which of the recorded parts and weights it has.

    seconds, nbytes: for each microbatch, by cause and by axis.
    final_seconds, final_nbytes: once in a step, after the last microbatch.
    """

    def __init__(self, load: Load, recording: Recording, hardware: Hardware, mesh: Mesh, zero: int) -> None:
        self._load = load
        self._recording = recording
        self._hardware = hardware
        self._mesh = mesh
        self._replicated = Replicated(load, recording, hardware, mesh, zero)
        self._state = state_of(load, recording, mesh, zero)
        self._received = [recording.output_of(stage.receives) for stage in load.stages]
        self._sent = [recording.output_of(stage.sends) for stage in load.stages]

        parts = [(recording.parts[name], count) for stage in load.stages for name, count in stage.parts]
        self.flops = sum(count * part.flops for part, count in parts)  # going forward
        self.seconds = pass_seconds(parts, hardware, mesh)
        # It sends activations on, and as many bytes of gradients back as it has received.
        self.nbytes = Counter(pp=sum(self._sent) + sum(self._received))
        for part, count in parts:
            for axis, nbytes in part.nbytes.items():
                self.nbytes[axis] += count * nbytes

        self.final_seconds = {"kernels": self._replicated.update_seconds(), "pp": 0.0}
        self.final_nbytes: Counter[str] = Counter()
        self._add_replicas(zero)
        self._add_ties()

    def _add_replicas(self, zero: int) -> None:
        traffic = TRAFFIC[zero]
        forward = FORWARD_SHARE * sum(self.seconds.values())
        backward = sum(self.seconds.values()) - forward
        cost = self._replicated.cost

        # At stage 2, each chunk's backward pass sends all of the rank's gradients.
        repeats = len(self._load.stages) if zero == 2 else 1
        going_forward = cost(traffic.forward, beside=forward)
        going_back = cost(repeats * traffic.backward, beside=backward)
        self.seconds["dp"] = going_forward.seconds + going_back.seconds
        self.nbytes["dp"] = going_forward.nbytes + going_back.nbytes

        # A plain model averages during its last backward pass, and a `Pipeline` only after it.
        has_stages = self._mesh["pp"].size > 1
        averaging = cost(traffic.averaging, beside=0 if has_stages else backward)
        gathering = cost(traffic.after_update)
        self.final_seconds["dp"] = averaging.seconds + gathering.seconds
        self.final_nbytes["dp"] = averaging.nbytes + gathering.nbytes

    def _add_ties(self) -> None:
        """The stages that hold the same table sum its gradients."""
        for name, positions in self._load.tied:
            weight = self._recording.weights[name]
            nbytes = self._replicated.updated(weight) * weight.itemsize
            holders = [position * self._mesh["cp", "tp"].size for position in positions]
            levels = seconds_by_level("all_reduce", nbytes, holders, self._hardware)
            self.final_seconds["pp"] += sum(levels.values())
            self.final_nbytes["pp"] += nbytes

    def sending_seconds(self, position: int) -> float:
        """For one microbatch. With several chunks, the last position along "pp" sends to the first."""
        pp = self._mesh["pp"].size
        seconds = 0.0
        for onward, back in zip(self._sent, self._received):
            seconds += send_seconds(onward, position, (position + 1) % pp, self._hardware, self._mesh)
            seconds += send_seconds(back, position, (position - 1) % pp, self._hardware, self._mesh)
        return seconds

    def step_bytes(self, microbatches: int) -> dict[str, int]:
        axes = self._mesh.names or ()
        return {axis: microbatches * self.nbytes[axis] + self.final_nbytes[axis] for axis in axes}

    def memory(self, in_flight: list[int], microbatches: int) -> tuple[Memory, int]:
        """What it holds with so many microbatches in each of its stages, and what comes on top for a moment."""
        kept = 0
        ends = 0  # the executor keeps each pass's inputs and outputs
        recomputed = 0
        passing = self._replicated.gathered
        for stage, count, received, sent in zip(self._load.stages, in_flight, self._received, self._sent):
            needs = activations_of(stage, self._recording)
            kept += count * needs.kept
            ends += count * (received + sent)
            recomputed = max(recomputed, needs.recomputed)
            passing = max(passing, needs.passing)
        activations = kept + recomputed
        in_a_pass = kept + ends + passing
        if microbatches == 1:  # no earlier pass has left gradients, beside which this one's would lie
            in_a_pass -= self._state.gradients
        most = max(
            activations, in_a_pass, self._replicated.updating
        )  # by the update, the activations are gone
        return self._state._replace(activations=activations), most - activations
