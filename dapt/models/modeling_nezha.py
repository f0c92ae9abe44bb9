"""NEZHA for transformers 5, which has none: BERT with relative attention and no position table.

This file is copied into each NEZHA export, and loaded there by `trust_remote_code=True`.
"""

from typing import Any, ClassVar

from torch import Tensor, nn
from transformers.models.bert import modeling_bert as bert
from transformers.models.bert.configuration_bert import BertConfig

from .attention import build_relative_table, compute_eager_attention


class NezhaConfig(BertConfig):
    model_type = "nezha"


class NezhaEmbeddings(nn.Module):
    def __init__(self, config: NezhaConfig) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.token_type_embeddings = nn.Embedding(config.type_vocab_size, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(
        self,
        input_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **_: Any,
    ) -> Any:
        words = self.word_embeddings(input_ids) if inputs_embeds is None else inputs_embeds
        types = self.token_type_embeddings.weight[0 if token_type_ids is None else token_type_ids]
        return self.dropout(self.LayerNorm(words + types))


class NezhaSelfAttention(bert.BertSelfAttention):
    def forward(self, states: Tensor, attention_mask: Tensor | None = None, **_: Any) -> Any:
        size = self.attention_head_size
        query, key, value = (
            project(states).unflatten(-1, (-1, size)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        max_distance = getattr(self.config, "max_relative_position", 64)
        table = build_relative_table(max_distance, size, states.device)
        context = compute_eager_attention(query, key, value, attention_mask, self.dropout, table)
        return context.transpose(1, 2).flatten(2), None


class NezhaPreTrainedModel(bert.BertPreTrainedModel):
    config_class = NezhaConfig
    base_model_prefix = "nezha"
    # Only eager attention gets its mask as a bias to add.
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = False

    @property
    def bert(self) -> Any:
        """The name under which BERT's forward methods look for the encoder."""
        return self.nezha


class NezhaModel(NezhaPreTrainedModel, bert.BertModel):
    config_class = NezhaConfig

    def __init__(self, config: NezhaConfig, add_pooling_layer: bool = True) -> None:
        super().__init__(config, add_pooling_layer)
        self.embeddings = NezhaEmbeddings(config)
        for layer in self.encoder.layer:
            layer.attention.self = NezhaSelfAttention(config)
        self.post_init()


class NezhaForMaskedLM(NezhaPreTrainedModel):
    config_class = NezhaConfig
    _tied_weights_keys: ClassVar = {
        "cls.predictions.decoder.weight": "nezha.embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    }
    forward = bert.BertForMaskedLM.forward
    get_output_embeddings = bert.BertForMaskedLM.get_output_embeddings
    set_output_embeddings = bert.BertForMaskedLM.set_output_embeddings

    def __init__(self, config: NezhaConfig) -> None:
        super().__init__(config)
        self.nezha = NezhaModel(config, add_pooling_layer=False)
        self.cls = bert.BertOnlyMLMHead(config)
        self.post_init()


class NezhaForSequenceClassification(NezhaPreTrainedModel):
    config_class = NezhaConfig
    forward = bert.BertForSequenceClassification.forward

    def __init__(self, config: NezhaConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.nezha = NezhaModel(config)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()


class NezhaForTokenClassification(NezhaPreTrainedModel):
    config_class = NezhaConfig
    forward = bert.BertForTokenClassification.forward

    def __init__(self, config: NezhaConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.nezha = NezhaModel(config, add_pooling_layer=False)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()
