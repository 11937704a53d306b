"""`sagemaker.debugger` builds the original's requests, and their profiling parameters open our windows.

`tests/differential` compares the same classes with the real SDK, on many more arguments.
"""

import json

import pytest

from stepscope.compat.sagemaker import debugger
from stepscope.compat.sagemaker.debugger import (
    CollectionConfig,
    DataloaderProfilingConfig,
    DebuggerHookConfig,
    DetailedProfilingConfig,
    FrameworkProfile,
    HorovodProfilingConfig,
    Profiler,
    ProfilerConfig,
    ProfilerRule,
    PythonProfiler,
    PythonProfilingConfig,
    Rule,
    cProfileTimer,
    rule_configs,
)
from stepscope.compat.sagemaker.windows import windows_of
from stepscope.format.errors import StepscopeError
from stepscope.format.profiling import WindowPlan, parse_plans

LAUNCHED = 1_700_000_000


def plans(parameters):
    entries = windows_of(parameters, LAUNCHED)
    assert json.loads(json.dumps(entries, allow_nan=False)) == entries
    return parse_plans(entries)


def plans_of(config):
    return plans({config.name: config.to_json_string()})


def test_a_hook_config_leaves_out_what_was_not_given():
    collections = [CollectionConfig("weights"), CollectionConfig("losses", {"save_interval": "5"})]
    assert DebuggerHookConfig()._to_request_dict() == {"S3OutputPath": None}
    assert DebuggerHookConfig("s3://b", collection_configs=collections)._to_request_dict() == {
        "S3OutputPath": "s3://b",
        "CollectionConfigurations": [
            {"CollectionName": "weights"},
            {"CollectionName": "losses", "CollectionParameters": {"save_interval": "5"}},
        ],
    }
    assert len({*collections, CollectionConfig("losses", {"save_interval": "5"})}) == 2


def test_a_built_in_rule_brings_its_collection_unless_the_user_names_others():
    rule = Rule.sagemaker(rule_configs.dead_relu(), rule_parameters={"threshold_layer": "9"})
    assert rule.to_debugger_rule_config_dict() == {
        "RuleConfigurationName": "DeadRelu",
        "RuleEvaluatorImage": "DEFAULT_RULE_EVALUATOR_IMAGE",
        "RuleParameters": {"rule_to_invoke": "DeadRelu", "threshold_layer": "9"},
    }
    assert rule.collection_configs[0].parameters == {"include_regex": ".*relu_output", "save_interval": "500"}
    own = [CollectionConfig("mine")]
    assert Rule.sagemaker(rule_configs.dead_relu(), collections_to_save=own).collection_configs == own


def test_the_automatic_report_is_named_by_the_time_and_has_no_parameters():
    request = debugger.get_default_profiler_rule().to_profiler_rule_config_dict()
    assert request["RuleConfigurationName"].removeprefix("ProfilerReport-").isdigit()
    assert request["RuleParameters"] == {"rule_to_invoke": "ProfilerReport"}


def test_the_parameters_of_a_profiler_rule_are_sent_as_texts():
    rule = ProfilerRule.sagemaker(rule_configs.ProfilerReport(CPUBottleneck_threshold=90, opt_out_telemetry=True))
    sent = rule.to_profiler_rule_config_dict()["RuleParameters"]
    assert sent == {"CPUBottleneck_threshold": "90", "rule_to_invoke": "ProfilerReport"}


@pytest.mark.parametrize(
    ("actions", "expected"),
    [
        (rule_configs.Email("first.last@x.co.uk"), {"endpoint": "first.last@x.co.uk", "name": "email"}),
        (rule_configs.SMS("+4912345"), {"endpoint": "+4912345", "name": "sms"}),
        (rule_configs.StopTraining("Other-"), {"training_job_prefix": "Other-", "name": "stoptraining"}),
        (
            rule_configs.ActionList(rule_configs.StopTraining()),
            [{"name": "stoptraining", "training_job_prefix": "Job-2"}],
        ),
    ],
)
def test_an_action_is_sent_alone_or_in_a_list_and_follows_its_rule_to_the_next_job(actions, expected):
    rule = Rule.sagemaker(rule_configs.overfit(), actions=actions)
    rule.prepare_actions("Job-1")
    rule.prepare_actions("Job-2")
    assert json.loads(rule.rule_parameters["action_json"].replace('\\"', '"')) == expected


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: rule_configs.Email('a"b@x.com'), ValueError, "name@example.com"),
        (lambda: rule_configs.Email("a@x.com\n"), ValueError, "name@example.com"),
        (lambda: rule_configs.StopTraining("../a"), ValueError, "letters, digits and hyphens"),
        (lambda: rule_configs.CPUBottleneck(threshold=101), AssertionError, "threshold must be a valid percentile"),
        (lambda: rule_configs.ProfilerReport(BatchSize_widow=5), TypeError, "It has: .*window"),
        (lambda: Rule.sagemaker(rule_configs.ProfilerReport()), TypeError, "goes to ProfilerRule.sagemaker"),
        (lambda: Rule.custom("a", "image", "ml.t3", 1, source="rule.py"), ValueError, "also provide a rule"),
        (lambda: DetailedProfilingConfig(start_step=1, duration=2), AssertionError, "Both step and time"),
        (lambda: PythonProfilingConfig(python_profiler="cprofile"), AssertionError, "of type PythonProfiler"),
        (lambda: ProfilerConfig(framework_profile_params={}), AssertionError, "of type FrameworkProfile"),
    ],
)
def test_a_wrong_argument_is_refused_with_the_originals_type_of_error(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_the_image_of_a_rule_is_named_in_both_forms_and_for_any_region():
    image = "895741380848.dkr.ecr.us-west-2.amazonaws.com/sagemaker-debugger-rules:latest"
    find = debugger.get_rule_container_image_uri
    assert find("us-west-2") == find(region="us-west-2") == find("Overfit", "us-west-2") == image
    assert find(None) == find("Overfit", None) == find("us-east-1")
    assert find("xx-new-1").startswith("000000000000.dkr.ecr.xx-new-1.")


def test_the_default_profile_opens_every_kind_and_each_timer_in_turn():
    assert plans(FrameworkProfile().profiling_parameters) == [
        WindowPlan("operators", 5),
        WindowPlan("dataloader", 7),
        WindowPlan("python", 9, timer="total"),
        WindowPlan("python", 10, timer="cpu"),
        WindowPlan("python", 11, timer="off_cpu"),
        WindowPlan("python", part="start"),
        WindowPlan("python", part="end"),
        WindowPlan("collectives", 13),
        WindowPlan("collectives", 15),
    ]


def test_one_range_for_all_opens_one_window_of_each_kind():
    entries = windows_of(FrameworkProfile(num_steps=10).profiling_parameters, LAUNCHED)
    kinds = [entry["kind"] for entry in entries if (entry["start"], entry.get("steps")) == (0, 10)]
    assert kinds == ["operators", "dataloader", "python", "collectives"]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (DetailedProfilingConfig(3), [WindowPlan("operators", 3)]),
        (DetailedProfilingConfig(0, 10**9), [WindowPlan("operators", steps=10_000)]),
        (HorovodProfilingConfig(duration=2.5), [WindowPlan("collectives", seconds=2.5)]),
        (DetailedProfilingConfig(duration=1e-9), [WindowPlan("operators", seconds=0.01)]),
        (DetailedProfilingConfig(duration=float("inf")), [WindowPlan("operators", seconds=600)]),
        (DetailedProfilingConfig(start_unix_time=LAUNCHED + 60), [WindowPlan("operators", after=60)]),
        (DetailedProfilingConfig(None, None, LAUNCHED + 60, 5), [WindowPlan("operators", after=60, seconds=5)]),
        (DetailedProfilingConfig(None, None, LAUNCHED - 60, 65), [WindowPlan("operators", seconds=5)]),
        (DetailedProfilingConfig(None, None, LAUNCHED - 60, 5), []),
        (DataloaderProfilingConfig(7, 10, metrics_regex='\\d{2}", }|"'), [WindowPlan("dataloader", 7, steps=10)]),
    ],
)
def test_a_range_becomes_a_window_within_the_limits(config, expected):
    assert plans_of(config) == expected


def test_the_profiler_and_its_timer_hold_for_the_start_and_the_end_too():
    by_cpu = plans_of(PythonProfilingConfig(2, 4, cprofile_timer=cProfileTimer.CPU_TIME))
    assert [(plan.part, plan.timer) for plan in by_cpu] == [(None, "cpu"), ("start", "cpu"), ("end", "cpu")]
    sampled = plans_of(PythonProfilingConfig(profile_default_steps=True, python_profiler=PythonProfiler.PYINSTRUMENT))
    assert [(plan.profiler, plan.steps) for plan in sampled] == [("pyinstrument", steps) for steps in (3, 1, 1)]
    thirds = plans_of(PythonProfilingConfig(duration=6, cprofile_timer=cProfileTimer.DEFAULT))[:3]
    assert [(plan.timer, plan.seconds) for plan in thirds] == [("total", 2), ("cpu", 2), ("off_cpu", 2)]


@pytest.mark.parametrize("text", ['{"DurationInSeconds": 3}', "{'duration': '3', }", '{"Duration":3,"StartStep":null}'])
def test_a_config_may_be_written_by_hand(text):
    assert plans({"DetailedProfilingConfig": text}) == [WindowPlan("operators", seconds=3)]


def test_parameters_without_a_config_open_nothing():
    assert plans({}) == plans(Profiler().profiling_parameters) == []


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("5", "must be a text like"),
        ({"StartStep": 5}, "must be a text like"),
        ('{"StartStep": int("5")}', "must be a text like"),
        ('{"StartStep": 5 "NumSteps": 1}', "must be a text like"),
        ('{"StartSteps": 5}', "Did you mean 'StartStep'"),
        ('{"StartStep": -1}', "whole number from 0"),
        ('{"NumSteps": 0}', "whole number from 1"),
        ('{"Duration": nan}', "seconds above 0"),
        ('{"StartStep": 1, "Duration": 1}', "both steps and times"),
        ('{"ProfilerName": "perf"}', "cprofile, pyinstrument"),
    ],
)
def test_a_malformed_config_is_refused_with_the_reason(text, words):
    with pytest.raises(StepscopeError, match=words):
        windows_of({"PythonProfilingConfig": text}, LAUNCHED)


def test_a_misspelled_config_is_not_passed_over():
    with pytest.raises(StepscopeError, match="Did you mean 'DetailedProfilingConfig'"):
        windows_of({"DetailProfilingConfig": "{}"}, LAUNCHED)
