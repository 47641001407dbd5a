"""Move each row of a head to its best offset, and find the size of what that leaves: the row's *unit*.

This is a secant method on the ratio of ``readings.py``, whose zero is the best offset and whose slope is the
inverse of the unit. Moves grow while the ratio does not respond, and long ones repeat until a response is
proven. They bisect once it has changed its sign.
A row whose outputs dwarf its targets is shrunk, and searched again. Rare events and sparse rewards look like
that in most batches. So a shrunk row whose gradient leaps takes its unit from the leap.

Only a `Role.MEAN` needs the slope. Once a predicted spread fits, the Fisher information gives the unit.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from infometric.optim.minibatch.heads import HeadRows, Role
from infometric.optim.minibatch.readings import LARGEST_RATIO, Evidence, Reading, joint_inputs

# Sizes of the ratio.
_NEAR = 0.7
_FAR = 2.0  # beyond this, a bounded gradient or dropout may have bent it
_RESPONSE = (0.75, 2.25)  # limits on the three standard errors by which a move must change it
_BLIND = 1e-5  # the loss ignores the offset,
_BLIND_MOVES = 3  # if that lasts; the signs of absolute errors often cancel in one batch

# A sequential test of a row's responses, in multiples of the least that is clear (Page, 1954).
_STRONGEST = 1.4  # so that one odd reading, which enters two responses, proves nothing
_CHANCE = 0.75  # is taken off each
_PROOF = 1.5
_OVERWHELMING = 10.0  # a gain that is proof by itself, in standard errors of a ratio that is all noise

# Lengths of a move.
_MEAN_PROBE = 0.9  # natural units, for a KL divergence of 0.4
_GENTLE_PROBE = 1 / 16  # of the outputs' spread
_OTHER_PROBE = 0.5  # several of these rows share one divergence
_GROWTH = 4.0
_MAX_LOG_MOVE = 3.0
_LONG = 2.0  # times the natural unit or the spread, and so beyond a first move
_FUTILE = 1e6  # times the expected unit
_HEADROOM = 32.0  # for two more moves before a dtype overflows
_MAX_MOVE = 1e12
_MIN_MOVE = 1e-10
_RESOLUTION = 3e-7  # of the offset, in float32

# Cosines.
_AGREEING = 0.5
_ALIGNED = 0.55
_CLEARLY_ALIGNED = 0.7
_PARALLEL = 0.95

_VISIBLE = 0.7
_FADED = 1e-2  # of a row's largest gradient
_SWOLLEN = 8.0  # times a row's `Search.calm`
_FAINT = 1 / 8  # of the typical gradient of all rows
_SHRINK = 1 / 16
_OWN_SIZE = (0.25, 2.0)  # of a residual that is mostly the row's own outputs, over their spread
_LEAP = (8.0, 2.0)  # times the size and the slope of a gradient that showed only the row's own outputs
_SUSPICIOUS = 30.0  # times the gradient of a log loss that fits; such targets are probably large
_SHARP = 100.0  # the information of a shape, such as a large rate, that is searched like a mean
_SLIGHT = 0.01  # that of a shape which hardly matters, such as many degrees of freedom

# In units.
_FIRST_SPREAD = 0.1
_LEAST_SHIFT = 0.6  # training makes a smaller one as well
_LEAST_SHAPE_SHIFT = 0.4  # to undo more would raise the loss again
_STANDARD = (0.15, 3.0)  # a unit in this range is taken for 1


class Peers(NamedTuple):
    """What a row is compared with: the greatest `Search.longest_move` and `Search.typical_size` of a head."""

    longest_move: float
    typical_size: float


class _Response(NamedTuple):
    """What the last move did to each row's ratio.

    Attributes:
        ratio: The ratio now.
        gain: Its change in the move's direction.
        strength: That, over the least that stands out from the noise.
        is_typical: Whether it is like that of the other rows to the first move.
        agreement: The cosine between the two readings' covariances.
        flips: Whether it has changed its sign.
        least: The lesser of its sizes before and after.
        most: The greater.
        alignment: Its mean over both readings, where the nearer counts more.
    """

    ratio: Tensor
    gain: Tensor
    strength: Tensor
    is_typical: Tensor
    agreement: Tensor
    flips: Tensor
    least: Tensor
    most: Tensor
    alignment: Tensor

    @property
    def is_clear(self) -> Tensor:
        """Whether the gain stands out from the noise."""
        return (self.strength > 1) | self.is_typical

    @property
    def is_linear(self) -> Tensor:
        """Whether the move stayed where the ratio is proportional to the offset."""
        return (self.least < _NEAR) & (self.most < _FAR)

    @property
    def is_noise(self) -> Tensor:
        """Whether the gradients show neither an offset nor anything to learn from the inputs."""
        is_small = (self.least < _FAR) & (self.most < 2 * _FAR) & (self.gain < _FAR)
        return (self.agreement < _AGREEING) & is_small

    @property
    def is_quiet(self) -> Tensor:
        """Whether the move was too short to tell anything."""
        return ~self.is_clear & (self.is_linear | self.flips)


@dataclass
class Search:
    """The search of one head. Its tensors have an entry for each row. Their names are keys of a saved state.

    Attributes:
        roles: The row's `Role`.
        are_logs: Whether it goes through an exponential.
        trunk: The parameters that the head's inputs depend on.
        may_fit: Whether the model has been trained, so that the first moves must be gentle.
        safe_move: The length beyond which moves may soon overflow. It is 0 once a loss was not finite.
        direction: That in which all rows move: the bias, or without one the mean input.
        start: The head as it was given.
        covariance: That of the last reading.
        ratio: That of the last reading.
        information: That of the last reading.
        alignment: That of the last reading.
        move: The last move.
        streak: How many moves in a row have kept the ratio's sign.
        evidence: By how much its latest responses exceed chance.
        unit: The unit, as far as it is known.
        pull: The size of the row's gradient in that unit, and so its part in the gradient of the trunk.
        peak: The largest size of that gradient since the row was last shrunk.
        calm: The largest `Reading.norm` at the start, or while all moves are short.
        ceiling: The largest that targets without rare events could cause.
        compliance: The spread of a residual, over the size of its gradient.
        was_quiet: Whether the last move was too short to tell anything.
        has_slope: Whether any reading has had a ratio that is not zero.
        has_shrunk: Whether the row has been shrunk.
        has_shifted: Whether `finish` has kept a change of its offset.
        is_constant: Whether its targets have no spread that a move could resolve.
        is_found: Whether it is at its best offset.
        readings: The number of readings so far.
    """

    roles: Tensor
    are_logs: Tensor
    trunk: list[str]
    may_fit: bool
    safe_move: float
    direction: Tensor
    start: Tensor
    covariance: Tensor
    ratio: Tensor
    information: Tensor
    alignment: Tensor
    move: Tensor
    streak: Tensor
    evidence: Tensor
    unit: Tensor
    pull: Tensor
    peak: Tensor
    calm: Tensor
    ceiling: Tensor
    compliance: Tensor
    was_quiet: Tensor
    has_slope: Tensor
    has_shrunk: Tensor
    has_shifted: Tensor
    is_constant: Tensor
    is_found: Tensor
    readings: int

    @classmethod
    def of(cls, rows: HeadRows, matrix: Tensor, batch: Evidence, has_bias: bool, may_fit: bool) -> Self:
        """The search of a head ``matrix``, in its own dtype, before its first reading."""
        safe_move = torch.finfo(matrix.dtype).max / _HEADROOM
        matrix = matrix.cpu().double()
        if has_bias:
            direction = torch.zeros_like(matrix[0])
            direction[-1] = 1
        else:
            direction = batch.inputs.sum(0)
            direction = (direction / (batch.inputs @ direction).norm()).nan_to_num(0)

        roles = torch.tensor(rows.roles, device="cpu")
        are_logs = torch.tensor(rows.are_logs, device="cpu")
        zeros = torch.zeros_like(matrix[:, 0])
        progress = dict.fromkeys(("ratio", "information", "alignment", "move", "pull"), zeros)
        progress |= dict.fromkeys(("streak", "evidence", "peak", "calm", "compliance"), zeros)
        progress |= dict.fromkeys(("was_quiet", "has_slope", "is_constant"), zeros.bool())
        progress |= dict.fromkeys(("has_shrunk", "has_shifted"), zeros.bool())
        progress |= {"unit": zeros + 1, "ceiling": zeros + math.inf, "is_found": roles == Role.UNITLESS}
        progress |= {"start": matrix, "covariance": matrix * 0}
        return cls(roles, are_logs, rows.trunk, may_fit, safe_move, direction, **progress, readings=0)

    def rescale_direction(self, batches: list[Evidence]) -> None:
        """Let a move of 1 change the outputs on these batches by 1, as that of a bias does on any.

        The mean of one batch's centred inputs is noise, which moves the outputs of other batches far less.
        """
        if length := float((joint_inputs(batches) @ self.direction).norm()):
            self.direction, self.move = self.direction / length, self.move * length

    def advance(self, matrix: Tensor, reading: Reading, peers: Peers) -> Tensor:
        """Take in a reading of the head ``matrix``, and return the head to read next."""
        self.information = reading.information.where(reading.information > 0, self.information)
        response = self._response(reading)
        self._drop_unsearchable(response, reading)

        natural = self._natural_unit(reading)
        is_rare = self._watch_for_leaps(reading)
        is_searched = self._is_mean & ~is_rare
        has_swollen = self._watch_for_swelling(reading, natural, peers)
        # This comes first, since a lost gradient would pass for an overwhelming response.
        gives_up = is_searched & (has_swollen | self._is_futile(response, reading, natural))
        is_proven = self._weigh_response(response, reading) & ~gives_up
        is_sure = is_proven | self._seems_standard(reading, natural, peers)
        arrives = is_searched & is_sure & self._shows_slope(response, reading)
        stays = is_rare | self.is_found & (self.move == 0) & is_sure
        is_found = torch.where(self._is_mean, arrives | gives_up | stays, self._is_near(response, natural))
        is_found |= self.is_constant | (self.roles == Role.UNITLESS)
        length = self._next_length(response, reading, natural, is_sure)
        move = torch.where(response.ratio > 0, -length, length).masked_fill(is_found, 0)

        inverse_slope = self.move.abs() / response.gain
        shift = torch.where(arrives, -response.ratio * inverse_slope, move)
        way_back = (self.start - matrix) @ reading.mean
        shift = shift.where(~gives_up, way_back)
        unit = torch.where(arrives, inverse_slope / reading.visibility, self.unit)
        unit = torch.where(is_rare, (self.peak * self.compliance).clamp_max(1), unit)
        # A gradient that swells does so in proportion to the residual.
        first_residual = (way_back.abs() * self.calm / reading.norm).where(has_swollen, 1)
        unit = torch.where(gives_up, first_residual.clamp_min(1), unit).where(self._is_mean, natural)

        shrinks = arrives | is_found & (self.roles == Role.LOCATION)
        shrinks &= _is_mostly_own(response.alignment, unit / reading.spread)
        factor = torch.ones_like(unit).masked_fill(shrinks, _SHRINK)

        self.covariance = reading.covariance
        self.ratio = response.ratio
        self.alignment = reading.alignment.where(reading.spread > 0, self.alignment).masked_fill(shrinks, 0)
        self.was_quiet = response.is_quiet & (self.move != 0)
        self.move = move
        self.readings += 1
        self.evidence = self.evidence.masked_fill(gives_up | is_rare, _PROOF)  # or it would be searched again
        self.peak = self.peak.masked_fill(shrinks, 0)
        self.unit = unit * factor
        self.pull = reading.size * torch.where(is_found, unit, length * response.ratio.abs().clamp_min(1))
        self.has_shrunk = self.has_shrunk | shrinks
        self.is_found = is_found & ~shrinks
        return self._rescale(matrix, factor, shift, reading)

    @property
    def longest_move(self) -> float:
        """The length of the longest among the last moves."""
        return float(self.move.abs().max())

    def typical_size(self, reading: Reading) -> float:
        """The mean size of the gradients of the rows that are means; 0 if none is."""
        return float(reading.size[self.roles == Role.MEAN].mean().nan_to_num(0))

    def strains_float16(self, matrix: Tensor) -> bool:
        """Whether the moves to the head ``matrix`` have taken an output near the largest float16."""
        shifts = (matrix - self.start) @ self.direction / self.direction.square().sum()
        return bool(shifts.abs().max() > torch.finfo(torch.float16).max / _HEADROOM)

    def doubt_spread(self, reading: Reading) -> bool:
        """Search those locations like means whose spread seems far off. Returns whether there are any."""
        is_large = reading.size > _SUSPICIOUS * reading.information.sqrt()
        doubts = (self.roles == Role.LOCATION) & (is_large | (reading.alignment > _PARALLEL))
        self.roles = self.roles.masked_fill(doubts, Role.MEAN)
        return bool(doubts.any())

    def finish(self, matrix: Tensor, reading: Reading) -> Tensor:
        """Settle the units, and return the head ``matrix`` without the changes that have proved needless.

        So a head that already fits ends exactly as it was.
        """
        self.roles = self.roles.masked_fill(self._is_mean, Role.MEAN)
        is_unitless = self.roles == Role.UNITLESS
        first_spread = reading.spread_of(self.start)
        stays_shrunk = self.has_shrunk & (self.unit < first_spread / 4) & ~is_unitless
        unit = self.unit.where(stays_shrunk, self.unit.maximum(first_spread))
        self.unit = unit.masked_fill(is_unitless | (_STANDARD[0] < unit) & (unit < _STANDARD[1]), 1)

        shift = (matrix - self.start) @ reading.mean
        least = torch.where(self.roles == Role.SHAPE, _LEAST_SHAPE_SHIFT, _LEAST_SHIFT)
        self.has_shifted = (shift.abs() > least * self.unit) & ~is_unitless
        # Outputs that start far too small would give the trunk a gradient that soon grows as much.
        factor = (_FIRST_SPREAD * unit / first_spread).clamp_min(1).minimum(unit)
        factor = factor.where((self.unit > _STANDARD[1]) & (self.roles <= Role.LOCATION), 1)
        result = self._rescale(self.start, factor, shift.where(self.has_shifted, 0), reading)

        # Constant targets show no unit, and may begin to vary. The other rows have the best guess at it.
        others = self.unit[(self.roles == Role.MEAN) & ~self.is_constant]
        guess = min(float(others.median()), 1.0) if len(others) else 1.0
        self.unit = self.unit.where(~self.is_constant, self.unit.clamp_min(guess))
        return matrix.where(stays_shrunk[:, None], result)

    def _rescale(self, matrix: Tensor, factor: Tensor, shift: Tensor, reading: Reading) -> Tensor:
        """Scale each row's outputs about their mean, and shift them."""
        offsets = (1 - factor) * (matrix @ reading.mean) + shift
        return factor[:, None] * matrix + offsets.outer(self.direction)

    @property
    def _is_mean(self) -> Tensor:
        return (self.roles == Role.MEAN) | (self.roles == Role.SHAPE) & (self.information > _SHARP)

    @property
    def _is_curved(self) -> Tensor:
        return (self.roles == Role.SHAPE) | self.are_logs

    def _natural_unit(self, reading: Reading) -> Tensor:
        """The change that one outcome can tell; at most a logarithm's 1, or a softplus's value."""
        unit = self.information.rsqrt().nan_to_num(posinf=1)
        return unit.where(~self._is_curved, unit.minimum(reading.offset.clamp_min(1)))

    def _response(self, reading: Reading) -> _Response:
        last = self.ratio
        # A row that has lost its gradient has gone too far, as below a ReLU.
        too_far = last.where(self.pull == 0, -LARGEST_RATIO * last.sign())
        ratio = reading.ratio.where(~reading.ratio.isnan(), too_far)
        gain = (ratio - last) * self.move.sign()
        agreement = reading.agreement(self.covariance)
        noise = (2 * (1 - agreement).clamp_min(0) / reading.degrees).sqrt()  # the gain's standard error
        strength = gain / (3 * noise).clamp(*_RESPONSE)
        is_typical = torch.zeros_like(self.is_found)
        if self.readings == 1 and (means := self._is_mean).any():
            # Standardised targets are likely, so the rows vouch for each other.
            typical = gain[means].median()
            if typical > (2 * noise[means].median()).clamp(*_RESPONSE):
                is_typical = means & (gain > noise / 2)
                gain = gain.where((strength > 1) | ~is_typical, typical)

        weight = (1 + last.square()) / (2 + last.square() + ratio.square())
        return _Response(
            ratio=ratio,
            gain=gain,
            strength=strength,
            is_typical=is_typical,
            agreement=agreement,
            flips=ratio * last < 0,
            least=ratio.abs().minimum(last.abs()),
            most=ratio.abs().maximum(last.abs()),
            alignment=self.alignment.lerp(reading.alignment, weight),
        )

    def _drop_unsearchable(self, response: _Response, reading: Reading) -> None:
        """Note the rows whose loss ignores the offset or has no best one, and those with constant targets."""
        length = self.move.abs()
        self.has_slope = self.has_slope | (response.most > _BLIND)
        is_blind = self.was_quiet & ~self.has_slope & (self.readings >= _BLIND_MOVES)
        is_blind |= (response.most < _BLIND) & (reading.size == 0)
        self.roles = self.roles.masked_fill(is_blind | (length > _MAX_MOVE), Role.UNITLESS)
        is_unresolved = (length > 0) & (length < _RESOLUTION * reading.offset.abs() + _MIN_MOVE)
        self.is_constant = self.is_constant | is_unresolved & self._is_mean

    def _watch_for_leaps(self, reading: Reading) -> Tensor:
        """Add to `peak` and `ceiling`, and return which shrunk rows have had a gradient far too large."""
        self.peak = self.peak.maximum(reading.size)
        # A bounded gradient loses its size far from the best offset, but not its slope.
        ceiling = (_LEAP[0] * reading.size).maximum(_LEAP[1] * reading.slope.abs())
        is_lower = (reading.alignment > _PARALLEL) & (ceiling < self.ceiling)
        self.ceiling = ceiling.where(is_lower, self.ceiling)
        self.compliance = (reading.spread / reading.size).where(is_lower, self.compliance)
        return (self.roles == Role.MEAN) & self.has_shrunk & (self.peak > self.ceiling)

    def _weigh_response(self, response: _Response, reading: Reading) -> Tensor:
        """Add to `evidence`, and return whether it proves that the row responds to its offset."""
        is_proven = (self.evidence >= _PROOF) | (response.gain * reading.degrees.sqrt() > _OVERWHELMING)
        added = (response.strength.clamp_max(_STRONGEST) - _CHANCE).where(self.move != 0, 0)
        self.evidence = (self.evidence + added).clamp_min(0).masked_fill(is_proven, _PROOF)
        return self.evidence >= _PROOF

    def _seems_standard(self, reading: Reading, natural: Tensor, peers: Peers) -> Tensor:
        """Whether all moves are short and a row's gradient is ordinary, so that it needs no proof.

        If chance misleads all rows, training soon shows that. It does not for one beside others in large
        units, for one whose gradient the others drown, nor for a head with too many inputs for its batch.
        """
        is_short = natural.maximum(reading.spread) * _GROWTH > peers.longest_move
        is_ordinary = (reading.size >= _FAINT * peers.typical_size) & (reading.size * natural < _SUSPICIOUS)
        return is_short & is_ordinary & (reading.visibility > _VISIBLE)

    def _watch_for_swelling(self, reading: Reading, natural: Tensor, peers: Peers) -> Tensor:
        """Add to `calm`, and return whether a long move has added mostly noise to the gradient.

        That happens under a policy's quadratic cost, or with much dropout. No longer move can show more.
        """
        is_disturbed = _LONG * natural.maximum(reading.spread) < peers.longest_move  # rows may share a cost
        self.calm = self.calm.maximum(reading.norm.masked_fill(is_disturbed, 0))
        is_noisy = (reading.size > _SWOLLEN * self.calm) & (reading.ratio.abs() < _FAR)
        return self._is_long(reading, natural) & is_noisy & ~self._is_curved

    def _is_futile(self, response: _Response, reading: Reading, natural: Tensor) -> Tensor:
        """Whether a row has gone as far as it can and met only noise, as a policy with bounded rewards does.

        Its gradient may vanish on the way: rounding swallows the actions' noise, or importance ratios fade.
        """
        residual = reading.size / reading.visibility * natural.square()  # if the loss is a log loss
        expected = natural.maximum(reading.spread).maximum(residual)
        is_at_limit = response.is_noise & (self.move.abs() > (_FUTILE * expected).clamp_max(self.safe_move))
        has_faded = response.is_noise & (reading.size < _FADED * self.peak) | reading.ratio.isnan()
        return self._is_long(reading, natural) & (is_at_limit | has_faded & (self.evidence < _PROOF))

    def _is_long(self, reading: Reading, natural: Tensor) -> Tensor:
        return self.move.abs() > _LONG * natural.maximum(reading.spread)

    def _shows_slope(self, response: _Response, reading: Reading) -> Tensor:
        """Whether a response gives the unit, or brackets the offset as closely as the row's outputs allow."""
        length = self.move.abs()
        is_fine = response.flips & (length < LARGEST_RATIO * reading.spread)
        # Whether to shrink an aligned row depends on its unit, which a bent ratio overstates.
        is_small = length / response.gain / reading.visibility < _OWN_SIZE[1] * reading.spread
        is_fine &= torch.where(response.alignment > _CLEARLY_ALIGNED, is_small, response.least < _FAR)
        is_sudden = self.was_quiet & (response.least < _NEAR)  # a quarter of the move had no response
        return response.is_clear & (response.is_linear | is_sudden | is_fine)

    def _is_near(self, response: _Response, natural: Tensor) -> Tensor:
        """Whether a row can rest. It may have to follow the others later, but not for one noisy reading."""
        size = response.ratio.abs()
        may_be_noise = self.is_found & (size < _FAR) & (response.flips | response.is_linear)
        return (size < _NEAR) | may_be_noise | (natural.square() * self.information < _SLIGHT)

    def _next_length(self, response: _Response, reading: Reading, natural: Tensor, is_sure: Tensor) -> Tensor:
        """Count the streak, and return the length of the next move."""
        # After a flip, moves of 1/2, 1/4 and 1/4 reach the bracket's other end, which may no longer hold.
        has_moved = self.move != 0
        self.streak = (self.streak + 1).masked_fill(response.flips, 0).where(has_moved, 1 + 2 * self._is_mean)
        growth = (self.streak - 2).exp2().clamp_max(_GROWTH).masked_fill(response.flips, 7 / 8)
        growth = growth.masked_fill(self._is_mean & response.is_quiet, _GROWTH)
        secant = (response.ratio.abs().clamp_min(0.5) / response.gain).where(response.is_clear, math.inf)
        factor = secant.clamp_min(1 / 8).minimum(growth)
        # A response that is not yet proven must come again, from a move as long.
        factor = factor.where(is_sure | ~self._is_mean, torch.where(self.evidence > 0, 1, _GROWTH))
        length = self.move.abs() * factor

        mean_probe = (_MEAN_PROBE * natural).maximum(reading.spread)
        if self.may_fit:
            mean_probe = torch.where(reading.spread > 0, _GENTLE_PROBE * reading.spread, mean_probe)
        mean_probe = mean_probe.where(~self.has_shrunk, 2 * self.unit)
        probe = mean_probe.where(self._is_mean, _OTHER_PROBE * natural)
        length = length.where(has_moved, probe)
        length = length.maximum(probe * ((self.roles == Role.LOCATION) & (self.streak > 1)))

        # An exponential must not overflow. A softplus is one below 1, and above that it must stay positive.
        limit = torch.where(response.ratio < 0, _MAX_LOG_MOVE * natural, 0.75 * reading.offset)
        limit = limit.masked_fill(self.are_logs, 0).clamp_min(_MAX_LOG_MOVE)
        return length.where(~self._is_curved, length.minimum(limit))


def _is_mostly_own(alignment: Tensor, size: Tensor) -> Tensor:
    """Whether a residual of this ``size``, over the outputs' spread, is mostly those outputs."""
    least, most = _OWN_SIZE
    return (alignment > _ALIGNED) & (size < most) & ((size > least) | (alignment > _PARALLEL))
