"""The same expressions under the SageMaker Python SDK, version 2, and under stepscope. The SDK runs offline."""

import itertools
import json
import os
import re
import sys
from pathlib import Path

import pytest
from support.commands import execute
from support.needs import ROOT, lacking

ORIGINAL = Path(os.environ.get("SAGEMAKER_PYTHON", ROOT / ".venv-sagemaker/bin/python"))

VALUES = ("None", "0", "1", "-1", "2.5", "100", "101", "True", "False", "''", "'7'", "[1]", "10**20", "float('nan')")
RANGE = ("start_step", "num_steps", "start_unix_time", "duration")
METRICS = [f"{kind}ProfilingConfig" for kind in ("Detailed", "Dataloader", "Python", "Horovod", "SMDataParallel")]
DEBUGGER_RULES = """
    all_zero check_input_images class_imbalance confusion create_xgboost_report dead_relu exploding_tensor
    feature_importance_overweight loss_not_decreasing nlp_sequence_ratio overfit overtraining poor_weight_initialization
    saturated_activation similar_across_runs stalled_training_rule tensor_variance tree_depth unchanged_tensor
    vanishing_gradient weight_update_ratio
""".split()  # noqa: SIM905
PROFILER_RULES = {
    "BatchSize": "cpu_threshold_p95 gpu_threshold_p95 gpu_memory_threshold_p95 patience window",
    "CPUBottleneck": "threshold gpu_threshold cpu_threshold patience",
    "GPUMemoryIncrease": "increase patience window",
    "IOBottleneck": "threshold gpu_threshold io_threshold patience",
    "LoadBalancing": "threshold patience",
    "LowGPUUtilization": "threshold_p95 threshold_p5 window patience",
    "MaxInitializationTime": "threshold",
    "OverallSystemUsage": "",
    "StepOutlier": "stddev mode n_outliers",
}
REPORT_KEYS = [
    *(f"{rule}_{key}" for rule, keys in PROFILER_RULES.items() for key in (*keys.split(), "scan_interval_us")),
    *("Dataloader_min_threshold", "Dataloader_max_threshold", "Dataloader_scan_interval_us", "cpubottleneck_THRESHOLD"),
]
REGIONS = """
    af-south-1 ap-east-1 ap-northeast-1 ap-northeast-2 ap-northeast-3 ap-south-1 ap-southeast-1 ap-southeast-2
    ca-central-1 cn-north-1 cn-northwest-1 eu-central-1 eu-north-1 eu-south-1 eu-west-1 eu-west-2 eu-west-3 me-south-1
    sa-east-1 us-east-1 us-east-2 us-gov-west-1 us-west-1 us-west-2
""".split()  # noqa: SIM905
CUSTOM = "'mine', 'image', 'ml.t3.medium', 30"
COLLECTIONS = "[CollectionConfig('a'), CollectionConfig('b', {'save_interval': '5'})]"
PATHS = {"container_local_output_path": "'/here'", "s3_output_path": "'s3://b/k'"}
OF_A_RULE = {
    **PATHS,
    "other_trials_s3_input_paths": "['s3://b/1', 's3://b/2']",
    "rule_parameters": "{'threshold': 2, 'other_trial_0': 'x'}",
    "collections_to_save": COLLECTIONS,
    "actions": "rc.ActionList(rc.StopTraining())",
}
SOURCE = {"source": "'rule.py'", "rule_to_invoke": "'Mine'"}
ACTIONS = "rc.StopTraining(), rc.StopTraining('other'), rc.Email('a@b.com'), rc.SMS('+123')"


def each_value(call, *keys, values=VALUES):
    """`call` has `{}` where the argument goes."""
    return [call.replace("{}", f"{key}={value}") for key in keys for value in values]


def each_subset(call, **arguments):
    given = [f"{key}={value}" for key, value in arguments.items()]
    subsets = (subset for size in range(len(given) + 1) for subset in itertools.combinations(given, size))
    return [call.replace("{}", ", ".join(subset)) for subset in subsets]


def each(call, items):
    return [call.replace("{}", item) for item in items]


RANGES = dict(zip(RANGE, ("3", "4", "1700000060", "2.5"), strict=True))
GROUPS = {
    "names": [
        *each("public({})", ("debugger", "rc", "constants")),
        "[name for name in public(debugger) if name != 'get_default_profiler_rule']",
        "[(name, getattr(constants, name)) for name in public(constants)]",
        "DEBUGGER_FLAG, framework_name, rule_configs is __import__('smdebug_rulesconfig')",
        *each("list({})", ("PythonProfiler", "cProfileTimer")),
        "sorted(ErrorMessages, key=lambda member: member.name)",
        *each("issubclass({}, MetricsConfigBase)", METRICS),
        "issubclass(Rule, RuleBase), issubclass(ProfilerRule, RuleBase), issubclass(ProfilerRule, Rule)",
        "[each.__name__ for each in debugger.framework_profile.ALL_METRIC_CONFIGS]",
        "debugger.debugger.Rule is Rule, debugger.profiler.Profiler is Profiler",
        "debugger.profiler_config.ProfilerConfig is ProfilerConfig",
    ],
    "signatures": each(
        "signature({})",
        [
            *METRICS,
            *("CollectionConfig", "DebuggerHookConfig", "TensorBoardOutputConfig", "ProfilerConfig", "Profiler"),
            *("FrameworkProfile", "StepRange", "TimeRange", "MetricsConfigBase", "RuleBase", "Rule", "ProfilerRule"),
            *("Rule.sagemaker", "Rule.custom", "Rule.prepare_actions", "ProfilerRule.sagemaker", "ProfilerRule.custom"),
            *("get_default_profiler_processing_job", "get_rule_container_image_uri"),
            *("is_valid_regex", "is_valid_unix_time", "convert_json_config_to_string"),
            *each("rc.{}", (*DEBUGGER_RULES, *PROFILER_RULES, "ProfilerReport", "get_collection")),
            *each("rc.{}", ("StopTraining", "Email", "SMS", "ActionList", "is_valid_action_object")),
        ],
    ),
    "hook configs": [
        *each_value("CollectionConfig('a', {})", "parameters", values=("None", "dict()", "{'a': 1}")),
        *each("CollectionConfig('a', {'k': '1'}) == {}", ("CollectionConfig('a', {'k': '1'})", "'a'", "None")),
        *each("CollectionConfig('a') != {}", ("CollectionConfig('a')", "CollectionConfig('a', dict())", "'a'")),
        f"len(set({COLLECTIONS} + {COLLECTIONS} + [CollectionConfig('b')]))",
        *each_subset("DebuggerHookConfig({})", **PATHS, hook_parameters="{'a': '1'}", collection_configs=COLLECTIONS),
        *each_value("DebuggerHookConfig({})", *PATHS, "hook_parameters", "collection_configs"),
        *each_value("TensorBoardOutputConfig('s3://b', {})", "container_local_output_path"),
        "TensorBoardOutputConfig(None)",
        "changed(DebuggerHookConfig(), s3_output_path='s3://b', collection_configs=[])",
    ],
    "metrics configs": [
        *(text for kind in METRICS for text in each_value(f"{kind}({{}})", *RANGE, "profile_default_steps")),
        *(text for kind in METRICS for text in each_subset(f"{kind}({{}})", **RANGES, profile_default_steps="True")),
        *each_value("DataloaderProfilingConfig({})", "metrics_regex", values=(*VALUES, "'('", r"'\\d\"'", "b'a'")),
        *each_value("PythonProfilingConfig({})", "python_profiler", "cprofile_timer", values=("'cprofile'", "None")),
        *(
            f"PythonProfilingConfig({steps}, python_profiler=PythonProfiler.{kind}, cprofile_timer={timer})"
            for steps in ("2", "profile_default_steps=True")
            for kind in ("CPROFILE", "PYINSTRUMENT")
            for timer in ("1", *each("cProfileTimer.{}", ("TOTAL_TIME", "CPU_TIME", "OFF_CPU_TIME", "DEFAULT")))
        ),
        *each("{}", (f"{kind}Range({a}, {b})" for kind in ("Step", "Time") for a in (None, 0) for b in (None, 2))),
        "MetricsConfigBase('mine', None, None, None, None)",
        *each("is_valid_regex({}), is_valid_unix_time({})", VALUES),
        *each("convert_json_config_to_string({'a': {}, 'b': 1})", VALUES),
    ],
    "profiler configs": [
        *each_value(
            "FrameworkProfile({})",
            *("local_path", "file_max_size", "file_close_interval", "file_open_fail_threshold", *RANGE),
        ),
        *each_subset("FrameworkProfile({})", **RANGES),
        *each_subset(
            "FrameworkProfile({})",
            **{f"{kind[:-15].lower()}_profiling_config": f"{kind}(1, 2)" for kind in METRICS},
            num_steps="-1",
        ),
        "FrameworkProfile(python_profiling_config=HorovodProfilingConfig())",
        "FrameworkProfile(python_profiling_config='yes')",
        *each_value("Profiler({})", "cpu_profiling_duration", "file_rotation_interval"),
        *each_subset(
            "ProfilerConfig({})",
            s3_output_path="'s3://b'",
            system_monitor_interval_millis="200",
            framework_profile_params="FrameworkProfile()",
            profile_params="Profiler()",
            disable_profiler="True",
        ),
        *each_value("ProfilerConfig({})", "framework_profile_params", "profile_params", "s3_output_path"),
        *each_value("ProfilerConfig({})", "system_monitor_interval_millis"),
        *each_value("ProfilerConfig('s3://b', {})", "disable_profiler"),
        "ProfilerConfig(framework_profile_params=changed(FrameworkProfile(), profiling_parameters=dict()))",
        "ProfilerConfig._to_profiler_disabled_request_dict()",
    ],
    "debugger rules": [
        *each("rc.{}(), Rule.sagemaker(rc.{}()), rc.{}() is rc.{}()", DEBUGGER_RULES),
        *each("rc.get_collection('{}')", ("weights", "gradients", "losses", "input_image", "input_sequence")),
        *each("rc.get_collection('{}')", ("relu_output", "relu_input", "feature_importance", "biases", "")),
        *each_subset("Rule.sagemaker(rc.dead_relu(), {})", name="'mine'", **OF_A_RULE),
        *each_subset(f"Rule.custom({CUSTOM}, {{}})", **SOURCE, **OF_A_RULE),
        *each_value("Rule.sagemaker(rc.dead_relu(), {})", "actions", "collections_to_save", "name", *PATHS),
        *each_value(f"Rule.custom({CUSTOM}, {{}})", "actions", "source"),
        *each("Rule.sagemaker(rc.overfit(), rule_parameters={'rule_to_invoke': {}})", ("None", "'Other'")),
        *each("Rule.sagemaker({})", ("rc.overfit", "rc.ProfilerReport()", "dict()", "None")),
        *each("Rule.sagemaker(rc.overfit()) == Rule.sagemaker(rc.{}())", ("overfit", "all_zero")),
        "repr(Rule.sagemaker(rc.overfit())), repr(ProfilerRule.sagemaker(rc.ProfilerReport()))",
        "hash(Rule.sagemaker(rc.overfit()))",
    ],
    "profiler rules": [
        *each("ProfilerRule.sagemaker(rc.{}())", (*PROFILER_RULES, "ProfilerReport")),
        *(
            text
            for rule, keys in PROFILER_RULES.items()
            for text in each_value(f"rc.{rule}({{}})", *keys.split(), "scan_interval_us")
        ),
        *each_value("ProfilerRule.sagemaker(rc.ProfilerReport({}))", *REPORT_KEYS, values=("5", "0", "101", "'x'")),
        *each("rc.ProfilerReport({}=1)", ("threshold", "Unknown_threshold", "BatchSize_widow", "opt_out_telemetry")),
        *each_subset(
            "ProfilerRule.sagemaker(rc.StepOutlier(), {})",
            **PATHS,
            name="'mine'",
            instance_type="'ml.t3.medium'",
            volume_size_in_gb="5",
        ),
        *each_subset(f"ProfilerRule.custom({CUSTOM}, {{}})", **SOURCE, **PATHS, rule_parameters="{'a': 1, 'b': None}"),
        "ProfilerRule.sagemaker(rc.overfit())",
        *each_subset("get_default_profiler_processing_job({})", instance_type="'ml.t3.medium'", volume_size_in_gb="5"),
    ],
    "actions": [
        *each("rc.StopTraining({})", (*VALUES, "'a-1'", "'Job'", "'a-'", "'-a'", "'a_b'", "'a b'", "'../a'")),
        *each("rc.Email({})", (*VALUES, "'a@b.com'", "'a1@b_c.de'", "'a@b'", "'a b@c.com'", "'first.last@x.co.uk'")),
        *each("rc.SMS({})", (*VALUES, "'+1'", "'+123456789012345'", "'+1234567890123456'", "'123'", "'+'", "'+1 2'")),
        *each("rc.ActionList({})", ("", ACTIONS, "'stop'", "rc.ActionList()", "[rc.StopTraining()]")),
        *each("rc.is_valid_action_object({})", (*ACTIONS.split(", "), "rc.ActionList()", "None", "rc.Email")),
        *each(
            "prepared(Rule.sagemaker(rc.overfit(), actions={}), 'job-1', 'job-2')",
            ("None", f"rc.ActionList({ACTIONS})", *ACTIONS.split(", ")),
        ),
        "prepared(Rule.sagemaker(rc.overfit(), rule_parameters={'action_json': 'old'}), 'job')",
        "prepared(Rule.sagemaker(rc.overfit(), actions=rc.StopTraining()), 'a job')",
    ],
    "images": [
        *each("get_rule_container_image_uri('Overfit', '{}')", (*REGIONS, "xx-new-1")),
        "get_rule_container_image_uri(name=None, region='us-west-2')",
        "get_rule_container_image_uri('us-west-2')",
        "get_rule_container_image_uri('DetailedProfilerProcessingJobConfig-1', 'us-west-2')",
    ],
    "inputs": [
        *each_subset(
            "sagemaker.TrainingInput('s3://b/k', {}).config",
            distribution="'ShardedByS3Key'",
            compression="'Gzip'",
            content_type="'text/csv'",
            record_wrapping="'RecordIO'",
            instance_groups="['group']",
            input_mode="'Pipe'",
            attribute_names="['a']",
            target_attribute_name="'y'",
            shuffle_config="sagemaker.inputs.ShuffleConfig(3)",
        ),
        "sagemaker.TrainingInput(s3_data='s3://b/k', s3_data_type='ManifestFile').config",
        "signature(sagemaker.TrainingInput)",
    ],
}

# Errors of the same type, in words of our own: each of the original's messages, with ours.
REWORDED = {
    "Profiler will not work when Framework Profiler is ON": "but not both",
    "You cannot provide a 'rule_to_invoke'": "Leave it out, or use Rule.custom",
    "object is not subscriptable": "Rule.sagemaker takes what a function",
    "is an invalid parameter name": "but must be a number|has no parameter",
    "Invalid training job prefix": "letters, digits and hyphens",
    "Invalid email address": "but must be an address",
    "Invalid phone number": "up to 15 digits",
}

# All else that differs: each expression, with what ours gives.
DIFFERENT = {
    # Programs that were written for earlier releases keep working.
    "public(debugger)": "get_default_profiler_rule",
    "get_rule_container_image_uri('us-west-2')": "895741380848",
    "signature(get_rule_container_image_uri)": "region",
    # As do those for a later smdebug_rulesconfig.
    "rc.ProfilerReport(opt_out_telemetry=1)": "rule_to_invoke",
    # No image is pulled, so any region will do, and all rules have the same.
    "get_rule_container_image_uri('Overfit', 'xx-new-1')": "000000000000",
    "get_rule_container_image_uri('DetailedProfilerProcessingJobConfig-1', 'us-west-2')": "sagemaker-debugger-rules",
    # Defects of the original.
    "rc.Email('first.last@x.co.uk')": "first.last@x.co.uk",
    "prepared(Rule.sagemaker(rc.overfit(), actions=rc.Email('a@b.com')), 'job-1', 'job-2')": "action_json",
    "prepared(Rule.sagemaker(rc.overfit(), actions=rc.SMS('+123')), 'job-1', 'job-2')": "action_json",
    "ProfilerRule.sagemaker(rc.overfit())": "goes to Rule.sagemaker",
    "StepRange(None, None)": '["NumSteps", "1"]',
    **{f"ProfilerConfig('s3://b', disable_profiler={value})": "S3OutputPath" for value in ("None", "0", "''")},
}


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    if not ORIGINAL.exists():
        lacking("the SageMaker SDK in .venv-sagemaker")
    folder, expressions = tmp_path_factory.mktemp("sdk"), json.dumps([*itertools.chain(*GROUPS.values())])
    for python, side in ((ORIGINAL, "original"), (sys.executable, "ours")):
        # With no HOME of the user's, the SDK finds no settings of theirs.
        arguments, env = (Path(__file__).with_name("sdk_side.py"), side, folder / side), {"HOME": str(folder)}
        done = execute(python, *arguments, stdin=expressions, env=env, cwd=folder)
        assert done.returncode == 0, done.stdout + done.stderr
    return [json.loads((folder / side).read_text()) for side in ("original", "ours")]


def is_reworded(theirs, ours):
    if not (isinstance(theirs, dict) and isinstance(ours, dict) and theirs.get("error", 0) == ours.get("error")):
        return False
    return any(re.search(old, theirs["message"]) and re.search(new, ours["message"]) for old, new in REWORDED.items())


@pytest.mark.parametrize("group", GROUPS)
def test_each_expression_gives_what_it_gives_under_the_original(answers, group):
    theirs, ours = answers
    compared = [text for text in GROUPS[group] if text not in DIFFERENT and not is_reworded(theirs[text], ours[text])]
    assert {text: ours[text] for text in compared} == {text: theirs[text] for text in compared}
    failures = [
        theirs[text]["error"] for text in compared if isinstance(theirs[text], dict) and "error" in theirs[text]
    ]
    assert not {"NameError", "SyntaxError"} & set(failures) and len(failures) < len(compared)


def test_each_listed_difference_is_one(answers):
    theirs, ours = answers
    for text, expected in DIFFERENT.items():
        assert ours[text] != theirs[text] and expected in json.dumps(ours[text]), text
    for old in REWORDED:
        assert any(re.search(old, theirs[text]["message"]) for text in theirs if is_reworded(theirs[text], ours[text]))
