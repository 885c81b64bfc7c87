"""Tell from a metric's name that it is plainly a score, or plainly a cost."""

from __future__ import annotations

import re

_SCORES = re.compile(
    r"\b(acc|accuracy|accuracies|f1|fbeta|auc|auroc|auprc|rocauc|rewards?|returns?|rew|precision|recall|bleu|sacrebleu"
    r"|rouge(l|lsum)?|meteor|m?iou|dice|jaccard|map|ndcg|mrr|psnr|ssim|r2|mcc|matthews|spearmanr?|pearsonr?"
    r"|exact match|success|win rate|top [15]|top[15])\d*\b"
)
_COSTS = re.compile(
    r"\b(loss(es)?|errors?|err|r?mse|mae|costs?|std|stddev|var|variance|nll|perplexity|ppl|wer|cer|regret|penalty"
    r"|neg|negative|gap|drop|time|seconds|latency)\d*\b"
)


def is_score(name: str) -> bool:
    return bool(_SCORES.search(_words(name))) and not is_cost(name)


def is_cost(name: str) -> bool:
    return bool(_COSTS.search(_words(name)))


def name_in_pattern(regex: str) -> str:
    """Return what a `--metric-regex` calls its value: its group's name, or else the words just before the group."""
    if named := [name for name in re.findall(r"\(\?P<(\w+)>", regex) if name not in ("value", "step")]:
        return str(named[0])
    before = re.split(r"(?<!\\)\((?!\?[:=!i])", regex)[0]
    return " ".join(
        re.findall(r"[A-Za-z][\w/@-]*", re.sub(r"\\.|\[.*?\]", " ", re.split(r"\.[*+]|,", before)[-1]))[-2:]
    )


def _words(name: str) -> str:
    """Both ways to part `valAcc`, since `mAP` and `mIoU` are one word each."""
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    return re.sub(r"[\W_]+", " ", f"{name} | {parted}").lower()
