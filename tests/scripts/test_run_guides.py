"""The guides' check accepts another machine's rounding, and notices a wrong figure or word."""

import pytest

from scripts.run_guides import missing_lines, run_guide

# The data guide printed these on two threads, and on one.
TWO_THREADS = """\
held    6.8071  6.8027  -0.0045  -0.1855 to +0.1766  unclear
  code  7.0625  6.7780  -0.2845  -0.4136 to -0.1553   better
"""
ONE_THREAD = """\
held    6.8071  6.8044  -0.0027  -0.1841 to +0.1786  unclear
  code  7.0625  6.7796  -0.2829  -0.4136 to -0.1522   better
"""


def test_only_trained_figures_may_drift_as_training_does():
    assert missing_lines(TWO_THREADS, ONE_THREAD, trained=True) == []
    assert missing_lines(TWO_THREADS, ONE_THREAD, trained=False) == TWO_THREADS.splitlines()


@pytest.mark.parametrize(
    "shown, printed",
    [
        ("KL, mean   0.370556", "KL, mean 0.370571"),
        ("0  ran  8.85  12.65", "0  ran  8.86  12.64"),
        ("importance ratio  0.99979 to 1", "importance ratio  0.99985 to 1.0002"),
        ("change +0.0000", "change -0.0001"),
        ("...\n\n  ...", ""),
    ],
)
def test_rounding_and_spacing_pass(shown, printed):
    assert missing_lines(shown, printed, trained=False) == []


@pytest.mark.parametrize(
    "shown, printed, trained",
    [
        ("KL, mean 0.016409", "KL, mean 0.016509", False),
        ("0  ran  8.85", "0  ran  8.87", False),
        ("held 6.8071 unclear", "held 6.8271 unclear", True),
        ("held 6.8071 unclear", "held 6.8071 better", True),
        ("change -0.0272", "change +0.0272", True),
        ("loss 0.6055", "loss nan", True),
        ("loss 0.6055", "loss 0.6055 0.6055", True),
        ("acc 70.0%", "acc 72.5%", True),
        ("10000 tokens", "10001 tokens", True),
    ],
)
def test_a_wrong_figure_count_or_word_fails(shown, printed, trained):
    assert missing_lines(shown, printed, trained) == [shown]


def test_a_guide_gets_the_wider_margin_only_after_it_has_trained(tmp_path):
    page = tmp_path / "guide.md"
    page.write_text(
        "```sh\necho before 4.1882\n```\n```text\nbefore 4.1932\n```\n"
        "```sh\necho after 0.6055  # seqtool train\n```\n```text\nafter 0.6105\nafter 0.6255\n```\n"
    )
    faults = run_guide(page, tmp_path / "work")
    assert faults == ["not printed: before 4.1932", "not printed: after 0.6255"]
