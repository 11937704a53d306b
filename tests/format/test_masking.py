import pytest

from stepscope.format.masking import mask_command


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (["--token", "abc", "--lr", "1"], ["--token", "***", "--lr", "1"]),
        (["--hub_token=abc def"], ["--hub_token=***"]),
        (["wandb.api_key=abc"], ["wandb.api_key=***"]),
        (["AWS_SECRET_ACCESS_KEY=abc"], ["AWS_SECRET_ACCESS_KEY=***"]),
        (["postgres://me:abc@db/x"], ["postgres://me:***@db/x"]),
        (["https://x/y?token=abc&z=1"], ["https://x/y?token=***&z=1"]),
        (['{"password": "abc", "n": 1}'], ['{"password": ***, "n": 1}']),
        (["-c", "python t.py --api-key abc --n 2"], ["-c", "python t.py --api-key *** --n 2"]),
        (["hf_" + "aB3" * 10], ["***"]),
    ],
)
def test_secrets_are_masked(given, stored):
    assert mask_command(given) == stored


@pytest.mark.parametrize(
    "given",
    [
        ["--max-tokens", "512", "--tokenizer", "gpt2"],
        ["--pad_token", "<pad>", "--sort-key=loss"],
        ["--use-auth", "--epochs", "3"],
        ["hf_training_script_for_llama.py"],
    ],
)
def test_ordinary_arguments_stay(given):
    assert mask_command(given) == given
