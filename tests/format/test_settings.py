import codecs
from pathlib import Path

import pytest

from stepscope import StepscopeError
from stepscope.format.settings import Settings
from stepscope.format.settings_file import load_settings
from stepscope.rules.registry import configured_rules

CLEAN = 'budget_percent = 2.5\nignore = ["overfit"]\n\n[rules.dead_relu]\nbatches = 4\n'
EXPECTED = Settings(budget_percent=2.5, ignore=["overfit"], rules={"dead_relu": {"batches": 4}})


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace(" = ", "\xa0=\xa0").encode(),
        ("# réglages\n" + CLEAN).encode("cp1252"),
        CLEAN.replace("budget_percent", "Budget-Percent").replace("dead_relu", "DEAD-RELU").encode(),
        ("[tool.stepscope]\n" + CLEAN.replace("[rules", "[tool.stepscope.rules")).encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(content):
    Path("stepscope.toml").write_bytes(content)
    assert load_settings() == EXPECTED


def test_pyproject_is_found_from_a_folder_below(monkeypatch):
    Path("pyproject.toml").write_text('[project]\nname = "x"\n[tool.stepscope]\nstats_every = 7\n')
    Path("sub").mkdir()
    monkeypatch.chdir("sub")
    assert load_settings().stats_every == 7


def test_a_broken_pyproject_without_our_table_is_left_alone():
    Path("pyproject.toml").write_text("[project\n")
    assert load_settings() == Settings()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("budget_precent = 2", "unknown setting 'budget_precent'. Did you mean 'budget_percent'?"),
        ('budget_percent = "2"', "is '2', but must be a number"),
        ("budget_percent = nan", "must be a number"),
        ("stats_every = true", "must be a whole number"),
        ('ignore = "overfit"', "must be a list of rule names"),
        ("stats_every 3", "is not valid TOML.*line 1"),
        ('ignore = ["overfitt"]', "unknown rule 'overfitt'. Did you mean 'overfit'?"),
        ("[rules.overfit]\npatients = 2", "Did you mean 'patience'?"),
        ("[rules.overfit]\npatience = 0", "must be a whole number from 1 to 1000"),
        ("[rules.non_finite]\nlimit = 0", "Choose from: none"),
        pytest.param("#" * (1 << 21), "over 1 MB", id="huge"),
    ],
)
def test_bad_settings_name_the_cause(content, message):
    Path("stepscope.toml").write_text(content)
    with pytest.raises(StepscopeError, match=message):
        configured_rules(load_settings())


def test_a_stored_setting_from_a_later_release_is_ignored():
    assert Settings.from_stored({"stats_every": 3, "invented_later": 1}) == Settings(stats_every=3)
