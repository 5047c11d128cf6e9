"""Puts a model together from its settings, and makes the parameters that it starts with."""

import math

import jax
import tokenizers
from flax import linen as nn
from flax import traverse_util

from data_pipelines.batching.collate import Collator
from data_pipelines.batching.vilt_collator import ViltCollator
from data_pipelines.dataset import DataRules, FeatureSpec, Task
from data_pipelines.errors import UserError
from data_pipelines.modalities.features import needs_standardizing
from data_pipelines.modalities.templates import ANSWER_TOKENS, Template
from data_pipelines.modalities.text import TemplatedText
from mmprompt_jax.config import Settings, defaults, sections
from mmprompt_jax.engine import auxiliary, compiling, inputs
from mmprompt_jax.engine.model import Model
from mmprompt_jax.engine.optimizer import merge_params, split_params
from mmprompt_jax.models.context import Problem
from mmprompt_jax.models.heads import AnswerHead, Head
from mmprompt_jax.models.language import LanguageModel
from mmprompt_jax.models.method import Path
from mmprompt_jax.models.network import Child, Network
from mmprompt_jax.models.vilt import Vilt
from mmprompt_jax.pretrained.parts import Backbone, Params


def count_params(params: Params) -> int:
    """Returns how many numbers a tree of parameters holds."""
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(params))


def check(settings: Settings, backbone: Backbone) -> None:
    """Raises a `UserError` if one of the settings' methods cannot adapt this backbone."""
    for _, method in sections.methods(settings):
        method.check(backbone.module.encoders, settings)


def assemble(
    settings: Settings,
    backbone: Backbone,
    tokenizer: tokenizers.Tokenizer,
    task: Task,
    modalities: tuple[str, ...],
    features: tuple[FeatureSpec, ...] = (),
    rules: DataRules = DataRules(),  # noqa: B008
) -> Model:
    """Returns a run's model: the backbone, its methods, a head and the layout of its batches.

    Args:
        settings: The run's settings, which name the methods.
        backbone: The pretrained model. Its weights are not read.
        tokenizer: The tokenizer of its texts.
        task: The kind of task, and its classes.
        modalities: The inputs' names, in the order of their bits in a missing case.
        features: The size and statistics of each input that comes as vectors.
        rules: What was fitted on the training rows, such as each table's categories.
    """
    data = settings.data
    candidates = task.choices or 1
    preprocessor = inputs.preprocessor(backbone, tokenizer, candidates)
    kinds = preprocessor.with_features({spec.name: spec for spec in features}, 0).modalities
    fusion = backbone.module.with_towers(tuple(inputs.new_towers(data.modalities, features, rules)))
    if isinstance(fusion, LanguageModel) and fusion.towers:
        features += tuple(inputs.towers_as_features(fusion.towers, data.frames))
    problem = Problem(task, modalities, fusion.encoders, features, adds_absences=bool(data.inputs))
    methods = sections.methods(settings)
    added_tokens = {
        encoder: sum(method.added_tokens(encoder, problem) for _, method in methods)
        for encoder in problem.encoders
    }

    layout: Collator
    if isinstance(fusion, Vilt):
        assert backbone.image_rule
        layout = ViltCollator(
            kinds,
            (added_tokens["joint"],),
            image_rule=backbone.image_rule,
            empty_text=tuple(tokenizer.encode("").ids),
            absent_image=settings.backbone.absent_image,
        )
    else:
        layout = Collator(
            kinds,
            tuple(added_tokens.get(kind.name, 0) for kind in kinds),
            inputs.skippable_bits(kinds),
            candidates=candidates,
            standardized=tuple(spec.name for spec in features if needs_standardizing(spec)),
        )
    head: nn.Module = Head(len(task.classes), 2 * fusion.width, pooler=isinstance(fusion, Vilt))
    if templates := [kind.template for kind in kinds if isinstance(kind, TemplatedText)]:
        head = _language_head(task, templates[0])
    head_owners: dict[type, str] = {type(head): "head"}
    for section, method in methods:
        head = method.head(head, problem, settings)
        owner = "head" if section in defaults.METHODS else method.tree or section
        head_owners.setdefault(type(head), owner)
        layout = method.layout(layout, problem)

    can_pack = inputs.is_ours(layout)
    children = tuple(Child(method.tree or section, method) for section, method in methods)
    return Model(
        module=Network(problem, fusion, head, children),
        layout=auxiliary.wrap_layout(layout, methods, backbone.revisions),
        dropout=settings.backbone.dropout,
        trains_backbone=settings.backbone.trainable,
        leave_one_out=data.has_many_inputs,
        encoder_costs=tuple(inputs.encoder_costs(fusion, kinds, added_tokens)) if can_pack else (),
        head_owners=tuple(head_owners.items()),
    )


def initial_params(model: Model, pretrained: Params, seed: int) -> Params:
    """Returns the trainable parameters: pretrained where there are such, and otherwise random.

    Raises:
        UserError: If a frozen parameter has no pretrained value.
    """
    pretrained_paths = frozenset(traverse_util.flatten_dict(pretrained))
    new_params = jax.device_get(_new_parameters(model, pretrained_paths, jax.random.key(seed)))
    _, new_but_frozen = split_params(model, new_params)
    if new_but_frozen:
        path = "/".join(next(iter(traverse_util.flatten_dict(new_but_frozen))))
        raise UserError(f"{path} is frozen, but its tower's read_weights() does not give it.")
    pretrained_and_trainable, _ = split_params(model, pretrained)
    return merge_params(new_params, pretrained_and_trainable)


@compiling.jit_briefly(static=["model", "pretrained_paths"])
def _new_parameters(model: Model, pretrained_paths: frozenset[Path], key: jax.Array) -> Params:
    """Returns random values for the parameters that are not pretrained.

    The compiler drops the forward pass and the pretrained parameters, since they are not returned.
    """
    every_param = traverse_util.flatten_dict(model.initialise(key))
    new = {path: value for path, value in every_param.items() if path not in pretrained_paths}
    return traverse_util.unflatten_dict(new)


def _language_head(task: Task, template: Template) -> nn.Module:
    """Returns a language model's head: one that scores the answers at [MASK], or a linear one.

    Raises:
        UserError: If two answers would get the same vector, or one has no token.
    """
    if task.kind == "regression" or template.mask_token is None:
        return Head(len(task.classes), hidden=0)
    is_multiple_choice = task.kind == "multiple_choice"
    names = ("Yes", "No") if is_multiple_choice else task.classes
    most_tokens = 1 if is_multiple_choice else ANSWER_TOKENS
    answers = tuple(template.answer(name)[:most_tokens] for name in names)
    # An answer's vector is a mean, so the order of its tokens does not tell it from another.
    name_by_tokens: dict[tuple[int, ...], str] = {(): ""}
    for name, answer in zip(names, answers, strict=True):
        first_name = name_by_tokens.setdefault(tuple(sorted(answer)), name)
        if first_name != name:
            raise UserError(
                f"The answers {first_name!r} and {name!r} look the same to this model, which "
                f"averages their first {most_tokens} tokens. Rename one, or use a data.template "
                "without [MASK]."
            )
    return AnswerHead(answers)
