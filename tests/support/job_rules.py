"""Made-up training jobs, for testing their rules with no training."""

import numpy as np

from stepscope.compat.sagemaker.evaluation.circumstances import Circumstances
from stepscope.compat.sagemaker.evaluation.configuration import configurations
from stepscope.compat.sagemaker.evaluation.evaluations import Evaluation
from stepscope.format.histogram import histograms
from stepscope.store.tables import Tables
from support.rows import stat, tables


def entry(rule, name=None, **parameters):
    texts = {key: str(value) for key, value in parameters.items()}
    return {"RuleConfigurationName": name or rule, "RuleParameters": {"rule_to_invoke": rule, **texts}}


def request(*debugger, profiler=(), output="s3://sagemaker-us-east-1-000000000000/", **collections):
    saved = [{"CollectionName": name, "CollectionParameters": given} for name, given in collections.items()]
    return {
        "DebugRuleConfigurations": list(debugger),
        "ProfilerRuleConfigurations": list(profiler),
        "DebugHookConfig": {"S3OutputPath": output, "CollectionConfigurations": saved},
        "OutputDataConfig": {"S3OutputPath": output},
    }


def evaluated(asked, *pieces, ends=True, **circumstances):
    """The request's one rule after these rows, and its verdict."""
    job, (configuration,) = Circumstances.of(asked), configurations(asked)
    rule = configuration.built_in(job)
    evaluation = Evaluation(configuration, rule, rule.reads, 10)
    for piece in pieces:
        evaluation.engine.observe(
            Tables({name: rows for name, rows in tables(piece)._arrow.items() if name in rule.reads})
        )
    vars(job).update(has_ended=ends, **circumstances)
    verdict = evaluation.verdict(is_final=ends)
    assert not evaluation.engine.failures
    return rule, verdict


def measured(step, values, **columns):
    values = np.asarray(values, np.float64)
    figures = {"norm": np.linalg.norm(values), "mean": values.mean(), "min": values.min(), "max": values.max()}
    return stat(
        step,
        shape=list(values.shape),
        elements=values.size,
        zero_share=float(np.mean(values == 0)),
        histogram=histograms([values.ravel()])[0],
        **{name: float(value) for name, value in figures.items()},
        **columns,
    )
