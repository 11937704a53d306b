"""Frames, statistics, Python profiles and the merged timeline."""

import time
from pathlib import Path

import pandas as pd
import pytest
from smdebug.profiler.analysis.python_profile_analysis import (
    PyinstrumentAnalysis,
    PythonProfileAnalysis,
    cProfileAnalysis,
)
from smdebug.profiler.analysis.utils.merge_timelines import MergedTimeline, MergeUnit
from smdebug.profiler.analysis.utils.pandas_data_analysis import PandasFrameAnalysis, Resource, StatsBy
from smdebug.profiler.analysis.utils.profiler_data_to_pandas import PandasFrame
from smdebug.profiler.analysis.utils.python_profile_analysis_utils import Metrics
from smdebug.profiler.analysis.utils.pytorch_dataloader_analysis import PT_dataloader_analysis
from smdebug.profiler.python_profile_utils import PythonProfileModes, StepPhase
from smdebug.profiler.utils import us_since_epoch_to_human_readable_time
from support import analysed, profiles
from support.analysed import START, begin_of, us
from support.trace_check import read_trace

from stepscope.probe.profiling.profilers import Pyinstrument

TRAIN, EVAL = "Step:ModeKeys.TRAIN", "Step:ModeKeys.EVAL"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return str(analysed.record(tmp_path_factory.mktemp("analysed") / "run").path)


@pytest.fixture(scope="module")
def frames(run):
    return PandasFrame(run)


@pytest.fixture(scope="module")
def analysis(frames):
    return PandasFrameAnalysis(frames.get_all_system_metrics(), frames.get_all_framework_metrics())


def text(seconds):
    return us_since_epoch_to_human_readable_time(us(seconds))


def test_the_frames_have_smdebugs_columns_and_count_from_the_launch(frames):
    system = frames.get_all_system_metrics(["MemoryUsedPercent"])
    assert list(system.iloc[0].items()) == [
        ("timestamp", text(START + 0.25)),
        ("timestamp_us", 250_000),
        ("value", 25),
        ("system_metric", "MemoryUsedPercent"),
        ("dimension", ""),
        ("nodeID", "algo-1"),
        ("type", "memory"),
    ]
    steps = frames.get_all_framework_metrics(selected_framework_metrics=[TRAIN, "Step:ModeKeys.GLOBAL"])
    assert (
        " ".join(steps)
        == "start_time end_time start_time_us end_time_us tid pid framework_metric step bytes process nodeID"
    )
    assert steps.drop(columns=["tid", "pid"]).iloc[0].tolist() == [
        *(text(START + 1), text(START + 1.1), 1_000_000, 1_100_000, TRAIN, 0, -1, TRAIN, "algo-1")
    ]
    assert steps["step"].tolist() == steps.index.tolist() == list(range(40))
    assert frames.convert_datetime_to_timestamp(steps["end_time"][3]) == steps["end_time_us"][3] + frames.start_time
    loader = frames.get_all_dataloader_metrics(["DataLoaderIter"])
    assert " ".join(loader) == (
        "start_time end_time start_time_us end_time_us duration_us pid framework_metric step worker_id num_workers "
        "pin_memory process node_id"
    )
    assert loader[["num_workers", "pin_memory"]].values.tolist() == [[2, "True"], *[[-1, "NA"]] * 5]


def test_a_run_without_rows_gives_empty_frames_and_later_what_was_added(analysis):
    growing = analysed.Growing("run")
    frames = PandasFrame("run")
    system, framework = frames.get_profiler_data_by_step(0, 5)
    assert system.empty and framework.empty and list(system) == list(analysis.sys_metrics_df)
    empty = PandasFrameAnalysis(system, framework)
    assert empty.get_step_statistics().empty and empty.get_utilization_stats().empty
    assert empty.get_device_usage_stats().empty and empty.get_training_phase_intervals() is None
    with pytest.raises(ValueError, match="has no steps"):
        empty.get_job_statistics()
    growing.add(analysed.steps(range(2)))
    assert (
        PandasFrameAnalysis(system, frames.get_all_framework_metrics()).get_job_statistics()["training_loop_%"] == 100
    )


def test_frames_by_step_and_by_time(run):
    frames = PandasFrame(run)
    system, framework = frames.get_profiler_data_by_step(1, 2)
    assert (set(framework["step"]), set(system["timestamp_us"])) == ({1, 2}, {1_250_000})
    for number in (30, 30, 31):
        moment = us(begin_of(number) + 0.01)
        system, framework = frames.get_profiler_data_by_time(moment, moment, True, get_system_metrics=False)
    assert system.empty and framework["step"].tolist() == [30, 31]


def test_time_is_summed_over_the_events_at_given_moments(frames):
    moments = [text(begin_of(number) + late) for number, late in ((30, 0.05), (31, 0.05), (32, 0.07))]
    assert frames.get_framework_metrics_by_timesteps(moments) == (
        {"Forward": 1, "Backward(post-forward)": 0.75},
        {"Net": 70_000},
        {TRAIN: 300_000},
    )
    assert frames.get_framework_metrics_by_timesteps([]) == ({}, {}, {})
    steps = frames.get_all_framework_metrics([TRAIN])[30:33]
    by_track, by_name = frames.get_framework_metrics_by_begin_and_end_timesteps(steps["start_time"], steps["end_time"])
    assert (by_track, by_name) == ({"Forward": pytest.approx(2 / 3), "Backward(post-forward)": 1}, {"Net": 1})
    with pytest.raises(ValueError, match="a time must be"):
        frames.get_framework_metrics_by_timesteps(["noon"])


def test_the_parts_of_a_job_add_up(analysis):
    stats = analysis.get_job_statistics()
    assert [stats[key] for key in ("initialization", "training_loop_duration", "finalization", "job_duration")] == [
        *(750_000, 4_500_000, 250_000, 5_500_000)
    ]
    assert sum(value for key, value in stats.items() if key.endswith("%")) == pytest.approx(100)
    assert (stats["start_time"], stats["training_loop_end"]) == (text(START + 0.25), text(begin_of(40)))
    assert "training_loop_start" in repr(stats)


def test_step_statistics_keep_evaluation_apart_from_the_training_step_of_its_number(analysis):
    stats = analysis.get_step_statistics()
    assert list(stats) == ["training_phase", *(f"duration_{f}_us" for f in ("mean", "min", "max", "p50", "p95", "p99"))]
    assert stats.values.tolist() == [[EVAL, *[250_000] * 6], [TRAIN, *[100_000] * 6]]
    longest = analysis.get_step_statistics(by=StatsBy.PROCESS).set_index("process")["duration_max_us"]
    assert (longest["Forward"], longest["cpu_functions"]) == (190_000, 53_000)
    assert "aten::addmm" in set(analysis.get_step_statistics("framework_metric")["framework_metric"])
    with pytest.raises(ValueError, match=r"StatsBy\.PROCESS"):
        analysis.get_step_statistics("layer")


def test_utilization_is_of_use_alone(analysis):
    stats = analysis.get_utilization_stats()
    assert stats[["Resource", "nodeID", "utilization_mean"]].values.tolist() == [
        [name, "algo-1", mean]
        for name, mean in {"cpu": 50, "gpu": 40, "memory": 25, "i/o": 1.5e6, "network": 1e3}.items()
    ]
    by_phase = analysis.get_utilization_stats(Resource.GPU, StatsBy.TRAINING_PHASE)
    assert list(by_phase)[:3] == ["Resource", "Training_phase", "nodeID"]
    assert set(by_phase["Training_phase"]) == {f"Before {TRAIN}", TRAIN, EVAL, f"After {TRAIN}"}
    assert analysis.get_device_usage_stats().to_dict("list") == {
        "type": ["cpu", "gpu"],
        "nodeID": ["algo-1"] * 2,
        (0, 10): [0, 12],
        (10, 90): [12, 12],
        (90, 100): [12, 0],
    }
    with pytest.raises(ValueError, match="the ranges are"):
        analysis.get_device_usage_stats(utilization_ranges=[(1, 2, 3)])


def test_phases_are_stretches_with_what_lies_around_them(analysis):
    assert analysis.get_training_phase_intervals().values.tolist() == [
        [250_000, 999_999, f"Before {TRAIN}"],
        [1_000_000, 3_000_000, TRAIN],
        [3_000_000, 3_500_000, EVAL],
        [3_500_000, 5_500_000, TRAIN],
        [5_500_001, 5_750_000, f"After {TRAIN}"],
    ]
    alone = analysis.get_training_phase_intervals(TRAIN)
    assert len(alone) == 43 and alone.iloc[21].tolist() == [3_000_001, 3_499_999, f"Between {TRAIN} and {TRAIN}"]


def test_the_loader_analysis_finds_the_late_batch(frames, capsys):
    loader = PT_dataloader_analysis(frames)
    assert loader.analyze_dataloaderIter_initialization() is None
    assert loader.analyze_dataloaderWorkers() is None
    (late,) = loader.analyze_dataloader_getnext().itertuples()
    assert late.duration_us == 40_000
    assert loader.analyze_batchtime() is None
    assert loader.dataIter_metric["BatchTime_in_seconds"].dropna().tolist() == pytest.approx([0.1] * 4)
    said = capsys.readouterr().out
    assert "num_workers=2 and pin_memory=True: 1," in said and "GetNext calls: 5, with a median of 10 ms" in said
    assert frames.convert_datetime_to_timestamp(loader.dataIter_metric["start_time"][4]) == us(begin_of(4) + 0.005)
    chart = loader.plot_the_window(*map(frames.convert_datetime_to_timestamp, (late.start_time, late.end_time)))
    assert {trace.x for trace in chart.figure.data} == {(1.25, 1.75)}


def test_the_loader_analysis_says_how_to_get_its_events(capsys):
    loader = PT_dataloader_analysis(PandasFrame(profiles.launched("run", START, 6, analysed.steps()).path))
    methods = [getattr(loader, name) for name in dir(loader) if name.startswith("analyze_")]
    assert [method() for method in methods] == [None] * 4
    assert capsys.readouterr().out.count("DataloaderProfilingConfig") == 4


def calls(stats):
    (function,) = (f for f in stats.function_stats_list if f.function_name.endswith("(augment)"))
    return function.total_calls


def test_python_profiles_are_found_by_step_time_and_phase(run, capsys):
    python = cProfileAnalysis(f"{run}/framework/pytorch/cprofile")
    assert calls(python.fetch_profile_stats_by_step(13)) == 2
    assert "steps 12 to 14" in capsys.readouterr().out
    assert calls(python.fetch_profile_stats_by_step(12, 30, PythonProfileModes.GLOBAL, node_id="algo-1")) == 5
    assert calls(python.fetch_profile_stats_by_step(12, 30, end_phase=StepPhase.STEP_START)) == 2
    assert calls(python.fetch_profile_stats_by_time(begin_of(30) + 0.01, begin_of(30) + 0.02)) == 3
    assert calls(python.fetch_pre_step_zero_profile_stats()) == 1
    assert calls(python.fetch_post_hook_close_profile_stats()) == 4
    by_phase = {phase: calls(stats) for phase, stats in python.fetch_profile_stats_by_job_phase().items()}
    assert by_phase == {"initialization": 1, "training_loop": 5, "finalization": 4}
    assert python.fetch_profile_stats_by_step(15) is None
    assert python.fetch_profile_stats_by_step(13, mode=PythonProfileModes.EVAL) is None
    assert python.fetch_profile_stats_by_step(13, node_id="algo-2") is None
    stats = python.fetch_profile_stats_by_training_phase()[PythonProfileModes.TRAIN, PythonProfileModes.TRAIN]
    stats.print_top_n_functions(Metrics.TOTAL_CALLS, n=1)
    assert "(augment)" in capsys.readouterr().out
    assert stats.get_function_stats().shape == (len(stats.function_stats_list), 1)


def test_profiles_are_listed_and_copied_to_the_folder_that_is_named(run):
    python = PythonProfileAnalysis(local_profile_dir="python_stats", s3_path=run)
    listed = python.list_profile_stats()
    assert listed[["start_mode", "start_step", "end_mode", "end_step"]].values.tolist() == [
        ["prestepzero", -1, "train", 0],
        ["train", 12, "train", 14],
        ["train", 30, "train", 30],
        ["train", 39, "posthookclose", float("inf")],
    ]
    assert all(path.startswith("python_stats/") and Path(path).is_file() for path in listed["stats_path"])
    assert [node.partition("-")[2] for node in python.list_available_node_ids()] == ["algo-1"]
    assert PyinstrumentAnalysis(run).fetch_profile_stats_by_step(12) is None


def test_a_pyinstrument_page_also_gives_its_json():
    def dawdle():
        time.sleep(0.02)

    rows = analysed.python_window(0, 3, 1, "page.html", profiler="pyinstrument")
    folder, profiler = profiles.launched("run", START, 3, rows), Pyinstrument()
    profiler.start()
    dawdle()
    profiler.stop()
    folder.profiles.mkdir()
    profiler.save(folder.profiles / "page.html")
    (stats,) = PyinstrumentAnalysis("run").fetch_profile_stats_by_step(3)
    frame = stats.json_stats["root_frame"]
    while frame["function"] != "dawdle":
        frame = frame["children"][0]
    assert frame["time"] >= 0.015 and frame["file_path"] == __file__


def test_the_merged_timeline_holds_the_steps_asked_for(run):
    path = MergedTimeline(run, output_directory="out").merge_timeline(10, 14, unit=MergeUnit.STEP)
    assert Path(path) == Path(f"out/{us(begin_of(14)) - 1}_algo-1_merged_timeline.json").absolute()
    events = pd.DataFrame(read_trace(path))
    assert events["name"][events["cat"] == "step"].tolist() == [f"step {number}" for number in range(10, 14)]
    assert {"aten::addmm", "all_reduce", "GPU 0 use"} <= set(events["name"])
    assert sorted(events["thread"][events["name"] == "sys_metrics_bottlenecks"]) == ["gpu0", "gpu1"]


def test_the_merged_timeline_takes_times_and_filters(run):
    merged = MergedTimeline(run, ["model_timeline.json"], "out")
    path = merged.merge_timeline(us(begin_of(10)), us(begin_of(11)), sys_metrics_filter=None)
    assert {event.get("cat") for event in read_trace(path)} == {"operator", "kernel"}
    for arguments, why in {(1, 10): "MergeUnit.STEP", (99, 100, "step"): "no step 99", (5, 5, "step"): "after"}.items():
        with pytest.raises(ValueError, match=why):
            merged.merge_timeline(*arguments)
