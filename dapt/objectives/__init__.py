"""The built-in objectives by name, and every type that a plug-in uses."""

from dapt.artifacts.encoder_config import EncoderConfig, Head
from dapt.artifacts.predictor_spec import PredictorSpec, Readout
from dapt.data.batch import Batch, Targets
from dapt.data.packing import PackedBatch, PackedTargets
from dapt.data.rows import Rows
from dapt.metrics.base import Metric
from dapt.metrics.decoders import ArgmaxDecoder, BoostDecoder, Decoder, ThresholdDecoder
from dapt.models.forward_context import ForwardContext, LossOutput
from dapt.objectives.adversary import Adversary
from dapt.objectives.base import Objective
from dapt.objectives.classification import Classify, Match, Similarity
from dapt.objectives.contrastive import Contrastive
from dapt.objectives.distillation import Distill
from dapt.objectives.masking import Masking, WholeWordMasking
from dapt.objectives.ner import NamedEntities
from dapt.objectives.prompt import Prompt
from dapt.objectives.punctuation import Punctuation
from dapt.objectives.regression import Regress
from dapt.objectives.replaced_token_detection import ReplacedTokenDetection
from dapt.objectives.sequence_order import HalfSwap, NextSentence, ReplyShuffle, SentenceOrder
from dapt.objectives.traits import AuxiliaryModel, Stage, TaskInfo, Teacher, Traits
from dapt.objectives.words import Segmentation, WordOrder
from data_tools.common.errors import UserError
from data_tools.corpus import Corpus
from data_tools.tokenization.tokens import Vocabulary

__all__ = [
    "OBJECTIVES",
    "ArgmaxDecoder",
    "AuxiliaryModel",
    "Batch",
    "BoostDecoder",
    "Corpus",
    "Decoder",
    "EncoderConfig",
    "ForwardContext",
    "Head",
    "LossOutput",
    "Masking",
    "Metric",
    "Objective",
    "PackedBatch",
    "PackedTargets",
    "PredictorSpec",
    "Readout",
    "Rows",
    "Stage",
    "Targets",
    "TaskInfo",
    "Teacher",
    "ThresholdDecoder",
    "Traits",
    "UserError",
    "Vocabulary",
]

# The names seed random generators, and are stored in runs.
OBJECTIVES: dict[str, type[Objective]] = {
    "mlm": Masking,
    "wwm": WholeWordMasking,
    "rtd": ReplacedTokenDetection,
    "sop": SentenceOrder,
    "nsp": NextSentence,
    "half_swap": HalfSwap,
    "reply_shuffle": ReplyShuffle,
    "word_order": WordOrder,
    "similarity": Similarity,
    "segmentation": Segmentation,
    "punctuation": Punctuation,
    "ner": NamedEntities,
    "match": Match,
    "prompt": Prompt,
    "classify": Classify,
    "adversary": Adversary,
    "distill": Distill,
    "contrastive": Contrastive,
    "regress": Regress,
}
