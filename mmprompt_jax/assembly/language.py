"""Puts together the model and the layout for Querying as Prompt and its baselines."""

from collections.abc import Sequence

import tokenizers
from flax import linen as nn

from data_pipelines.batching.frames_layout import FramesLayout
from data_pipelines.dataset import FeatureSpec, Task
from data_pipelines.errors import UserError
from data_pipelines.modalities.features import needs_standardizing
from data_pipelines.modalities.templates import ANSWER_TOKENS, Template
from mmprompt_jax.config import Settings
from mmprompt_jax.methods.bottlenecks import Bottlenecks
from mmprompt_jax.methods.prompts import added_tokens
from mmprompt_jax.methods.querying import Concatenation, Queries
from mmprompt_jax.models.answering import Answerer, AnswerHead, LinearHead
from mmprompt_jax.models.language import LanguageModel


def assemble(
    settings: Settings,
    backbone: LanguageModel,
    tokenizer: tokenizers.Tokenizer,
    task: Task,
    features: tuple[FeatureSpec, ...],
    prompts: nn.Module | None,
) -> tuple[Answerer, FramesLayout]:
    query, spec, limit = settings.query, backbone.spec, backbone.text_spec.positions
    template = Template(settings.data.template, tokenizer, limit)
    features = () if query.kind == "none" else features
    fusion, prefix = _fusion(settings, backbone, features)
    if backbone.deberta and prefix + limit > backbone.deberta.positions:
        raise UserError(
            f"The backbone has {backbone.deberta.positions} positions, too few for the {prefix} "
            f"rows of the features and {limit} of text. Lower data.max_text_length or data.frames."
        )
    adapters = None
    if query.adapter_factor:
        adapters = Bottlenecks(spec.width, max(spec.width // query.adapter_factor, 1))
    layout = FramesLayout(
        max_text_length=limit,
        texts=len(task.classes) if task.kind == "multiple_choice" else 1,
        mask_token=template.mask_token,
        features=features,
        standardized=tuple(
            x.name
            for x in features
            if query.standardize == "always"
            or (query.standardize == "auto" and needs_standardizing(x))
        ),
        added_tokens=prefix + added_tokens(settings.prompt, spec.depth),
    )
    return Answerer(backbone, _head(task, template), fusion, prompts, adapters), layout


def _fusion(
    settings: Settings, backbone: LanguageModel, features: Sequence[FeatureSpec]
) -> tuple[nn.Module | None, int]:
    """Also returns the number of rows that go before the text."""
    query, names = settings.query, tuple(x.name for x in features)
    if not features:
        return None, 0
    if query.kind != "concat":
        return Queries(query, backbone.spec, names), len(names) * query.length
    # Only DeBERTa's relative positions tell the order of rows that have no position of their own.
    positions = query.frame_positions or backbone.deberta is None
    return Concatenation(backbone.spec, names, positions), sum(x.frames for x in features)


def _head(task: Task, template: Template) -> nn.Module:
    if task.kind == "regression" or template.mask_token is None:
        return LinearHead(len(task.classes))
    names = ("Yes", "No") if task.kind == "multiple_choice" else task.classes
    longest = 1 if task.kind == "multiple_choice" else ANSWER_TOKENS
    answers = tuple(template.answer(name)[:longest] for name in names)
    seen: dict[tuple[int, ...], str] = {(): ""}
    for name, answer in zip(names, answers, strict=True):
        if (other := seen.setdefault(tuple(sorted(answer)), name)) != name:
            raise UserError(
                f"The answers {other!r} and {name!r} look the same to this model, which averages "
                f"their first {longest} tokens. Rename one, or use a data.template without [MASK]."
            )
    return AnswerHead(answers)
