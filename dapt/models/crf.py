"""A linear-chain CRF, and the BiLSTM-CRF tagger built on it. Attribute names are stored."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dapt.artifacts.encoder_config import EncoderConfig

# At an encoder's learning rate, unscaled transitions would stay near zero.
TRANSITION_SCALE = 20.0


class CRF(nn.Module):
    """`emissions` are (rows, length, tags), and `mask` is true on a non-empty prefix of each."""

    def __init__(self, tag_count: int) -> None:
        super().__init__()
        self.transitions = nn.Parameter(torch.zeros(tag_count, tag_count))
        self.edges = nn.Parameter(torch.zeros(2, tag_count))

    def get_transition_scores(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the (tags, tags) transition scores, and the (tags,) start and end scores."""
        start, end = self.edges.float() * TRANSITION_SCALE
        return self.transitions.float() * TRANSITION_SCALE, start, end

    def compute_log_likelihood(self, emissions: Tensor, tags: Tensor, mask: Tensor) -> Tensor:
        """Return the (rows,) log-likelihood of the (rows, length) `tags`."""
        transitions, start, end = self.get_transition_scores()
        last_tags = tags.gather(1, mask.sum(1, keepdim=True) - 1)[:, 0]
        score = start[tags[:, 0]] + end[last_tags]
        score = score + (emissions.gather(2, tags[..., None])[..., 0] * mask).sum(1)
        score = score + (transitions[tags[:, :-1], tags[:, 1:]] * mask[:, 1:]).sum(1)

        first, *later = emissions.unbind(1)
        alpha = start + first
        for emission, is_token in zip(later, mask.T[1:], strict=True):
            next_alpha = (alpha[:, :, None] + transitions).logsumexp(1) + emission
            alpha = torch.where(is_token[:, None], next_alpha, alpha)
        return score - (alpha + end).logsumexp(1)

    @torch.no_grad()
    def decode_viterbi(self, emissions: Tensor, mask: Tensor) -> Tensor:
        """Return the (rows, length) most probable tags."""
        transitions, start, end = self.get_transition_scores()
        first, *later = emissions.unbind(1)
        scores, backpointers = start + first, []
        same_tag = torch.arange(len(transitions), device=transitions.device)
        for emission, is_token in zip(later, mask.T[1:, :, None], strict=True):
            next_scores, previous_tags = (scores[:, :, None] + transitions).max(1)
            scores = torch.where(is_token, next_scores + emission, scores)
            backpointers.append(torch.where(is_token, previous_tags, same_tag))
        path = [(scores + end).argmax(1, keepdim=True)]
        for previous_tags in reversed(backpointers):
            path.append(previous_tags.gather(1, path[-1]))
        return torch.cat(path[::-1], 1)


class Emissions(NamedTuple):
    """Padded (rows, length, tags) `scores` of concatenated tokens, which `indices` locate."""

    crf: CRF
    scores: Tensor
    lengths: Tensor
    indices: tuple[Tensor, Tensor]

    @property
    def mask(self) -> Tensor:
        """An empty row has one token: it adds no loss, but gives every weight a gradient."""
        positions = torch.arange(self.scores.shape[1], device=self.scores.device)
        return positions < self.lengths.clamp(min=1)[:, None]

    def compute_loss(self, tags: Tensor) -> Tensor:
        """Return the summed negative log-likelihood of the (tokens,) `tags`."""
        padded_tags = tags.new_zeros(self.scores.shape[:2]).index_put(self.indices, tags)
        log_likelihood = self.crf.compute_log_likelihood(self.scores, padded_tags, self.mask)
        return -(log_likelihood * (self.lengths > 0)).sum()

    def decode_tags(self) -> Tensor:
        """Return the (tokens,) most probable tags."""
        return self.crf.decode_viterbi(self.scores, self.mask)[self.indices]


class BiLSTMCRF(nn.Module):
    """A bidirectional LSTM whose outputs are the emissions of a CRF."""

    def __init__(self, config: EncoderConfig, tag_count: int) -> None:
        super().__init__()
        width = max(config.hidden_size // 6, 16)
        # Two plain LSTMs on padded rows are several times as fast as one on packed sequences.
        self.rightward = nn.LSTM(config.hidden_size, width, batch_first=True)
        self.leftward = nn.LSTM(config.hidden_size, width, batch_first=True)
        self.out = nn.Linear(2 * width, tag_count)
        self.crf = CRF(tag_count)

    def forward(self, states: Tensor, offsets: Tensor, max_shape: tuple[int, int]) -> Emissions:
        """Score concatenated rows.

        Args:
            states: (tokens, hidden size)
            offsets: (tokens,) The offset of each token in its row.
            max_shape: Bounds on the row count and length. Computing them would block the host.
        """
        rows = (offsets == 0).cumsum(0) - 1
        lengths = rows.new_zeros(max_shape[0]).index_add_(0, rows, torch.ones_like(rows))

        def pad_rows(values: Tensor, columns: Tensor) -> Tensor:
            return values.new_zeros(*max_shape, values.shape[1]).index_put((rows, columns), values)

        reversed_offsets = lengths[rows] - 1 - offsets
        with torch.autocast(states.device.type, enabled=False):
            states = states.to(self.out.weight.dtype)
            rightward = self.rightward(pad_rows(states, offsets))[0][rows, offsets]
            leftward = self.leftward(pad_rows(states, reversed_offsets))[0][rows, reversed_offsets]
            scores = pad_rows(self.out(torch.cat([rightward, leftward], 1)).float(), offsets)
        return Emissions(self.crf, scores, lengths, (rows, offsets))
