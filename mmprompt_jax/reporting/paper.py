"""The scores that the paper gives, for the settings in which they can stand beside ours.

paper_scores.csv holds Table 1, the fine-tuning score and the points of the missing-rate plots of
Yi-Lun Lee, Yi-Hsuan Tsai, Wei-Chen Chiu and Chen-Yu Lee, "Multimodal Prompting with Missing
Modalities for Visual Recognition", CVPR 2023. They are in per cent, and the points
were read off the published plots.
"""

import csv
import functools
import pathlib

from mmprompt_jax.config import Settings
from mmprompt_jax.reporting import wording

CREDIT = (
    "“Paper” is Lee, Tsai, Chiu and Lee, Multimodal Prompting with Missing Modalities for Visual "
    "Recognition, CVPR 2023, with its own training settings. Scores at rates other than 70% "
    "are read off its plots."
)
_BACKBONES = ("vilt-b32-mlm", "vilt-b32-mlm-itm", "vilt_200k_mlm_itm.ckpt")


def score(settings: Settings, plotted: bool = False) -> float | None:
    """Returns a fraction. `plotted` prefers the plots, which differ a bit from the table."""
    rule, prompt = settings.missing.train, settings.prompt
    shape = prompt.length, prompt.first_layer, prompt.last_layer
    default_prompts = shape in ((16, 0, None), (16, 0, 5)) and prompt.sharing == "case"
    if not (
        pathlib.PurePath(settings.backbone.name).name in _BACKBONES
        and rule == settings.missing.test
        and not (settings.missing.resample or settings.loss.balance)
        and len(wording.methods_of(settings))
        == (prompt.kind != "none") + settings.backbone.trainable
        and (prompt.kind == "none" or (default_prompts and not settings.backbone.trainable))
    ):
        return None
    method = "finetuned" if settings.backbone.trainable else prompt.kind
    sources = ("figure", "table") if plotted else ("table", "figure")
    keys = [(source, settings.data.name, rule.type, method, rule.rate) for source in sources]
    return next((_scores()[key] for key in keys if key in _scores()), None)


@functools.cache
def _scores() -> dict[tuple[object, ...], float]:
    _, *rows = csv.reader(
        pathlib.Path(__file__).with_name("paper_scores.csv").read_text().splitlines()
    )
    return {(*names, float(rate)): round(float(score) / 100, 4) for *names, rate, score in rows}
